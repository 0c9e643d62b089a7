#include "comm/measure/workload.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "base/arithmetic.h"
#include "base/error.h"
#include "comm/measure/pattern.h"

namespace plait::comm {
namespace {

constexpr size_t kPage = 4096;

// On the root, where there is one.
bool input_has_parts(Collective collective) { return parts_of({collective}, 0, 2).input > 1; }
bool output_has_parts(Collective collective) { return parts_of({collective}, 0, 2).output > 1; }

size_t count_parts(Collective collective, int ranks) {
  return input_has_parts(collective) || output_has_parts(collective) ? ranks : 1;
}

std::shared_ptr<void> zeroed_pages(size_t bytes) {
  const size_t rounded = round_up(bytes + 1, kPage);
  std::shared_ptr<void> memory(std::aligned_alloc(kPage, rounded), std::free);
  require(memory != nullptr, "bench", "Cannot allocate ", bytes, " bytes. Use smaller sizes.");
  std::memset(memory.get(), 0, rounded);
  return memory;
}

}  // namespace

Call call_of_size(Collective collective, DataType type, Reduction reduction, size_t bytes,
                  int ranks) {
  if (collective == Collective::kBarrier) {
    return {};
  }
  return {.collective = collective,
          .type = type,
          .reduction = reduces(collective) ? reduction : Reduction::kSum,
          .count = std::max<size_t>(1, bytes / size_of(type) / count_parts(collective, ranks))};
}

size_t size_of(const Call& call, int ranks) {
  return call.bytes() * count_parts(call.collective, ranks);
}

double bus_factor(Collective collective, int ranks) {
  const double others = (ranks - 1.0) / ranks;
  if (collective == Collective::kAllReduce) {
    return 2 * others;
  }
  return input_has_parts(collective) || output_has_parts(collective) ? others : 1;
}

Buffers Buffers::ordinary(size_t bytes) { return {zeroed_pages(bytes), zeroed_pages(bytes)}; }

Buffers Buffers::of(const Communicator& communicator, size_t bytes) {
  Buffers buffers = ordinary(bytes);
  buffers.is_gentle = communicator.has_libraries();
  if (const auto device = communicator.device()) {
    buffers.twins = {device->allocate(bytes), device->allocate(bytes)};
    buffers.staging = std::make_shared<Staging>(device, communicator.timeout());
  }
  return buffers;
}

Workload::Workload(const Call& call, int rank, int ranks, const Buffers& buffers, bool in_place)
    : buffers_(buffers),
      output_buffer_(in_place ? 0 : 1),
      call_(call),
      rank_(rank),
      ranks_(ranks),
      input_count_(call.count * (input_has_parts(call.collective) ? ranks : 1)),
      output_count_(call.count * (output_has_parts(call.collective) ? ranks : 1)),
      input_(static_cast<std::byte*>(buffers.first.get())),
      output_(in_place ? input_ : static_cast<std::byte*>(buffers.second.get())) {
  if (in_place && input_count_ != output_count_) {
    (input_count_ < output_count_ ? input_ : output_) += rank * call.bytes();
  }
  if (is_point_to_point(call.collective)) {
    tasks_ = {Task::send(input_, call.count, call.type, (rank + 1) % ranks),
              Task::receive(output_, call.count, call.type, (rank + ranks - 1) % ranks)};
  } else if (call.collective == Collective::kAllToAllV) {
    tasks_ = {Task::all_to_allv(input_, parts(rank), output_, parts(rank), call.type)};
  } else {
    const double factor = call.reduction == Reduction::kScaledSum ? Pattern::factor(rank) : 1;
    tasks_ = {{.call = call, .input = input_, .output = output_, .factor = factor}};
  }
  for (Task& task : tasks_) {
    if (buffers.staging) {
      task.input = task.input != nullptr ? twin_of(input_, 0) : nullptr;
      task.output = task.output != nullptr ? twin_of(output_, output_buffer_) : nullptr;
      task.on_device = true;
    }
  }
}

std::byte* Workload::twin_of(const std::byte* host, int buffer) const {
  const void* const start = (buffer == 0 ? buffers_.first : buffers_.second).get();
  return buffers_.twins[buffer].get() + (host - static_cast<const std::byte*>(start));
}

void Workload::mirror(std::byte* host, int buffer, size_t count, bool uploads) const {
  if (Staging* const staging = buffers_.staging.get()) {
    std::byte* const twin = twin_of(host, buffer);
    staging->copy({.data = uploads ? host : twin, .on_device = !uploads},
                  {.data = uploads ? twin : host, .on_device = uploads},
                  count * size_of(call_.type));
    staging->finish();
  }
}

std::vector<Portion> Workload::parts(int rank) const {
  // Uneven parts are as 1 to 2 to 3 and so on, dealt so that two ranks send each other as much.
  const auto cut = [&](size_t k) { return call_.count * k * (k + 1) / (ranks_ + 1); };
  std::vector<Portion> parts(ranks_);
  size_t offset = 0;
  for (int peer = 0; peer < ranks_; ++peer) {
    const size_t k = (rank + peer) % ranks_;
    parts[peer] = {offset,
                   call_.collective == Collective::kAllToAllV ? cut(k + 1) - cut(k) : call_.count};
    offset += parts[peer].count;
  }
  return parts;
}

void Workload::reset() const {
  std::memset(output_, 0xa5, output_count_ * size_of(call_.type));
  Pattern::input(call_, rank_, ranks_, input_count_, buffers_.is_gentle)
      .write(input_, input_count_);
  mirror(output_, output_buffer_, output_count_, true);
  mirror(input_, 0, input_count_, true);
}

size_t Workload::count_wrong() const {
  const Collective collective = call_.collective;
  if (parts_of(tasks_.back().call, rank_, ranks_).output == 0) {
    return 0;
  }
  mirror(output_, output_buffer_, output_count_, false);
  const auto wrong_from = [&](int source, Portion part) {
    const Pattern expected = reduces(collective)
                                 ? Pattern::result(call_, ranks_, input_count_, buffers_.is_gentle)
                                 : Pattern::input(call_, source, ranks_, input_count_);
    const size_t first = input_has_parts(collective) ? parts(source)[rank_].offset : 0;
    return expected.count_wrong(output_ + part.offset * size_of(call_.type), first, part.count);
  };
  if (!output_has_parts(collective)) {
    const int source = is_point_to_point(collective) ? tasks_.back().call.root : call_.root;
    return wrong_from(source, {0, call_.count});
  }
  size_t wrong = 0;
  for (int source = 0; const Portion& part : parts(rank_)) {
    wrong += wrong_from(source++, part);
  }
  return wrong;
}

}  // namespace plait::comm
