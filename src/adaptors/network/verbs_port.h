#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <string_view>

#include "plait/network_adaptor.h"

namespace plait::comm {

/// Throws "Cannot `action`" with `error`, an errno, unless that is 0.
void check_verb(int error, std::string_view action);

/// Owns what a verb has made, or throws its `errno`.
template <class Object>
std::shared_ptr<Object> made_by_verb(Object* object, int (*destroy)(Object*),
                                     std::string_view action) {
  check_verb(object != nullptr ? 0 : errno != 0 ? errno : EIO, action);
  return {object, destroy};
}

/// The RDMA device, port and GID behind an interface.
struct VerbsPort {
  VerbsPort(const char* name, const char* interface, const char* ip);

  bool is_reliable;
  std::shared_ptr<ibv_context> context;
  std::shared_ptr<ibv_pd> domain;
  ibv_device_attr device = {};
  ibv_port_attr port = {};  // NOLINT(*-enum-default-initialization): a query fills it.
  ibv_gid_entry gid = {};
};

class VerbsRegistration {
 public:
  VerbsRegistration(const VerbsPort& port, const plait_memory_t& memory);

  std::string_view key() const;
  uint32_t own_key() const { return region_->lkey; }

 private:
  std::shared_ptr<ibv_mr> region_;
};

}  // namespace plait::comm
