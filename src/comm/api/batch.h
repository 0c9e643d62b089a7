#pragma once

#include <exception>
#include <memory>
#include <utility>
#include <vector>

#include "comm/communicator.h"
#include "comm/window/window.h"
#include "plait/comm.h"

struct plait_request {
  struct Part {
    plait::comm::Communicator* communicator;  // May be gone once the request is done.
    std::shared_ptr<plait::comm::Request> request;
  };

  std::vector<Part> parts;
  std::exception_ptr failure;  // Why the parts after these did not start.
};

namespace plait::comm::api {

/// Tasks that start together, on any number of communicators.
class Batch {
 public:
  /// `source`, unless null, gets the rank that a receive took its data from.
  void add(plait_comm& comm, Task task, int* source);
  /// A one-sided call, which must be all of the batch.
  void add(plait_comm& comm, Window& window, const Access& access);
  /// Waits for the tasks if `request` is null.
  void start(plait_request_t* request) &&;

 private:
  struct Share {
    plait_comm* comm;
    std::vector<Task> tasks = {};
    std::vector<std::pair<size_t, int*>> sources = {};  // With each, the index of its task.
    Device::Handle ready = {};                          // An event on the communicator's stream,
    Device::Handle gate = {};                           // and what holds that after it.
    Window* window = nullptr;
    Access access = {};
  };

  bool order_on_streams(bool holds);
  static std::shared_ptr<Request> start(Share share);

  std::vector<Share> shares_;
};

}  // namespace plait::comm::api
