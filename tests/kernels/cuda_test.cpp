// The CUDA kernels' arithmetic and indexing, which need no GPU.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <type_traits>
#include <vector>

#include "kernels/cuda_host.h"

namespace plait::kernels::cuda {
namespace {

constexpr const Routines& kOnHost = Table<Host>::kRoutines;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class Element>
class CudaThreads : public testing::Test {
 protected:
  static constexpr Launch kLaunch{0, nullptr, std::is_same_v<Element, Bf16>};

  std::vector<Element> draw(int64_t count, float spread = 1) {
    std::normal_distribution<float> normal(0, spread);
    std::vector<Element> values(count);
    for (Element& value : values) {
      value = static_cast<Element>(normal(generator_));
    }
    return values;
  }

  static double wide(Element value) { return static_cast<float>(value); }

  static void expect_rounded(Element got, double want) {
    EXPECT_NEAR(wide(got), want, 1e-6 + std::abs(want) * (kLaunch.bf16 ? 0x1p-8 : 1e-5));
  }

 private:
  std::mt19937 generator_{1};
};

using Elements = testing::Types<float, Bf16>;
TYPED_TEST_SUITE(CudaThreads, Elements);

TYPED_TEST(CudaThreads, RotatePairsTheHalvesOfEachHead) {
  constexpr int64_t kTokens = 5;
  constexpr int64_t kHeads = 3;
  for (const int64_t width : {2, 6, 8, 24, 48}) {
    for (const float direction : {1.0F, -1.0F}) {
      const auto input = this->draw(kTokens * kHeads * width);
      const auto cos = this->draw(kTokens * width);
      const auto sin = this->draw(kTokens * width);
      auto output = this->draw(kTokens * kHeads * width);
      kOnHost.rotate(this->kLaunch, kTokens, kHeads, width, input.data(), cos.data(), sin.data(),
                     direction, output.data());
      const int64_t half = width / 2;
      for (int64_t i = 0; i < std::ssize(input); ++i) {
        const int64_t angle = i / (kHeads * width) * width + i % half;
        const double partner =
            i % width < half ? -this->wide(input[i + half]) : this->wide(input[i - half]);
        this->expect_rounded(output[i], this->wide(input[i]) * this->wide(cos[angle]) +
                                            direction * partner * this->wide(sin[angle]));
      }
    }
  }
}

TYPED_TEST(CudaThreads, SwiGluAndItsGradientsMatchTheDefinition) {
  const auto silu = [](double x) { return x / (1 + std::exp(-x)); };
  for (const int64_t count : {2, 37, 44, 264}) {
    auto gate = this->draw(count, 3);
    gate.front() = TypeParam(-200);  // exp overflows.
    gate.back() = TypeParam(200);
    const auto up = this->draw(count);
    const auto grad = this->draw(count);
    auto output = this->draw(count);
    auto grad_gate = this->draw(count);
    auto grad_up = this->draw(count);
    kOnHost.swiglu(this->kLaunch, count, gate.data(), up.data(), output.data());
    kOnHost.swiglu_backward(this->kLaunch, count, grad.data(), gate.data(), up.data(),
                            grad_gate.data(), grad_up.data());
    for (int64_t i = 0; i < count; ++i) {
      const double x = this->wide(gate[i]);
      const double slope = (silu(x + 1e-5) - silu(x - 1e-5)) / 2e-5;
      this->expect_rounded(output[i], silu(x) * this->wide(up[i]));
      this->expect_rounded(grad_gate[i], this->wide(grad[i]) * slope * this->wide(up[i]));
      this->expect_rounded(grad_up[i], this->wide(grad[i]) * silu(x));
    }
  }
}

TYPED_TEST(CudaThreads, CrossEntropyOverwritesLogitsWithTheirGradient) {
  constexpr float kScale = 0.3F;
  for (const int64_t width : {3, 16, 1031, 9000}) {
    const std::vector<int64_t> targets{0, width - 1, width / 2};
    auto logits = this->draw(3 * width, 4);
    logits[1] = TypeParam(-kInfinity);
    logits[width] = TypeParam(300);  // exp overflows.
    auto gradients = logits;
    std::vector<float> losses(3);
    kOnHost.cross_entropy(this->kLaunch, 3, width, gradients.data(), targets.data(), kScale,
                          losses.data());
    for (int64_t row = 0; row < 3; ++row) {
      const auto weight = [&](int64_t i) { return std::exp(this->wide(logits[row * width + i])); };
      double sum = 0;
      for (int64_t i = 0; i < width; ++i) {
        sum += weight(i);
      }
      const double loss = -std::log(weight(targets[row]) / sum);
      EXPECT_NEAR(losses[row], loss, 1e-5 * (1 + loss));
      for (int64_t i = 0; i < width; ++i) {
        this->expect_rounded(gradients[row * width + i],
                             kScale * (weight(i) / sum - (i == targets[row] ? 1 : 0)));
      }
    }
  }
}

TYPED_TEST(CudaThreads, ALogitThatIsNotFiniteSpoilsTheLoss) {
  for (const float bad : {kInfinity, std::nanf("")}) {
    auto logits = this->draw(16);
    logits[11] = TypeParam(bad);
    const int64_t target = 2;
    float loss = 0;
    kOnHost.cross_entropy(this->kLaunch, 1, 16, logits.data(), &target, 1, &loss);
    EXPECT_FALSE(std::isfinite(loss));
  }
}

TYPED_TEST(CudaThreads, RmsNormAndItsGradientsMatchTheDefinition) {
  constexpr int64_t kRows = 5;
  constexpr int64_t kParts = 2;
  constexpr float kEps = 0.01F;
  for (const int64_t width : {1, 7, 24, 1031}) {
    const auto input = this->draw(kRows * width);
    const auto residual = this->draw(kRows * width);
    const auto grad = this->draw(kRows * width);
    const auto grad_sum = this->draw(kRows * width);
    const auto weight = this->draw(width);
    std::vector<float> wide_weight(weight.begin(), weight.end());
    std::vector<float> inverses(kRows);
    std::vector<float> parts(kParts * width);
    auto sum = this->draw(kRows * width);
    auto output = sum;
    auto result = sum;
    const Norm narrow{kRows, width, weight.data(), false, inverses.data()};
    const Norm wide{kRows, width, wide_weight.data(), true, inverses.data()};
    kOnHost.rms_norm(this->kLaunch, narrow, input.data(), residual.data(), kEps, sum.data(),
                     output.data());
    kOnHost.rms_norm_backward(this->kLaunch, wide, grad.data(), grad_sum.data(), sum.data(),
                              result.data(), kParts, parts.data());
    std::vector<double> grad_weight(width);
    for (int64_t first = 0; first < kRows * width; first += width) {
      double square = kEps;
      double dot = 0;
      for (int64_t i = first; i < first + width; ++i) {
        square += std::pow(this->wide(sum[i]), 2) / static_cast<double>(width);
        dot += this->wide(grad[i]) * wide_weight[i - first] * this->wide(sum[i]) /
               static_cast<double>(width);
      }
      for (int64_t i = first; i < first + width; ++i) {
        const double x = this->wide(sum[i]);
        const double gain = wide_weight[i - first] / std::sqrt(square);
        this->expect_rounded(sum[i], this->wide(input[i]) + this->wide(residual[i]));
        this->expect_rounded(output[i], x * gain);
        this->expect_rounded(result[i], this->wide(grad_sum[i]) + this->wide(grad[i]) * gain -
                                            x * dot * std::pow(square, -1.5));
        grad_weight[i - first] += this->wide(grad[i]) * x / std::sqrt(square);
      }
    }
    for (int64_t i = 0; i < width; ++i) {
      EXPECT_NEAR(parts[i] + parts[width + i], grad_weight[i], 1e-5);
    }
  }
}

TEST(CudaAdamW, TakesTheThirdStepAsDefined) {
  for (const int64_t count : {7, 8}) {
    std::vector<float> weight(count, 2);
    std::vector<float> mean(count, -0.3F);
    std::vector<float> variance(count, 0.4F);
    std::vector<float> gradient(count);
    std::iota(gradient.begin(), gradient.end(), -3);
    kOnHost.adamw({0, nullptr, false}, adamw_step({0.1, 0.9, 0.8, 0.01, 0.2}, 3, 0.5), count,
                  weight.data(), gradient.data(), mean.data(), variance.data());
    for (int64_t i = 0; i < count; ++i) {
      const double first = 0.9 * -0.3 + 0.1 * gradient[i] / 2;
      const double second = 0.8 * 0.4 + 0.2 * std::pow(gradient[i] / 2, 2);
      EXPECT_NEAR(mean[i], first, 1e-6);
      EXPECT_NEAR(variance[i], second, 1e-6);
      EXPECT_NEAR(weight[i], 1.96 - 0.1 * first / 0.271 / (std::sqrt(second / 0.488) + 0.01), 1e-6);
    }
  }
}

TEST(CudaBf16, RoundsTiesToEvenAndKeepsWhatIsNotFinite) {
  const auto rounded = [](float value) { return static_cast<float>(Bf16(value)); };
  EXPECT_EQ(rounded(257), 256);
  EXPECT_EQ(rounded(259), 260);
  EXPECT_EQ(rounded(-257.01F), -258);
  EXPECT_EQ(rounded(-kInfinity), -kInfinity);
  EXPECT_TRUE(std::isnan(rounded(std::nanf("0x3fffff"))));
}

}  // namespace
}  // namespace plait::kernels::cuda
