#include "adaptors/network/ucx_port.h"

#include <glob.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>

#include "base/error.h"

namespace plait::comm {
namespace {

constexpr int kMostTurns = 16;

// As it is loaded, UCX takes over the signals of crashes and SIGHUP, and patches mmap and its kin
// in the C library while other threads may be inside them. Only the environment stops it.
SharedObject load_quietly() {
  struct Overrides {
    ~Overrides() { std::ranges::for_each(names, unsetenv); }
    std::vector<const char*> names;
  } overrides;
  for (const auto& [name, value] : {std::pair("UCX_ERROR_SIGNALS", ""),
                                    {"UCX_DEBUG_SIGNO", "0"},
                                    {"UCX_MEM_EVENTS", "no"},
                                    {"UCX_MEMTYPE_CACHE", "no"}}) {
    if (std::getenv(name) == nullptr && setenv(name, value, 0) == 0) {
      overrides.names.push_back(name);
    }
  }
  return {{"libucp.so.0", PLAIT_UCX_LIBRARY}, "Install UCX 1.13 or newer (libucx0)."};
}

std::vector<std::string> paths_like(const std::string& pattern) {
  glob_t found = {};
  glob(pattern.c_str(), 0, nullptr, &found);
  std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

// "ib0,mlx5_0:1": the interface, for TCP, and the RDMA port behind it if there is one.
std::string devices_of(const std::string& interface) {
  const std::string folder = "/sys/class/net/" + interface;
  if (const auto own = paths_like(folder + "/device/infiniband/*"); !own.empty()) {
    int port = 0;
    std::ifstream(folder + "/dev_port") >> port;
    return concat(interface, ',', own[0].substr(own[0].rfind('/') + 1), ':', port + 1);
  }
  // A VLAN or a bond has no device, but a RoCE port has GIDs for it.
  const std::string all = "/sys/class/infiniband/";
  for (const std::string& path : paths_like(all + "*/ports/*/gid_attrs/ndevs/*")) {
    if (std::string name; std::ifstream(path) >> name && name == interface) {
      std::string port = path.substr(all.size(), path.rfind("/gid_attrs") - all.size());
      return concat(interface, ',', port.replace(port.find('/'), std::strlen("/ports/"), ":"));
    }
  }
  return interface;
}

ucp_context_h open_context(const std::string& interface) {
  ucp_config_t* config = nullptr;
  check_ucx(PLAIT_UCX(ucp_config_read)(nullptr, nullptr, &config), "read UCX's settings");
  const std::shared_ptr<ucp_config_t> owner(config, PLAIT_UCX(ucp_config_release));
  const auto set = [&](const char* name, const std::string& value) {
    check_ucx(PLAIT_UCX(ucp_config_modify)(config, name, value.c_str()), concat("set ", name));
  };
  if (std::getenv("UCX_NET_DEVICES") == nullptr) {
    set("NET_DEVICES", devices_of(interface));
  }
  set("MAX_EAGER_RAILS", "1");  // Keeps packets in order.
  if (std::getenv("UCX_TLS") == nullptr) {
    set("TLS", "^sm");
  }
  ucp_params_t parameters = {};
  parameters.field_mask = UCP_PARAM_FIELD_FEATURES;
  parameters.features = UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP;
  ucp_context_h context = nullptr;
  check_ucx(
      PLAIT_UCX(ucp_init_version)(UCP_API_MAJOR, UCP_API_MINOR, &parameters, config, &context),
      "start UCX on " + interface);
  return context;
}

ucs_memory_type_t type_of(const plait_memory_t& memory) {
  const std::string_view device = memory.device != nullptr ? memory.device : "host";
  return device == "host"   ? UCS_MEMORY_TYPE_HOST
         : device == "cuda" ? UCS_MEMORY_TYPE_CUDA
         : device == "hip"  ? UCS_MEMORY_TYPE_ROCM
                            : UCS_MEMORY_TYPE_UNKNOWN;
}

}  // namespace

const SharedObject& ucx_library() {
  static const SharedObject& library = *new SharedObject(load_quietly());
  return library;
}

void check_ucx(ucs_status_t status, std::string_view action) {
  if (status != UCS_OK) {
    fail("ucx", "Cannot ", action, ": ", PLAIT_UCX(ucs_status_string)(status),
         ". UCX_LOG_LEVEL=info tells more.");
  }
}

UcxPort::UcxPort(const char* /*name*/, const char* interface, const char* /*ip*/) {
  ucx_library();
  context_.reset(open_context(interface), PLAIT_UCX(ucp_cleanup));
  ucp_worker_params_t parameters = {};
  parameters.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  parameters.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h made = nullptr;
  check_ucx(PLAIT_UCX(ucp_worker_create)(context(), &parameters, &made), "create a worker");
  worker_.reset(made, PLAIT_UCX(ucp_worker_destroy));
  check_ucx(PLAIT_UCX(ucp_worker_get_efd)(made, &descriptor_), "get the worker's descriptor");

  ucp_am_handler_param_t handler = {};
  handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                       UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
  handler.id = kPacket;
  handler.flags = UCP_AM_FLAG_WHOLE_MSG;
  handler.cb = arrive;
  handler.arg = this;
  check_ucx(PLAIT_UCX(ucp_worker_set_am_recv_handler)(made, &handler), "listen for packets");

  ucp_address_t* address = nullptr;
  size_t bytes = 0;
  check_ucx(PLAIT_UCX(ucp_worker_get_address)(made, &address, &bytes), "get the worker's address");
  address_.assign(reinterpret_cast<const char*>(address), bytes);
  PLAIT_UCX(ucp_worker_release_address)(made, address);
}

void UcxPort::progress() {
  is_armed_ = false;
  for (int turn = 0; turn < kMostTurns && !is_armed_; ++turn) {
    if (PLAIT_UCX(ucp_worker_progress)(worker()) == 0) {
      const ucs_status_t status = PLAIT_UCX(ucp_worker_arm)(worker());
      is_armed_ = status == UCS_OK;
      check_ucx(status == UCS_ERR_BUSY ? UCS_OK : status, "arm the worker");
    }
  }
}

ucs_status_t UcxPort::arrive(void* port, const void* header, size_t header_bytes, void* data,
                             size_t bytes, const ucp_am_recv_param_t* parameters) {
  uint64_t cookie = 0;
  if (header_bytes == sizeof cookie && (parameters->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) == 0) {
    std::memcpy(&cookie, header, sizeof cookie);
    const auto& inboxes = static_cast<UcxPort*>(port)->inboxes_;
    if (const auto inbox = inboxes.find(cookie); inbox != inboxes.end()) {
      inbox->second->emplace_back(static_cast<const char*>(data), bytes);
    }
  }
  return UCS_OK;
}

UcxRegistration::UcxRegistration(const UcxPort& port, const plait_memory_t& memory)
    : type_(type_of(memory)) {
  ucp_context_h context = port.context();
  ucp_context_attr_t facts = {};
  facts.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
  check_ucx(PLAIT_UCX(ucp_context_query)(context, &facts), "list the types of memory");
  if (type_ != UCS_MEMORY_TYPE_HOST && (facts.memory_types >> type_ & 1U) == 0) {
    fail("ucx", "This UCX does not know ", memory.device, " memory. Install one that was built ",
         "for it, use PLAIT_NET=verbs, or leave the buffer unregistered.");
  }
  ucp_mem_map_params_t parameters = {};
  parameters.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                          UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  parameters.address = memory.address;
  parameters.length = memory.bytes;
  parameters.memory_type = type_;
  ucp_mem_h made = nullptr;
  check_ucx(PLAIT_UCX(ucp_mem_map)(context, &parameters, &made),
            concat("register ", memory.bytes, " bytes"));
  handle_.reset(made, [context](ucp_mem_h handle) { PLAIT_UCX(ucp_mem_unmap)(context, handle); });
  void* key = nullptr;
  size_t bytes = 0;
  check_ucx(PLAIT_UCX(ucp_rkey_pack)(context, made, &key, &bytes), "pack a key");
  key_.assign(static_cast<const char*>(key), bytes);
  PLAIT_UCX(ucp_rkey_buffer_release)(key);
}

}  // namespace plait::comm
