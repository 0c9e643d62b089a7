#include "comm/net/registration.h"

#include <unistd.h>

#include <utility>

#include "comm/net/descriptor.h"
#include "comm/plugins/network_table.h"

namespace plait::comm {

Registration::Registration(std::shared_ptr<Network> network, std::shared_ptr<void> memory,
                           size_t bytes, const Device* device)
    : network_(std::move(network)),
      memory_(std::move(memory)),
      is_on_device_(device != nullptr),
      process_(getpid()),
      shelf_{reinterpret_cast<uintptr_t>(data()), bytes} {
  plait_memory_t wanted = {data(), bytes, is_on_device_ ? device->table().head.name : nullptr, -1,
                           0};
  // Not every allocation can be exported, and a NIC may still reach it by its address.
  std::string unexported;
  if (is_on_device_ && bytes > 0 && device->info().has_dmabuf != 0) {
    if (const plait_failure_t failure = device->table().export_dmabuf(
            device->handle(), data(), bytes, &wanted.dmabuf, &wanted.offset)) {
      unexported = concat(" The buffer has no DMA-BUF: ", failure);
      wanted.dmabuf = -1;
    }
  }
  const Descriptor dmabuf([&] { return wanted.dmabuf; });
  const NetworkAdaptor& table = network_->table();
  for (size_t port = 0; port < network_->ports() && bytes > 0; ++port) {
    std::unique_lock lock(network_->mutex);
    plait_bytes_t key = {};
    void* handle = nullptr;
    if (const auto failure = table.register_memory(network_->port(port), &wanted, &key, &handle)) {
      const std::string text = failure + unexported;
      lock.unlock();
      release();
      succeed(table.head, text.c_str());
    }
    handles_.push_back(handle);
    shelf_.keys.emplace_back(view_of(key));
  }
}

void Registration::release() {
  if (getpid() != process_) {  // The ports are the parent's, and their lock may be held for ever.
    std::ignore = new std::shared_ptr(std::move(network_));
    return;
  }
  const std::scoped_lock lock(network_->mutex);
  for (size_t port = 0; port < handles_.size(); ++port) {
    network_->table().deregister_memory(network_->port(port), handles_[port]);
  }
}

}  // namespace plait::comm
