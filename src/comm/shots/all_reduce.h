// The all-reduce in one shot and in two, on plait/kernel.h: one source for CPU threads, CUDA and
// HIP. It uses no standard library, since a device compiles its text.
//
// The buffer is cut into pieces, which the blocks take in turn. A rank *offers* a piece by copying
// it to a slot of its window and stamping a cell in each peer's. In one shot, every rank then
// reduces all of it. In two, each reduces its share into its slot and stamps again, and the others
// gather the shares. Either way values are combined in rank order.
//
// Nothing says that a slot is free. A rank offers piece p only once it has finished p - kLead. For
// that it saw every peer's offer of p - kLead, so they have all finished p - 2 kLead.
#ifndef PLAIT_SHOTS_ALL_REDUCE_H_
#define PLAIT_SHOTS_ALL_REDUCE_H_

#include "plait/kernel.h"

namespace plait::comm::shots {

inline constexpr int kMostRanks = 64;
inline constexpr uint64_t kLead = 2;
inline constexpr uint64_t kSlots = 2 * kLead;
inline constexpr uint64_t kUnit = 64;  ///< Pieces and shares start at its multiples.

/// One call. All but the buffers is the same on every rank.
struct Work {
  const char* input;
  char* output;
  uint64_t bytes;
  uint64_t piece;  ///< Its bytes: a multiple of kUnit that fits a slot.
  uint64_t call;   ///< Ranks that differ in this wait, and leave it to their hosts to say why.
  /// From lap to lap a piece moves on in its slot by `stride`, within the first `span` bytes, so
  /// that its lines have left the readers' nearest caches. Powers of two, or 0 and 1.
  uint64_t stride = 0;
  uint64_t span = 1;
  int shots;
};

/// A small piece lies in the cache lines of its stamp, so it arrives with it.
struct alignas(256) Cell {
  uint64_t stamp;  ///< The piece's number among all of its block, from 1.
  uint64_t call;
  char small[240];
};

/// A block's part of the window starts with this, which no peer reads. Cells and slots follow.
struct alignas(1024) Head {
  uint64_t pieces;          ///< In earlier calls.
  char* parts[kMostRanks];  ///< The same block's on each rank.
};

/// The bytes of a block's part before its slots. Whole pages, since a peer is slower to read a
/// short piece that lies on two.
PLAIT_IN_KERNEL uint64_t slots_offset(int ranks) {
  constexpr uint64_t kPage = 4096;
  return (sizeof(Head) + 2 * kSlots * ranks * sizeof(Cell) + kPage - 1) / kPage * kPage;
}

/// One block's side of the calls on a window. All threads of `Group` make each call together.
///
/// `Machine` moves and adds the bytes, each thread its part:
///   stage(slot, from, bytes) and deliver(output, from, bytes) copy;
///   reduce(source_of_rank, output, slot, bytes) writes to `slot` too, unless that is null;
///   will_read(memory, bytes) and will_write(memory, bytes) are hints.
template <class Group, class Machine>
class AllReduce {
 public:
  /// For block `index`. `window` starts as zeros, and has a part for every block.
  PLAIT_IN_KERNEL AllReduce(const kernel::Window& window, Machine& machine, int index,
                            uint64_t slot_bytes)
      : machine_(machine),
        rank_(window.rank()),
        ranks_(window.ranks()),
        index_(index),
        slot_bytes_(slot_bytes) {
    const uint64_t start = index * (slots_offset(ranks_) + kSlots * slot_bytes);
    Head* const head = window.local<Head>(start);
    bool fails = head == nullptr;
    for (int peer = group_.rank(); !fails && peer < ranks_; peer += group_.size()) {
      if (head->parts[peer] == nullptr) {  // A GPU looks a pointer up in the host's memory.
        head->parts[peer] = window.pointer<char>(peer, start);
      }
      fails = head->parts[peer] == nullptr;
    }
    head_ = group_.max(fails) == 0 ? head : nullptr;
  }

  /// If not, the window has failed, and nothing else may be called.
  PLAIT_IN_KERNEL bool is_usable() const { return head_ != nullptr; }

  /// Each of the `blocks` must have a piece. An empty buffer has one.
  PLAIT_IN_KERNEL void begin(const Work& work, int blocks) {
    work_ = work;
    blocks_ = blocks;
    earlier_ = head_->pieces;
    const uint64_t last = work.bytes <= work.piece ? 0 : (work.bytes - 1) / work.piece;
    pieces_ = last == 0 ? 1 : (last - index_) / blocks + 1;
    offered_ = reduced_ = finished_ = 0;
    is_small_ = work.shots == 1 && work.bytes <= sizeof(Cell::small);
  }

  /// Takes one step, or returns false if that would have to wait.
  PLAIT_IN_KERNEL bool advance() {
    if (can_offer()) {
      offer(offered_++);
      return true;
    }
    if (reduced_ < offered_ && have_stamped(0, reduced_)) {
      reduce(reduced_++);
      finished_ += work_.shots == 1;
    } else if (finished_ < reduced_ && have_stamped(1, finished_)) {
      gather(finished_++);
    } else {
      return false;
    }
    if (is_done() && group_.rank() == 0) {
      head_->pieces = earlier_ + pieces_;
    }
    return true;
  }

  PLAIT_IN_KERNEL bool is_done() const { return finished_ == pieces_; }
  /// A peer for which `advance` last had to wait, or -1.
  PLAIT_IN_KERNEL int awaited() const { return awaited_; }
  /// Where this rank puts a piece. After `begin`, the first kLead are free.
  PLAIT_IN_KERNEL char* own_slot(uint64_t piece) const { return slot(rank_, piece); }
  /// The free slot that the next step fills, or null if it fills none.
  PLAIT_IN_KERNEL char* next_slot() const { return can_offer() ? own_slot(offered_) : nullptr; }

 private:
  struct Span {
    uint64_t start;
    uint64_t bytes;
  };

  PLAIT_IN_KERNEL bool can_offer() const {
    return offered_ < pieces_ && offered_ < finished_ + kLead;
  }

  /// Part `which` of `whole`, which is cut every `length` bytes.
  PLAIT_IN_KERNEL static Span cut(uint64_t whole, uint64_t length, uint64_t which) {
    const uint64_t start = which * length < whole ? which * length : whole;
    return {start, whole - start < length ? whole - start : length};
  }
  PLAIT_IN_KERNEL Span span_of(uint64_t piece) const {
    return cut(work_.bytes, work_.piece, piece * blocks_ + index_);
  }
  /// What `rank` reduces of a piece of `bytes`.
  PLAIT_IN_KERNEL Span share_of(int rank, uint64_t bytes) const {
    return work_.shots == 1
               ? Span{0, bytes}
               : cut(bytes, (bytes + ranks_ * kUnit - 1) / (ranks_ * kUnit) * kUnit, rank);
  }

  PLAIT_IN_KERNEL char* slot(int rank, uint64_t piece) const {
    const uint64_t number = earlier_ + piece;
    return head_->parts[rank] + slots_offset(ranks_) + number % kSlots * slot_bytes_ +
           (number / kSlots * work_.stride & (work_.span - 1));
  }
  PLAIT_IN_KERNEL Cell& cell(int from, int to, int shot, uint64_t piece) const {
    Cell* const cells = reinterpret_cast<Cell*>(head_->parts[to] + sizeof(Head));
    return cells[(from * 2 + shot) * kSlots + (earlier_ + piece) % kSlots];
  }
  PLAIT_IN_KERNEL uint64_t cell_bytes() const {
    return sizeof(Cell) - sizeof(Cell::small) + (is_small_ ? work_.bytes : 0);
  }

  PLAIT_IN_KERNEL void stamp(int shot, uint64_t piece) {
    group_.sync();
    for (int peer = group_.rank(); peer < ranks_; peer += group_.size()) {
      if (peer != rank_) {
        Cell& theirs = cell(rank_, peer, shot, piece);
        theirs.call = work_.call;
        kernel::store_release(&theirs.stamp, earlier_ + piece + 1);
        machine_.will_write(&cell(rank_, peer, shot, piece + 1), cell_bytes());
      }
    }
  }

  PLAIT_IN_KERNEL bool have_stamped(int shot, uint64_t piece) {
    uint64_t late = 0;
    for (int peer = group_.rank(); late == 0 && peer < ranks_; peer += group_.size()) {
      if (peer != rank_) {
        const Cell& own = cell(peer, rank_, shot, piece);
        machine_.will_read(&own, cell_bytes());
        const bool is_there =
            kernel::load_acquire(&own.stamp) == earlier_ + piece + 1 && own.call == work_.call;
        late = is_there ? 0 : peer + 1;
      }
    }
    awaited_ = static_cast<int>(group_.max(late)) - 1;
    return awaited_ < 0;
  }

  PLAIT_IN_KERNEL void offer(uint64_t piece) {
    const Span span = span_of(piece);
    const char* const input = work_.input + span.start;
    char* const own = own_slot(piece);
    if (is_small_) {
      for (int peer = 0; peer < ranks_; ++peer) {
        if (peer != rank_) {
          machine_.stage(cell(rank_, peer, 0, piece).small, input, span.bytes);
        }
      }
    } else if (work_.shots == 1) {
      machine_.stage(own, input, span.bytes);
    } else {
      const Span kept = share_of(rank_, span.bytes);
      const uint64_t end = kept.start + kept.bytes;
      machine_.stage(own, input, kept.start);
      machine_.stage(own + end, input + end, span.bytes - end);
    }
    stamp(0, piece);
    if (!is_small_ && pieces_ == 1) {  // The next call is likely to be as long.
      machine_.will_write(own_slot(piece + 1), span.bytes);
    }
  }

  PLAIT_IN_KERNEL void reduce(uint64_t piece) {
    const Span span = span_of(piece);
    const Span share = share_of(rank_, span.bytes);
    const uint64_t start = span.start + share.start;
    const auto source_of = [&](int rank) -> const char* {
      return rank == rank_ ? work_.input + start
             : is_small_   ? cell(rank, rank_, 0, piece).small
                           : slot(rank, piece) + share.start;
    };
    machine_.reduce(source_of, work_.output + start,
                    work_.shots == 2 ? own_slot(piece) + share.start : nullptr, share.bytes);
    if (work_.shots == 2) {
      stamp(1, piece);
    }
  }

  PLAIT_IN_KERNEL void gather(uint64_t piece) {
    const Span span = span_of(piece);
    for (int turn = 1; turn < ranks_; ++turn) {
      const int peer = (rank_ + turn) % ranks_;
      const Span share = share_of(peer, span.bytes);
      machine_.deliver(work_.output + span.start + share.start, slot(peer, piece) + share.start,
                       share.bytes);
    }
  }

  const Group group_ = {};
  Machine& machine_;
  const int rank_;
  const int ranks_;
  const int index_;
  const uint64_t slot_bytes_;
  Head* head_ = nullptr;

  Work work_ = {};
  int blocks_ = 1;
  bool is_small_ = false;
  int awaited_ = -1;
  // These count this block's pieces: in earlier calls, in this one, and past each step.
  uint64_t earlier_ = 0;
  uint64_t pieces_ = 0;
  uint64_t offered_ = 0;
  uint64_t reduced_ = 0;
  uint64_t finished_ = 0;
};

}  // namespace plait::comm::shots

#endif  // PLAIT_SHOTS_ALL_REDUCE_H_
