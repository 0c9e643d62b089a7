#include "executor/products.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <c10/core/InferenceMode.h>

#include "executor/buffers.h"
#include "kernels/operators.h"
#include "kernels/primitives.h"
#include "memory/storage.h"

namespace plait::executor {
namespace {

/// Multiplications from which one product is worth sharing among threads.
constexpr int64_t kLargeProduct = int64_t{1} << 24;
/// And below which BLAS, with one call for a whole batch, is faster. It has no bf16.
constexpr int64_t kSmallProduct = int64_t{1} << 19;

bool is_factor(const at::Tensor& tensor) {
  return tensor.is_cpu() && kernels::can_fuse(tensor) && memory::is_plain(tensor);
}

bool can_multiply(const at::Tensor& a, const at::Tensor& b, int64_t rank) {
  return is_factor(a) && is_factor(b) && a.scalar_type() == b.scalar_type() && a.dim() == rank &&
         b.dim() == rank && a.size(-1) == b.size(-2) && (rank == 2 || a.size(0) == b.size(0));
}

/// ATen multiplies a matrix and a vector without packing the matrix; in bf16, only along rows.
bool suits_gemm(const at::Tensor& a, const at::Tensor& b) {
  return can_multiply(a, b, 2) &&
         ((a.size(0) > 1 && b.size(1) > 1) ||
          (a.scalar_type() != at::kFloat && (a.stride(1) != 1 || b.stride(0) != 1)));
}

at::Tensor dense_matrix(const at::Tensor& matrix) {
  if (matrix.is_non_overlapping_and_dense()) {
    return matrix;
  }
  const bool is_transposed = matrix.stride(0) == 1;
  const at::Tensor rows = is_transposed ? matrix.t() : matrix;
  const at::Tensor copy = new_buffer(rows.sizes(), rows).copy_(rows);
  return is_transposed ? copy.t() : copy;
}

at::Tensor matrix_at(const at::Tensor& batch, int64_t index) {
  return view_of(batch, batch.sizes().slice(1), batch.strides().slice(1), batch.scalar_type(),
                 index * batch.stride(0) * batch.element_size());
}

}  // namespace

at::Tensor fastest_mm(const at::Tensor& a, const at::Tensor& b) {
  if (!suits_gemm(a, b)) {
    return at::mm(a, b);
  }
  at::Tensor c = new_buffer({a.size(0), b.size(1)}, a);
  kernels::primitives_for(a).multiply(dense_matrix(a), dense_matrix(b), c, /*accumulate=*/false);
  return c;
}

at::Tensor fastest_addmm(const at::Tensor& base, const at::Tensor& a, const at::Tensor& b,
                         const at::Scalar& beta, const at::Scalar& alpha) {
  if (!suits_gemm(a, b) || base.dtype() != a.dtype() || !beta.equal(1) || !alpha.equal(1)) {
    return at::addmm(base, a, b, beta, alpha);
  }
  at::Tensor c = new_buffer({a.size(0), b.size(1)}, a).copy_(base);
  kernels::primitives_for(a).multiply(dense_matrix(a), dense_matrix(b), c, /*accumulate=*/true);
  return c;
}

at::Tensor fastest_bmm(const at::Tensor& a, const at::Tensor& b) {
  if (!can_multiply(a, b, 3)) {
    return at::bmm(a, b);
  }
  const int64_t count = a.size(0);
  const int64_t each = a.size(1) * a.size(2) * b.size(2);
  at::Tensor c = new_buffer({count, a.size(1), b.size(2)}, a);
  if (each < kSmallProduct && a.scalar_type() == at::kFloat) {
    return at::bmm_out(c, a, b);
  }
  const kernels::Primitives& primitives = kernels::primitives_for(a);
  if (each >= kLargeProduct || count == 1) {
    for (int64_t index = 0; index < count; ++index) {
      primitives.multiply(dense_matrix(matrix_at(a, index)), dense_matrix(matrix_at(b, index)),
                          matrix_at(c, index), /*accumulate=*/false);
    }
    return c;
  }
  at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    const c10::InferenceMode without_autograd;  // The pool's threads have modes of their own.
    for (int64_t index = begin; index < end; ++index) {
      primitives.multiply_any_shape(dense_matrix(matrix_at(a, index)),
                                    dense_matrix(matrix_at(b, index)), matrix_at(c, index),
                                    /*accumulate=*/false);
    }
  });
  return c;
}

}  // namespace plait::executor
