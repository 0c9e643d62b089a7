#include "comm/net/remote_memory.h"

#include <sys/mman.h>

#include "comm/net/descriptor.h"

namespace plait::comm {
namespace {

// Shared, since on older kernels a fork takes private pages from a NIC.
std::shared_ptr<void> map_scratch() {
  constexpr size_t kBytes = RemoteMemory::kScratchBytes;
  void* const memory =
      mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    fail_system_call("allocate room for operands");
  }
  return {memory, [](void* start) { munmap(start, kBytes); }};
}

}  // namespace

std::shared_ptr<void> RemoteMemory::share(const std::shared_ptr<void>& memory, size_t bytes,
                                          bool on_device, const Gather& gather) {
  std::shared_ptr<Registration> own;
  const auto notices = gather([&] {
    own = std::make_shared<Registration>(network_, memory, bytes,
                                         on_device ? device_.get() : nullptr);
    if (!scratch_) {
      scratch_ = std::make_unique<Registration>(
          network_, on_device ? device_->allocate(kScratchBytes) : map_scratch(), kScratchBytes,
          on_device ? device_.get() : nullptr);
    }
    return directory_.notice_of(*own);
  });
  directory_.add(notices);
  gather([] { return ""; });
  directory_.start_using(own);
  return {own, memory.get()};
}

std::shared_ptr<const Haul> RemoteMemory::read(int peer, Location from, const Registration& into,
                                               std::byte* to, size_t bytes) {
  const auto haul = std::make_shared<Haul>();
  haul->shelf = directory_.resolve(peer, from, bytes);
  if (!haul->shelf) {
    fail("read", "A peer offers a buffer that it never registered. Give every rank the same build ",
         "of Plait.");
  }
  haul->from = haul->shelf->address + from.offset;
  haul->to = to;
  haul->registrations = into.handles();
  haul->left = bytes;
  const std::scoped_lock lock(network_->mutex);
  haulers_.at(peer).start(haul);
  work_.ring();
  return haul;
}

void RemoteMemory::withdraw() {
  const std::scoped_lock lock(network_->mutex);
  for (auto& [peer, hauler] : haulers_) {
    hauler.close();
  }
  work_.ring();
}

}  // namespace plait::comm
