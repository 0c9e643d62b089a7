#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/util/SmallVector.h>

#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "comm/task.h"

namespace plait::backend {

/// What one of torch's calls asks of the communicator: its tasks, the memory that they use, and the
/// copies that bring strided or scattered tensors into that memory and back. Destroying it may take
/// the GIL; making the copies does not.
class Plan {
 public:
  struct Buffers {
    const void* input = nullptr;
    void* output = nullptr;
  };
  /// Whether the task can work in place, as comm::Task defines it.
  enum class Aliasing : uint8_t { kInPlace, kApart };

  Plan(int rank, int ranks) : rank_(rank), ranks_(ranks) {}

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }

  /// Finds memory in which the values of `inputs` lie end to end, and likewise for `outputs`. It is
  /// the tensors' own wherever that will do. The tensors must be dense, and all on one device.
  Buffers stage(std::string_view operation, at::TensorList inputs, at::TensorList outputs,
                Aliasing aliasing = Aliasing::kInPlace);
  void add(comm::Task task) {
    task.on_device = accelerator().has_value();
    tasks_.push_back(std::move(task));
  }

  /// Where the tensors are, unless on the CPU.
  std::optional<c10::Device> accelerator() const {
    return device_ && !device_->is_cpu() ? device_ : std::nullopt;
  }
  /// With an accelerator: the tasks and copies must wait for what its current stream has now.
  void follow_stream();
  bool is_ready() const { return !ready_ || ready_->query(); }

  std::span<comm::Task> tasks() { return {tasks_.data(), tasks_.size()}; }
  bool packs() const { return !packing_.empty(); }
  /// To be called just before the tasks, and just after. The copies are done on return.
  void pack() const;
  void unpack() const;

 private:
  using Copies = std::vector<std::function<void()>>;
  enum class Direction : uint8_t { kPack, kUnpack };

  void make_copies(const Copies& copies) const;
  std::byte* allocate(size_t bytes);
  void add_copies(Direction direction, at::TensorList tensors, std::byte* buffer);

  int rank_;
  int ranks_;
  c10::SmallVector<comm::Task, 1> tasks_;
  // Not the tensors, which may be given other memory while the tasks run.
  c10::SmallVector<c10::Storage, 2> storages_;
  std::optional<c10::Device> device_;
  std::optional<c10::Event> ready_;
  Copies packing_;
  Copies unpacking_;
};

}  // namespace plait::backend
