#include "backend/operand.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/settings.h"

namespace plait::backend {
namespace {

comm::DataType data_type_of(at::ScalarType type) {
  switch (c10::toRealValueType(type)) {
    case at::kChar:
      return comm::DataType::kInt8;
    case at::kByte:
      return comm::DataType::kUInt8;
    case at::kShort:
      return comm::DataType::kInt16;
    case at::kInt:
      return comm::DataType::kInt32;
    case at::kUInt32:
      return comm::DataType::kUInt32;
    case at::kLong:
      return comm::DataType::kInt64;
    case at::kUInt64:
      return comm::DataType::kUInt64;
    case at::kHalf:
      return comm::DataType::kFloat16;
    case at::kBFloat16:
      return comm::DataType::kBFloat16;
    case at::kFloat:
      return comm::DataType::kFloat32;
    case at::kDouble:
      return comm::DataType::kFloat64;
    case at::kBool:
      return comm::DataType::kBool;
    case at::kUInt16:
      return comm::DataType::kUInt16;
    case at::kFloat8_e4m3fn:
      return comm::DataType::kFloat8E4M3Fn;
    case at::kFloat8_e5m2:
      return comm::DataType::kFloat8E5M2;
    case at::kFloat8_e4m3fnuz:
      return comm::DataType::kFloat8E4M3Fnuz;
    case at::kFloat8_e5m2fnuz:
      return comm::DataType::kFloat8E5M2Fnuz;
    case at::kFloat8_e8m0fnu:
      return comm::DataType::kFloat8E8M0Fnu;
    case at::kFloat4_e2m1fn_x2:
      return comm::DataType::kFloat4E2M1FnPair;
    default:
      return comm::DataType::kOpaque;
  }
}

comm::Reduction reduction_of(std::string_view operation, const c10d::ReduceOp& op) {
  switch (op.op_) {
    case c10d::ReduceOp::SUM:
      return comm::Reduction::kSum;
    case c10d::ReduceOp::AVG:
      return comm::Reduction::kAverage;
    case c10d::ReduceOp::PRODUCT:
      return comm::Reduction::kProduct;
    case c10d::ReduceOp::MIN:
      return comm::Reduction::kMin;
    case c10d::ReduceOp::MAX:
      return comm::Reduction::kMax;
    case c10d::ReduceOp::BAND:
      return comm::Reduction::kAnd;
    case c10d::ReduceOp::BOR:
      return comm::Reduction::kOr;
    case c10d::ReduceOp::BXOR:
      return comm::Reduction::kXor;
    case c10d::ReduceOp::PREMUL_SUM:
      return comm::Reduction::kScaledSum;
    default:
      fail<UsageError>(operation, "Reduction number ", static_cast<int>(op.op_),
                       " is unknown to the plait backend. Use another ReduceOp.");
  }
}

double factor_of(std::string_view operation, const c10d::ReduceOp& op) {
  const auto* given = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  require(given != nullptr, operation, "PREMUL_SUM came without its factor. Give it one.");
  return given->tensor_factor.defined() ? given->tensor_factor.item<double>()
                                        : given->double_factor;
}

constexpr const char* kDeviceSetting = "PLAIT_DEVICE";

std::string adaptor_for(c10::DeviceType type) {
  if (const auto named = text_setting(kDeviceSetting); named && *named != "auto") {
    return *named;
  }
  static const std::map<std::string, std::string> adaptors = {
      {"cuda", at::globalContext().hasROCM() ? "hip" : "cuda"},
      {"npu", "ascend"},
      {"mlu", "cnrt"},
      {"musa", "musa"},
      {"gcu", "tops"}};
  const std::string name = c10::DeviceTypeName(type, /*lower_case=*/true);
  require(adaptors.contains(name), "device", "The plait backend knows no adaptor for ", name,
          " tensors. Set ", kDeviceSetting, " to its name or path.");
  return adaptors.at(name);
}

}  // namespace

comm::Equipment equipment_of_setting() {
  const auto setting = text_setting(kDeviceSetting);
  if (!setting) {
    return {};
  }
  try {
    const auto type = at::accelerator::getAccelerator(/*checked=*/false);
    require(type && at::accelerator::deviceCount() > 0, "device", kDeviceSetting, '=', *setting,
            ", but torch sees no accelerator. Unset it on this host.");
    return {comm::Device::open(adaptor_for(*type), at::accelerator::getDeviceIndex())};
  } catch (const Error&) {
    return {.failure = std::current_exception()};
  }
}

std::shared_ptr<comm::Device> device_of(c10::Device device) {
  return comm::Device::open(adaptor_for(device.type()), device.index());
}

void serve(comm::Communicator& communicator, c10::Device device) {
  if (const auto own = communicator.device(); own && own->index() == device.index()) {
    return;
  }
  communicator.adopt(device_of(device));
  static std::once_flag told;
  std::call_once(told, [&] {
    notify("device", concat("The plait backend stages the tensors of ", device,
                            " through the host. To keep them on the devices of a node, set ",
                            kDeviceSetting, "=auto, and choose the device before making groups."));
  });
}

Elements elements_of(std::string_view operation, const at::Tensor& tensor) {
  require(tensor.is_cpu() || at::accelerator::isAccelerator(tensor.device().type()), operation,
          "The plait backend takes CPU tensors and an accelerator's, but this one is on ",
          tensor.device(), ". Move it to one of those.");
  require(tensor.layout() == at::kStrided, operation,
          "This call takes dense tensors, but this one is ", tensor.layout(),
          ". Call to_dense() first.");
  const auto type = data_type_of(tensor.scalar_type());
  return {.count = tensor.nbytes() / comm::size_of(type), .type = type};
}

comm::Task reducing(std::string_view operation, comm::Task task, const c10d::ReduceOp& op,
                    const at::Tensor& tensor) {
  using enum comm::Reduction;
  require(static_cast<int>(task.call.type) < comm::kDataTypes, operation,
          "The plait backend cannot reduce ", tensor.scalar_type(),
          " tensors. Convert them to float32 first.");
  const auto reduction = task.call.reduction = reduction_of(operation, op);
  require(
      !tensor.is_complex() || reduction == kSum || reduction == kAverage || reduction == kScaledSum,
      operation, "Complex tensors have no ", comm::name_of(reduction),
      ". Use SUM, AVG or PREMUL_SUM.");
  if (reduction == kScaledSum) {
    task.factor = factor_of(operation, op);
  }
  return task;
}

void check_same_type(std::string_view operation, const at::Tensor& one, const at::Tensor& other) {
  require(one.scalar_type() == other.scalar_type(), operation, "Got tensors of ", one.scalar_type(),
          " and of ", other.scalar_type(), ". Give them all one type.");
}

void check_multiple(std::string_view operation, const at::Tensor& whole, const at::Tensor& part,
                    int64_t parts) {
  elements_of(operation, whole);
  require(whole.scalar_type() == part.scalar_type() && whole.numel() == parts * part.numel(),
          operation, "Got a tensor of ", whole.numel(), " x ", whole.scalar_type(), " where ",
          parts, " x ", part.numel(), " x ", part.scalar_type(),
          " is needed. Give it that size and type.");
}

std::vector<comm::Portion> portions_of_list(std::string_view operation, at::TensorList list,
                                            const at::Tensor& like, int ranks) {
  require(std::cmp_equal(list.size(), ranks), operation, "Got a list of ", list.size(),
          " tensors for ", ranks, " ranks. Give one for each rank.");
  std::vector<comm::Portion> portions;
  portions.reserve(ranks);
  size_t offset = 0;
  for (const auto& tensor : list) {
    check_same_type(operation, like, tensor);
    portions.push_back({offset, elements_of(operation, tensor).count});
    offset += portions.back().count;
  }
  return portions;
}

std::vector<comm::Portion> portions_of_rows(std::string_view operation, const at::Tensor& tensor,
                                            at::IntArrayRef rows, int ranks) {
  const size_t count = elements_of(operation, tensor).count;
  const int64_t all_rows = tensor.dim() == 0 ? 1 : tensor.size(0);
  if (rows.empty()) {
    require(all_rows % ranks == 0, operation, ranks, " ranks do not divide ", all_rows,
            " rows. Give split sizes.");
  } else {
    const auto fits = [&](int64_t share) { return 0 <= share && share <= all_rows; };
    require(std::cmp_equal(rows.size(), ranks) && std::ranges::all_of(rows, fits) &&
                std::reduce(rows.begin(), rows.end()) == all_rows,
            operation, "The split sizes ", rows, " do not cut ", all_rows, " rows into ", ranks,
            " parts. Give one size for each rank, so that they add up to the rows.");
  }
  const size_t row = all_rows == 0 ? 0 : count / all_rows;
  std::vector<comm::Portion> portions;
  portions.reserve(ranks);
  size_t offset = 0;
  for (int peer = 0; peer < ranks; ++peer) {
    portions.push_back({offset, row * (rows.empty() ? all_rows / ranks : rows[peer])});
    offset += portions.back().count;
  }
  return portions;
}

}  // namespace plait::backend
