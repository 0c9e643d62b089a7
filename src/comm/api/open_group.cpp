#include "comm/api/open_group.h"

#include <optional>
#include <utility>

#include "comm/api/boundary.h"

namespace plait::comm::api {
namespace {

thread_local std::optional<OpenGroup> open_group;

void require_no_request(std::string_view operation, const plait_request_t* request) {
  require(request == nullptr, operation,
          "A call inside a group has no request of its own. Pass null here, and take the request "
          "of the outermost plait_group_end.");
}

}  // namespace

OpenGroup* OpenGroup::look_up() { return open_group ? &*open_group : nullptr; }

void OpenGroup::start() {
  if (open_group) {
    ++open_group->depth_;
  } else {
    open_group.emplace();
  }
}

void OpenGroup::end(plait_request_t* request) {
  if (request != nullptr) {
    *request = nullptr;
  }
  require(open_group.has_value(), "group_end",
          "This thread has no open group. Call plait_group_start first.");
  if (--open_group->depth_ > 0) {
    try {
      require_no_request("group_end", request);
    } catch (...) {
      open_group->spoil();
      throw;
    }
    return;
  }
  Batch batch = std::move(open_group->batch_);
  const std::exception_ptr refusal = open_group->refusal_;
  open_group.reset();
  if (refusal) {
    std::rethrow_exception(refusal);
  }
  std::move(batch).start(request);
}

void OpenGroup::add(std::string_view operation, plait_comm& comm, Task task, int* source,
                    const plait_request_t* request) {
  require_no_request(operation, request);
  check(task, comm.communicator->rank(), comm.communicator->ranks());
  batch_.add(comm, std::move(task), source);
}

void OpenGroup::spoil() {
  if (!refusal_) {
    refusal_ = std::current_exception();
  }
}

void require_no_group(std::string_view operation) {
  require(OpenGroup::of_this_thread() == nullptr, operation,
          "This cannot be part of a group. Call plait_group_end first.");
}

}  // namespace plait::comm::api

using namespace plait::comm::api;

plait_status_t plait_group_start() { return status_of(OpenGroup::start); }

plait_status_t plait_group_end(plait_request_t* request) {
  return status_of([&] { OpenGroup::end(request); });
}
