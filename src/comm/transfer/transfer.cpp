#include "comm/transfer/transfer.h"

#include <utility>

#include "comm/net/descriptor.h"

namespace plait::comm::transfer {

bool Transfer::is_done(Duration patience) {
  Owner spent;
  std::unique_lock lock(mutex_);
  if (patience > Duration::zero()) {
    finished_.wait_until(lock, deadline_after(patience), [&] { return is_done_; });
  }
  if (is_done_) {
    spent.swap(owner_);
  }
  return is_done_;
}

void Transfer::wait() {
  is_done(Duration::max());
  if (fault_) {
    fault_->raise(operation_);
  }
}

void Transfer::finish(std::optional<Fault> fault) {
  const std::scoped_lock lock(mutex_);
  fault_ = std::move(fault);
  is_done_ = true;
  finished_.notify_all();
}

}  // namespace plait::comm::transfer
