#include "comm/transfer/payload.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace plait::comm::transfer {
namespace {

bool is_gone(const Extent& extent) { return extent.is_registered && !*extent.is_registered; }

}  // namespace

Payload Payload::nowhere(size_t bytes) {
  Payload payload;
  payload.left_ = bytes;
  payload.is_lost_ = true;
  return payload;
}

void Payload::add(Extent extent) {
  left_ += extent.bytes;
  if (extent.bytes > 0) {
    extents_.push_back(std::move(extent));
  }
}

std::span<iovec> Payload::in_place(std::span<iovec> room, size_t most) {
  size_t count = 0;
  for (; !is_lost_ && most > 0 && count < std::min(room.size(), extents_.size() - front_);
       ++count) {
    const Extent& extent = extents_[front_ + count];
    if (extent.staging != nullptr || is_gone(extent)) {
      break;
    }
    room[count] = {extent.data, std::min(extent.bytes, most)};
    most -= room[count].iov_len;
  }
  return room.first(count);
}

void Payload::skip(size_t bytes) {
  left_ -= bytes;
  while (bytes > 0 && !is_lost_) {
    Extent& extent = extents_[front_];
    const size_t step = std::min(bytes, extent.bytes);
    extent.data += step;
    extent.bytes -= step;
    bytes -= step;
    front_ += extent.bytes == 0 ? 1 : 0;
  }
}

void Payload::copy(std::span<std::byte> buffer, bool is_filled) {
  Staging* busy = nullptr;
  const auto turn_to = [&](Staging* next) {
    if (busy != nullptr && busy != next) {
      busy->finish();
    }
    busy = next;
  };
  try {
    while (!buffer.empty()) {
      is_lost_ = is_lost_ || is_gone(extents_[front_]);
      if (is_lost_) {
        break;
      }
      const Extent& extent = extents_[front_];
      const size_t step = std::min(buffer.size(), extent.bytes);
      const auto [from, to] =
          is_filled ? std::pair(buffer.data(), extent.data) : std::pair(extent.data, buffer.data());
      turn_to(extent.staging);
      if (busy != nullptr) {
        busy->copy({.data = from, .on_device = !is_filled}, {.data = to, .on_device = is_filled},
                   step);
      } else {
        std::memcpy(to, from, step);
      }
      buffer = buffer.subspan(step);
      skip(step);
    }
    turn_to(nullptr);
  } catch (...) {
    if (busy != nullptr) {
      busy->abandon();
    }
    throw;
  }
  skip(buffer.size());
}

}  // namespace plait::comm::transfer
