#include "backend/window.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstring>
#include <utility>

#include "backend/backend.h"
#include "backend/operand.h"
#include "base/error.h"

namespace plait::backend {
namespace {

std::shared_ptr<comm::Communicator> peers_for_window(c10d::Backend& backend, c10::Device device) {
  auto peers = communicator_of(backend);
  require(peers != nullptr, "window", "The group's backend is ", backend.getBackendName(),
          ". Use a plait group.");
  if (!device.is_cpu()) {
    serve(*peers, device);
  }
  return peers;
}

at::Tensor tensor_over(const std::shared_ptr<std::byte>& memory, at::IntArrayRef sizes,
                       const at::TensorOptions& options) {
  return at::from_blob(memory.get(), sizes, [memory](void* /*data*/) {}, options, options.device());
}

// Peers would go on writing to any memory that the storage left. It cannot be kept from
// share_memory_, so the result owns ordinary memory together with it.
std::shared_ptr<c10::DataPtr> pin_down(c10::StorageImpl& storage) {
  using Owner = std::shared_ptr<c10::DataPtr>;
  constexpr c10::DeleterFnPtr kLetGo = [](void* owner) { delete static_cast<Owner*>(owner); };
  storage.set_resizable(false);
  const c10::DataPtr& memory = storage.mutable_data_ptr();
  if (const auto* const owner = memory.cast_context<Owner>(kLetGo)) {
    return *owner;
  }
  if (!memory.device().is_cpu() || memory.get_context() != memory.get()) {
    return nullptr;
  }
  Owner owner = std::make_shared<c10::DataPtr>();
  *owner = storage.set_data_ptr({memory.get(), new Owner(owner), kLetGo, memory.device()});
  return owner;
}

int users_signal(std::string_view operation, int signal) {
  if (signal < 0 || signal >= comm::kUserSignals) {
    comm::refuse_signal(operation, signal);
  }
  return signal;
}

}  // namespace

void TensorWindow::Work::wait() const {
  if (const auto alive = peers.lock()) {
    alive->wait(*request);
  } else if (request->is_done() && request->failure()) {
    std::rethrow_exception(request->failure());
  } else if (!request->is_done()) {
    fail("wait", "The window's group was destroyed with work under way.");
  }
}

TensorWindow::TensorWindow(c10d::Backend& backend, at::IntArrayRef sizes, at::ScalarType type,
                           c10::Device device) {
  const auto options = at::dtype(type).device(device);
  const auto peers = peers_for_window(backend, device);
  peers_ = peers;
  window_ =
      peers->open_window(at::empty(sizes, options.device(at::kMeta)).nbytes(), !device.is_cpu());
  tensor_ = tensor_over(window_->memory_of(window_->rank()), sizes, options);
}

TensorWindow::TensorWindow(c10d::Backend& backend, const at::Tensor& tensor)
    : tensor_(tensor.detach()) {
  elements_of("window", tensor);
  require(tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg(), "window",
          "The tensor has sizes ", tensor.sizes(), " and strides ", tensor.strides(),
          ". Use a contiguous one.");
  const auto peers = peers_for_window(backend, tensor.device());
  memory_ = pin_down(*tensor_.storage().unsafeGetStorageImpl());
  peers_ = peers;
  if (!tensor.is_cpu()) {  // Peers may read it from now on.
    c10::impl::VirtualGuardImpl(tensor.device().type()).getStream(tensor.device()).synchronize();
  }
  window_ = peers->register_window(tensor_.data_ptr(), tensor_.nbytes(), !tensor.is_cpu());
}

std::shared_ptr<comm::Window> TensorWindow::window(std::string_view operation) {
  origin_.require_here(operation);
  const std::scoped_lock lock(mutex_);
  require(window_ != nullptr, operation, "The window was freed.");
  require(tensor_.numel() == 0 || tensor_.const_data_ptr() == window_->data(), operation,
          "The window's tensor was given other memory, as by share_memory_. Open a new window.");
  return window_;
}

std::optional<at::Tensor> TensorWindow::tensor_of(int peer) {
  const auto own = window("tensor_of");
  own->check_peer("tensor_of", peer);
  if (peer == own->rank()) {
    return tensor();
  }
  return own->data_of(peer) == nullptr
             ? std::nullopt
             : std::optional(tensor_over(own->memory_of(peer), tensor_.sizes(), tensor_.options()));
}

size_t TensorWindow::bytes_before(std::string_view operation, int64_t offset, int64_t count) const {
  require(0 <= offset && offset <= tensor_.numel() - count, operation, count,
          " elements at offset ", offset, " lie outside the window, which has ", tensor_.numel(),
          " elements.");
  return offset * tensor_.element_size();
}

void TensorWindow::check_buffer(std::string_view operation, const at::Tensor& buffer) const {
  elements_of(operation, buffer);
  check_same_type(operation, tensor_, buffer);
  require(buffer.is_cpu() || buffer.device() == tensor_.device(), operation, "The tensor is on ",
          buffer.device(), ", but the window is on ", tensor_.device(), '.');
}

std::optional<TensorWindow::Work> TensorWindow::put(const at::Tensor& input, int peer,
                                                    int64_t offset, std::optional<int> signal,
                                                    bool is_async) {
  check_buffer("put", input);
  const at::Tensor dense = input.detach().resolve_conj().resolve_neg().contiguous();
  return submit(comm::Access::put(dense.const_data_ptr(), dense.nbytes(), peer,
                                  bytes_before("put", offset, dense.numel()),
                                  signal ? users_signal("put", *signal) : comm::kNoSignal),
                dense, is_async);
}

std::optional<TensorWindow::Work> TensorWindow::get(const at::Tensor& output, int peer,
                                                    int64_t offset, bool is_async) {
  check_buffer("get", output);
  require(output.is_contiguous() && !output.is_conj() && !output.is_neg(), "get",
          "The output has sizes ", output.sizes(), " and strides ", output.strides(),
          ". Use a contiguous one.");
  return submit(comm::Access::get(output.data_ptr(), output.nbytes(), peer,
                                  bytes_before("get", offset, output.numel())),
                output, is_async);
}

void TensorWindow::put_value(const at::Tensor& element, int peer, int64_t offset) {
  const size_t place = bytes_before("put_value", offset, 1);
  auto access = comm::Access::put(element.const_data_ptr(), element.nbytes(), peer, place);
  if (uint64_t word = 0; element.nbytes() == sizeof word) {
    std::memcpy(&word, element.const_data_ptr(), sizeof word);
    access = comm::Access::put_value(word, peer, place);
  }
  submit(access);
}

void TensorWindow::signal(int peer, int signal) {
  submit(comm::Access::signal(peer, users_signal("signal", signal)));
}

void TensorWindow::wait_signal(int peer, int signal, int64_t count) {
  require(count >= 0, "wait_signal", "The count is ", count, ". Use 0 or more.");
  window("wait_signal")->run(comm::Access::wait(peer, users_signal("wait_signal", signal), count));
}

uint64_t TensorWindow::signal_count(int peer, int signal) {
  const auto own = window("signal_count");
  own->check_peer("signal_count", peer);
  return own->count(peer, users_signal("signal_count", signal));
}

void TensorWindow::flush(std::optional<int> peer) {
  if (peer) {
    window("flush")->check_peer("flush", *peer);
  }
  submit(comm::Access::flush(peer.value_or(comm::kAnyRank)));
}

void TensorWindow::free() {
  std::unique_lock lock(mutex_);
  const auto freed = std::exchange(window_, nullptr);
  lock.unlock();
  // Calls of other threads hold it too, and each of those has a deadline.
  for (const auto start = comm::Clock::now(); origin_.is_here() && freed.use_count() > 1;) {
    comm::pause_polling(start);
  }
}

comm::RequestOptions TensorWindow::follow_stream() const {
  if (tensor_.is_cpu()) {
    return {};
  }
  const c10::Device device = tensor_.device();
  const auto event = std::make_shared<c10::Event>(device.type());
  event->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  return {.is_ready = [event] { return event->query(); }};
}

std::optional<TensorWindow::Work> TensorWindow::submit(comm::Access access,
                                                       const at::Tensor& buffer, bool is_async) {
  const auto own = window(access.name());
  access.on_device = buffer.defined() && !buffer.is_cpu();
  access.keeps_turn = !tensor_.is_cpu();
  if (tensor_.is_cpu() && !is_async) {
    own->run(access);
    return std::nullopt;
  }
  decltype(in_use_) released;  // Letting go of a tensor may take the GIL, so the lock goes first.
  std::unique_lock lock(mutex_);
  while (!in_use_.empty() && in_use_.front().first->is_done()) {
    released.splice(released.end(), in_use_, in_use_.begin());
  }
  Work work{peers_, own->start(access, follow_stream())};
  if (is_async) {
    in_use_.emplace_back(work.request, buffer.storage());
    return work;
  }
  lock.unlock();
  work.wait();
  return std::nullopt;
}

}  // namespace plait::backend
