#pragma once

#include <ucp/api/ucp.h>

#include <deque>
#include <map>
#include <memory>
#include <string>

#include "base/shared_object.h"
#include "plait/network_adaptor.h"

namespace plait::comm {

const SharedObject& ucx_library();

/// One of its functions.
#define PLAIT_UCX(name)                                                                          \
  ([] {                                                                                          \
    static auto* const function = reinterpret_cast<decltype(&(name))>(ucx_library().get(#name)); \
    return function;                                                                             \
  }())

/// Throws "Cannot `action`" with the status, unless that is UCS_OK.
void check_ucx(ucs_status_t status, std::string_view action);

/// A context and a worker on one interface, which all its links share.
class UcxPort {
 public:
  /// Packets are active messages with this id, whose header is the cookie of their inbox.
  static constexpr unsigned kPacket = 0;
  using Inbox = std::deque<std::string>;

  UcxPort(const char* name, const char* interface, const char* ip);

  ucp_context_h context() const { return context_.get(); }
  ucp_worker_h worker() const { return worker_.get(); }
  const std::string& address() const { return address_; }
  std::map<uint64_t, Inbox*>& inboxes() { return inboxes_; }

  /// Does some of the work of all links.
  void progress();
  /// After something was started that needs `progress`.
  void stir() { is_armed_ = false; }
  plait_watch_t watch(bool is_ready) const { return {descriptor_, 0, is_ready || !is_armed_}; }

 private:
  static ucs_status_t arrive(void* port, const void* header, size_t header_bytes, void* data,
                             size_t bytes, const ucp_am_recv_param_t* parameters);

  std::map<uint64_t, Inbox*> inboxes_;
  std::shared_ptr<ucp_context> context_;
  std::shared_ptr<ucp_worker> worker_;
  std::string address_;
  int descriptor_ = -1;
  bool is_armed_ = false;
};

class UcxRegistration {
 public:
  UcxRegistration(const UcxPort& port, const plait_memory_t& memory);

  const std::string& key() const { return key_; }
  ucp_mem_h handle() const { return handle_.get(); }
  ucs_memory_type_t type() const { return type_; }

 private:
  ucs_memory_type_t type_;
  std::shared_ptr<ucp_mem> handle_;
  std::string key_;
};

}  // namespace plait::comm
