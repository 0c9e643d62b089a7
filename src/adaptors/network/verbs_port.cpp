#include "adaptors/network/verbs_port.h"

#include <arpa/inet.h>
#include <net/if.h>

#include <cstring>
#include <fstream>
#include <optional>
#include <span>
#include <system_error>
#include <vector>

#include "base/mappings.h"
#include "comm/plugins/network_table.h"

namespace plait::comm {
namespace {

// Tells which GID belongs to an interface. On RoCE v2 it is the IP address. On InfiniBand its
// second half, the port's GUID, ends the 20 bytes of the interface's hardware address.
class GidMatcher {
 public:
  GidMatcher(const char* interface, const std::string& ip) : index_(if_nametoindex(interface)) {
    const bool is_six = ip.find(':') != std::string::npos;
    inet_pton(AF_INET6, (is_six ? ip : "::ffff:" + ip).c_str(), ip_.raw);
    std::ifstream file(concat("/sys/class/net/", interface, "/address"));
    for (unsigned byte = 0; file >> std::hex >> byte; file.ignore()) {
      hardware_.push_back(byte);
    }
  }

  bool operator()(const ibv_gid_entry& entry) const {
    if (entry.gid_type == IBV_GID_TYPE_IB) {
      return hardware_.size() == 20 && std::memcmp(&hardware_[12], &entry.gid.raw[8], 8) == 0;
    }
    return entry.gid_type == IBV_GID_TYPE_ROCE_V2 && entry.ndev_ifindex == index_ &&
           std::memcmp(ip_.raw, entry.gid.raw, sizeof ip_.raw) == 0;
  }

 private:
  unsigned index_;
  ibv_gid ip_ = {};
  std::vector<uint8_t> hardware_;
};

// Among those of `own.context`.
bool find_port(VerbsPort& own, const GidMatcher& matches) {
  ibv_context* const context = own.context.get();
  check_verb(ibv_query_device(context, &own.device), "query an RDMA device");
  for (unsigned number = 1; number <= own.device.phys_port_cnt; ++number) {
    check_verb(ibv_query_port(context, number, &own.port), "query an RDMA port");
    for (int index = 0; index < own.port.gid_tbl_len; ++index) {
      if (ibv_query_gid_ex(context, number, index, &own.gid, 0) == 0 && matches(own.gid)) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace

void check_verb(int error, std::string_view action) {
  if (error != 0) {
    fail("verbs", "Cannot ", action, ": ", std::generic_category().message(error), '.',
         error == ENOMEM ? " Raise the limit on locked memory (ulimit -l)." : "");
  }
}

VerbsPort::VerbsPort(const char* name, const char* interface, const char* ip)
    : is_reliable(name == std::string_view("verbs")) {
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> devices(ibv_get_device_list(&count),
                                                                     ibv_free_device_list);
  const GidMatcher matches(interface, ip);
  std::string others;
  for (ibv_device* each : std::span(devices.get(), devices ? count : 0)) {
    others += concat(others.empty() ? "" : ", ", ibv_get_device_name(each));
    ibv_context* const opened = ibv_open_device(each);
    if (opened == nullptr) {  // A container may see devices that are not its own.
      others += concat(" (", system_error_text(), ')');
      continue;
    }
    context.reset(opened, ibv_close_device);
    if (!find_port(*this, matches)) {
      continue;
    }
    if (port.state != IBV_PORT_ACTIVE) {
      fail("verbs", "Port ", gid.port_num, " of ", ibv_get_device_name(each), ", behind ",
           interface, ", is not active. Check its cable and the subnet manager.");
    }
    domain = made_by_verb(ibv_alloc_pd(opened), ibv_dealloc_pd, "make a protection domain");
    return;
  }
  fail("verbs", "No InfiniBand or RoCE v2 port is behind ", interface, " (", ip,
       "). This host's RDMA devices: ", others.empty() ? "none" : others,
       ". Set PLAIT_INTERFACE to the interface of one, or unset PLAIT_NET.");
}

// Device memory without a DMA-BUF goes by its address, which needs the vendor's peer memory module.
VerbsRegistration::VerbsRegistration(const VerbsPort& port, const plait_memory_t& memory) {
  constexpr int kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ;
  const std::string action = concat(
      "register ", memory.bytes, " bytes of ", memory.device != nullptr ? memory.device : "host",
      " memory",
      memory.device != nullptr ? ", which needs DMA-BUF or a peer memory module in the kernel"
                               : "");
  if (memory.device == nullptr && ibv_is_fork_initialized() == IBV_FORK_DISABLED &&
      !is_mapped_as(memory.address, memory.bytes, "*s")) {
    fail("verbs", "Cannot ", action, ": on this kernel a fork may take its pages from the NIC. ",
         "Use plait_mem_alloc, register whole pages, or set RDMAV_FORK_SAFE=1.");
  }
  ibv_mr* region = nullptr;
  if (memory.dmabuf >= 0) {
    region = ibv_reg_dmabuf_mr(port.domain.get(), memory.offset, memory.bytes,
                               reinterpret_cast<uintptr_t>(memory.address), memory.dmabuf, kAccess);
  }
  if (region == nullptr) {
    region = ibv_reg_mr(port.domain.get(), memory.address, memory.bytes, kAccess);
  }
  region_ = made_by_verb(region, ibv_dereg_mr, action);
}

std::string_view VerbsRegistration::key() const { return pack(region_->rkey); }

}  // namespace plait::comm
