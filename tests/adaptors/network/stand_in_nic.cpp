#include "stand_in_nic.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cstring>
#include <thread>
#include <utility>
#include <vector>

VerbsControls stand_in_verbs;

namespace stand_in {

constexpr size_t kLongestPayload = 64 << 10;

struct Pair::Head {
  enum Kind : uint32_t { kSend, kRead, kData, kAnswer, kProbe };

  Kind kind;
  ibv_wc_status status = IBV_WC_SUCCESS;  // Of an answer.
  uint32_t key = 0;
  uint32_t bytes = 0;
  uint64_t start = 0;
  uint32_t first_sequence = 0;
  uint32_t waits_for_receive = 0;
};

void Pair::begin(const ibv_send_wr& request) {
  const ibv_sge& piece = *request.sg_list;
  const bool is_read = request.opcode == IBV_WR_RDMA_READ;
  sends.push_back({request.wr_id, piece});
  const char* memory = Nic::own().find(pd, piece.lkey, piece.addr, piece.length,
                                       is_read ? IBV_ACCESS_LOCAL_WRITE : 0);
  if (memory == nullptr || state == IBV_QPS_ERR) {
    return fail(state == IBV_QPS_ERR ? IBV_WC_WR_FLUSH_ERR : IBV_WC_LOC_PROT_ERR);
  }
  if (is_read) {
    ++stand_in_verbs.reads_begun;
    return transmit(
        {Head::kRead, {}, request.wr.rdma.rkey, piece.length, request.wr.rdma.remote_addr});
  }
  stand_in_verbs.bytes_sent += piece.length;
  const int odds = qp_type == IBV_QPT_UC ? stand_in_verbs.drop_one_in.load() : 0;
  if (odds > 0 && Nic::own().random() % odds == 0) {
    ++stand_in_verbs.dropped;
  } else {
    transmit({Head::kSend}, {memory, piece.length});
  }
  if (qp_type == IBV_QPT_UC) {
    complete(sends, IBV_WC_SUCCESS);
  }
}

void Pair::transmit(Head head, std::string_view payload) {
  head.first_sequence = attributes.sq_psn;
  head.waits_for_receive = attributes.rnr_retry == 7;
  leaving.emplace_back(reinterpret_cast<const char*>(&head), sizeof head) += payload;
}

void Pair::serve(bool is_idle) {
  static char arrived[sizeof(Head) + kLongestPayload];
  const bool is_cut = is_misrouted || index == stand_in_verbs.cut_pair;
  for (Head head{};; waiting.clear()) {
    if (waiting.empty()) {
      waiting.assign(arrived, std::max<ssize_t>(0, recv(socket, arrived, sizeof arrived, 0)));
    }
    if (waiting.copy(reinterpret_cast<char*>(&head), sizeof head) == 0) {
      break;
    }
    const bool hears = !is_cut && (state == IBV_QPS_RTR || state == IBV_QPS_RTS) &&
                       head.first_sequence == attributes.rq_psn;
    if (head.kind == Head::kAnswer && (head.status != IBV_WC_SUCCESS || !hears)) {
      fail(hears ? head.status : IBV_WC_RETRY_EXC_ERR);
      continue;
    }
    if (!hears && qp_type == IBV_QPT_RC) {
      // In the place of the sender's timer.
      transmit({Head::kAnswer, IBV_WC_RETRY_EXC_ERR});
    }
    if (hears && !take(head, std::string_view(waiting).substr(sizeof head))) {
      break;
    }
  }
  if (is_idle && leaving.empty() && !sends.empty()) {  // Finds out whether the peer is still there.
    transmit({Head::kProbe});
  }
  for (; !leaving.empty(); leaving.pop_front()) {
    if (send(socket, leaving.front().data(), leaving.front().size(), 0) >= 0) {
      continue;
    }
    if (errno == EAGAIN) {
      break;
    }
    if (is_idle && !sends.empty()) {
      fail(IBV_WC_RETRY_EXC_ERR);
    }
  }
}

bool Pair::take(const Head& head, std::string_view payload) {
  if (head.kind == Head::kSend) {
    return take_send(head, payload);
  }
  if (head.kind == Head::kRead) {
    if (stand_in_verbs.holds_reads) {
      return false;
    }
    const char* memory =
        Nic::own().find(pd, head.key, head.start, head.bytes, IBV_ACCESS_REMOTE_READ);
    const bool may_read = memory != nullptr && attributes.max_dest_rd_atomic > 0 &&
                          (attributes.qp_access_flags & IBV_ACCESS_REMOTE_READ) != 0;
    for (size_t done = 0; may_read && done < head.bytes; done += kLongestPayload) {
      transmit({Head::kData}, std::string_view(memory, head.bytes).substr(done, kLongestPayload));
    }
    transmit({Head::kAnswer, may_read ? IBV_WC_SUCCESS : IBV_WC_REM_ACCESS_ERR});
  } else if (head.kind == Head::kData) {
    Work& read = sends.front();
    char* memory = Nic::own().find(pd, read.piece.lkey, read.piece.addr + read.done, payload.size(),
                                   IBV_ACCESS_LOCAL_WRITE);
    if (memory == nullptr) {
      fail(IBV_WC_LOC_PROT_ERR);
      return true;
    }
    read.done += payload.copy(memory, payload.size());
    stand_in_verbs.bytes_read += payload.size();
  } else if (head.kind == Head::kAnswer) {
    complete(sends, IBV_WC_SUCCESS);
  }
  return true;
}

bool Pair::take_send(const Head& head, std::string_view payload) {
  ibv_wc_status answer = IBV_WC_RNR_RETRY_EXC_ERR;
  if (!receives.empty()) {
    const ibv_sge& piece = receives.front().piece;
    char* memory =
        Nic::own().find(pd, piece.lkey, piece.addr, piece.length, IBV_ACCESS_LOCAL_WRITE);
    if (memory == nullptr || payload.size() > piece.length) {
      answer = IBV_WC_REM_OP_ERR;
      fail(memory == nullptr ? IBV_WC_LOC_PROT_ERR : IBV_WC_LOC_LEN_ERR);
    } else {
      answer = IBV_WC_SUCCESS;
      receives.front().done = payload.copy(memory, payload.size());
      complete(receives, answer);
    }
  } else if (qp_type == IBV_QPT_RC && head.waits_for_receive != 0) {
    return false;
  }
  if (qp_type == IBV_QPT_RC) {
    transmit({Head::kAnswer, answer});
  }
  return true;
}

void Pair::fail(ibv_wc_status status) {
  state = IBV_QPS_ERR;
  for (auto* works : {&sends, &receives}) {
    while (!works->empty()) {
      complete(*works, std::exchange(status, IBV_WC_WR_FLUSH_ERR));
    }
  }
}

void Pair::complete(std::deque<Work>& works, ibv_wc_status status) {
  auto& queue = *static_cast<Queue*>(&works == &sends ? send_cq : recv_cq);
  if (std::cmp_equal(queue.entries.size(), queue.cqe)) {
    fputs("The stand-in's completion queue has overrun.\n", stderr);
    abort();
  }
  ibv_wc& entry = queue.entries.emplace_back();
  entry.wr_id = works.front().id;
  entry.status = status;
  entry.opcode = &works == &sends ? IBV_WC_SEND : IBV_WC_RECV;
  entry.byte_len = works.front().done;
  entry.qp_num = qp_num;
  works.pop_front();
  if (std::exchange(queue.is_armed, false)) {
    eventfd_write(queue.channel->fd, 1);
  }
}

Nic& Nic::own() {
  static Nic* const nic = new Nic;
  return *nic;
}

Nic::Nic() : random(std::random_device()()), wake_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  std::thread([this] { run(); }).detach();
}

void Nic::wake() const { eventfd_write(wake_, 1); }

char* Nic::find(const ibv_pd* domain, uint32_t key, uint64_t start, size_t bytes, unsigned access) {
  const auto entry = regions.find(key);
  if (entry == regions.end()) {
    return nullptr;
  }
  const Region& region = *entry->second;
  const bool is_allowed = key == (access == IBV_ACCESS_REMOTE_READ ? region.rkey : region.lkey) &&
                          region.pd == domain && (region.access & access) == access &&
                          start >= region.start && start - region.start + bytes <= region.length;
  return is_allowed ? region.memory + (start - region.start) : nullptr;
}

void Nic::run() {
  using Clock = std::chrono::steady_clock;
  constexpr int kRetryMilliseconds = 100;
  for (auto retry = Clock::now();;) {
    std::vector<pollfd> descriptors = {{wake_, POLLIN, 0}};
    const bool is_idle = Clock::now() >= retry;
    retry = is_idle ? Clock::now() + std::chrono::milliseconds(kRetryMilliseconds) : retry;
    eventfd_t rings = 0;
    eventfd_read(wake_, &rings);
    std::unique_lock lock(mutex);
    for (const auto& [number, pair] : pairs) {
      pair->serve(is_idle);
      const int events =
          (pair->waiting.empty() ? POLLIN : 0) | (pair->leaving.empty() ? 0 : POLLOUT);
      descriptors.push_back({pair->socket, static_cast<short>(events), 0});
    }
    lock.unlock();
    poll(descriptors.data(), descriptors.size(), kRetryMilliseconds);
  }
}

}  // namespace stand_in
