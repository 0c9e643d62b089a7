#pragma once

#include <memory>
#include <vector>

#include "comm/device/device.h"
#include "comm/net/hauler.h"

namespace plait::comm {

/// A buffer that every port of a network knows. It keeps them open.
class Registration {
 public:
  /// `memory` is on `device` unless that is null, and is kept for as long.
  Registration(std::shared_ptr<Network> network, std::shared_ptr<void> memory, size_t bytes,
               const Device* device);
  ~Registration() { release(); }
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;

  std::byte* data() const { return static_cast<std::byte*>(memory_.get()); }
  bool is_on_device() const { return is_on_device_; }
  const Shelf& shelf() const { return shelf_; }
  /// By port.
  void* const* handles() const { return handles_.data(); }

 private:
  void release();

  std::shared_ptr<Network> network_;
  const std::shared_ptr<void> memory_;
  const bool is_on_device_;
  const int process_;
  Shelf shelf_;
  std::vector<void*> handles_;
};

}  // namespace plait::comm
