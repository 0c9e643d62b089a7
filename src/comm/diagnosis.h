// Works out from the ranks' statuses why a call does not go on, and who is to blame.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "comm/fabric.h"

namespace plait::comm {

/// Two ranks made calls that do not match.
class Disagreement : public Error {
 public:
  using Error::Error;
  Disagreement(const Group& group, const Call& own, int peer, const Call& theirs);
};

[[noreturn]] void reject_heading(const Group& group, const Header& own, int peer,
                                 const Header& theirs);

/// Throws a Disagreement unless a collective's message is the one that this rank needs next.
inline void check_heading(const Group& group, const Header& own, int peer, const Header& theirs) {
  if (theirs.call != own.call || theirs.label != own.label || theirs.bytes != own.bytes) {
    reject_heading(group, own, peer, theirs);
  }
}

/// What a rank is waiting for.
struct Stall {
  struct Collective {
    Call call;
    uint64_t number = 0;
    std::optional<int> awaited;  ///< The peer whose message it needs next.
    bool is_stuck_in_library = false;
  };

  std::optional<Collective> collective;
  std::vector<Call> transfers;  ///< Open sends and receives.

  std::string_view operation() const;
};

/// The reason why the stall can never end, if there is one yet. Asks the awaited ranks for news.
std::optional<Failure> diagnose(const Fabric& fabric, const Stall& stall);

/// With no call under way: the failure of a peer that died or failed.
std::optional<Failure> find_casualty(const Fabric& fabric);

/// The failure of a call that needs `peer`, if that has died, left or failed.
std::optional<Failure> find_loss(const Fabric& fabric, int peer);

/// Names the ranks that are late, and adds the record.
Failure explain_timeout(const Fabric& fabric, const Stall& stall, Duration timeout);
/// Likewise for one peer, which has yet `to_do` something: "to serve a get".
Failure explain_timeout(const Fabric& fabric, int peer, const std::string& to_do, Duration timeout);

/// Each rank's recent calls.
std::string record_of_calls(const Fabric& fabric);

/// Between a failure as ranks tell each other of it, and the exception.
std::exception_ptr exception_of(std::string_view operation, const Failure& failure);
Failure failure_of(const std::exception_ptr& exception);

}  // namespace plait::comm
