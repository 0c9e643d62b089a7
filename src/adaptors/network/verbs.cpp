// A link is a queue pair. Packets are sends between registered slots, over a reliable connection
// for `verbs` and an unreliable one for `verbs-uc`. Only a reliable one can read, so a link for
// memory always is.
#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <deque>
#include <random>
#include <span>
#include <utility>

#include "adaptors/network/verbs_port.h"
#include "comm/plugins/network_table.h"

namespace plait::comm {
namespace {

struct Slots {
  uint32_t bytes;
  uint32_t sends;
  uint32_t receives;
};
constexpr Slots kReliableSlots = {32 << 10, 16, 32};
// What finds no receive waiting is lost.
constexpr Slots kUnreliableSlots = {4096, 64, 256};
constexpr Slots kNoSlots = {0, PLAIT_MOST_READS, 0};
constexpr uint64_t kOutgoing = ~uint64_t{0};  // Any other id of work is the slot of a receive.

constexpr uint8_t kRetryTimeout = 18;   // 4.096 us times two to this: 1 s.
constexpr uint8_t kMostRetries = 7;     // For a receiver that is not ready, this means for ever.
constexpr uint8_t kNotReadyPause = 12;  // 0.64 ms
constexpr uint8_t kHopLimit = 64;

struct QueueAddress {
  ibv_gid gid;
  uint32_t number;
  uint32_t sequence;
  uint32_t mtu;
  uint16_t lid;
  uint16_t reads_served;  // At once.
};

// NOLINTBEGIN(*-enum-default-initialization): verbs ignore the fields that their masks leave out.
class VerbsLink {
 public:
  VerbsLink(const VerbsPort& port, bool is_for_memory)
      : port_(port),
        is_reliable_(port.is_reliable || is_for_memory),
        slots_(is_for_memory  ? kNoSlots
               : is_reliable_ ? kReliableSlots
                              : kUnreliableSlots) {
    create_queues();
    ibv_qp_attr wanted = {};
    wanted.port_num = port.gid.port_num;
    wanted.qp_access_flags = is_for_memory ? IBV_ACCESS_REMOTE_READ : 0;
    move_to(IBV_QPS_INIT, wanted, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    if (!is_for_memory) {
      create_slots();
    }
    own_ = {port.gid.gid,
            pair_->qp_num,
            std::random_device()() & 0xffffffU,
            port.port.active_mtu,
            port.port.lid,
            static_cast<uint16_t>(std::min(PLAIT_MOST_READS, port.device.max_qp_rd_atom))};
  }

  std::string_view address() const { return pack(own_); }

  plait_link_info_t connect(std::string_view address, int /*connection*/) {
    const auto peer = unpack<QueueAddress>(address);
    ibv_qp_attr wanted = {};
    wanted.path_mtu = static_cast<ibv_mtu>(std::min(own_.mtu, peer.mtu));
    wanted.dest_qp_num = peer.number;
    wanted.rq_psn = peer.sequence;
    wanted.ah_attr = route_to(peer);
    wanted.max_dest_rd_atomic = own_.reads_served;
    wanted.min_rnr_timer = kNotReadyPause;
    move_to(IBV_QPS_RTR, wanted,
            IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                (is_reliable_ ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0));
    wanted.sq_psn = own_.sequence;
    wanted.timeout = kRetryTimeout;
    wanted.retry_cnt = wanted.rnr_retry = kMostRetries;
    wanted.max_rd_atomic = std::min<int>(peer.reads_served, port_.device.max_qp_init_rd_atom);
    constexpr int kRetrying =
        IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    move_to(IBV_QPS_RTS, wanted, IBV_QP_SQ_PSN | (is_reliable_ ? kRetrying : 0));
    // An unreliable send is lost with any of its pieces, so it should be one.
    const uint32_t piece = std::clamp(128U << wanted.path_mtu, 512U, kUnreliableSlots.bytes);
    return {is_reliable_ ? slots_.bytes : piece, is_reliable_};
  }

  bool send(std::string_view packet) {
    if (begun_ - finished_ == slots_.sends) {
      return false;
    }
    char* const memory = slot(slots_.receives + begun_ % slots_.sends);
    ibv_send_wr work = {};
    work.opcode = IBV_WR_SEND;
    post(work, memory, packet.copy(memory, slots_.bytes), region_->lkey);
    return true;
  }

  std::string_view receive() {
    if (std::exchange(holds_packet_, false)) {
      await_packet(arrived_.front().first);
      arrived_.pop_front();
    }
    if (arrived_.empty()) {
      collect();
    }
    if (arrived_.empty()) {
      check();
      return {};
    }
    holds_packet_ = true;
    return {slot(arrived_.front().first), arrived_.front().second};
  }

  plait_watch_t watch() const {
    return {channel_->fd, 0, !is_armed_ || !arrived_.empty() || status_ != IBV_WC_SUCCESS};
  }

  void read(const plait_read_t& read, const VerbsRegistration& registration) {
    ibv_send_wr work = {};
    work.opcode = IBV_WR_RDMA_READ;
    work.wr.rdma = {read.from, unpack<uint32_t>(view_of(read.key))};
    post(work, read.to, read.bytes, registration.own_key());
  }

  int test() {
    const uint64_t before = finished_;
    collect();
    check();
    return static_cast<int>(finished_ - before);
  }

 private:
  void create_queues() {
    ibv_context* const context = port_.context.get();
    channel_ = made_by_verb(ibv_create_comp_channel(context), ibv_destroy_comp_channel,
                            "create a completion channel");
    check_verb(fcntl(channel_->fd, F_SETFL, O_NONBLOCK) == 0 ? 0 : errno, "set a channel up");
    completions_ = made_by_verb(
        ibv_create_cq(context, slots_.sends + slots_.receives, nullptr, channel_.get(), 0),
        ibv_destroy_cq, "create a completion queue");
    ibv_qp_init_attr wanted = {};
    wanted.send_cq = wanted.recv_cq = completions_.get();
    wanted.cap = {slots_.sends, std::max(1U, slots_.receives), 1, 1, 0};
    wanted.qp_type = is_reliable_ ? IBV_QPT_RC : IBV_QPT_UC;
    wanted.sq_sig_all = 1;
    pair_ = made_by_verb(ibv_create_qp(port_.domain.get(), &wanted), ibv_destroy_qp,
                         is_reliable_ ? "create a queue pair" : "create an unreliable queue pair");
  }

  // A fork must not move the pages from under the NIC.
  void create_slots() {
    const size_t bytes = size_t{slots_.bytes} * (slots_.sends + slots_.receives);
    void* const memory =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check_verb(memory == MAP_FAILED ? errno : 0, "allocate room for packets");
    memory_.reset(static_cast<char*>(memory), [bytes](char* start) { munmap(start, bytes); });
    madvise(memory, bytes, MADV_DONTFORK);
    region_ = made_by_verb(ibv_reg_mr(port_.domain.get(), memory, bytes, IBV_ACCESS_LOCAL_WRITE),
                           ibv_dereg_mr, "register room for packets");
    for (uint32_t index = 0; index < slots_.receives; ++index) {
      await_packet(index);
    }
  }

  ibv_ah_attr route_to(const QueueAddress& peer) const {
    ibv_ah_attr route = {};
    route.port_num = port_.gid.port_num;
    route.dlid = peer.lid;
    route.is_global = port_.port.link_layer == IBV_LINK_LAYER_ETHERNET ||
                      (port_.port.flags & IBV_QPF_GRH_REQUIRED) != 0 ||
                      peer.gid.global.subnet_prefix != own_.gid.global.subnet_prefix;
    route.grh = {peer.gid, 0, static_cast<uint8_t>(port_.gid.gid_index), kHopLimit, 0};
    return route;
  }

  void move_to(ibv_qp_state state, ibv_qp_attr wanted, int fields) {
    wanted.qp_state = state;
    check_verb(ibv_modify_qp(pair_.get(), &wanted, IBV_QP_STATE | fields), "connect a queue pair");
  }

  char* slot(uint64_t index) const { return memory_.get() + index * slots_.bytes; }

  void await_packet(uint64_t index) {
    ibv_sge room = {reinterpret_cast<uintptr_t>(slot(index)), slots_.bytes, region_->lkey};
    ibv_recv_wr work = {index, nullptr, &room, 1};
    ibv_recv_wr* refused = nullptr;
    check_verb(ibv_post_recv(pair_.get(), &work, &refused), "post a receive");
  }

  void post(ibv_send_wr work, void* memory, size_t bytes, uint32_t key) {
    ibv_sge piece = {reinterpret_cast<uintptr_t>(memory), static_cast<uint32_t>(bytes), key};
    work.wr_id = kOutgoing;
    work.sg_list = &piece;
    work.num_sge = 1;
    ibv_send_wr* refused = nullptr;
    check_verb(ibv_post_send(pair_.get(), &work, &refused), "post work");
    ++begun_;
  }

  // The queue wakes its channel once for each arming, and only for later completions.
  void collect() {
    while (poll_completions() && arrived_.empty()) {
    }
    if (!arrived_.empty()) {
      is_armed_ = false;
      return;
    }
    ibv_cq* queue = nullptr;
    for (void* ignored = nullptr; ibv_get_cq_event(channel_.get(), &queue, &ignored) == 0;) {
      ibv_ack_cq_events(queue, 1);
    }
    check_verb(ibv_req_notify_cq(completions_.get(), 0), "arm a completion queue");
    is_armed_ = !poll_completions();
  }

  bool poll_completions() {
    std::array<ibv_wc, 16> all;
    const int count = ibv_poll_cq(completions_.get(), all.size(), all.data());
    check_verb(count < 0 ? EIO : 0, "poll a completion queue");
    for (const ibv_wc& each : std::span(all).first(count)) {
      if (each.status != IBV_WC_SUCCESS) {
        status_ = status_ == IBV_WC_SUCCESS ? each.status : status_;
      } else if (each.wr_id == kOutgoing) {
        ++finished_;
      } else {
        arrived_.emplace_back(each.wr_id, each.byte_len);
      }
    }
    return count > 0;
  }

  void check() const {
    if (status_ != IBV_WC_SUCCESS) {
      fail("verbs", "The NIC reports \"", ibv_wc_status_str(status_), "\".");
    }
  }

  const VerbsPort& port_;
  const bool is_reliable_;
  const Slots slots_;
  std::shared_ptr<char> memory_;  // The slots of receives, then those of sends.
  std::shared_ptr<ibv_mr> region_;
  std::shared_ptr<ibv_comp_channel> channel_;
  std::shared_ptr<ibv_cq> completions_;
  std::shared_ptr<ibv_qp> pair_;
  QueueAddress own_ = {};
  uint64_t begun_ = 0;  // Sends or reads.
  uint64_t finished_ = 0;
  std::deque<std::pair<uint64_t, size_t>> arrived_;  // Slots, and their bytes.
  bool holds_packet_ = false;
  bool is_armed_ = false;
  ibv_wc_status status_ = IBV_WC_SUCCESS;
};
// NOLINTEND(*-enum-default-initialization)

}  // namespace
}  // namespace plait::comm

const plait_adaptor_t* plait_adaptor_entry(plait_adaptor_kind_t kind, const char* name) {
  using namespace plait::comm;
  constexpr auto kMake = network_table_with_memory<VerbsPort, VerbsLink, VerbsRegistration>;
  static constexpr auto kReliable = kMake("verbs");
  static constexpr auto kUnreliable = kMake("verbs-uc");
  if (kind != PLAIT_NETWORK_ADAPTOR) {
    return nullptr;
  }
  return name == std::string_view("verbs-uc") ? &kUnreliable.head : &kReliable.head;
}
