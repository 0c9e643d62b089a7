// Turns each routine's arguments into threads, for whatever runs them: a GPU, or a test's loops.
#pragma once

#include "kernels/cuda/routines.h"
#include "kernels/cuda/threads.h"

namespace plait::kernels::cuda {

constexpr int kLargestTeam = 512;

/// A power of two, with about two packs for each thread.
constexpr int team_for(int64_t packs) {
  int team = 1;
  while (team < kLargestTeam && 2 * int64_t{team} < packs) {
    team *= 2;
  }
  return team;
}

/// Calls `body` with a pack of the rows and one of the weight.
template <class Body>
Failure with_packs(Launch launch, Norm norm, Body body) {
  return with_pack(launch.bf16, norm.width, [&](auto pack) {
    return norm.is_weight_fp32 ? body(pack, Pack<float, decltype(pack)::kLanes>{})
                               : body(pack, pack);
  });
}

/// `Runner::each(launch, count, body)` runs `count` independent threads, and
/// `Runner::rows(launch, count, body)` the cooperating threads of `count` rows.
template <class Runner>
struct Table {
  static Failure rotate(Launch launch, int64_t tokens, int64_t heads, int64_t width,
                        const void* input, const void* cos, const void* sin, float direction,
                        void* output) {
    return with_pack(launch.bf16, width / 2, [&](auto pack) {
      using P = decltype(pack);
      const int64_t half = width / 2 / P::kLanes;
      return Runner::each(
          launch, tokens * heads * half,
          Rotate<P>{heads, half, static_cast<const P*>(input), static_cast<const P*>(cos),
                    static_cast<const P*>(sin), direction, static_cast<P*>(output)});
    });
  }

  static Failure swiglu(Launch launch, int64_t count, const void* gate, const void* up,
                        void* output) {
    return with_pack(launch.bf16, count, [&](auto pack) {
      using P = decltype(pack);
      return Runner::each(launch, count / P::kLanes,
                          SwiGluForward<P>{static_cast<const P*>(gate), static_cast<const P*>(up),
                                           static_cast<P*>(output)});
    });
  }

  static Failure swiglu_backward(Launch launch, int64_t count, const void* grad_output,
                                 const void* gate, const void* up, void* grad_gate, void* grad_up) {
    return with_pack(launch.bf16, count, [&](auto pack) {
      using P = decltype(pack);
      return Runner::each(launch, count / P::kLanes,
                          SwiGluBackward<P>{static_cast<const P*>(grad_output),
                                            static_cast<const P*>(gate), static_cast<const P*>(up),
                                            static_cast<P*>(grad_gate), static_cast<P*>(grad_up)});
    });
  }

  static Failure cross_entropy(Launch launch, int64_t rows, int64_t width, void* logits,
                               const int64_t* targets, float scale, float* losses) {
    return with_pack(launch.bf16, width, [&](auto pack) {
      using P = decltype(pack);
      const int64_t packs = width / P::kLanes;
      return Runner::rows(
          launch, rows,
          CrossEntropy<P>{team_for(packs), packs, static_cast<P*>(logits), targets, scale, losses});
    });
  }

  static Failure rms_norm(Launch launch, Norm norm, const void* input, const void* residual,
                          float eps, void* sum, void* output) {
    return with_packs(launch, norm, [&](auto pack, auto weight) {
      using P = decltype(pack);
      using W = decltype(weight);
      const int64_t packs = norm.width / P::kLanes;
      return Runner::rows(
          launch, norm.rows,
          NormForward<P, W>{team_for(packs), packs, static_cast<const P*>(input),
                            static_cast<const P*>(residual), static_cast<const W*>(norm.weight),
                            eps, static_cast<P*>(sum), static_cast<P*>(output), norm.inverse_rms});
    });
  }

  static Failure rms_norm_backward(Launch launch, Norm norm, const void* grad_output,
                                   const void* grad_sum, const void* sum, void* result,
                                   int64_t parts, float* grad_weight) {
    return with_packs(launch, norm, [&](auto pack, auto weight) {
      using P = decltype(pack);
      using W = decltype(weight);
      const int64_t packs = norm.width / P::kLanes;
      const auto* const grads = static_cast<const P*>(grad_output);
      const auto* const sums = static_cast<const P*>(sum);
      const Failure failed = Runner::rows(
          launch, norm.rows,
          NormBackward<P, W>{team_for(packs), packs, grads, static_cast<const P*>(grad_sum), sums,
                             static_cast<const W*>(norm.weight), norm.inverse_rms,
                             static_cast<P*>(result)});
      return failed != nullptr
                 ? failed
                 : Runner::each(
                       launch, parts * packs,
                       NormWeightParts<P>{norm.rows, packs, parts, grads, sums, norm.inverse_rms,
                                          reinterpret_cast<Pack<float, P::kLanes>*>(grad_weight)});
    });
  }

  static Failure adamw(Launch launch, AdamWStep step, int64_t count, void* weight,
                       const void* gradient, void* mean, void* variance) {
    const auto update = [&](auto pack) {
      using P = decltype(pack);
      return Runner::each(launch, count / P::kLanes,
                          AdamW<P>{step, static_cast<P*>(weight), static_cast<const P*>(gradient),
                                   static_cast<P*>(mean), static_cast<P*>(variance)});
    };
    return count % 4 == 0 ? update(Pack<float, 4>{}) : update(Pack<float, 1>{});
  }

  static constexpr Routines kRoutines{Runner::check,     rotate,        swiglu,
                                      swiglu_backward,   cross_entropy, rms_norm,
                                      rms_norm_backward, adamw};
};

}  // namespace plait::kernels::cuda
