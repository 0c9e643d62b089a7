#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "backend/torch_store.h"
#include "comm/process.h"

namespace plait::backend {

/// Stretches of work, such as a download or a save, that may take one rank far longer than a
/// collective would wait. Every rank begins and ends the same phases in the same order. Only the
/// store is used, so this serves any backend.
class Phases {
 public:
  /// A rank and what went wrong there.
  using Failure = std::pair<int, std::string>;

  Phases(c10::intrusive_ptr<c10d::Store> store, int rank, int ranks, comm::Duration timeout);
  ~Phases();
  Phases(const Phases&) = delete;
  Phases& operator=(const Phases&) = delete;

  /// Starts this rank's heartbeat.
  void begin(const std::string& name);

  /// Waits until every rank has ended the phase, and returns the failure of the lowest rank that
  /// reported one. A late rank is given `timeout` from its last heartbeat, and a day at most; then
  /// this throws Timeout. It throws PeerLost as soon as a rank on this host dies.
  std::optional<Failure> end(const std::optional<std::string>& failure = std::nullopt);

 private:
  struct Pulse;

  void beat();
  void meet_peers();
  bool is_gone(int peer) const;
  std::string key(const char* topic, int peer) const;
  std::vector<std::string> exchange_reports(const std::string& name, const std::string& own);
  void check_late(int peer, const std::string& name, Pulse& pulse);
  void part();
  [[noreturn]] void blame_for_store(const std::string& name, const std::exception& error) const;

  TorchStore store_;
  const int rank_;
  const int ranks_;
  const comm::Duration timeout_;
  std::vector<std::optional<comm::Process>> processes_;
  std::string domain_;
  int64_t begun_ = 0;

  std::mutex mutex_;
  std::condition_variable stop_;
  std::optional<std::string> current_;
  bool stopping_ = false;
  std::thread heart_;
};

}  // namespace plait::backend
