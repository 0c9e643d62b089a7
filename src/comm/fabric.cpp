#include "comm/fabric.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <set>
#include <utility>

#include "base/error.h"
#include "comm/device/ipc.h"
#include "comm/net/shared_memory.h"
#include "comm/net/tcp.h"
#include "comm/schedule/shape.h"

namespace plait::comm {
namespace {

// Numbers the classes of ranks in the order of their first members.
template <class Together>
Topology partition(int ranks, const Together& are_together) {
  Topology topology;
  std::vector<int> firsts;
  for (int rank = 0; rank < ranks; ++rank) {
    const auto found =
        std::ranges::find_if(firsts, [&](int first) { return are_together(rank, first); });
    topology.host_of.push_back(static_cast<int>(found - firsts.begin()));
    if (found == firsts.end()) {
      firsts.push_back(rank);
    }
  }
  return topology;
}

std::vector<int> ranks_with(const Topology& topology, int rank) {
  return schedules::hosts_of(topology)[topology.host_of[rank]];
}

// Equal neighbours are counted: 4, 4, 4, 2 gives "3x4+2".
std::string describe_hosts(const Topology& topology) {
  std::vector<int> sizes(std::ranges::max(topology.host_of) + 1);
  for (const int host : topology.host_of) {
    ++sizes[host];
  }
  std::string text;
  for (auto run = sizes.begin(); run != sizes.end();) {
    const auto end = std::find_if(run, sizes.end(), [&](int size) { return size != *run; });
    text += concat(text.empty() ? "" : "+", end - run > 1 ? concat(end - run, 'x') : "", *run);
    run = end;
  }
  return text + (std::ranges::is_sorted(topology.host_of) ? "" : ", interleaved");
}

}  // namespace

Fabric::Fabric(Rendezvous& rendezvous, Equipment equipment)
    : group_(rendezvous.group()),
      processes_(rendezvous.processes()),
      equipment_(std::move(equipment)),
      routes_(group_.ranks) {
  std::vector<Seat> seats;
  const auto describe_seat = [&] {
    if (equipment_.failure) {
      std::rethrow_exception(equipment_.failure);
    }
    if (equipment_.device) {
      adopt(equipment_.device, rendezvous.timeout());
    }
    return Seat::own(group_, equipment_).text();
  };
  for (const auto& text : rendezvous.step("seat", describe_seat)) {
    seats.push_back(Seat::parse(text));
  }
  const Wiring wiring = Wiring::agree(rendezvous, equipment_.device);
  find_hosts(rendezvous, seats, wiring);
  find_clusters(seats);
  connect(rendezvous, seats, wiring);
}

Fabric::~Fabric() {
  while (!transports_.empty()) {  // Last first, since the first may hold the journal.
    transports_.pop_back();
  }
}

void Fabric::find_hosts(Rendezvous& rendezvous, const std::vector<Seat>& seats,
                        const Wiring& wiring) {
  topology_ = partition(group_.ranks, [&](int rank, int other) {
    return wiring.shares_memory[rank] && wiring.shares_memory[other] &&
           seats[rank].shares_cluster_with(seats[other]) &&
           processes_[rank].shares_host_with(processes_[other]);
  });
  if (!topology_.is_one_host() && wiring.is_one_host) {
    const int apart = schedules::hosts_of(topology_)[1].front();
    rendezvous.refuse<UsageError>(
        concat("PLAIT_NET=shm joins the ranks of one host, container and cluster, but ",
               group_.name(0), " is on ", processes_[0].host, " and ", group_.name(apart),
               " is apart from it, on ", processes_[apart].host, ". Unset PLAIT_NET."));
  }
  std::map<std::string, std::pair<int, std::set<int>>> machines;  // Their ranks and cores.
  for (int rank = 0; rank < group_.ranks; ++rank) {
    auto& [ranks, cores] = machines[processes_[rank].domain];
    ++ranks;
    cores.insert(seats[rank].cores.begin(), seats[rank].cores.end());
  }
  for (const auto& [domain, machine] : machines) {
    ranks_per_core_ =
        std::max(ranks_per_core_, machine.first / std::max<double>(1, machine.second.size()));
  }
  signature_ = concat("ranks ", describe_hosts(topology_), "; machines ", machines.size(),
                      "; ranks per core ", std::setprecision(2), ranks_per_core_, "; ",
                      seats.front().processor);
  if (const std::string net = wiring.description(); !topology_.is_one_host() && !net.empty()) {
    signature_ += "; " + net;
  }
}

void Fabric::find_clusters(const std::vector<Seat>& seats) {
  clusters_ = partition(group_.ranks, [&](int rank, int other) {
    return seats[rank].library.empty() ? topology_.host_of[rank] == topology_.host_of[other]
                                       : seats[rank].shares_cluster_with(seats[other]);
  });
  members_ = ranks_with(clusters_, group_.rank);
  std::string names;
  bool is_any_used = false;
  for (const std::vector<int>& cluster : schedules::hosts_of(clusters_)) {
    const std::string& name = seats[cluster.front()].library;
    const bool is_used = !name.empty() && cluster.size() > 1;
    is_any_used |= is_used;
    names += concat(names.empty() ? "" : ", ", is_used ? name : kOwnLibrary, ' ', cluster.size());
    if (is_used && cluster == members_) {
      library_ = library_choice(group_, equipment_);
    }
  }
  libraries_ = is_any_used ? names : "";
  signature_ += is_any_used ? "; " + names : "";
  std::set<std::string> devices;
  for (const Seat& seat : seats) {
    devices.insert(seat.device + (seat.has_ipc ? " with IPC" : ""));
  }
  for (const std::string& device : devices) {
    signature_ += device.empty() ? "" : "; on " + device;
  }
}

void Fabric::connect(Rendezvous& rendezvous, const std::vector<Seat>& seats, const Wiring& wiring) {
  const std::vector<int> near = ranks_with(topology_, group_.rank);
  std::vector<int> far;
  for (int rank = 0; rank < group_.ranks; ++rank) {
    if (!std::ranges::binary_search(near, rank)) {
      far.push_back(rank);
    }
  }
  const auto add = [&](std::unique_ptr<Transport> transport, const std::vector<int>& peers) {
    for (const int peer : peers) {
      routes_[peer] = transport.get();
    }
    transports_.push_back(std::move(transport));
  };
  auto link = connect_shared_memory(rendezvous, near);
  if (std::ranges::any_of(seats, &Seat::has_ipc)) {
    // A process cannot open its own handles.
    std::set<int> pids;
    has_ipc_ = near.size() > 1 && std::ranges::all_of(near, [&](int rank) {
                 return seats[rank].has_ipc && pids.insert(processes_[rank].pid).second;
               });
    link.transport = add_device_ipc(std::move(link.transport), rendezvous, near,
                                    has_ipc_ ? equipment_.device.get() : nullptr);
  }
  if (link.transport) {
    journal_ = link.journal;
    add(std::move(link.transport), near);
  } else {
    private_journal_ = std::make_unique<Journal>();
    journal_ = private_journal_.get();
  }
  if (!far.empty()) {
    add(connect_tcp(
            rendezvous, far, [journal = journal_] { return journal->read(); }, wiring),
        far);
  }
}

void Fabric::adopt(const std::shared_ptr<Device>& device, Duration timeout) {
  const std::scoped_lock lock(adoption_);
  if (!owned_staging_) {
    owned_staging_ = std::make_unique<Staging>(device, timeout);
    staging_ = owned_staging_.get();
  }
  require(staging()->device() == device, "device", "This group serves ",
          staging()->device()->name(), ", not ", device->name(), ". Give each rank one device.");
}

void Fabric::copy(const Source& from, const Target& to, size_t bytes) const {
  if (from.on_device || to.on_device) {
    staging()->copy(from, to, bytes);
    staging()->finish();
  } else {
    copy_bytes(from.data, to, bytes);
  }
}

Status Fabric::status(int rank) const {
  return rank == group_.rank ? journal_->read() : to(rank).status(rank);
}

bool Fabric::are_on_one_host(const std::vector<int>& ranks) const {
  return std::ranges::all_of(ranks, [&](int rank) {
    return processes_[rank].shares_host_with(processes_[ranks.front()]);
  });
}

bool Fabric::is_stopped(int rank) const {
  return processes_[rank].domain == processes_[group_.rank].domain &&
         processes_[rank].state() == Process::State::kStopped;
}

void Fabric::announce() const {
  for (const auto& transport : transports_) {
    transport->announce();
  }
}

}  // namespace plait::comm
