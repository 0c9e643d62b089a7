// What the fused operators share in checking and shaping their arguments.
#pragma once

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/custom_function.h>

#include "base/error.h"
#include "memory/operation.h"
#include "memory/storage.h"

namespace plait::kernels {

using memory::Cost;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// The primitives take raw pointers, so this is all that stands between a mistake and a crash.
inline void check_operands(const char* operation, at::TensorList operands) {
  const at::Tensor& first = operands.front();
  require(first.scalar_type() == at::kFloat || first.scalar_type() == at::kBFloat16, operation,
          "Fused operators take fp32 or bf16, not ", first.scalar_type(), '.');
  for (const at::Tensor& operand : operands) {
    require(operand.scalar_type() == first.scalar_type() && operand.device() == first.device(),
            operation, "One operand is ", first.scalar_type(), " on ", first.device(),
            " and another ", operand.scalar_type(), " on ", operand.device(), '.');
    require(operand.dim() > 0 && operand.numel() > 0, operation, "An operand has the shape ",
            operand.sizes(), ", with nothing to compute.");
  }
}

/// For operators that also take fp16, and no tokens.
inline void check_narrow_operands(const char* operation, at::TensorList operands) {
  for (const at::Tensor& operand : operands) {
    const at::ScalarType type = operand.scalar_type();
    require(type == at::kFloat || type == at::kBFloat16 || type == at::kHalf, operation,
            "It takes fp32, bf16 or fp16, not ", type, '.');
    require(memory::is_plain(operand) && operand.device() == operands.front().device(), operation,
            "Give it plain tensors on one device.");
  }
}

inline void check_shapes(bool fit, const char* operation, const at::Tensor& one,
                         const at::Tensor& other) {
  require(fit, operation, "The shapes ", one.sizes(), " and ", other.sizes(), " do not fit.");
}

/// Dense [tokens, width]; undefined stays undefined.
inline at::Tensor as_rows(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.contiguous().view({-1, tensor.size(-1)}) : tensor;
}

/// Of [..., heads, width].
inline int64_t count_tokens(const at::Tensor& tensor) {
  return c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 2));
}

/// Dense [tokens, heads, width].
inline at::Tensor as_heads(const at::Tensor& tensor) {
  return tensor.contiguous().view({count_tokens(tensor), tensor.size(-2), tensor.size(-1)});
}

/// [documents, heads, length, width], of documents that are all as long.
inline at::Tensor as_batch(const at::Tensor& tokens, int64_t documents) {
  return tokens.unflatten(0, {documents, -1}).transpose(1, 2);
}

/// Reshapes a fresh result without making it a view, which autograd would not let users modify.
inline at::Tensor shaped(const at::Tensor& result, at::IntArrayRef shape) {
  return at::_unsafe_view(result, shape);
}

template <class T>
struct Kept final : torch::CustomClassHolder {
  explicit Kept(T given) : value(std::move(given)) {}
  T value;
};

/// Gives backward one value of any type, which must hold no activation.
template <class T>
void keep(AutogradContext* context, T value) {
  context->saved_data["kept"] =
      c10::IValue::make_capsule(c10::make_intrusive<Kept<T>>(std::move(value)));
}

template <class T>
const T& kept(AutogradContext* context) {
  return static_cast<const Kept<T>&>(*context->saved_data["kept"].toCapsule()).value;
}

}  // namespace plait::kernels
