#include "memory/host_allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>

#include "base/arena.h"

namespace plait::memory {
namespace {

// malloc already reuses smaller blocks.
constexpr size_t kSmallestArenaBlock = size_t{64} << 10;

class HostAllocator final : public c10::Allocator {
 public:
  /// Never destroyed: tensors may outlive every static object.
  static HostAllocator& instance() {
    static auto* const allocator = new HostAllocator();
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* block = nullptr;
    if (bytes >= kSmallestArenaBlock) {
      const std::scoped_lock lock(mutex_);
      block = arena_.allocate(bytes);
    }
    if (block == nullptr) {
      block = c10::alloc_cpu(bytes);
    }
    return {block, block, &release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

  void trim() {
    const std::scoped_lock lock(mutex_);
    arena_.trim();
  }

 private:
  HostAllocator() : arena_(physical_host_memory()) {
    // A child must not inherit the lock from a thread that it does not have.
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  static void release(void* block) {
    HostAllocator& self = instance();
    if (!self.arena_.owns(block)) {
      c10::free_cpu(block);
      return;
    }
    const std::scoped_lock lock(self.mutex_);
    self.arena_.release(block);
  }

  std::mutex mutex_;
  Arena arena_;
};

}  // namespace

c10::Allocator& host_allocator() { return HostAllocator::instance(); }

void reuse_host_memory() { c10::SetCPUAllocator(&host_allocator(), /*priority=*/1); }

void trim_host_memory() { HostAllocator::instance().trim(); }

size_t physical_host_memory() {
  return static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<size_t>(sysconf(_SC_PAGESIZE));
}

}  // namespace plait::memory
