#include "comm/fabric.h"

#include <sched.h>

#include <algorithm>
#include <charconv>
#include <iomanip>
#include <map>
#include <set>
#include <sstream>
#include <utility>

#include "base/error.h"
#include "base/settings.h"
#include "comm/net/interfaces.h"
#include "comm/net/shared_memory.h"
#include "comm/net/tcp.h"

namespace plait::comm {
namespace {

// What a rank knows of its own place.
struct Seat {
  int cluster = 0;
  std::string processor;
  std::set<int> cores;

  static Seat own(const Group& group);

  std::string text() const {
    std::string text = concat(cluster, ' ', std::quoted(processor));
    for (const int core : cores) {
      text += concat(' ', core);
    }
    return text;
  }

  static Seat parse(const std::string& text) {
    Seat seat;
    std::istringstream fields(text);
    fields >> seat.cluster >> std::quoted(seat.processor);
    for (int core = 0; fields >> core;) {
      seat.cores.insert(core);
    }
    return seat;
  }
};

int cluster_of(int job_rank) {
  const auto setting = text_setting("PLAIT_CLUSTERS");
  if (!setting) {
    return 0;
  }
  std::vector<int> clusters;
  std::istringstream fields(*setting);
  for (std::string field; std::getline(fields >> std::ws, field, ',');) {
    const char* end = field.data() + field.find_last_not_of(' ') + 1;
    const auto [stop, error] = std::from_chars(field.data(), end, clusters.emplace_back());
    require(error == std::errc() && stop == end, "settings", "PLAIT_CLUSTERS=", *setting,
            " holds \"", field, "\". Give a whole number for each rank, as in 0,0,1.");
  }
  require(std::cmp_less(job_rank, clusters.size()), "settings", "PLAIT_CLUSTERS=", *setting,
          " has no number for rank ", job_rank, ". Give one for each rank of the job.");
  return clusters[job_rank];
}

Seat Seat::own(const Group& group) {
  Seat seat{.cluster = cluster_of(group.job_rank(group.rank)),
            .processor = processor_name(),
            .cores = {}};
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  sched_getaffinity(0, sizeof(allowed), &allowed);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed)) {
      seat.cores.insert(core);
    }
  }
  return seat;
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

Fabric::Fabric(Rendezvous& rendezvous)
    : group_(rendezvous.group()), processes_(rendezvous.processes()), routes_(group_.ranks) {
  const Wiring wiring = survey(rendezvous);
  std::vector<int> near;
  std::vector<int> far;
  for (int rank = 0; rank < group_.ranks; ++rank) {
    (topology_.host_of[rank] == topology_.host_of[group_.rank] ? near : far).push_back(rank);
  }
  const auto add = [&](std::unique_ptr<Transport> transport, const std::vector<int>& peers) {
    for (const int peer : peers) {
      routes_[peer] = transport.get();
    }
    transports_.push_back(std::move(transport));
  };
  if (auto link = connect_shared_memory(rendezvous, near); link.transport) {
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

Fabric::~Fabric() {
  while (!transports_.empty()) {  // Last first, since the first may hold the journal.
    transports_.pop_back();
  }
}

Wiring Fabric::survey(Rendezvous& rendezvous) {
  std::vector<Seat> seats;
  for (const auto& text : rendezvous.step("seat", [&] { return Seat::own(group_).text(); })) {
    seats.push_back(Seat::parse(text));
  }
  const Wiring wiring = Wiring::agree(rendezvous, nullptr);
  std::vector<int> firsts;                                        // Each host's first rank.
  std::map<std::string, std::pair<int, std::set<int>>> machines;  // Their ranks and cores.
  for (int rank = 0; rank < group_.ranks; ++rank) {
    const Seat& seat = seats[rank];
    const auto host = std::ranges::find_if(firsts, [&](int first) {
      return wiring.shares_memory[rank] && wiring.shares_memory[first] &&
             seat.cluster == seats[first].cluster &&
             processes_[rank].shares_host_with(processes_[first]);
    });
    topology_.host_of.push_back(static_cast<int>(host - firsts.begin()));
    if (host == firsts.end()) {
      firsts.push_back(rank);
    }
    auto& [ranks, cores] = machines[processes_[rank].domain];
    ++ranks;
    cores.insert(seat.cores.begin(), seat.cores.end());
  }
  if (firsts.size() > 1 && wiring.is_one_host) {
    rendezvous.refuse<UsageError>(
        concat("PLAIT_NET=shm joins the ranks of one host, container and cluster, but ",
               group_.name(0), " is on ", processes_[0].host, " and ", group_.name(firsts[1]),
               " is apart from it, on ", processes_[firsts[1]].host, ". Unset PLAIT_NET."));
  }
  for (const auto& [domain, machine] : machines) {
    ranks_per_core_ =
        std::max(ranks_per_core_, machine.first / std::max<double>(1, machine.second.size()));
  }
  signature_ = concat("ranks ", describe_hosts(topology_), "; machines ", machines.size(),
                      "; ranks per core ", std::setprecision(2), ranks_per_core_, "; ",
                      seats.front().processor);
  if (const std::string net = wiring.description(); firsts.size() > 1 && !net.empty()) {
    signature_ += "; " + net;
  }
  return wiring;
}

Status Fabric::status(int rank) const {
  return rank == group_.rank ? journal_->read() : to(rank).status(rank);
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
