// Spreads the tuned CPU routines over torch's threads.
#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>

#include "kernels/cpu_mixers.h"
#include "kernels/cpu_work.h"

namespace plait::kernels {
namespace {

cpu::Column column_from(const at::Tensor& column, int64_t row) {
  return {address<float>(column, row * column.stride(0)), column.stride(0)};
}

class CpuPrimitives final : public CpuMixers {
 public:
  void multiply(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c,
                bool accumulate) const override {
    multiply_on_cpu(a, b, c, accumulate);
  }

  void multiply_any_shape(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c,
                          bool accumulate) const override {
    a.numel() > 0 && b.numel() > 0 ? multiply_with_routines(a, b, c, accumulate)
                                   : Primitives::multiply_any_shape(a, b, c, accumulate);
  }

  /// A processor is as fast on one matrix at a time, and ATen may have to emulate bf16.
  at::Tensor multiply_batches(const at::Tensor& a, const at::Tensor& b, double alpha,
                              const at::Tensor& base, double beta) const override {
    auto results = at::empty({a.size(0), a.size(1), b.size(2)}, a.options());
    const auto product = at::empty({a.size(1), b.size(2)}, at::kFloat);
    for (int64_t index = 0; index < a.size(0); ++index) {
      multiply_on_cpu(a[index], b[index], product, /*accumulate=*/false);
      if (alpha != 1) {
        product.mul_(alpha);
      }
      results[index].copy_(base.defined() ? product.add_(base[index], beta) : product);
    }
    return results;
  }

  Normalized rms_norm(const at::Tensor& input, const at::Tensor& residual, const at::Tensor& weight,
                      double eps) const override {
    const int64_t width = input.size(1);
    const auto output = at::empty_like(input);
    const auto sum = residual.defined() ? at::empty_like(input) : at::Tensor();
    const auto wide = weight.to(at::kFloat);
    const auto inverse_rms = at::empty({input.size(0), 1}, at::kFloat);
    share_out(input.size(0), width, [&](int64_t row, int64_t count) {
      const int64_t first = row * width;
      cpu::routines().rms_norm({format_of(input), count, width}, address(input, first),
                               address(residual, first), address<float>(wide, 0),
                               static_cast<float>(eps), address(sum, first), address(output, first),
                               address<float>(inverse_rms, row));
    });
    return {output, sum.defined() ? sum : input, inverse_rms};
  }

  std::pair<at::Tensor, at::Tensor> rms_norm_backward(
      const at::Tensor& grad_output, const at::Tensor& grad_sum, const at::Tensor& sum,
      const at::Tensor& weight, const at::Tensor& inverse_rms) const override {
    const int64_t width = sum.size(1);
    const auto grad_input = at::empty_like(sum);
    const auto wide = weight.to(at::kFloat);
    const auto per_thread = at::zeros({at::get_num_threads(), width}, at::kFloat);
    share_out(sum.size(0), width, [&](int64_t row, int64_t count) {
      const int64_t first = row * width;
      cpu::routines().rms_norm_backward(
          {format_of(sum), count, width}, address(grad_output, first), address(grad_sum, first),
          address(sum, first), address<float>(wide, 0), address<float>(inverse_rms, row),
          address(grad_input, first), address<float>(per_thread, at::get_thread_num() * width));
    });
    return {grad_input, per_thread.sum(0)};
  }

  at::Tensor rotate(const at::Tensor& input, const at::Tensor& cos, const at::Tensor& sin,
                    int direction) const override {
    const int64_t heads = input.size(1);
    const int64_t width = input.size(2);
    auto output = at::empty_like(input);
    share_out(input.size(0), heads * width, [&](int64_t token, int64_t count) {
      cpu::routines().rotate({format_of(input), count, width}, heads,
                             address(input, token * heads * width), address(cos, token * width),
                             address(sin, token * width), static_cast<float>(direction),
                             address(output, token * heads * width));
    });
    return output;
  }

  at::Tensor gated(Gating gating, const at::Tensor& gate, const at::Tensor& up) const override {
    auto output = at::empty_like(gate);
    share_out(gate.numel(), 1, [&](int64_t first, int64_t count) {
      cpu::routines().gated(format_of(gate), gating, count, address(gate, first),
                            address(up, first), address(output, first));
    });
    return output;
  }

  std::pair<at::Tensor, at::Tensor> gated_backward(Gating gating, const at::Tensor& grad_output,
                                                   const at::Tensor& gate,
                                                   const at::Tensor& up) const override {
    const auto grad_gate = at::empty_like(gate);
    const auto grad_up = at::empty_like(up);
    share_out(gate.numel(), 1, [&](int64_t first, int64_t count) {
      cpu::routines().gated_backward(format_of(gate), gating, count, address(grad_output, first),
                                     address(gate, first), address(up, first),
                                     address(grad_gate, first), address(grad_up, first));
    });
    return {grad_gate, grad_up};
  }

  void take_rows(const at::Tensor& source, const at::Tensor& scales, const at::Tensor& slots,
                 int64_t choices, const at::Tensor& target,
                 const at::Tensor& taken) const override {
    share_out(target.size(0), target.size(1), [&](int64_t first, int64_t count) {
      const int64_t bytes = source.size(1) * source.element_size();
      const int64_t stride = target.stride(0) * target.element_size();
      const auto* const slot = address<int64_t>(slots, 0);
      const auto* const from = address<char>(source, 0);
      const auto* const scale = address<float>(scales, 0);
      auto* const to = address<char>(target, 0);
      const cpu::Column column = column_from(taken, 0);
      for (int64_t row = first; row < first + count; ++row) {
        std::memcpy(to + row * stride, from + slot[row] / choices * bytes, bytes);
        column.data[row * column.stride] = scale != nullptr ? scale[slot[row]] : 0;
      }
    });
  }

  void sum_rows(const at::Tensor& rows, const at::Tensor& places,
                const at::Tensor& sums) const override {
    const int64_t width = sums.size(1);
    const int64_t terms = places.size(1);
    share_out(sums.size(0), terms * width, [&](int64_t row, int64_t count) {
      cpu::routines().sum_rows({format_of(sums), count, width}, rows.data_ptr(), rows.stride(0),
                               address<int64_t>(places, row * terms), terms,
                               address(sums, row * width));
    });
  }

  void gate(Gating gating, const at::Tensor& halves, const at::Tensor& scales,
            const at::Tensor& output) const override {
    const int64_t width = output.size(1);
    share_out(output.size(0), width, [&](int64_t row, int64_t count) {
      cpu::routines().gate({format_of(output), count, width}, gating,
                           address(halves, 2 * row * width), column_from(scales, row),
                           address(output, row * width));
    });
  }

  void gate_backward(Gating gating, const at::Tensor& halves, const at::Tensor& scales,
                     const at::Tensor& gradient_then_output, const at::Tensor& grad_halves,
                     const at::Tensor& grad_scales) const override {
    const int64_t width = halves.size(1) / 2;
    share_out(halves.size(0), width, [&](int64_t row, int64_t count) {
      cpu::routines().gate_backward(
          {format_of(halves), count, width}, gating, address(halves, 2 * row * width),
          column_from(scales, row), address(gradient_then_output, row * width),
          address(grad_halves, 2 * row * width), column_from(grad_scales, row));
    });
  }

  at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                           double scale) const override {
    const int64_t width = logits.size(1);
    auto losses = at::empty({logits.size(0)}, at::kFloat);
    share_out(logits.size(0), width, [&](int64_t row, int64_t count) {
      cpu::routines().cross_entropy({format_of(logits), count, width}, address(logits, row * width),
                                    address<int64_t>(targets, row), static_cast<float>(scale),
                                    address<float>(losses, row));
    });
    return losses;
  }

  int64_t logit_rows(int64_t /*vocabulary*/) const override { return layout::kLogitRowsOnCpu; }

  at::Tensor sum_of_squares(const std::vector<at::Tensor>& tensors) const override {
    double total = 0;
    for (const at::Tensor& tensor : tensors) {
      total += at::parallel_reduce(
          0, tensor.numel(), kElementsPerThread, 0.0,
          [&](int64_t begin, int64_t end, double) {
            return cpu::routines().sum_of_squares(end - begin, address<float>(tensor, begin));
          },
          std::plus<>());
    }
    return at::scalar_tensor(static_cast<float>(total), at::kFloat);
  }

  void adamw(const std::vector<AdamWTensors>& tensors, const AdamWOptions& options,
             double gradient_scale) const override {
    for (const AdamWTensors& each : tensors) {
      const AdamWStep step = adamw_step(options, each.step, gradient_scale);
      share_out(each.weight.numel(), 1, [&](int64_t first, int64_t count) {
        cpu::routines().adamw(
            step, count, address<float>(each.weight, first), address<float>(each.gradient, first),
            address<float>(each.mean, first), address<float>(each.variance, first));
      });
    }
  }
};

}  // namespace

const Primitives& cpu_primitives() {
  static const CpuPrimitives primitives;
  return primitives;
}

}  // namespace plait::kernels
