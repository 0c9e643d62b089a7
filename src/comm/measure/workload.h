#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "comm/communicator.h"
#include "comm/device/staging.h"

namespace plait::comm {

inline constexpr size_t kLargestSize = size_t{1} << 40;

/// The call, rooted at rank 0, whose larger buffer has at most `bytes`, or else one element a part.
Call call_of_size(Collective collective, DataType type, Reduction reduction, size_t bytes,
                  int ranks);
/// The bytes of a call's larger buffer, which nccl-tests calls its size.
size_t size_of(const Call& call, int ranks);
/// Bus bandwidth over algorithm bandwidth, as nccl-tests has it.
double bus_factor(Collective collective, int ranks);

/// Two buffers, for one workload after another.
struct Buffers {
  std::shared_ptr<void> first;
  std::shared_ptr<void> second;
  /// With a device, calls work on these twins there.
  std::array<Device::Memory, 2> twins = {};
  std::shared_ptr<Staging> staging = {};
  bool is_gentle = false;  ///< As in Pattern.

  /// Zeroed pages of this process alone, as malloc would give for so many `bytes` each.
  static Buffers ordinary(size_t bytes);
  /// The same, and on the communicator's device if it has one.
  static Buffers of(const Communicator& communicator, size_t bytes);
};

/// One rank's side of a call on known values. A send or a receive stands for a group of both, which
/// passes each rank's buffer to the next rank. An all_to_allv has uneven parts, of `count` elements
/// on average.
class Workload {
 public:
  static bool can_be_in_place(Collective collective) {
    return collective != Collective::kBarrier && !is_point_to_point(collective);
  }

  /// Each of `buffers` holds the call's size, and outlives this.
  Workload(const Call& call, int rank, int ranks, const Buffers& buffers, bool in_place);

  const std::vector<Task>& tasks() const { return tasks_; }

  /// Writes the input, and spoils the rest of the output.
  void reset() const;
  /// The wrong elements in this rank's output, after a `reset` and one run of the tasks.
  size_t count_wrong() const;

 private:
  /// The parts of `rank`'s buffers, for the collectives that have some.
  std::vector<Portion> parts(int rank) const;
  std::byte* twin_of(const std::byte* host, int buffer) const;
  /// Between a buffer that this rank has, with `count` elements, and its twin.
  void mirror(std::byte* host, int buffer, size_t count, bool uploads) const;

  const Buffers& buffers_;
  int output_buffer_;
  Call call_;
  int rank_;
  int ranks_;
  size_t input_count_;
  size_t output_count_;
  std::byte* input_;
  std::byte* output_;
  std::vector<Task> tasks_;
};

}  // namespace plait::comm
