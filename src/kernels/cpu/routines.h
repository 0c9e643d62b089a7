// The tuned CPU code, on raw memory and one thread. routines.cpp is compiled once for each
// instruction set, and each build fills one Routines table. Nothing here includes torch.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/adamw_step.h"
#include "kernels/gating.h"
#include "layout/pieces.h"

namespace plait::kernels::cpu {

/// How numbers are stored. Arithmetic and sums are fp32 for both.
enum class Format : uint8_t { kFloat32, kBFloat16 };

/// One of the strides is 1.
struct Matrix {
  void* data;
  Format format;
  int64_t row_stride;
  int64_t column_stride;
};

/// c = a·b, or c += a·b. a is m×k, b is k×n, and they share a format. c's rows are dense. k > 0.
struct Product {
  int64_t m, n, k;
  Matrix a, b, c;
  bool accumulate;
};

/// Attention of `heads` neighbouring query heads that share a key head. Arrays are dense [tokens,
/// all heads, width], and pointers address the task's first token and head.
struct AttentionTask {
  Format format;
  int64_t queries, keys, heads;
  int64_t width, value_width;
  int64_t all_heads, all_key_heads;
  float scale;
  /// Query i sees the keys [firsts[i], ends[i]), of which the task's first is `first_key`. Neither
  /// array ever falls.
  const int64_t *firsts, *ends;
  int64_t first_key;
  const void *query, *key, *value;
  void* output;
  float* log_sums;  // Log of each softmax's denominator.
};

struct AttentionGradients {
  const void* output;
  void *query, *key, *value;
  int64_t slots;  // In place of the key heads.
};

/// Attention of the queries [first, first + count) to keys of their choice. All heads share the
/// keys, whose first `value_width` features are the values. Arrays are whole and dense.
struct SparseTask {
  Format format;
  int64_t first, count;
  int64_t heads, width, value_width, choices;
  float scale;
  const int32_t* chosen;  // [queries, choices]: at least one key each, and then perhaps -1.
  const void *query, *keys;
  void* output;
  float* log_sums;
};

using layout::kDeltaSpan;
/// Under the root that normalises its queries and keys.
inline constexpr float kDeltaEps = 1e-6F;

/// The delta rule of one value head over one document. Pointers address that head and the first
/// token, in dense arrays [tokens, heads, ...]. States are [key_width, value_width].
struct DeltaTask {
  Format format;
  int64_t length, heads, key_width, value_width;
  int64_t decay_width;  // 1 or key_width
  int64_t key_stride;   // Of queries and keys, which may have fewer heads.
  const void *query, *key, *value;
  const float *decay, *beta;  // The decay is a logarithm.
  const float* state;         // Null for zeros.
  float* checkpoints;         // [spans after the first, heads, ...], or null.
};

/// Those of the query and key have all `heads`. Either state's may be null.
struct DeltaGradients {
  const void* output;
  const float* last_state;
  void *query, *key, *value;
  float *decay, *beta, *state;
};

/// Of `width` neighbouring features. The rows of all arrays lie `stride` apart.
struct ConvolutionTask {
  Format format;
  int64_t tokens, width, stride, taps;
  int64_t halo;          // Rows of the input before the first token.
  const int64_t* reach;  // How many tokens each has before it in its document.
  const void* input;
  const float* weights;  // A row for each tap. The last is for the token itself.
};

/// Dense rows, all arrays in one format.
struct Rows {
  Format format;
  int64_t count, width;
};

/// One number for each row.
struct Column {
  float* data;
  int64_t stride;
};

/// Workspaces are aligned to 64 bytes and counted in floats.
struct Routines {
  const char* name;

  int64_t (*product_workspace)(const Product&);
  void (*multiply)(const Product&, float* workspace);

  int64_t (*attention_workspace)(const AttentionTask&);
  void (*attend)(const AttentionTask&, float* workspace);
  void (*attend_backward)(const AttentionTask&, const AttentionGradients&, float* workspace);

  int64_t (*sparse_workspace)(const SparseTask&);
  /// `shares`, if not null, gets each chosen key's weight summed over the heads.
  void (*attend_sparsely)(const SparseTask&, float* shares, float* workspace);
  /// Adds to `grad_keys`.
  void (*attend_sparsely_backward)(const SparseTask&, const void* grad_output, void* grad_query,
                                   float* grad_keys, float* workspace);

  int64_t (*delta_workspace)(const DeltaTask&);
  /// Either result may be null.
  void (*delta_rule)(const DeltaTask&, void* output, float* last_state, float* workspace);
  void (*delta_rule_backward)(const DeltaTask&, const DeltaGradients&, float* workspace);

  void (*convolve)(ConvolutionTask, void* output);
  /// Adds to both gradients.
  void (*convolve_backward)(ConvolutionTask, const void* grad_output, float* grad_input,
                            float* grad_weights);

  /// With a `residual`, writes sum = input + residual and normalises that. Otherwise both are null.
  void (*rms_norm)(Rows, const void* input, const void* residual, const float* weight, float eps,
                   void* sum, void* output, float* inverse_rms);
  /// `grad_sum` may be null. Adds to `grad_weight`.
  void (*rms_norm_backward)(Rows, const void* grad_output, const void* grad_sum, const void* sum,
                            const float* weight, const float* inverse_rms, void* grad_input,
                            float* grad_weight);

  /// Each row holds `heads` vectors of `width`, turned by `direction` (1 or -1) times the angles in
  /// the first half of the same row of `cos` and `sin`.
  void (*rotate)(Rows, int64_t heads, const void* input, const void* cos, const void* sin,
                 float direction, void* output);

  void (*gated)(Format, Gating, int64_t count, const void* gate, const void* up, void* output);
  void (*gated_backward)(Format, Gating, int64_t count, const void* grad_output, const void* gate,
                         const void* up, void* grad_gate, void* grad_up);

  /// Each row of `output` is the sum of the rows of `source` that its `terms` of `places` name.
  void (*sum_rows)(Rows, const void* source, int64_t stride, const int64_t* places, int64_t terms,
                   void* output);
  /// A row of `halves` is a gate and an up of the rows' width. Gives their result times its scale.
  void (*gate)(Rows, Gating, const void* halves, Column scales, void* output);
  /// Also replaces the output's gradient by the output.
  void (*gate_backward)(Rows, Gating, const void* halves, Column scales, void* gradient_then_output,
                        void* grad_halves, Column grad_scales);

  /// Writes each row's loss and overwrites its logits with `scale` times their gradient.
  void (*cross_entropy)(Rows, void* logits, const int64_t* targets, float scale, float* losses);

  double (*sum_of_squares)(int64_t count, const float* values);
  void (*adamw)(const AdamWStep&, int64_t count, float* weight, const float* gradient, float* mean,
                float* variance);
};

/// The tables that this processor can run, fastest first.
std::vector<const Routines*> supported_routines();

/// The fastest table, or the one that PLAIT_CPU names.
const Routines& routines();

}  // namespace plait::kernels::cpu
