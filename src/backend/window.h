#pragma once

#include <ATen/core/Tensor.h>

#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "base/origin.h"
#include "comm/communicator.h"
#include "comm/window/window.h"

namespace plait::backend {

/// A window of a "plait" group as a tensor. Offsets count its elements. On an accelerator a call
/// follows the work that the current stream has. Any thread may call any function.
class TensorWindow {
 public:
  /// A call that goes on in the background.
  struct Work {
    bool is_completed() const { return request->is_done(); }
    void wait() const;

    std::weak_ptr<comm::Communicator> peers;
    std::shared_ptr<comm::Request> request;
  };

  /// These two are collectives.
  TensorWindow(c10d::Backend& backend, at::IntArrayRef sizes, at::ScalarType type,
               c10::Device device);
  TensorWindow(c10d::Backend& backend, const at::Tensor& tensor);

  /// This rank's. It stays valid after `free`, as does a peer's.
  at::Tensor tensor() const { return tensor_.detach(); }
  /// Nothing unless this rank maps it.
  std::optional<at::Tensor> tensor_of(int peer);

  /// Each gives its work if it `is_async`, and otherwise blocks.
  std::optional<Work> put(const at::Tensor& input, int peer, int64_t offset,
                          std::optional<int> signal, bool is_async);
  std::optional<Work> get(const at::Tensor& output, int peer, int64_t offset, bool is_async);
  /// `element` is one of the window's type, on the CPU.
  void put_value(const at::Tensor& element, int peer, int64_t offset);
  void signal(int peer, int signal);
  void wait_signal(int peer, int signal, int64_t count);
  uint64_t signal_count(int peer, int signal);
  void flush(std::optional<int> peer);
  void free();

 private:
  std::shared_ptr<comm::Window> window(std::string_view operation);
  size_t bytes_before(std::string_view operation, int64_t offset, int64_t count) const;
  void check_buffer(std::string_view operation, const at::Tensor& buffer) const;
  std::optional<Work> submit(comm::Access access, const at::Tensor& buffer = {},
                             bool is_async = false);
  comm::RequestOptions follow_stream() const;

  const Origin origin_{"window"};
  std::weak_ptr<comm::Communicator> peers_;
  at::Tensor tensor_;
  std::shared_ptr<c10::DataPtr> memory_;  // A registered tensor's, which may be given other memory.
  std::mutex mutex_;
  std::list<std::pair<std::shared_ptr<comm::Request>, c10::Storage>> in_use_;
  std::shared_ptr<comm::Window> window_;  // Last, since its end waits for the calls.
};

}  // namespace plait::backend
