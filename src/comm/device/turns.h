#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <set>

namespace plait::comm {

/// A queue for any threads, in which a place lasts until it is let go of.
class Turns : public std::enable_shared_from_this<Turns> {
 public:
  using Place = std::shared_ptr<const uint64_t>;

  Place join() {
    const std::scoped_lock lock(mutex_);
    return {&*waiting_.insert(++joined_).first, [self = shared_from_this()](const uint64_t* place) {
              const std::scoped_lock leaving(self->mutex_);
              self->waiting_.erase(uint64_t{*place});
            }};
  }

  bool is_first(const Place& place) {
    const std::scoped_lock lock(mutex_);
    return *waiting_.begin() == *place;
  }

 private:
  std::mutex mutex_;
  uint64_t joined_ = 0;
  std::set<uint64_t> waiting_;
};

}  // namespace plait::comm
