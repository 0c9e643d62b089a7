#include "backend/work.h"

#include <ATen/record_function.h>

#include <utility>

#include "backend/completions.h"
#include "base/error.h"

namespace plait::backend {
namespace {

// Named as Gloo's are, for tools that read traces. Null, which costs nothing, without a profiler.
const char* event_name(c10d::OpType type) {
  using enum c10d::OpType;
  if (!at::hasCallbacks()) {
    return nullptr;
  }
  switch (type) {
    case BROADCAST:
      return "plait:broadcast";
    case ALLREDUCE:
    case ALLREDUCE_COALESCED:
      return "plait:all_reduce";
    case REDUCE:
      return "plait:reduce";
    case ALLGATHER:
    case _ALLGATHER_BASE:
    case ALLGATHER_COALESCED:
      return "plait:all_gather";
    case GATHER:
      return "plait:gather";
    case SCATTER:
      return "plait:scatter";
    case REDUCE_SCATTER:
    case _REDUCE_SCATTER_BASE:
      return "plait:reduce_scatter";
    case ALLTOALL:
    case ALLTOALL_BASE:
      return "plait:all_to_all";
    case SEND:
      return "plait:send";
    case RECV:
      return "plait:recv";
    case RECVANYSOURCE:
      return "plait:recvAnySource";
    case BARRIER:
      return "plait:barrier";
    default:
      return nullptr;
  }
}

}  // namespace

Work::Work(int rank, c10d::OpType type, uint64_t sequence_number, at::TensorList inputs,
           std::vector<at::Tensor> outputs)
    : c10d::Work(rank, type, event_name(type),
                 at::hasCallbacks() ? std::optional(inputs.vec()) : std::nullopt),
      sequence_number_(sequence_number),
      held_outputs_(std::move(outputs)) {
  for (const auto& output : held_outputs_) {
    outputs_.emplace_back(output.getIntrusivePtr());
    accelerator_ = output.is_cpu() ? accelerator_ : output.device();
  }
}

void Work::join(std::shared_ptr<Operation> operation, Plan plan,
                std::optional<comm::Duration> timeout) {
  operation_ = std::move(operation);
  first_task_ =
      operation_->add(std::move(plan), timeout, std::exchange(recordFunctionEndCallback_, nullptr));
}

bool Work::wait(std::chrono::milliseconds timeout) {
  if (operation_) {
    if (!operation_->wait(timeout > kNoTimeout ? std::optional(timeout) : std::nullopt)) {
      fail<Timeout>("wait", "The call is still running after ", comm::in_seconds(timeout),
                    ". Wait without a timeout to learn which rank is late.");
    }
    operation_->release();
  }
  std::vector<at::Tensor> released;  // Outlives the lock: freeing a tensor may take the GIL.
  std::unique_lock lock(mutex_);
  const auto future = future_;
  if (!future) {
    released.swap(held_outputs_);
  }
  lock.unlock();
  if (future) {
    settle_future();
    future->wait();  // Another thread may be settling it.
  }
  if (const auto failure = exception()) {
    std::rethrow_exception(failure);
  }
  return true;
}

bool Work::isCompleted() {
  if (!operation_) {
    return true;
  }
  const bool done = operation_->is_done();
  if (done) {
    operation_->release();
  }
  return done;
}

std::exception_ptr Work::exception() const { return operation_ ? operation_->failure() : nullptr; }

int Work::sourceRank() const {
  require(opType_ == c10d::OpType::RECV || opType_ == c10d::OpType::RECVANYSOURCE, "source_rank",
          "Only a receive has a source. Ask the work that irecv returned.");
  require(operation_->is_done() && isSuccess(), "source_rank",
          "Nothing has been received. Wait for the work first.");
  return operation_->source(first_task_);
}

std::vector<at::Tensor> Work::result() {
  std::vector<at::Tensor> tensors;
  tensors.reserve(outputs_.size());
  for (const auto& output : outputs_) {
    tensors.emplace_back(output.lock());
    require(tensors.back().defined(), "result",
            "The output was freed after wait(). Keep the tensor, or take the future first.");
  }
  return tensors;
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  std::unique_lock lock(mutex_);
  if (future_) {
    return future_;
  }
  // Knowing its device, a future orders what its callbacks launch before what its waiters do.
  auto devices = accelerator_ ? std::vector{*accelerator_} : std::vector<c10::Device>();
  auto future =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(devices));
  future_ = future;
  lock.unlock();
  if (!operation_) {
    settle_future();
    return future;
  }
  if (completions::have_stopped()) {
    operation_->wait();
  }
  operation_->when_done([self = c10::intrusive_ptr<Work>::reclaim_copy(this)] {
    self->operation_->release();
    self->settle_future();
  });
  return future;
}

void Work::settle_future() {
  if (const std::scoped_lock lock(mutex_); std::exchange(settling_, true)) {
    return;
  }
  std::vector<at::Tensor> tensors;
  try {
    if (const auto failure = exception()) {
      std::rethrow_exception(failure);
    }
    tensors = result();
  } catch (...) {
    future_->setError(std::current_exception());
    return;
  }
  future_->markCompleted(c10::IValue(std::move(tensors)));
}

}  // namespace plait::backend
