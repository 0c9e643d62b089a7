#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "comm/net/registration.h"
#include "comm/regions.h"

namespace plait::comm {

/// The buffers that each rank has registered with the network, numbered from 1 in the order of the
/// collective calls that did so. Any thread may call any function.
class Directory {
 public:
  struct Found {
    std::shared_ptr<const Registration> registration;
    Location location;

    explicit operator bool() const { return registration != nullptr; }
  };

  /// Every rank takes these three steps, and hears from all between them. The notice of `own` also
  /// names the rank's earlier buffers that are gone.
  std::string notice_of(const Registration& own);
  void add(const std::vector<std::string>& notices);
  void start_using(const std::shared_ptr<const Registration>& own);

  bool is_in_use() const { return is_in_use_; }
  /// Empty unless one of this rank's buffers holds all of the bytes.
  Found find(const void* start, size_t bytes, bool on_device) const;
  /// Null unless `rank` has a buffer that holds them.
  std::shared_ptr<const Shelf> resolve(int rank, Location location, size_t bytes) const;

 private:
  struct Own {
    std::weak_ptr<const Registration> registration;
    uint64_t bytes;
    uint32_t number;
    bool is_on_device;
  };

  mutable std::mutex mutex_;
  std::multimap<uintptr_t, Own, std::greater<>> own_;                         // By address.
  std::map<std::pair<int, uint32_t>, std::shared_ptr<const Shelf>> shelves_;  // By rank and number.
  uint32_t added_ = 0;
  std::atomic<bool> is_in_use_ = false;
};

}  // namespace plait::comm
