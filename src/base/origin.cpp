#include "base/origin.h"

#include <pthread.h>

#include "base/error.h"

namespace plait {

uint64_t Origin::forks_so_far_ = 0;

Origin::Origin(std::string_view owner) : owner_(owner), forks_(forks_so_far_) {
  [[maybe_unused]] static const int once =
      pthread_atfork(nullptr, nullptr, [] { ++forks_so_far_; });
}

void Origin::require_here(std::string_view operation) const {
  require(is_here(), operation, "This process is a fork of the one that made the ", owner_,
          ". Use it in that process only.");
}

}  // namespace plait
