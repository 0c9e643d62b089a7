#include "comm/task.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include "base/error.h"
#include "comm/reduce.h"

namespace plait::comm {
namespace {

// Beyond any address space, and far from overflow when multiplied by ranks and an element's size.
constexpr size_t kMostElements = size_t{1} << 47;

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Call& call, const Parts&... parts) {
  fail<UsageError>(name_of(call.collective), parts...);
}

struct Span {
  uintptr_t start;
  size_t bytes;

  Span(const void* buffer, size_t offset, size_t bytes)
      : start(reinterpret_cast<uintptr_t>(buffer) + offset), bytes(bytes) {}

  bool overlaps(const Span& other) const {
    return bytes > 0 && other.bytes > 0 && start < other.start + other.bytes &&
           other.start < start + bytes;
  }
};

void check_reduction(const Task& task) {
  const Call& call = task.call;
  if (static_cast<int>(call.type) >= kDataTypes ||
      reducer_for(call.type, call.reduction).reduce == nullptr) {
    refuse(call, "There is no \"", name_of(call.reduction), "\" of ", name_of(call.type),
           " values. Convert them to ", is_floating(call.type) ? "integers" : "numbers", " first.");
  }
  const bool is_whole = task.factor == std::trunc(task.factor) && std::abs(task.factor) <= 0x1p53;
  if (call.reduction == Reduction::kScaledSum && !is_floating(call.type) && !is_whole) {
    refuse(call, "The factor is ", task.factor, ", but the values are ", name_of(call.type),
           ". Use a whole factor, or convert them to a floating-point type.");
  }
}

inline void check_buffer(const Call& call, const char* name, const void* buffer, size_t elements) {
  if (elements > 0 && buffer == nullptr) {
    refuse(call, "The ", name, " of ", call, " is null.");
  }
  if (reduces(call.collective) && elements > 0 &&
      (reinterpret_cast<uintptr_t>(buffer) & (size_of(call.type) - 1)) != 0) {
    refuse(call, "The ", name, " of ", call, " is not aligned to its elements.");
  }
}

// Returns the bytes from the first portion that holds anything to the end of the last.
Span check_portions(const Call& call, const char* name, const void* buffer,
                    const std::vector<Portion>& portions, int ranks) {
  if (std::cmp_not_equal(portions.size(), ranks)) {
    refuse(call, "The ", name, " has ", portions.size(), " portions for ", ranks,
           " ranks. Give one for each rank.");
  }
  size_t first = kMostElements;
  size_t end = 0;
  for (const auto& [offset, count] : portions) {
    if (offset > kMostElements || count > kMostElements) {
      refuse(call, "A portion of the ", name, " has ", count, " elements at ", offset,
             ", which no buffer holds.");
    }
    if (count > 0) {
      first = std::min(first, offset);
      end = std::max(end, offset + count);
    }
  }
  check_buffer(call, name, buffer, end);
  const size_t element = size_of(call.type);
  return {buffer, first * element, (end - std::min(first, end)) * element};
}

void check_uneven(const Task& task, int rank, int ranks) {
  const Call& call = task.call;
  const Span input = check_portions(call, "input", task.input, task.sent, ranks);
  const Span output = check_portions(call, "output", task.output, task.received, ranks);
  if (task.sent[rank].count != task.received[rank].count) {
    refuse(call, "This rank sends itself ", task.sent[rank].count, " elements but expects ",
           task.received[rank].count, '.');
  }
  if (!input.overlaps(output) || (task.input == task.output && task.sent == task.received)) {
    return;
  }
  const size_t element = size_of(call.type);
  for (const Portion& from : task.sent) {
    for (const Portion& to : task.received) {
      if (Span(task.input, from.offset * element, from.count * element)
              .overlaps({task.output, to.offset * element, to.count * element})) {
        refuse(call, "The input and output of ", call, " overlap. Work in place with the same ",
               "portions for both, or use separate buffers.");
      }
    }
  }
}

void check_even(const Task& task, int rank, int ranks) {
  const Call& call = task.call;
  const auto [inputs, outputs] = parts_of(call, rank, ranks);
  check_buffer(call, "input", task.input, inputs * call.count);
  check_buffer(call, "output", task.output, outputs * call.count);
  const size_t part = call.bytes();
  const Span input(task.input, 0, inputs * part);
  const Span output(task.output, 0, outputs * part);
  if (input.overlaps(output) && input.start + (inputs > outputs ? rank * part : 0) !=
                                    output.start + (outputs > inputs ? rank * part : 0)) {
    refuse(call, "The input and output of ", call, " overlap. Work in place on exactly this ",
           "rank's part, or use separate buffers.");
  }
}

}  // namespace

void check(const Task& task, int rank, int ranks) {
  const Call& call = task.call;
  if (!call.is_valid()) {
    fail<UsageError>("call", "There is no such collective, type or reduction.");
  }
  if (call.count > kMostElements) {
    refuse(call, "The count is ", call.count, ", which no buffer holds.");
  }
  if ((call.root < 0 || call.root >= ranks) &&
      (call.collective != Collective::kReceive || call.root != kAnyRank)) {
    refuse(call, "The ", has_root(call.collective) ? "root" : "peer", " is ", call.root,
           ". Use a rank from 0 to ", ranks - 1, '.');
  }
  if (reduces(call.collective)) {
    check_reduction(task);
  }
  if (call.collective == Collective::kAllToAllV) {
    check_uneven(task, rank, ranks);
  } else {
    check_even(task, rank, ranks);
  }
}

}  // namespace plait::comm
