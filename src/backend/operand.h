// Turns torch's arguments into the communicator's, refusing what it cannot take.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <vector>

#include "comm/communicator.h"

namespace plait::backend {

/// For a new group: torch's current accelerator if PLAIT_DEVICE is set, and else no device.
/// Unasked, a group cannot tell whether it will ever see such tensors, and must not take their
/// memory.
comm::Equipment equipment_of_setting();

/// Opens an accelerator of torch's, with the adaptor that PLAIT_DEVICE names or its type implies.
std::shared_ptr<comm::Device> device_of(c10::Device device);

/// Makes `device` the communicator's if that has none. Throws a UsageError if it has another.
void serve(comm::Communicator& communicator, c10::Device device);

/// A tensor as the communicator counts it. A complex number is two real ones.
struct Elements {
  size_t count;
  comm::DataType type;
};

/// Checks that `tensor` is dense, and on the CPU or an accelerator.
Elements elements_of(std::string_view operation, const at::Tensor& tensor);

/// Gives `task` the reduction and the factor of `op`, after checking that it suits `tensor`.
comm::Task reducing(std::string_view operation, comm::Task task, const c10d::ReduceOp& op,
                    const at::Tensor& tensor);

void check_same_type(std::string_view operation, const at::Tensor& one, const at::Tensor& other);

/// Checks that `whole` has the type of `part` and `parts` times its elements.
void check_multiple(std::string_view operation, const at::Tensor& whole, const at::Tensor& part,
                    int64_t parts);

/// Checks that `list` has one tensor of the type of `like` for each rank. Returns where each would
/// lie if they were laid end to end.
std::vector<comm::Portion> portions_of_list(std::string_view operation, at::TensorList list,
                                            const at::Tensor& like, int ranks);

/// Cuts the first dimension of `tensor` into `rows` for each rank; evenly if `rows` is empty.
std::vector<comm::Portion> portions_of_rows(std::string_view operation, const at::Tensor& tensor,
                                            at::IntArrayRef rows, int ranks);

}  // namespace plait::backend
