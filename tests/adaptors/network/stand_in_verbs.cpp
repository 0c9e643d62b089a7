// A libibverbs.so.1 with no hardware. It refuses what the manual pages and the InfiniBand state
// machine refuse, and stops the process where a real library would hang or leak.
//
// The device "ib" has an InfiniBand port. Port 2 of "roce" has loopback's address as a RoCE GID.
#include <arpa/inet.h>
#include <net/if.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>

#include "stand_in_nic.h"

#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

using namespace stand_in;

namespace {

constexpr uint16_t kLid = 7;
constexpr int kReadsAtOnce = 4;
constexpr uint32_t kDeepestQueue = 1024;
std::array<ibv_device, 2> devices;

bool is_roce(const ibv_context* context) { return context->device == &devices[1]; }
ibv_mtu mtu_of(const ibv_context* context) {
  return is_roce(context) ? IBV_MTU_4096 : IBV_MTU_2048;
}
auto lock_nic() { return std::unique_lock(Nic::own().mutex); }

void insist(bool holds, const char* rule) {
  if (!holds) {
    fprintf(stderr, "The stand-in for libibverbs insists: %s\n", rule);
    abort();
  }
}

std::nullptr_t refuse(int error) {
  errno = error;
  return nullptr;
}

template <class Object>
Object* create() {
  ++stand_in_verbs.objects;
  return new Object();
}

template <class Object>
int destroy(Object* object) {
  --stand_in_verbs.objects;
  delete object;
  return 0;
}

int post_send(ibv_qp* handle, ibv_send_wr* work, ibv_send_wr** refused) {
  const auto lock = lock_nic();
  auto& pair = *static_cast<Pair*>(handle);
  const bool can_read = pair.qp_type == IBV_QPT_RC && pair.attributes.max_rd_atomic > 0;
  *refused = work;
  if (pair.state < IBV_QPS_RTS || work->num_sge != 1 || work->next != nullptr ||
      (work->opcode != IBV_WR_SEND && (work->opcode != IBV_WR_RDMA_READ || !can_read))) {
    return EINVAL;
  }
  if (pair.unpolled_sends == pair.room.max_send_wr) {
    return ENOMEM;
  }
  ++pair.unpolled_sends;
  pair.begin(*work);
  Nic::own().wake();
  return 0;
}

int post_recv(ibv_qp* handle, ibv_recv_wr* work, ibv_recv_wr** refused) {
  const auto lock = lock_nic();
  auto& pair = *static_cast<Pair*>(handle);
  *refused = work;
  if (pair.state == IBV_QPS_RESET || work->num_sge != 1 || work->next != nullptr) {
    return EINVAL;
  }
  if (pair.receives.size() == pair.room.max_recv_wr) {
    return ENOMEM;
  }
  pair.receives.push_back({work->wr_id, *work->sg_list});
  if (!pair.waiting.empty()) {
    Nic::own().wake();
  }
  return 0;
}

int poll_cq(ibv_cq* handle, int most, ibv_wc* entries) {
  const auto lock = lock_nic();
  auto& queued = static_cast<Queue*>(handle)->entries;
  int count = 0;
  for (; count < most && !queued.empty(); queued.pop_front()) {
    const ibv_wc& entry = entries[count++] = queued.front();
    Nic::own().pairs.at(entry.qp_num)->unpolled_sends -= entry.opcode == IBV_WC_SEND ? 1 : 0;
  }
  return count;
}

int arm_cq(ibv_cq* handle, int solicited_only) {
  const auto lock = lock_nic();
  static_cast<Queue*>(handle)->is_armed = solicited_only == 0;
  return 0;
}

ibv_mr* add_region(ibv_pd* domain, void* memory, size_t bytes, uint64_t start, unsigned access) {
  const auto lock = lock_nic();
  auto* region = create<Region>();
  region->pd = domain;
  region->length = bytes;
  region->start = start;
  region->memory = static_cast<char*>(memory);
  region->access = access;
  for (uint32_t* key : {&region->lkey, &region->rkey}) {
    *key = (getpid() << 16U) + ++Nic::own().keys;
    Nic::own().regions[*key] = region;
  }
  return region;
}

// The fields that each step takes, and no others.
int fields_of(ibv_qp_state state, bool is_reliable) {
  switch (state) {
    case IBV_QPS_INIT:
      return IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    case IBV_QPS_RTR:
      return IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
             (is_reliable ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
    default:
      return IBV_QP_SQ_PSN | (is_reliable ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                                IBV_QP_MAX_QP_RD_ATOMIC
                                          : 0);
  }
}

int aim(Pair& pair, const ibv_qp_attr& wanted) {
  const ibv_ah_attr& route = wanted.ah_attr;
  ibv_gid_entry own{};
  if (wanted.path_mtu < IBV_MTU_256 || wanted.path_mtu > mtu_of(pair.context) ||
      wanted.max_dest_rd_atomic > kReadsAtOnce || route.port_num != pair.attributes.port_num ||
      (is_roce(pair.context) &&
       (route.is_global == 0 ||
        ibv_query_gid_ex(pair.context, route.port_num, route.grh.sgid_index, &own, 0) != 0))) {
    return EINVAL;
  }
  pair.is_misrouted = !is_roce(pair.context)
                          ? route.dlid != kLid
                          : own.gid_type != IBV_GID_TYPE_ROCE_V2 || route.grh.hop_limit == 0 ||
                                std::memcmp(&own.gid, &route.grh.dgid, sizeof own.gid) != 0;
  sockaddr_un name = {AF_UNIX, {}};
  snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "%05x", wanted.dest_qp_num);
  pair.is_misrouted |=
      connect(pair.socket, reinterpret_cast<sockaddr*>(&name), sizeof(sa_family_t) + 6) != 0;
  pair.attributes.rq_psn = wanted.rq_psn;
  pair.attributes.max_dest_rd_atomic = wanted.max_dest_rd_atomic;
  return 0;
}

}  // namespace

ibv_fork_status ibv_is_fork_initialized() {
  return stand_in_verbs.is_fork_safe ? IBV_FORK_UNNEEDED : IBV_FORK_DISABLED;
}

ibv_device** ibv_get_device_list(int* count) {
  *count = devices.size();
  return new ibv_device* [] { &devices[0], &devices[1], nullptr };
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }
const char* ibv_get_device_name(ibv_device* device) {
  return device == &devices[0] ? "ib" : "roce";
}

ibv_context* ibv_open_device(ibv_device* device) {
  auto* context = create<ibv_context>();
  context->device = device;
  context->ops.post_send = post_send;
  context->ops.post_recv = post_recv;
  context->ops.poll_cq = poll_cq;
  context->ops.req_notify_cq = arm_cq;
  return context;
}

int ibv_close_device(ibv_context* context) { return destroy(context); }

int ibv_query_device(ibv_context* context, ibv_device_attr* facts) {
  *facts = {};
  facts->phys_port_cnt = is_roce(context) ? 2 : 1;
  facts->max_qp_rd_atom = facts->max_qp_init_rd_atom = kReadsAtOnce;
  return 0;
}

int ibv_query_port(ibv_context* context, uint8_t port, _compat_ibv_port_attr* old) {
  auto& facts = *reinterpret_cast<ibv_port_attr*>(old);
  facts.state = stand_in_verbs.is_port_down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
  facts.active_mtu = mtu_of(context);
  facts.gid_tbl_len = 6;
  facts.lid = is_roce(context) ? 0 : kLid;
  facts.link_layer = is_roce(context) ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND;
  return port == 1 || (port == 2 && is_roce(context)) ? 0 : EINVAL;
}

// As on real NICs, an address is there for both versions of RoCE, and the table has gaps.
int _ibv_query_gid_ex(ibv_context* context, uint32_t port, uint32_t index, ibv_gid_entry* entry,
                      uint32_t /*flags*/, size_t /*bytes*/) {
  *entry = {{}, index, port, IBV_GID_TYPE_IB, 0};
  if (!is_roce(context)) {
    inet_pton(AF_INET6, "fe80::1:2:3:4", &entry->gid);
    return index == 0 ? 0 : ENODATA;
  }
  entry->gid_type = index == 2 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2;
  entry->ndev_ifindex = if_nametoindex("lo");
  inet_pton(AF_INET6, port == 2 ? "::ffff:127.0.0.1" : "::ffff:127.0.0.9", &entry->gid);
  return index == 2 || index == 3 ? 0 : ENODATA;
}

ibv_pd* ibv_alloc_pd(ibv_context* context) { return &(*create<ibv_pd>() = {context, 0}); }

int ibv_dealloc_pd(ibv_pd* domain) {
  const auto lock = lock_nic();
  const auto uses = [&](const auto& entry) { return entry.second->pd == domain; };
  insist(std::ranges::none_of(Nic::own().regions, uses) &&
             std::ranges::none_of(Nic::own().pairs, uses),
         "a protection domain outlives its users.");
  return destroy(domain);
}

// Pinning fails on what the host cannot touch, such as device memory.
ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* memory, size_t bytes, uint64_t start,
                         unsigned access) {
  const int sink = memfd_create("probe", MFD_CLOEXEC);
  const bool is_readable = bytes > 0 && write(sink, memory, 1) == 1 &&
                           write(sink, static_cast<char*>(memory) + bytes - 1, 1) == 1;
  close(sink);
  return is_readable ? add_region(domain, memory, bytes, start, access) : refuse(EFAULT);
}

ibv_mr* ibv_reg_mr(ibv_pd* domain, void* memory, size_t bytes, int access) {
  return ibv_reg_mr_iova2(domain, memory, bytes, reinterpret_cast<uintptr_t>(memory), access);
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* domain, uint64_t offset, size_t bytes, uint64_t start,
                          int descriptor, int access) {
  struct stat facts = {};
  if (fstat(descriptor, &facts) != 0 || offset + bytes > static_cast<size_t>(facts.st_size) ||
      (offset - start) % getpagesize() != 0) {
    return refuse(EINVAL);
  }
  void* memory = mmap(nullptr, offset + bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (memory == MAP_FAILED) {
    return nullptr;
  }
  auto* region = static_cast<Region*>(
      add_region(domain, static_cast<char*>(memory) + offset, bytes, start, access));
  region->mapped = offset;
  region->is_dmabuf = true;
  ++stand_in_verbs.dmabufs;
  return region;
}

int ibv_dereg_mr(ibv_mr* handle) {
  const auto lock = lock_nic();
  auto* region = static_cast<Region*>(handle);
  Nic::own().regions.erase(region->lkey);
  Nic::own().regions.erase(region->rkey);
  if (region->is_dmabuf) {
    munmap(region->memory - region->mapped, region->mapped + region->length);
  }
  return destroy(region);
}

ibv_comp_channel* ibv_create_comp_channel(ibv_context* /*context*/) {
  auto* channel = create<Channel>();
  channel->fd = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);
  return channel;
}

int ibv_destroy_comp_channel(ibv_comp_channel* handle) {
  insist(static_cast<Channel*>(handle)->queue == nullptr, "a channel outlives its queue.");
  close(handle->fd);
  return destroy(static_cast<Channel*>(handle));
}

ibv_cq* ibv_create_cq(ibv_context* context, int depth, void* /*user*/, ibv_comp_channel* channel,
                      int /*vector*/) {
  auto* queue = static_cast<Channel*>(channel)->queue = create<Queue>();
  queue->context = context;
  queue->channel = channel;
  queue->cqe = depth;
  return queue;
}

int ibv_destroy_cq(ibv_cq* handle) {
  auto* queue = static_cast<Queue*>(handle);
  insist(queue->users == 0, "a completion queue outlives its queue pairs.");
  insist(queue->unacknowledged == 0, "every event is acknowledged.");
  static_cast<Channel*>(queue->channel)->queue = nullptr;
  return destroy(queue);
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** queue, void** user) {
  if (eventfd_t ring = 0; eventfd_read(channel->fd, &ring) != 0) {
    return -1;
  }
  ++static_cast<Channel*>(channel)->queue->unacknowledged;
  *queue = static_cast<Channel*>(channel)->queue;
  *user = nullptr;
  return 0;
}

void ibv_ack_cq_events(ibv_cq* queue, unsigned count) {
  static_cast<Queue*>(queue)->unacknowledged -= count;
}

// Its number is the name that the kernel gives its socket.
ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* wanted) {
  if ((wanted->qp_type != IBV_QPT_RC && wanted->qp_type != IBV_QPT_UC) || wanted->sq_sig_all == 0 ||
      std::max(wanted->cap.max_send_wr, wanted->cap.max_recv_wr) > kDeepestQueue) {
    return refuse(EINVAL);
  }
  const auto lock = lock_nic();
  auto* pair = create<Pair>();
  pair->context = domain->context;
  pair->pd = domain;
  pair->send_cq = wanted->send_cq;
  pair->recv_cq = wanted->recv_cq;
  pair->qp_type = wanted->qp_type;
  pair->room = wanted->cap;
  pair->index = Nic::own().pairs_made++;
  pair->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  sockaddr_un name = {AF_UNIX, {}};
  socklen_t length = sizeof name;
  insist(bind(pair->socket, reinterpret_cast<sockaddr*>(&name), sizeof(sa_family_t)) == 0 &&
             getsockname(pair->socket, reinterpret_cast<sockaddr*>(&name), &length) == 0,
         "it can open a socket.");
  pair->qp_num = strtoul(name.sun_path + 1, nullptr, 16);
  ++static_cast<Queue*>(pair->send_cq)->users;
  return Nic::own().pairs[pair->qp_num] = pair;
}

int ibv_modify_qp(ibv_qp* handle, ibv_qp_attr* wanted, int fields) {
  const auto lock = lock_nic();
  auto& pair = *static_cast<Pair*>(handle);
  const ibv_qp_state state = wanted->qp_state;
  if (state != pair.state + 1 || state > IBV_QPS_RTS ||
      fields != (IBV_QP_STATE | fields_of(state, pair.qp_type == IBV_QPT_RC)) ||
      (state == IBV_QPS_RTR && aim(pair, *wanted) != 0) ||
      (state == IBV_QPS_RTS && wanted->max_rd_atomic > kReadsAtOnce)) {
    return EINVAL;
  }
  if (state == IBV_QPS_INIT) {
    pair.attributes.port_num = wanted->port_num;
    pair.attributes.qp_access_flags = wanted->qp_access_flags;
  } else if (state == IBV_QPS_RTS) {
    pair.attributes.sq_psn = wanted->sq_psn;
    pair.attributes.rnr_retry = wanted->rnr_retry;
    pair.attributes.max_rd_atomic = wanted->max_rd_atomic;
  }
  pair.state = state;
  Nic::own().wake();
  return 0;
}

int ibv_destroy_qp(ibv_qp* handle) {
  const auto lock = lock_nic();
  auto* pair = static_cast<Pair*>(handle);
  pair->serve(false);  // A real NIC would have sent that by now.
  --static_cast<Queue*>(pair->send_cq)->users;
  Nic::own().pairs.erase(pair->qp_num);
  close(pair->socket);
  Nic::own().wake();
  return destroy(pair);
}

const char* ibv_wc_status_str(ibv_wc_status status) {
  return status == IBV_WC_RETRY_EXC_ERR    ? "no answer"
         : status == IBV_WC_REM_ACCESS_ERR ? "no access"
                                           : "misuse";
}
