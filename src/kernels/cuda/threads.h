// What each thread of the dense layers' kernels does. Offsets count packs.
#pragma once

#include <cfloat>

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

/// The sum of exp(x - largest) over some logits. `largest` is never -inf, so differences are
/// defined.
struct ExpSum {
  float largest, sum;
};

PLAIT_ANYWHERE ExpSum merge(ExpSum a, ExpSum b) {
  const float largest = fmaxf(a.largest, b.largest);
  return {largest, a.sum * expf(a.largest - largest) + b.sum * expf(b.largest - largest)};
}

/// A row's threads each `scan` their packs, merge all their sums, and `finish` the same packs.
template <class P>
struct CrossEntropy {
  static constexpr int kThreads = 512;

  int64_t width;
  P* logits;
  const int64_t* targets;
  float scale;
  float* losses;

  PLAIT_ANYWHERE ExpSum scan(int64_t row, int thread) const {
    ExpSum seen{-FLT_MAX, 0};
    for (int64_t column = thread; column < width; column += kThreads) {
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
    for (int64_t column = thread; column < width; column += kThreads) {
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
    if (thread == target_column % kThreads) {
      losses[row] = logf(all.sum) - target_logit;
    }
  }
};

}  // namespace plait::kernels::cuda
