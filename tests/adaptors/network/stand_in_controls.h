#pragma once

#include <atomic>
#include <cstdint>

/// How a test steers and watches the stand-in for libibverbs, which exports one `stand_in_verbs`.
struct VerbsControls {
  std::atomic<int> drop_one_in = 0;  ///< Of the sends of unreliable connections.
  std::atomic<int> cut_pair = -1;    ///< Counted as they were made. It hears nothing any more.
  std::atomic<bool> is_port_down = false;
  std::atomic<bool> is_fork_safe = true;
  std::atomic<bool> holds_reads = false;  ///< Peers' reads go unanswered meanwhile.

  std::atomic<uint64_t> dropped = 0;
  std::atomic<uint64_t> bytes_sent = 0;
  std::atomic<uint64_t> reads_begun = 0;
  std::atomic<uint64_t> bytes_read = 0;
  std::atomic<int> dmabufs = 0;  ///< That were ever registered.
  std::atomic<int> objects = 0;  ///< That have not been destroyed.
};
