// What the tests of every library adaptor share.
#pragma once

#include <bit>
#include <cstring>
#include <random>
#include <vector>

#include "comm/conformance/collectives.h"
#include "comm/equipped.h"
#include "comm/reduce.h"
#include "comm/vendor/library.h"

namespace plait::comm {

/// Runs an all-reduce in place, on the device if there is one.
inline void all_reduce_bytes(Communicator& communicator, std::vector<std::byte>& data,
                             DataType type, Reduction reduction) {
  Task task =
      Task::all_reduce(data.data(), data.data(), data.size() / size_of(type), type, reduction);
  const auto device = communicator.device();
  if (!device) {
    communicator.run(task);
    return;
  }
  const auto memory = device->allocate(data.size());
  const auto pinned = device->allocate_pinned(data.size());
  const auto stream = device->create_stream();
  const auto copy = [&](void* to, const void* from, plait_direction_t direction) {
    const auto event = device->create_event();
    device->call(device->table().copy, stream.get(), to, from, data.size(), direction);
    device->record(event, stream.get());
    device->wait(event, kPatience);
  };
  std::ranges::copy(data, pinned.get());
  copy(memory.get(), pinned.get(), PLAIT_TO_DEVICE);
  task.input = task.output = memory.get();
  task.on_device = true;
  communicator.run(task);
  copy(pinned.get(), memory.get(), PLAIT_TO_HOST);
  std::copy_n(pinned.get(), data.size(), data.data());
}

inline void sum_zeros(Communicator& communicator) {
  std::vector<std::byte> data(4096);
  all_reduce_bytes(communicator, data, DataType::kFloat32, Reduction::kSum);
}

/// Values on which libraries go wrong: integers that overflow or have their top bit set, a NaN on
/// each rank in turn, and doubles that no float holds. Their order does not change the result.
inline std::vector<std::byte> awkward_values(DataType type, int rank, size_t count) {
  std::vector<std::byte> data(count * size_of(type));
  std::mt19937_64 random(rank + 1);
  for (size_t index = 0; index < count; ++index) {
    uint64_t bits = random();
    if (type == DataType::kFloat64 && index % 8 != static_cast<size_t>(rank)) {
      bits = std::bit_cast<uint64_t>(static_cast<double>(bits >> 24));
    } else if (is_floating(type)) {
      bits = index % 8 == static_cast<size_t>(rank) ? ~uint64_t{0} : bits & 0x3fff;
    }
    bits &= type == DataType::kBool ? 1 : ~uint64_t{0};
    std::memcpy(&data[index * size_of(type)], &bits, size_of(type));
  }
  return data;
}

/// Compares with Plait's own kernels, bit for bit.
inline void expect_exact(Communicator& communicator) {
  constexpr size_t kCount = 200;
  for (int index = 0; index < kDataTypes * kReductions; ++index) {
    const auto type = static_cast<DataType>(index / kReductions);
    const auto reduction = static_cast<Reduction>(index % kReductions);
    const auto reduce = reducer_for(type, reduction).reduce;
    const bool never_rounds = !is_floating(type) || reduction == Reduction::kMax ||
                              reduction == Reduction::kMin ||
                              (type == DataType::kFloat64 && reduction == Reduction::kSum);
    if (reduce == nullptr || !never_rounds || reduction == Reduction::kScaledSum) {
      continue;
    }
    std::vector<std::vector<std::byte>> inputs(communicator.ranks());
    std::vector<Source> sources;
    for (int rank = 0; auto& input : inputs) {
      input = awkward_values(type, rank++, kCount);
      sources.push_back({input.data()});
    }
    std::vector<std::byte> expected(inputs[0].size());
    const Target target = {expected.data()};
    reduce({sources, {&target, 1}, kCount, 1, communicator.ranks()});
    std::vector<std::byte>& own = inputs[communicator.rank()];
    all_reduce_bytes(communicator, own, type, reduction);
    EXPECT_TRUE(own == expected) << name_of(reduction) << " of " << name_of(type);
  }
}

inline void expect_conformance(Communicator& communicator) {
  conform(communicator);
  expect_exact(communicator);
  EXPECT_GT(communicator.library_calls(), 0U);
}

}  // namespace plait::comm
