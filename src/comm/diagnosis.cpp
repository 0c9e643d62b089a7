#include "comm/diagnosis.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "base/text.h"

namespace plait::comm {
namespace {

using namespace std::chrono_literals;
using Presence = Status::Presence;

constexpr auto kTimeToAnswer = 100ms;
constexpr size_t kMostNames = 16;
constexpr size_t kMostLines = 8;
constexpr size_t kCallsInALine = 4;

std::string describe_disagreement(const Group& group, const Call& own, int peer,
                                  const Call& theirs) {
  const std::string first = concat(group.name(group.rank), " called ", own);
  const std::string second = concat(group.name(peer), " called ", theirs);
  return concat("The ranks disagree: ", group.rank < peer ? first : second, " but ",
                group.rank < peer ? second : first,
                is_point_to_point(own.collective)
                    ? ". A receive must have the count and the type of its send."
                    : ". Every rank must make the same calls in the same order.");
}

std::string join(const std::vector<std::string>& items, size_t most, const char* separator) {
  const std::string text =
      listed(std::span(items).first(std::min(items.size(), most)), {}, separator);
  return items.size() > most ? concat(text, separator, "and ", items.size() - most, " more") : text;
}

// Every rank's status, as far as it is known at one time.
class Census {
 public:
  explicit Census(const Fabric& fabric) : fabric_(fabric), group_(fabric.group()) { read(); }

  // Asks everyone and waits briefly, after which those that have not answered count as silent.
  void refresh() {
    asked_ = Clock::now();
    for (int peer = 0; peer < group_.ranks; ++peer) {
      ask(peer);
    }
    const auto is_silent = [&](const Status& status) { return this->is_silent(status); };
    for (read(); std::ranges::any_of(statuses_, is_silent) && Clock::now() < asked_ + kTimeToAnswer;
         read()) {
      pause_polling(asked_);
    }
  }

  void ask(int peer) const {
    if (peer != group_.rank && peer != kAnyRank) {
      fabric_.to(peer).ask(peer);
    }
  }

  std::optional<Failure> find_disagreement(const Stall::Collective& collective) const {
    for (int peer = 0; peer < group_.ranks; ++peer) {
      const Status& status = statuses_[peer];
      if (status.entered == collective.number && status.current != collective.call) {
        return Failure{Failure::Kind::kDisagreement,
                       describe_disagreement(group_, collective.call, peer, status.current)};
      }
    }
    return std::nullopt;
  }

  // A rank that vanished is blamed before one that left, and that before one that failed, which may
  // be only its first victim.
  template <class Matters>
  std::optional<Failure> find_loss(const Matters& matters) const {
    std::optional<Failure> failure;
    std::optional<Failure> departure;
    for (int peer = 0; peer < group_.ranks; ++peer) {
      const Status& status = statuses_[peer];
      if (peer == group_.rank || (status.presence == Presence::kPresent && !status.failure) ||
          !matters(peer, status)) {
        continue;
      }
      if (!status.failure) {
        Failure absence{Failure::Kind::kPeerLost, describe_absence(peer)};
        if (status.presence == Presence::kGone) {
          return absence;
        }
        departure = departure.value_or(absence);
      } else if (status.failure->kind != Failure::Kind::kOwn) {
        failure = failure ? failure : status.failure;
      } else {
        failure = {Failure::Kind::kPeerLost,
                   concat("Lost ", group_.name(peer), ", which failed: ", status.failure->text)};
      }
    }
    return departure ? departure : failure;
  }

  // A rank may finish its last collective and exit while others are still at work on it. Of one
  // whose last word was lost, that is ruled out if it never sent what we need, or if some rank has
  // not even begun, since no rank finishes without hearing from all.
  bool is_missed(const Stall::Collective& collective, int peer) const {
    const Status& status = statuses_[peer];
    if (status.completed >= collective.number) {
      return false;
    }
    if (status.failure || status.as_of == Clock::time_point::max() ||
        (collective.is_stuck_in_library && std::ranges::count(fabric_.members(), peer) > 0)) {
      return true;
    }
    if (collective.awaited == peer) {
      return fabric_.to(peer).has_ended(Lane::kCollective, peer);
    }
    Census later(fabric_);
    later.refresh();
    return std::ranges::any_of(later.statuses_, [&](const Status& other) {
      return other.as_of >= later.asked_ && other.entered < collective.number;
    });
  }

  bool is_missed(const Call& transfer, int peer) const {
    const auto has_ended = [&](int other) {
      return other == group_.rank || fabric_.to(other).has_ended(Lane::kPointToPoint, other);
    };
    if (statuses_[peer].failure) {
      // What it sent before it failed may still be on its way, but the group is broken anyhow.
      return transfer.root == peer || transfer.root == kAnyRank;
    }
    if (transfer.root != kAnyRank) {
      return transfer.root == peer && (is_outgoing(transfer.collective) || has_ended(peer));
    }
    // A lane can end before the news of how its rank did, and the blame depends on that.
    for (int other = 0; other < group_.ranks; ++other) {
      const Status& status = statuses_[other];
      const bool seems_well = status.presence == Presence::kPresent && !status.failure;
      if (other != group_.rank && (seems_well || !has_ended(other))) {
        return false;
      }
    }
    return true;
  }

  std::string describe_absence(int peer) const {
    if (statuses_[peer].presence == Presence::kLeft) {
      return concat("Lost ", group_.name(peer), ", which left the group before this call. ",
                    "Every rank must make the same calls in the same order.");
    }
    const Process& process = fabric_.process(peer);
    const bool near = process.shares_host_with(fabric_.process(group_.rank));
    return concat(
        "Lost ", group_.name(peer), ": its process (", process.pid,
        near ? "" : " on " + process.host, ") died or exited", near ? "" : ", or cannot be reached",
        ". Look at that rank's output; if there is ", "none, it may have run out of memory.");
  }

  // Nothing for a rank that is alive and well.
  std::string_view condition(int rank) const {
    const Status& status = statuses_[rank];
    if (status.presence != Presence::kPresent) {
      return status.presence == Presence::kLeft ? " (it has left)" : " (its process is gone)";
    }
    if (fabric_.is_stopped(rank)) {
      return " (its process is stopped)";
    }
    return is_silent(status) ? " (it does not answer: it is frozen, or its link is down)" : "";
  }

  std::string name_late_ranks(const Stall& stall) const {
    std::set<int> awaited;
    if (stall.collective && stall.collective->awaited) {
      awaited.insert(*stall.collective->awaited);
    }
    for (const Call& transfer : stall.transfers) {
      awaited.insert(transfer.root);
    }
    std::vector<std::string> late;
    std::vector<std::string> others;
    for (int rank = 0; rank < group_.ranks; ++rank) {
      const Status& status = statuses_[rank];
      const bool frozen = status.presence == Presence::kPresent && !condition(rank).empty();
      const bool behind = stall.collective && status.entered < stall.collective->number;
      if (frozen || behind) {
        late.push_back(concat(group_.name(rank), condition(rank)));
      } else if (awaited.contains(rank) || (awaited.contains(kAnyRank) && rank != group_.rank)) {
        others.push_back(concat(group_.name(rank), condition(rank)));
      }
    }
    if (late.empty() || !stall.collective) {
      late.insert(late.end(), others.begin(), others.end());
    }
    return late.empty() ? "the other ranks" : join(late, kMostNames, ", ");
  }

  // Ranks with the same story share a line, and those furthest behind come first.
  std::string record() const {
    std::map<std::tuple<uint64_t, uint64_t, std::string>, std::vector<std::string>> stories;
    for (int rank = 0; rank < group_.ranks; ++rank) {
      const Status& status = statuses_[rank];
      std::vector<std::string> calls;
      for (const Call& call :
           std::span(status.recent).last(std::min(kCallsInALine, status.recent.size()))) {
        calls.push_back(concat(call));
      }
      const std::string story = concat(
          condition(rank), is_silent(status) ? ", when last heard" : "", ": ",
          status.entered > status.completed ? "in collective " : "after collective ",
          status.entered, "; ", calls.empty() ? "no calls" : join(calls, kCallsInALine, ", "));
      stories[{status.entered, status.completed, story}].push_back(group_.name(rank));
    }
    std::vector<std::string> lines;
    lines.reserve(stories.size());
    for (const auto& [story, names] : stories) {
      lines.push_back(join(names, kMostNames, ", ") + std::get<std::string>(story));
    }
    return "Recent calls, newest last:\n  " + join(lines, kMostLines, "\n  ");
  }

  Failure timed_out(const std::string& awaited, Duration timeout) const {
    return {Failure::Kind::kTimeout,
            concat("Waited ", in_seconds(timeout), " for ", awaited,
                   ". Look for what holds it up there, or raise the timeout.\n", record())};
  }

 private:
  void read() {
    statuses_.clear();
    for (int rank = 0; rank < group_.ranks; ++rank) {
      statuses_.push_back(fabric_.status(rank));
    }
  }

  bool is_silent(const Status& status) const {
    return status.presence == Presence::kPresent && status.as_of < asked_;
  }

  const Fabric& fabric_;
  const Group& group_;
  std::vector<Status> statuses_;
  Clock::time_point asked_ = Clock::time_point::min();
};

}  // namespace

Disagreement::Disagreement(const Group& group, const Call& own, int peer, const Call& theirs)
    : Error(name_of(own.collective), describe_disagreement(group, own, peer, theirs)) {}

void reject_heading(const Group& group, const Header& own, int peer, const Header& theirs) {
  if (theirs.call != own.call && theirs.call.is_valid()) {
    throw Disagreement(group, own.call, peer, theirs.call);
  }
  throw Disagreement(
      name_of(own.call.collective),
      concat("The ranks are out of step in ", own.call, ": ", group.name(peer), " sent ",
             theirs.bytes, " bytes for collective ", theirs.label, " where ",
             group.name(group.rank), " needs ", own.bytes, " for collective ", own.label,
             ". Give every rank the same method and build of Plait."));
}

std::string_view Stall::operation() const {
  return collective          ? name_of(collective->call.collective)
         : transfers.empty() ? "communicator"
                             : name_of(transfers.front().collective);
}

std::optional<Failure> diagnose(const Fabric& fabric, const Stall& stall) {
  const Census census(fabric);
  if (stall.collective) {
    // Ranks that wait for each other in a circle must disagree somewhere along it.
    census.ask(stall.collective->awaited.value_or(kAnyRank));
    if (auto failure = census.find_disagreement(*stall.collective)) {
      return failure;
    }
  }
  return census.find_loss([&](int peer, const Status& /*status*/) {
    return (stall.collective && census.is_missed(*stall.collective, peer)) ||
           std::ranges::any_of(stall.transfers,
                               [&](const Call& call) { return census.is_missed(call, peer); });
  });
}

std::optional<Failure> find_casualty(const Fabric& fabric) {
  return Census(fabric).find_loss([](int /*peer*/, const Status& status) {
    return status.failure || status.presence == Presence::kGone;
  });
}

std::optional<Failure> find_loss(const Fabric& fabric, int peer) {
  const Status status = fabric.status(peer);
  if (status.presence == Presence::kPresent && !status.failure) {
    return std::nullopt;
  }
  return Census(fabric).find_loss([&](int other, const Status& /*its*/) { return other == peer; });
}

Failure explain_timeout(const Fabric& fabric, int peer, const std::string& to_do,
                        Duration timeout) {
  Census census(fabric);
  census.refresh();
  return census.timed_out(concat(fabric.group().name(peer), census.condition(peer), ' ', to_do),
                          timeout);
}

Failure explain_timeout(const Fabric& fabric, const Stall& stall, Duration timeout) {
  if (!stall.collective && stall.transfers.empty()) {
    return {Failure::Kind::kOwn,
            concat("Waited ", in_seconds(timeout),
                   " for the work before a call on its stream or device. ",
                   "Look for a kernel that hangs there, or raise the timeout.")};
  }
  Census census(fabric);
  census.refresh();
  return census.timed_out(
      concat(census.name_late_ranks(stall), stall.collective ? " to reach " : " to match ",
             stall.collective ? stall.collective->call : stall.transfers.at(0)),
      timeout);
}

std::string record_of_calls(const Fabric& fabric) {
  Census census(fabric);
  census.refresh();
  return census.record();
}

std::exception_ptr exception_of(std::string_view operation, const Failure& failure) {
  switch (failure.kind) {
    case Failure::Kind::kPeerLost:
      return std::make_exception_ptr(PeerLost(operation, failure.text));
    case Failure::Kind::kTimeout:
      return std::make_exception_ptr(Timeout(operation, failure.text));
    case Failure::Kind::kDisagreement:
      return std::make_exception_ptr(Disagreement(operation, failure.text));
    default:
      return std::make_exception_ptr(Error(operation, failure.text));
  }
}

Failure failure_of(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const PeerLost& error) {
    return {Failure::Kind::kPeerLost, std::string(error.message())};
  } catch (const Timeout& error) {
    return {Failure::Kind::kTimeout, std::string(error.message())};
  } catch (const Disagreement& error) {
    return {Failure::Kind::kDisagreement, std::string(error.message())};
  } catch (const Error& error) {
    return {Failure::Kind::kOwn, std::string(error.message())};
  } catch (const std::exception& error) {
    return {Failure::Kind::kOwn, error.what()};
  } catch (...) {
    return {Failure::Kind::kOwn, "An exception of an unknown type."};
  }
}

}  // namespace plait::comm
