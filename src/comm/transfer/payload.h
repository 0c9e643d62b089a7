#pragma once

#include <sys/uio.h>

#include <memory>
#include <span>
#include <vector>

#include "comm/device/staging.h"

namespace plait::comm::transfer {

/// Bytes of this process.
struct Extent {
  std::byte* data = nullptr;
  size_t bytes = 0;
  Staging* staging = nullptr;  ///< Null on the host.
  /// Of a part of a region: false once that is deregistered.
  std::shared_ptr<const bool> is_registered = {};
};

/// The memory that a message's payload comes from or goes to, consumed from the front.
class Payload {
 public:
  /// One that is lost from the start.
  static Payload nowhere(size_t bytes);
  void add(Extent extent);

  size_t left() const { return left_; }
  /// Whether it has come to deregistered memory. From there on it touches none.
  bool is_lost() const { return is_lost_; }

  /// Lists the host memory at its front, which a socket can use in place, up to about `most` bytes.
  std::span<iovec> in_place(std::span<iovec> room, size_t most);
  void skip(size_t bytes);
  /// Copies its front from or to `buffer`, and skips it. Once it is lost, it only skips.
  void fill_from(std::span<std::byte> buffer) { copy(buffer, true); }
  void drain_to(std::span<std::byte> buffer) { copy(buffer, false); }

 private:
  void copy(std::span<std::byte> buffer, bool is_filled);

  std::vector<Extent> extents_;
  size_t front_ = 0;
  size_t left_ = 0;
  bool is_lost_ = false;
};

}  // namespace plait::comm::transfer
