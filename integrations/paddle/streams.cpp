// Streams and events. Both are lists of the sends and receives that they still wait for.
#include <algorithm>
#include <chrono>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "plugin.h"

namespace plait::paddle_plugin {
namespace {

class Transfer {
 public:
  Transfer(plait_request_t request, std::shared_ptr<const void> sent, const void* received,
           size_t bytes)
      : request_(request),
        sent_(std::move(sent)),
        received_(static_cast<const char*>(received)),
        bytes_(bytes) {}

  bool writes(const void* memory, size_t bytes) const {
    const auto* first = static_cast<const char*>(memory);
    return first < received_ + bytes_ && received_ < first + bytes;
  }

  bool is_receive() const { return bytes_ > 0; }
  bool is_leaving() { return !is_receive() && !is_done(); }

  /// Never throws: Paddle asks in destructors.
  bool is_done() {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    int done = lock && request_ == nullptr;
    if (lock && !done && plait_request_test(request_, &done) == PLAIT_SUCCESS && done) {
      collect();
    }
    return done != 0;
  }

  bool has_succeeded() { return is_done() && failure_.empty(); }

  /// The first wait reports a failure. Later calls on the communicator meet it anyway.
  void wait() {
    const std::scoped_lock lock(mutex_);
    if (request_ != nullptr) {
      collect();
    }
    if (!failure_.empty() && !std::exchange(is_reported_, true)) {
      fail(failure_);
    }
  }

 private:
  void collect() {
    if (plait_request_wait(std::exchange(request_, nullptr)) != PLAIT_SUCCESS) {
      failure_ = plait_last_error();
    }
    sent_.reset();
  }

  std::mutex mutex_;
  plait_request_t request_;
  std::shared_ptr<const void> sent_;
  const char* const received_;
  const size_t bytes_;
  std::string failure_;
  bool is_reported_ = false;
};

using Transfers = std::vector<std::shared_ptr<Transfer>>;

struct Streams {
  std::mutex mutex;  // Also of every list. Nothing waits under it.
  std::set<Transfers*> all;
};

// Paddle destroys streams after the plugin's static objects.
Streams& streams() {
  static auto* const instance = new Streams;
  return *instance;
}

template <class Handle>
Transfers* list_of(Handle handle) {
  return reinterpret_cast<Transfers*>(handle);
}

template <class Handle>
Transfers unfinished(Handle handle) {
  if (handle == nullptr) {
    return {};
  }
  const std::scoped_lock lock(streams().mutex);
  std::erase_if(*list_of(handle), [](const auto& transfer) { return transfer->has_succeeded(); });
  return *list_of(handle);
}

Transfers of_all_streams() {
  const std::scoped_lock lock(streams().mutex);
  Transfers all;
  for (const Transfers* stream : streams().all) {
    all.insert(all.end(), stream->begin(), stream->end());
  }
  return all;
}

template <class Handle>
C_Status synchronize(C_Device /*device*/, Handle handle) {
  for (const auto& transfer : unfinished(handle)) {
    transfer->wait();
  }
  return C_SUCCESS;
}

template <class Handle>
C_Status query(C_Device /*device*/, Handle handle) {
  return std::ranges::all_of(unfinished(handle), &Transfer::is_done) ? C_SUCCESS : C_FAILED;
}

}  // namespace

void enqueue(C_Stream stream, plait_request_t request, std::shared_ptr<const void> sent,
             const void* received, size_t received_bytes) {
  auto transfer = std::make_shared<Transfer>(request, std::move(sent), received, received_bytes);
  if (stream == nullptr) {
    return transfer->wait();
  }
  const std::scoped_lock lock(streams().mutex);
  list_of(stream)->push_back(std::move(transfer));
}

void finish(C_Stream stream) { synchronize(nullptr, stream); }

void finish_writing(C_Stream stream, const void* memory, size_t bytes) {
  for (const auto& transfer : unfinished(stream)) {
    if (transfer->writes(memory, bytes)) {
      transfer->wait();
    }
  }
}

void finish_receiving(C_Stream stream) {
  for (const auto& transfer : unfinished(stream)) {
    if (transfer->is_receive()) {
      transfer->wait();
    }
  }
}

bool winds_down() {
  using namespace std::chrono_literals;
  static const auto deadline = std::chrono::steady_clock::now() + 10s;
  const Transfers all = of_all_streams();
  while (std::ranges::any_of(all, &Transfer::is_leaving) &&
         std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
  }
  return std::ranges::all_of(all, &Transfer::is_done);
}

void add_streams(C_DeviceInterface& table) {
  table.create_stream = [](C_Device, C_Stream* stream) {
    const std::scoped_lock lock(streams().mutex);
    *stream = reinterpret_cast<C_Stream>(*streams().all.insert(new Transfers).first);
    return C_SUCCESS;
  };
  // One with work stays, since Plait still reads its copies of what is sent.
  table.destroy_stream = [](C_Device, C_Stream stream) {
    if (unfinished(stream).empty()) {
      const std::scoped_lock lock(streams().mutex);
      streams().all.erase(list_of(stream));
      delete list_of(stream);
    }
    return C_SUCCESS;
  };
  table.create_event = [](C_Device, C_Event* event) {
    return *event = reinterpret_cast<C_Event>(new Transfers), C_SUCCESS;
  };
  table.destroy_event = [](C_Device, C_Event event) { return delete list_of(event), C_SUCCESS; };
  table.record_event = [](C_Device, C_Stream stream, C_Event event) {
    Transfers transfers = unfinished(stream);
    const std::scoped_lock lock(streams().mutex);
    *list_of(event) = std::move(transfers);
    return C_SUCCESS;
  };
  table.query_stream = query<C_Stream>;
  table.query_event = query<C_Event>;
  table.synchronize_stream = synchronize<C_Stream>;
  table.synchronize_event = synchronize<C_Event>;
  // Kernels run on the caller's thread, so that is what waits.
  table.stream_wait_event = [](C_Device device, C_Stream, C_Event event) {
    return synchronize(device, event);
  };
  table.stream_add_callback = [](C_Device device, C_Stream stream, C_Callback call, void* data) {
    finish(stream);
    C_Status status = C_SUCCESS;
    call(device, stream, data, &status);
    return status;
  };
  table.synchronize_device = [](C_Device device) {
    Transfers all = of_all_streams();
    return synchronize(device, &all);
  };
}

}  // namespace plait::paddle_plugin
