// Plait's windows for C++17 and later, over plait/window.h, which gives the rules of each call.
#ifndef PLAIT_WINDOW_HPP_
#define PLAIT_WINDOW_HPP_

#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>

#include "plait/comm.hpp"
#include "plait/window.h"

namespace plait::ccl {

/// `size()` elements on each rank. Counts and offsets are in elements. A call blocks, unless it is
/// given a request to fill.
template <class T>
class Window {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  /// Zeros. These two are collectives.
  Window(Communicator& comm, size_t count) : size_(count) {
    void* memory = nullptr;
    check(plait_window_alloc(comm.handle(), bytes_of(count), &memory, &window_));
    data_ = static_cast<T*>(memory);
  }
  /// The caller's memory, which must outlive the window.
  Window(Communicator& comm, T* first, size_t count) : data_(first), size_(count) {
    check(plait_window_register(comm.handle(), first, bytes_of(count), &window_));
  }
  Window(Window&& other) noexcept { swap(other); }
  Window& operator=(Window&& other) noexcept {
    Window(std::move(other)).swap(*this);
    return *this;
  }
  ~Window() { plait_window_free(window_); }

  plait_window_t handle() const { return window_; }
  T* data() const { return data_; }
  size_t size() const { return size_; }
  /// Null unless this rank can load and store it.
  T* data_of(int peer) const {
    void* memory = nullptr;
    check(plait_window_peer(window_, peer, &memory));
    return static_cast<T*>(memory);
  }

  void put(const T* input, size_t count, int peer, size_t offset, Request* request = nullptr) {
    call(request, plait_put, input, bytes_of(count), window_, peer, bytes_of(offset));
  }
  void get(T* output, size_t count, int peer, size_t offset, Request* request = nullptr) {
    call(request, plait_get, output, bytes_of(count), window_, peer, bytes_of(offset));
  }
  void put_value(uint64_t value, int peer, size_t offset, Request* request = nullptr) {
    call(request, plait_put_value, value, window_, peer, bytes_of(offset));
  }
  void put_signal(const T* input, size_t count, int peer, size_t offset, int signal,
                  Request* request = nullptr) {
    call(request, plait_put_signal, input, bytes_of(count), window_, peer, bytes_of(offset),
         signal);
  }
  void signal(int peer, int signal, Request* request = nullptr) {
    call(request, plait_signal, window_, peer, signal);
  }
  void wait_signal(int peer, int signal, uint64_t count, Request* request = nullptr) {
    call(request, plait_wait_signal, window_, peer, signal, count);
  }
  void flush(int peer = PLAIT_ALL_PEERS, Request* request = nullptr) {
    call(request, plait_flush, window_, peer);
  }

 private:
  static size_t bytes_of(size_t count) {
    if (count > SIZE_MAX / sizeof(T)) {
      throw UsageError("[window] " + std::to_string(count) + " elements do not fit in memory.");
    }
    return count * sizeof(T);
  }

  template <class Function, class... Arguments>
  static void call(Request* request, Function function, Arguments... arguments) {
    plait_request_t started = nullptr;
    if (request != nullptr) {
      request->wait();  // So that the failure of what it held is not lost.
    }
    check(function(arguments..., request != nullptr ? &started : nullptr));
    if (request != nullptr) {
      *request = Request(started);
    }
  }

  void swap(Window& other) noexcept {
    std::swap(window_, other.window_);
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
  }

  plait_window_t window_ = 0;
  T* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace plait::ccl

#endif  // PLAIT_WINDOW_HPP_
