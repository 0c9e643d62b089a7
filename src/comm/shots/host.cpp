// On the CPU the kernel is one block of one thread, the one that drives. It is left wherever it
// would wait, so that sends and receives go on, and the engine can sleep or find a lost peer.
#include <array>
#include <bit>
#include <utility>

#include "comm/kernel/tables.h"
#include "comm/net/pool.h"
#include "comm/reduce.h"
#include "comm/shots/leaves.h"

namespace plait::comm::shots {
namespace {

constexpr size_t kHostSlot = size_t{512} << 10;
// As in the shared-memory transport, short pieces go round in what a core's own cache holds.
constexpr size_t kLongestHot = size_t{8} << 10;
constexpr size_t kHotSpan = size_t{32} << 10;
constexpr size_t kLongestMoving = size_t{64} << 10;  // Longer calls push their own lines out.
constexpr size_t kPrefetchedBytes = 2048;

std::byte* as_bytes(char* memory) { return reinterpret_cast<std::byte*>(memory); }
const std::byte* as_bytes(const char* memory) { return reinterpret_cast<const std::byte*>(memory); }

/// The library's own vectorised loops.
class CpuMachine {
 public:
  explicit CpuMachine(const Group& group) : rank_(group.rank), sources_(group.ranks) {}

  void begin(const Call& call, bool streams_output) {
    reduce_ = reducer_for(call.type, call.reduction).reduce;
    element_shift_ = std::countr_zero(size_of(call.type));
    streams_output_ = streams_output;
  }

  void stage(char* slot, const char* from, size_t bytes) const {
    copy_bytes(as_bytes(from), {as_bytes(slot), false, streaming.is_better_for(bytes)}, bytes);
  }

  void deliver(char* output, const char* from, size_t bytes) const {
    prefetch(from, 0, bytes);
    copy_bytes(as_bytes(from), {as_bytes(output), false, streams_output_}, bytes);
  }

  template <class Sources>
  void reduce(const Sources& source_of, char* output, char* slot, size_t bytes) {
    const int ranks = static_cast<int>(sources_.size());
    for (int rank = 0; rank < ranks; ++rank) {
      sources_[rank].data = as_bytes(source_of(rank));
      prefetch(sources_[rank].data, 0, rank == rank_ ? 0 : bytes);
    }
    const std::array<Target, 2> targets = {
        {{as_bytes(output), false, streams_output_},
         {as_bytes(slot), false, streaming.is_better_for(bytes)}}};
    reduce_(
        {sources_, {targets.data(), slot == nullptr ? 1U : 2U}, bytes >> element_shift_, 1, ranks});
  }

  /// Its first line is about to be read anyway.
  static void will_read(const void* memory, size_t bytes) { prefetch(memory, kLine, bytes); }

  static void will_write(const void* memory, size_t bytes) {
    for (size_t at = 0; bytes <= Streaming::kSmall && at < bytes; at += kLine) {
      prefetch_to_write(static_cast<const char*>(memory) + at);
    }
  }

  Streaming streaming;

 private:
  /// All lines at once, where a loop over them would wait for a few at a time.
  static void prefetch(const void* memory, size_t start, size_t end) {
    for (size_t at = start; at < std::min(end, kPrefetchedBytes); at += kLine) {
      __builtin_prefetch(static_cast<const char*>(memory) + at);
    }
  }

  const int rank_;
  std::vector<Source> sources_;
  void (*reduce_)(const Operands&) = nullptr;
  int element_shift_ = 0;
  bool streams_output_ = false;
};

class HostLeaf final : public KernelLeaf {
 public:
  // The kernel keeps its pointers and makes no other call, so it needs the handle only at first.
  HostLeaf(const Fabric& fabric, std::shared_ptr<Window> window)
      : fabric_(fabric),
        neighbours_(fabric.to(window->rank() == 0 ? 1 : 0)),
        window_(std::move(window)),
        machine_(fabric.group()),
        kernel_(kernel::Window(KernelTables(*window_).handle()), machine_, 0, kHostSlot) {
    if (!kernel_.is_usable()) {
      fail("connect", "A peer freed the window of the all-reduce kernel.");
    }
  }

  void begin(const Task& task, const Method& method, const Header& /*heading*/) override {
    Work work = work_of(task, method, kHostSlot);
    task_ = &task;
    if (task.on_device) {  // Of a device that came later, and perhaps on this rank alone.
      twin_.resize(work.bytes);
      fabric_.copy({.data = as_bytes(work.input), .on_device = true}, {twin_.data()}, work.bytes);
      work.input = work.output = reinterpret_cast<char*>(twin_.data());
    }
    const size_t piece = std::min(work.bytes, work.piece);
    if (piece > Streaming::kSmall && work.bytes <= kLongestMoving) {
      work.stride = std::bit_ceil(piece);
      work.span = piece <= kLongestHot ? kHotSpan : kHostSlot;
    }
    kernel_.begin(work, 1);
    // A long call times its stores as it goes. One probe at its start would decide for all of it,
    // and on lines that may have left the peers' caches since they were read.
    const bool is_long = work.bytes > kSlots * kHostSlot && piece >= 2 * Streaming::kProbeBytes;
    probed_piece_ = is_long ? piece : 0;
    if (!is_long) {
      probe(kernel_.own_slot(0), kernel_.own_slot(1), piece, work.bytes);
    }
    machine_.begin(task.call, work.input != work.output && is_worth_streaming(work.bytes));
    state_ = State::kRunning;
  }

  bool advance() override {
    if (char* const slot = probed_piece_ > 0 ? kernel_.next_slot() : nullptr) {
      probe(slot, slot + Streaming::kProbeBytes, probed_piece_, probed_piece_);
    }
    if (!kernel_.advance()) {
      return false;
    }
    neighbours_.announce();  // Wakes those that sleep.
    if (kernel_.is_done()) {
      state_ = State::kDone;
      if (task_->on_device) {
        const std::vector<std::byte> twin = std::move(twin_);
        fabric_.copy({twin.data()},
                     {.data = static_cast<std::byte*>(task_->output), .on_device = true},
                     twin.size());
      }
    }
    return true;
  }

  std::optional<int> awaited() const override {
    return kernel_.awaited() < 0 ? std::nullopt : std::optional(kernel_.awaited());
  }

 private:
  /// If that is due, before `bytes` are written in pieces.
  void probe(char* one, char* other, size_t piece, size_t bytes) {
    if (machine_.streaming.is_probe_due(piece)) {
      machine_.streaming.probe(as_bytes(one), as_bytes(other));
    }
    machine_.streaming.count(bytes);
  }

  const Fabric& fabric_;
  Transport& neighbours_;
  const std::shared_ptr<Window> window_;
  CpuMachine machine_;
  AllReduce<kernel::Thread, CpuMachine> kernel_;
  const Task* task_ = nullptr;
  size_t probed_piece_ = 0;  // Of a long call.
  std::vector<std::byte> twin_;
};

}  // namespace

size_t bytes_of_host_window(int ranks) { return slots_offset(ranks) + kSlots * kHostSlot; }

std::unique_ptr<KernelLeaf> make_host_leaf(const Fabric& fabric, std::shared_ptr<Window> window) {
  return std::make_unique<HostLeaf>(fabric, std::move(window));
}

}  // namespace plait::comm::shots
