// The NIC of the stand-in for libibverbs: a thread that carries the work of queue pairs between
// processes, over Unix sockets. One mutex guards all of it.
#pragma once

#include <infiniband/verbs.h>

#include <deque>
#include <map>
#include <mutex>
#include <random>
#include <string>

#include "stand_in_controls.h"

extern "C" VerbsControls stand_in_verbs;

namespace stand_in {

struct Region : ibv_mr {
  uint64_t start;  // As work requests name it.
  char* memory;
  unsigned access;
  size_t mapped;  // The bytes before `memory` that were mapped with it, if it is a DMA-BUF.
  bool is_dmabuf;
};

struct Queue : ibv_cq {
  std::deque<ibv_wc> entries;
  bool is_armed;
  int unacknowledged;
  int users;
};

struct Channel : ibv_comp_channel {
  Queue* queue;
};

struct Pair : ibv_qp {
  struct Work {
    uint64_t id;
    ibv_sge piece;
    size_t done = 0;
  };

  /// Like a wire, each of these leaves in its order.
  void begin(const ibv_send_wr& request);
  void serve(bool is_idle);
  /// Ends all work, the oldest with `status`.
  void fail(ibv_wc_status status);

  int index;
  int socket;
  ibv_qp_cap room;
  ibv_qp_attr attributes;
  bool is_misrouted;
  std::deque<Work> sends;
  std::deque<Work> receives;
  uint32_t unpolled_sends;  // A send holds its place until its completion has been polled.
  std::deque<std::string> leaving;
  std::string waiting;  // What has arrived and cannot be taken yet.

 private:
  struct Head;

  void transmit(Head head, std::string_view payload = {});
  bool take(const Head& head, std::string_view payload);
  bool take_send(const Head& head, std::string_view payload);
  void complete(std::deque<Work>& works, ibv_wc_status status);
};

struct Nic {
  static Nic& own();

  void wake() const;
  /// Null unless `key` gives that access to all of the bytes.
  char* find(const ibv_pd* domain, uint32_t key, uint64_t start, size_t bytes, unsigned access);

  std::mutex mutex;
  std::map<uint32_t, Region*> regions;  // By both keys.
  std::map<uint32_t, Pair*> pairs;
  std::minstd_rand random;
  uint32_t keys = 0;
  int pairs_made = 0;

 private:
  Nic();
  [[noreturn]] void run();

  int wake_;
};

}  // namespace stand_in
