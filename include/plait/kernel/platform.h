// All that differs between CPU threads, CUDA and HIP. Include plait/kernel.h instead.
//
// Over PCIe an atomic operation on host memory is atomic only among the threads of one GPU. So no
// word is changed by a kernel and by anyone else at the same time, but for the CPU's `wake`.
#ifndef PLAIT_KERNEL_PLATFORM_H_
#define PLAIT_KERNEL_PLATFORM_H_

#include <stddef.h>  // NOLINT(modernize-deprecated-headers)
#include <stdint.h>  // NOLINT(modernize-deprecated-headers)

#if defined(__CUDACC__) || defined(__HIPCC__) || defined(__HIP__)

#ifndef __CUDACC__
#include <hip/hip_runtime.h>
#endif

#define PLAIT_ON_GPU 1
#define PLAIT_KERNEL __global__
#define PLAIT_IN_KERNEL __device__ inline
/// One program may hold several builds.
#ifdef PLAIT_KERNEL_NCCL
#define PLAIT_PLATFORM gpu_with_nccl
#else
#define PLAIT_PLATFORM gpu
#endif

namespace plait::kernel {  // NOLINT(modernize-concat-nested-namespaces): this is C++17.
inline namespace gpu {
namespace platform {

using Word = unsigned long long;

/// Orders nothing. `load` acquires, and the next two release.
template <class T>
PLAIT_IN_KERNEL T peek(const T* word) {
  return *static_cast<const volatile T*>(word);
}
PLAIT_IN_KERNEL uint64_t load(const uint64_t* word) {
  const uint64_t value = peek(word);
  __threadfence_system();
  return value;
}
PLAIT_IN_KERNEL void store(uint64_t* word, uint64_t value) {
  __threadfence_system();
  *static_cast<volatile uint64_t*>(word) = value;
}
PLAIT_IN_KERNEL uint64_t add(uint64_t* word, uint64_t amount) {
  __threadfence_system();
  return atomicAdd_system(reinterpret_cast<Word*>(word), Word{amount});
}
/// Changes 0 to 1, and acquires. It leaves any other value alone, which the host may be clearing.
PLAIT_IN_KERNEL bool claim(uint64_t* word) {
  if (peek(word) != 0) {
    return false;
  }
  const bool is_mine = atomicCAS_system(reinterpret_cast<Word*>(word), Word{0}, Word{1}) == 0;
  __threadfence_system();
  return is_mine;
}
/// Orders earlier stores before later loads too.
PLAIT_IN_KERNEL void fence() { __threadfence_system(); }

PLAIT_IN_KERNEL void wake(uint32_t* /*is_asleep*/) {}

PLAIT_IN_KERNEL void pause(uint64_t tries, uint32_t spins) {
  if (tries >= spins) {
#if defined(__HIP_DEVICE_COMPILE__) && defined(__AMDGCN__)
    __builtin_amdgcn_s_sleep(16);
#elif defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 700
    __nanosleep(500);
#endif
  }
}

/// The share of one of `threads`.
PLAIT_IN_KERNEL void copy(char* to, const char* from, size_t bytes, int thread, int threads) {
  const bool is_aligned =
      (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % sizeof(uint4) == 0;
  const size_t vectors = is_aligned ? bytes / sizeof(uint4) : 0;
  for (size_t i = thread; i < vectors; i += threads) {
    reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
  }
  for (size_t i = vectors * sizeof(uint4) + thread; i < bytes; i += threads) {
    to[i] = from[i];
  }
}

}  // namespace platform

class Block {
 public:
  PLAIT_IN_KERNEL int rank() const {
    return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  }
  PLAIT_IN_KERNEL int size() const { return blockDim.x * blockDim.y * blockDim.z; }
  PLAIT_IN_KERNEL int index() const {
    return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  }
  PLAIT_IN_KERNEL int blocks() const { return gridDim.x * gridDim.y * gridDim.z; }
  PLAIT_IN_KERNEL void sync() const { __syncthreads(); }
  PLAIT_IN_KERNEL uint64_t max(uint64_t value) const {
    __shared__ platform::Word most;
    if (__syncthreads_or(value != 0) == 0) {
      return 0;
    }
    if (rank() == 0) {
      most = 0;
    }
    __syncthreads();
    atomicMax(&most, platform::Word{value});
    __syncthreads();
    return most;
  }
};

}  // namespace gpu
}  // namespace plait::kernel

#else

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#define PLAIT_ON_GPU 0
#define PLAIT_KERNEL
#define PLAIT_IN_KERNEL inline
#define PLAIT_PLATFORM cpu

namespace plait::kernel {  // NOLINT(modernize-concat-nested-namespaces): this is C++17.
inline namespace cpu {
namespace platform {

template <class T>
T peek(const T* word) {
  return __atomic_load_n(word, __ATOMIC_RELAXED);
}
inline uint64_t load(const uint64_t* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
inline void store(uint64_t* word, uint64_t value) {
  __atomic_store_n(word, value, __ATOMIC_RELEASE);
}
inline uint64_t add(uint64_t* word, uint64_t amount) {
  return __atomic_fetch_add(word, amount, __ATOMIC_RELEASE);
}
inline bool claim(uint64_t* word) {
  uint64_t free = 0;
  return __atomic_compare_exchange_n(word, &free, 1, false, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED);
}
inline void fence() {
#ifndef __SANITIZE_THREAD__  // It has no fences.
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
#endif
}

inline void wake(uint32_t* is_asleep) {
  if (__atomic_exchange_n(is_asleep, 0, __ATOMIC_ACQ_REL) != 0) {
    syscall(SYS_futex, is_asleep, FUTEX_WAKE_PRIVATE, 1, nullptr, nullptr, 0);
  }
}

/// Spins, yields the core, then sleeps, each time for about a sixteenth of the wait so far.
inline void pause(uint64_t tries, uint32_t spins) {
  constexpr uint64_t kYields = 1024;
  if (tries < spins) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ __volatile__("yield");
#endif
  } else if (tries < spins + kYields) {
    std::this_thread::yield();
  } else {
    const uint64_t doublings = std::min<uint64_t>((tries - spins - kYields) / 16, 6);
    std::this_thread::sleep_for(std::chrono::microseconds(16 << doublings));
  }
}

inline void copy(char* to, const char* from, size_t bytes, int thread, int threads) {
  const size_t share = threads == 1 ? bytes : (bytes / threads / 64 + 1) * 64;
  const size_t begin = share * thread;
  if (begin < bytes) {
    std::memcpy(to + begin, from + begin, std::min(share, bytes - begin));
  }
}

/// Where the threads of a block wait for each other.
class Meeting {
 public:
  uint64_t max(uint64_t value, int threads) {
    std::unique_lock<std::mutex> lock(mutex_);
    most_ = std::max(most_, value);
    if (++arrived_ == threads) {
      result_ = std::exchange(most_, 0);
      arrived_ = 0;
      ++round_;
      all_here_.notify_all();
    } else {
      all_here_.wait(lock, [this, round = round_] { return round_ != round; });
    }
    return result_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable all_here_;
  int arrived_ = 0;
  uint64_t round_ = 0;
  uint64_t most_ = 0;
  uint64_t result_ = 0;
};

struct Place {
  int rank = 0;
  int size = 1;
  int index = 0;
  int blocks = 1;
  Meeting* meeting = nullptr;
};
inline thread_local Place place;

}  // namespace platform

class Block {
 public:
  int rank() const { return place_.rank; }
  int size() const { return place_.size; }
  int index() const { return place_.index; }
  int blocks() const { return place_.blocks; }
  void sync() const { max(0); }
  uint64_t max(uint64_t value) const {
    return size() == 1 ? value : place_.meeting->max(value, size());
  }

 private:
  platform::Place place_ = platform::place;
};

/// The CPU's `kernel<<<blocks, threads>>>(arguments...)`, which returns when all threads have.
/// A kernel that is simply called runs as one block of one thread.
template <class Kernel, class... Arguments>
void launch(int blocks, int threads, const Kernel& kernel, const Arguments&... arguments) {
  std::vector<platform::Meeting> meetings(blocks);
  std::vector<std::thread> all;
  all.reserve(meetings.size() * threads);
  for (int index = 0; index < blocks; ++index) {
    for (int rank = 0; rank < threads; ++rank) {
      all.emplace_back([&, index, rank] {
        platform::place = {rank, threads, index, blocks, &meetings[index]};
        kernel(arguments...);
      });
    }
  }
  for (std::thread& thread : all) {
    thread.join();
  }
}

}  // namespace cpu
}  // namespace plait::kernel

#endif
#endif  // PLAIT_KERNEL_PLATFORM_H_
