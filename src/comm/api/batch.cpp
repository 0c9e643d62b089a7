#include "comm/api/batch.h"

#include <algorithm>

#include "comm/api/boundary.h"

namespace plait::comm::api {
namespace {

/// Returns the first failure, once no part can touch its buffers.
std::exception_ptr outcome_of(const plait_request& whole) {
  std::exception_ptr first = whole.failure;
  for (const auto& [communicator, request] : whole.parts) {
    try {
      if (!request->is_done()) {
        communicator->wait(*request);
      }
      first = first ? first : request->failure();
    } catch (...) {
      first = first ? first : std::current_exception();
    }
  }
  return first;
}

void wait_for(const plait_request& whole) {
  if (const auto failure = outcome_of(whole)) {
    std::rethrow_exception(failure);
  }
}

}  // namespace

void Batch::add(plait_comm& comm, Task task, int* source) {
  auto share = std::ranges::find(shares_, &comm, &Share::comm);
  if (share == shares_.end()) {
    share = shares_.insert(share, {&comm});
  }
  if (source != nullptr) {
    share->sources.emplace_back(share->tasks.size(), source);
  }
  share->tasks.push_back(std::move(task));
}

void Batch::add(plait_comm& comm, Window& window, const Access& access) {
  shares_.push_back({.comm = &comm, .window = &window, .access = access});
}

// Says whether every stream is held. Communicators may share one, so no hold precedes an event.
bool Batch::order_on_streams(bool holds) {
  std::vector<std::pair<Share*, void*>> ordered;
  for (Share& share : shares_) {
    if (void* const stream = share.comm->stream; stream != PLAIT_NO_STREAM) {
      const auto device = share.comm->communicator->device();
      device->record(share.ready = device->create_event(), stream);
      ordered.emplace_back(&share, stream);
    }
  }
  return std::ranges::all_of(ordered, [&](const auto& each) {
    const auto& [share, stream] = each;
    const Communicator& communicator = *share->comm->communicator;
    // A vendor's library may wait for the whole device as it connects or aborts.
    return holds && !communicator.has_device_library() &&
           (share->gate = communicator.device()->hold(stream)) != nullptr;
  });
}

std::shared_ptr<Request> Batch::start(Share share) {
  Communicator& communicator = *share.comm->communicator;
  RequestOptions options;
  if (share.ready) {
    options.is_ready = [device = communicator.device(), ready = std::move(share.ready)] {
      return device->is_done(ready);
    };
  }
  if (!share.sources.empty() || share.gate) {
    options.after = [sources = std::move(share.sources),
                     gate = std::move(share.gate)](const Request& request) {
      for (const auto& [index, source] : sources) {
        *source = request.source(index);
      }
    };
  }
  return share.window != nullptr ? share.window->start(share.access, std::move(options))
                                 : communicator.start(std::move(share.tasks), std::move(options));
}

void Batch::start(plait_request_t* request) && {
  const bool may_return = order_on_streams(request != nullptr);
  auto whole = std::make_unique<plait_request>();
  whole->parts.reserve(shares_.size());
  try {
    for (Share& share : shares_) {
      Communicator* const communicator = share.comm->communicator.get();
      whole->parts.push_back({communicator, start(std::move(share))});
    }
  } catch (...) {
    if (whole->parts.empty()) {
      throw;
    }
    whole->failure = std::current_exception();
  }
  if (request != nullptr) {
    if (!may_return) {
      outcome_of(*whole);
    }
    *request = whole.release();
  } else {
    wait_for(*whole);
  }
}

}  // namespace plait::comm::api

using namespace plait::comm::api;

plait_status_t plait_request_test(plait_request_t request, int* done) {
  return status_of([&] {
    const auto& parts = pointee(request, "request_test", "request").parts;
    pointee(done, "request_test", "done") =
        std::ranges::all_of(parts, [](const auto& part) { return part.request->is_done(); });
  });
}

plait_status_t plait_request_wait(plait_request_t request) {
  const std::unique_ptr<plait_request> owner(request);
  return status_of([&] { wait_for(pointee(request, "request_wait", "request")); });
}
