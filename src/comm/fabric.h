#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "comm/device/staging.h"
#include "comm/journal.h"
#include "comm/rendezvous.h"
#include "comm/schedule/schedule.h"
#include "comm/seat.h"
#include "comm/transport.h"

namespace plait::comm {

struct Wiring;

/// A rank's connections: shared memory within its host, sockets beyond. PLAIT_NET and
/// clusters can divide a host.
class Fabric {
 public:
  explicit Fabric(Rendezvous& rendezvous, Equipment equipment = {});
  ~Fabric();
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;

  const Group& group() const { return group_; }
  const Topology& topology() const { return topology_; }
  const Process& process(int rank) const { return processes_[rank]; }
  /// By their processes, whichever way their messages take.
  bool are_on_one_host(const std::vector<int>& ranks) const;
  /// On the most crowded machine, and at least 1.
  double ranks_per_core() const { return ranks_per_core_; }
  /// "ranks 2x4; machines 2; ranks per core 1; AMD EPYC"
  const std::string& signature() const { return signature_; }

  /// The two levels of schedules: ranks that share a library, or without one a host.
  const Topology& clusters() const { return clusters_; }
  /// Of this rank's cluster, in order.
  const std::vector<int>& members() const { return members_; }
  int rank_in_cluster(int member) const {
    return static_cast<int>(std::ranges::lower_bound(members_, member) - members_.begin());
  }
  /// The name or path of that cluster's library. Empty if it has none, or only one rank.
  const std::string& library() const { return library_; }
  /// Each cluster's library and size, as in "mpi 2, plait 1". Empty if none has one.
  const std::string& libraries() const { return libraries_; }
  bool has_libraries() const { return !libraries_.empty(); }

  /// What it was made with.
  const Equipment& equipment() const { return equipment_; }
  /// These two are for any thread. A fabric that was made without a device can take one later,
  /// and stages all its data through the host. Throws a UsageError if it has another.
  void adopt(const std::shared_ptr<Device>& device, Duration timeout);
  /// Null without a device.
  Staging* staging() const { return staging_.load(std::memory_order_acquire); }
  /// Whether messages from the ranks of this host may lie in device memory.
  bool has_ipc() const { return has_ipc_; }
  /// Between any kinds of memory. It is done on return.
  void copy(const Source& from, const Target& to, size_t bytes) const;

  Journal& journal() const { return *journal_; }
  const std::vector<std::unique_ptr<Transport>>& transports() const { return transports_; }
  Transport& to(int peer) const { return *routes_[peer]; }

  /// These three are for any thread, and any rank.
  Status status(int rank) const;
  /// Known only of ranks on this machine.
  bool is_stopped(int rank) const;
  void announce() const;

 private:
  void find_hosts(Rendezvous& rendezvous, const std::vector<Seat>& seats, const Wiring& wiring);
  void find_clusters(const std::vector<Seat>& seats);
  void connect(Rendezvous& rendezvous, const std::vector<Seat>& seats, const Wiring& wiring);

  Group group_;
  std::vector<Process> processes_;
  Equipment equipment_;
  Topology topology_;
  Topology clusters_;
  std::vector<int> members_;
  std::string library_;
  std::string libraries_;
  bool has_ipc_ = false;
  std::mutex adoption_;
  std::unique_ptr<Staging> owned_staging_;
  std::atomic<Staging*> staging_ = nullptr;
  double ranks_per_core_ = 1;
  std::string signature_;
  std::unique_ptr<Journal> private_journal_;
  Journal* journal_ = nullptr;
  std::vector<std::unique_ptr<Transport>> transports_;
  std::vector<Transport*> routes_;
};

}  // namespace plait::comm
