#pragma once

#include <cmath>
#include <cstdint>

namespace plait::kernels {

struct AdamWOptions {
  double lr, beta1, beta2, eps, weight_decay;
};

/// One AdamW update with its step's bias corrections folded in.
struct AdamWStep {
  float gradient_scale;
  float beta1, beta2;
  float beta1_complement, beta2_complement;  // 1 - beta, rounded once.
  float eps;
  float decay;             // 1 - lr·weight_decay
  float step_size;         // lr / (1 - beta1^t)
  float root_correction2;  // 1 / sqrt(1 - beta2^t)
};

/// `number` counts updates from 1.
inline AdamWStep adamw_step(const AdamWOptions& options, int64_t number, double gradient_scale) {
  const auto single = [](double value) { return static_cast<float>(value); };
  return {single(gradient_scale),
          single(options.beta1),
          single(options.beta2),
          single(1 - options.beta1),
          single(1 - options.beta2),
          single(options.eps),
          single(1 - options.lr * options.weight_decay),
          single(options.lr / (1 - std::pow(options.beta1, number))),
          single(1 / std::sqrt(1 - std::pow(options.beta2, number)))};
}

}  // namespace plait::kernels
