// The all-reduce as a GPU launches it, with the arithmetic of the reduction kernel.
#ifndef PLAIT_SHOTS_GPU_H_
#define PLAIT_SHOTS_GPU_H_

#include "comm/device/formula.h"
#include "comm/shots/all_reduce.h"

#define ONLY_ARITHMETIC
#include "comm/device/kernel.h"

namespace plait::comm::shots {

/// Neighbouring threads take neighbouring vectors, or elements where a buffer is not aligned.
class GpuMachine {
 public:
  /// `formula.sources` is the number of ranks.
  PLAIT_IN_KERNEL explicit GpuMachine(const Formula& formula) : formula_(formula) {}

  PLAIT_IN_KERNEL void stage(char* slot, const char* from, uint64_t bytes) const {
    deliver(slot, from, bytes);
  }

  PLAIT_IN_KERNEL void deliver(char* output, const char* from, uint64_t bytes) const {
    const uint64_t whole = in_vectors(bits_of(output) | bits_of(from), bytes);
    for (uint64_t at = first(kVector); at < whole; at += stride(kVector)) {
      *reinterpret_cast<Vector*>(output + at) = *reinterpret_cast<const Vector*>(from + at);
    }
    const int size = formula_.bytes;
    for (uint64_t at = whole + first(size); at < bytes; at += stride(size)) {
      store(output + at, size, 0, load(from + at, size, 0));
    }
  }

  template <class Sources>
  PLAIT_IN_KERNEL void reduce(const Sources& source_of, char* output, char* slot,
                              uint64_t bytes) const {
    uint64_t addresses = bits_of(output);
    for (int rank = 0; rank < formula_.sources; ++rank) {
      addresses |= bits_of(source_of(rank));
    }
    const int size = formula_.bytes;
    // Vectors of single bytes would double the time to compile.
    const uint64_t whole = size == 1 ? 0 : in_vectors(addresses, bytes);
    for (uint64_t at = first(kVector); at < whole; at += stride(kVector)) {
      const Vector total = size == 2   ? reduce_vector<2>(source_of, at)
                           : size == 4 ? reduce_vector<4>(source_of, at)
                                       : reduce_vector<8>(source_of, at);
      *reinterpret_cast<Vector*>(output + at) = total;
      if (slot != nullptr) {
        *reinterpret_cast<Vector*>(slot + at) = total;
      }
    }
    for (uint64_t at = whole + first(size); at < bytes; at += stride(size)) {
      Bits total = 0;
      for (int rank = 0; rank < formula_.sources; ++rank) {
        total = add(rank, total, load(source_of(rank) + at, size, 0));
      }
      store(output + at, size, 0, finish(total));
      if (slot != nullptr) {
        store(slot + at, size, 0, finish(total));
      }
    }
  }

  PLAIT_IN_KERNEL void will_read(const void* /*memory*/, uint64_t /*bytes*/) const {}
  PLAIT_IN_KERNEL void will_write(const void* /*memory*/, uint64_t /*bytes*/) const {}

 private:
  static constexpr int kVector = 16;
  struct alignas(kVector) Vector {
    Bits halves[2];
  };

  PLAIT_IN_KERNEL static uint64_t bits_of(const void* memory) {
    return reinterpret_cast<uintptr_t>(memory);
  }
  PLAIT_IN_KERNEL static uint64_t in_vectors(uint64_t addresses, uint64_t bytes) {
    return addresses % kVector == 0 ? bytes / kVector * kVector : 0;
  }
  PLAIT_IN_KERNEL uint64_t first(uint64_t size) const { return block_.rank() * size; }
  PLAIT_IN_KERNEL uint64_t stride(uint64_t size) const { return block_.size() * size; }

  PLAIT_IN_KERNEL Bits add(int rank, Bits total, Bits stored) const {
    const Bits value = widen(formula_.format, formula_.bytes, stored);
    return rank == 0 ? value : combine(formula_.format, formula_.operation, total, value);
  }
  PLAIT_IN_KERNEL Bits finish(Bits total) const {
    const int divisor = formula_.divisor;
    return narrow(
        formula_.format,
        divisor == 1 ? total : divide(formula_.format, formula_.wide_bytes, total, divisor));
  }

  /// The size is a constant, so that the totals stay in registers.
  template <int kSize, class Sources>
  PLAIT_IN_KERNEL Vector reduce_vector(const Sources& source_of, uint64_t at) const {
    constexpr int kInHalf = 8 / kSize;
    constexpr Bits kMask = ~Bits{0} >> (64 - 8 * kSize);
    Bits totals[2 * kInHalf] = {};
    for (int rank = 0; rank < formula_.sources; ++rank) {
      const Vector values = *reinterpret_cast<const Vector*>(source_of(rank) + at);
      for (int i = 0; i < 2 * kInHalf; ++i) {
        totals[i] =
            add(rank, totals[i], values.halves[i / kInHalf] >> i % kInHalf * 8 * kSize & kMask);
      }
    }
    Vector result = {};
    for (int i = 0; i < 2 * kInHalf; ++i) {
      result.halves[i / kInHalf] |= (finish(totals[i]) & kMask) << i % kInHalf * 8 * kSize;
    }
    return result;
  }

  const kernel::Block block_ = {};
  const Formula& formula_;
};

/// It has no clock. Its host fails the window if a peer is lost or late.
extern "C" PLAIT_KERNEL void plait_all_reduce_kernel(plait_kernel_handle_t handle, Work work,
                                                     Formula formula, uint64_t slot_bytes) {
  constexpr uint64_t kTriesBetweenLooks = 256;
  const kernel::Window window(handle);
  const kernel::Block block;
  GpuMachine machine(formula);
  AllReduce<kernel::Block, GpuMachine> all_reduce(window, machine, block.index(), slot_bytes);
  if (!all_reduce.is_usable()) {
    return;
  }
  all_reduce.begin(work, block.blocks());
  for (uint64_t tries = 0; !all_reduce.is_done();) {
    if (!all_reduce.advance() && ++tries % kTriesBetweenLooks == 0 &&
        block.max(block.rank() == 0 && window.local() == nullptr) != 0) {
      return;
    }
  }
}

}  // namespace plait::comm::shots

#endif  // PLAIT_SHOTS_GPU_H_
