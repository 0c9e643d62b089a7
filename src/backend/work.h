#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <memory>
#include <optional>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "backend/operation.h"

namespace plait::backend {

/// torch's handle on one call. It holds no tensor once it has been waited for, unless its future
/// was taken, so a handle that is kept around pins no memory.
class Work final : public c10d::Work {
 public:
  /// Begins the profiler's event, which shows the shapes of `inputs`.
  Work(int rank, c10d::OpType type, uint64_t sequence_number, at::TensorList inputs,
       std::vector<at::Tensor> outputs);

  /// One of these two is called, before the handle is given out: the call has succeeded, or it is
  /// `plan` and goes with `operation`.
  void succeed() { finish(); }
  void join(std::shared_ptr<Operation> operation, Plan plan, std::optional<comm::Duration> timeout);

  /// Rethrows the call's failure as it was. With a timeout, throws Timeout and the call goes on.
  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override;
  bool isCompleted() override;
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  uint64_t getSequencenumber() const override { return sequence_number_; }
  std::vector<at::Tensor> result() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  void settle_future();

  const uint64_t sequence_number_;
  std::shared_ptr<Operation> operation_;  // Null if the call succeeded at once.
  size_t first_task_ = 0;
  std::optional<c10::Device> accelerator_;  // Of the outputs.
  c10::SmallVector<WeakTensor, 1> outputs_;
  // Under the mutex.
  std::vector<at::Tensor> held_outputs_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;  // Made on demand.
  bool settling_ = false;
};

}  // namespace plait::backend
