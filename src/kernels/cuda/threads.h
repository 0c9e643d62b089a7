// What each thread of the dense layers' kernels does. Offsets count packs.
#pragma once

#include <cfloat>

#include "kernels/adamw_step.h"
#include "kernels/cuda/pack.h"

namespace plait::kernels::cuda {

/// A thread turns one pack of a head's first half, and its partner in the second.
template <class P>
struct Rotate {
  int64_t heads, half;
  const P *input, *cos, *sin;
  float direction;
  P* output;

  PLAIT_ANYWHERE void operator()(int64_t thread) const {
    const int64_t head = thread / half;
    const int64_t column = thread - head * half;
    const int64_t first = 2 * head * half + column;
    const int64_t angle = 2 * (head / heads) * half + column;
    const P x = input[first];
    const P y = input[first + half];
    const P cosine = cos[angle];
    const P sine = sin[angle];
    P new_x;
    P new_y;
    for (int lane = 0; lane < P::kLanes; ++lane) {
      new_x.set(lane, x[lane] * cosine[lane] - direction * sine[lane] * y[lane]);
      new_y.set(lane, y[lane] * cosine[lane] + direction * sine[lane] * x[lane]);
    }
    output[first] = new_x;
    output[first + half] = new_y;
  }
};

template <class P>
struct SwiGluForward {
  const P *gate, *up;
  P* output;

  PLAIT_ANYWHERE void operator()(int64_t thread) const {
    const P x = gate[thread];
    const P y = up[thread];
    P result;
    for (int lane = 0; lane < P::kLanes; ++lane) {
      result.set(lane, x[lane] * logistic(x[lane]) * y[lane]);
    }
    output[thread] = result;
  }
};

template <class P>
struct SwiGluBackward {
  const P *grad_output, *gate, *up;
  P *grad_gate, *grad_up;

  PLAIT_ANYWHERE void operator()(int64_t thread) const {
    const P grad = grad_output[thread];
    const P x = gate[thread];
    const P y = up[thread];
    P grad_x;
    P grad_y;
    for (int lane = 0; lane < P::kLanes; ++lane) {
      const float open = logistic(x[lane]);
      grad_x.set(lane, grad[lane] * y[lane] * open * (1 + x[lane] * (1 - open)));
      grad_y.set(lane, grad[lane] * x[lane] * open);
    }
    grad_gate[thread] = grad_x;
    grad_up[thread] = grad_y;
  }
};

template <class P>
struct AdamW {
  AdamWStep step;
  P* weight;
  const P* gradient;
  P *mean, *variance;

  PLAIT_ANYWHERE void operator()(int64_t thread) const {
    const P grads = gradient[thread];
    P weights = weight[thread];
    P means = mean[thread];
    P variances = variance[thread];
    for (int lane = 0; lane < P::kLanes; ++lane) {
      const float grad = step.gradient_scale * grads[lane];
      means.set(lane, step.beta1 * means[lane] + step.beta1_complement * grad);
      variances.set(lane, step.beta2 * variances[lane] + step.beta2_complement * grad * grad);
      const float spread = sqrtf(variances[lane]) * step.root_correction2 + step.eps;
      weights.set(lane, step.decay * weights[lane] - step.step_size * means[lane] / spread);
    }
    weight[thread] = weights;
    mean[thread] = means;
    variance[thread] = variances;
  }
};

// In what follows, each of a row's `team` of threads does `scan` on its packs. They merge what they
// found, and `finish` the same packs.

PLAIT_ANYWHERE float merge(float a, float b) { return a + b; }

/// `W` is a pack of the weight, with as many lanes.
template <class P, class W>
struct NormForward {
  int team;
  int64_t width;
  const P *input, *residual;
  const W* weight;
  float eps;
  P *sum, *output;
  float* inverse_rms;

  PLAIT_ANYWHERE float scan(int64_t row, int thread) const {
    float squares = 0;
    for (int64_t at = row * width + thread; at < (row + 1) * width; at += team) {
      P x = input[at];
      if (residual != nullptr) {
        const P other = residual[at];
        for (int lane = 0; lane < P::kLanes; ++lane) {
          x.set(lane, x[lane] + other[lane]);
        }
        sum[at] = x;
      }
      for (int lane = 0; lane < P::kLanes; ++lane) {
        squares += x[lane] * x[lane];
      }
    }
    return squares;
  }

  PLAIT_ANYWHERE void finish(int64_t row, int thread, float squares) const {
    const float inverse = 1 / sqrtf(squares / static_cast<float>(width * P::kLanes) + eps);
    const P* const rows = residual != nullptr ? sum : input;
    for (int64_t column = thread; column < width; column += team) {
      P x = rows[row * width + column];
      const W gain = weight[column];
      for (int lane = 0; lane < P::kLanes; ++lane) {
        x.set(lane, x[lane] * inverse * gain[lane]);
      }
      output[row * width + column] = x;
    }
    if (thread == 0) {
      inverse_rms[row] = inverse;
    }
  }
};

template <class P, class W>
struct NormBackward {
  int team;
  int64_t width;
  const P *grad_output, *grad_sum, *sum;
  const W* weight;
  const float* inverse_rms;
  P* result;

  PLAIT_ANYWHERE float scan(int64_t row, int thread) const {
    float dot = 0;
    for (int64_t column = thread; column < width; column += team) {
      const P grad = grad_output[row * width + column];
      const P x = sum[row * width + column];
      const W gain = weight[column];
      for (int lane = 0; lane < P::kLanes; ++lane) {
        dot += grad[lane] * gain[lane] * x[lane];
      }
    }
    return dot;
  }

  PLAIT_ANYWHERE void finish(int64_t row, int thread, float dot) const {
    const float inverse = inverse_rms[row];
    const float radial = dot * inverse / static_cast<float>(width * P::kLanes);
    for (int64_t column = thread; column < width; column += team) {
      const int64_t at = row * width + column;
      const P grad = grad_output[at];
      const P x = sum[at];
      const W gain = weight[column];
      P total = grad_sum != nullptr ? grad_sum[at] : P{};
      for (int lane = 0; lane < P::kLanes; ++lane) {
        total.set(lane,
                  total[lane] + (grad[lane] * gain[lane] - x[lane] * inverse * radial) * inverse);
      }
      result[at] = total;
    }
  }
};

/// This one has no team: a thread sums one pack of the weight's gradient over every `parts`th row.
template <class P>
struct NormWeightParts {
  using Wide = Pack<float, P::kLanes>;

  int64_t rows, width, parts;
  const P *grad_output, *sum;
  const float* inverse_rms;
  Wide* result;

  PLAIT_ANYWHERE void operator()(int64_t thread) const {
    const int64_t part = thread / width;
    const int64_t column = thread - part * width;
    Wide total{};
    for (int64_t row = part; row < rows; row += parts) {
      const P grad = grad_output[row * width + column];
      const P x = sum[row * width + column];
      for (int lane = 0; lane < P::kLanes; ++lane) {
        total.set(lane, total[lane] + grad[lane] * x[lane] * inverse_rms[row]);
      }
    }
    result[thread] = total;
  }
};

/// The sum of exp(x - largest) over some logits. `largest` is never -inf, so differences are
/// defined.
struct ExpSum {
  float largest, sum;
};

PLAIT_ANYWHERE ExpSum merge(ExpSum a, ExpSum b) {
  const float largest = fmaxf(a.largest, b.largest);
  return {largest, a.sum * expf(a.largest - largest) + b.sum * expf(b.largest - largest)};
}

template <class P>
struct CrossEntropy {
  int team;
  int64_t width;
  P* logits;
  const int64_t* targets;
  float scale;
  float* losses;

  PLAIT_ANYWHERE ExpSum scan(int64_t row, int thread) const {
    ExpSum seen{-FLT_MAX, 0};
    for (int64_t column = thread; column < width; column += team) {
      const P x = logits[row * width + column];
      float largest = seen.largest;
      for (int lane = 0; lane < P::kLanes; ++lane) {
        largest = fmaxf(largest, x[lane]);
      }
      seen = {largest, seen.sum * expf(seen.largest - largest)};
      for (int lane = 0; lane < P::kLanes; ++lane) {
        seen.sum += expf(x[lane] - largest);
      }
    }
    return seen;
  }

  PLAIT_ANYWHERE void finish(int64_t row, int thread, ExpSum all) const {
    const int64_t target_column = targets[row] / P::kLanes;
    const auto target_lane = static_cast<int>(targets[row] % P::kLanes);
    const float weight = scale / all.sum;
    float target_logit = 0;
    for (int64_t column = thread; column < width; column += team) {
      const P x = logits[row * width + column];
      P grad;
      for (int lane = 0; lane < P::kLanes; ++lane) {
        const float shifted = x[lane] - all.largest;
        const bool is_target = column == target_column && lane == target_lane;
        grad.set(lane, weight * expf(shifted) - (is_target ? scale : 0));
        target_logit = is_target ? shifted : target_logit;
      }
      logits[row * width + column] = grad;
    }
    if (thread == target_column % team) {
      losses[row] = logf(all.sum) - target_logit;
    }
  }
};

}  // namespace plait::kernels::cuda
