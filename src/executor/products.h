// ATen's matrix products, by whichever library is fastest on this CPU and into reused memory.
#pragma once

#include <ATen/core/Tensor.h>

namespace plait::executor {

at::Tensor fastest_mm(const at::Tensor& a, const at::Tensor& b);
at::Tensor fastest_addmm(const at::Tensor& base, const at::Tensor& a, const at::Tensor& b,
                         const at::Scalar& beta, const at::Scalar& alpha);
at::Tensor fastest_bmm(const at::Tensor& a, const at::Tensor& b);

}  // namespace plait::executor
