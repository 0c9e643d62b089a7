// NCCL's communicators, from their id to their end.
#include <array>

#include "base/settings.h"
#include "nccl/group.h"

namespace plait::nccl {

struct UniqueId {
  std::array<char, PLAIT_UNIQUE_ID_BYTES> text;
};

namespace {

constexpr char kRevoked[] = "revoked";

/// One that takes calls, or was revoked.
MemberPointer parent_of(void* handle) {
  const MemberPointer member = member_of(handle);
  return member->retirement() == kRevoked ? member : active_member_of(handle);
}

UniqueId make_id(plait_reach_t reach) {
  if (text_setting("NCCL_COMM_ID")) {
    refuse(kInvalidUsage,
           "NCCL_COMM_ID is set, but Plait's ids hold a secret and cannot be made from an address. "
           "Unset it, and hand one rank's id to the others.");
  }
  UniqueId id = {};
  check(plait_unique_id_create(id.text.data(), reach, timeout_ms()));
  return id;
}

void check_rank(int rank, int ranks) {
  if (rank < 0 || rank >= ranks) {
    refuse(kInvalidArgument, "There is no rank ", rank, " among ", ranks, ". Number them from 0.");
  }
}

Result join(void** result, int ranks, const UniqueId& id, int rank, const void* config, int gpu) {
  given(result, "comm") = nullptr;
  check_rank(rank, ranks);
  const auto member = std::make_shared<Member>(gpu, Config::read(config, {}));
  return submit({member, [=] { member->join(ranks, id.text.data(), rank); }, member, result});
}

/// `make` is given the new member, or null if this rank `joins` none.
Result derive(const MemberPointer& parent, void** result, const void* config, bool joins,
              const std::function<void(Member*)>& make) {
  given(result, "newcomm") = nullptr;
  const Config own = Config::read(config, parent->config);
  const auto child = joins ? std::make_shared<Member>(parent->gpu, own) : nullptr;
  return submit({parent, [=] { make(child.get()); }, child, result});
}

/// The id of whichever ranks have one, and zeros from the rest.
UniqueId share_id(const MemberPointer& member, UniqueId id) {
  Call call = {member,
               nullptr,
               [&](const Operands& operands, plait_request_t* request) {
                 return plait_all_reduce(operands.input, operands.output, sizeof id, PLAIT_UINT8,
                                         PLAIT_MAX, member->comm, request);
               },
               {&id, &id},
               sizeof id,
               sizeof id};
  launch({&call, 1});
  return id;
}

}  // namespace

NCCL_FUNCTION(Result, GetUniqueId, UniqueId* id) {
  return answer(__func__, [&] { given(id, "uniqueId") = make_id(PLAIT_REACH_NETWORK); });
}

NCCL_FUNCTION(Result, CommInitRank, void** comm, int ranks, UniqueId id, int rank) {
  return answer_in_group(__func__,
                         [&] { return join(comm, ranks, id, rank, nullptr, current_gpu()); });
}

NCCL_FUNCTION(Result, CommInitRankConfig, void** comm, int ranks, UniqueId id, int rank,
              const void* config) {
  return answer_in_group(__func__,
                         [&] { return join(comm, ranks, id, rank, config, current_gpu()); });
}

// All ranks meet at the first id.
NCCL_FUNCTION(Result, CommInitRankScalable, void** comm, int ranks, int rank, int id_count,
              const UniqueId* ids, const void* config) {
  return answer_in_group(__func__, [&] {
    if (id_count < 1) {
      refuse(kInvalidArgument, "`nId` is ", id_count, ". Give at least one id.");
    }
    return join(comm, ranks, given(ids, "commIds"), rank, config, current_gpu());
  });
}

NCCL_FUNCTION(Result, CommInitAll, void** comms, int ranks, const int* gpus) {
  return answer_in_group(__func__, [&] {
    given(comms, "comm");
    check_rank(0, ranks);
    std::vector<int> own(ranks, kNoGpu);
    if (const KeptGpu kept; current_gpu() != kNoGpu) {
      for (int rank = 0; rank < ranks; ++rank) {
        open_gpu(own[rank] = gpus != nullptr ? gpus[rank] : rank);  // Or the rest wait for it.
      }
    }
    const UniqueId id = make_id(PLAIT_REACH_THIS_HOST);
    start_group();
    for (int rank = 0; rank < ranks; ++rank) {
      join(comms + rank, ranks, id, rank, nullptr, own[rank]);
    }
    return end_group();
  });
}

NCCL_FUNCTION(Result, CommSplit, void* comm, int colour, int key, void** part, const void* config) {
  return answer_in_group(__func__, [&] {
    const MemberPointer parent = parent_of(comm);
    const bool is_revoked = parent->retirement() == kRevoked;
    return derive(parent, part, config, colour != PLAIT_NO_COLOUR, [=](Member* child) {
      plait_comm_t whole = nullptr;
      if (is_revoked) {  // Plait's has failed, so the ranks meet anew.
        parent->retire("revoked and split");
        check(plait_comm_shrink(parent->comm, nullptr, 0, &whole));
      }
      const std::shared_ptr<plait_comm> owner(whole, plait_comm_destroy);
      plait_comm_t joined = nullptr;
      check(plait_comm_split(is_revoked ? whole : parent->comm, colour, key, &joined));
      if (child != nullptr) {
        child->adopt(joined);
      }
    });
  });
}

NCCL_FUNCTION(Result, CommShrink, void* comm, const int* excluded, int count, void** survivors,
              const void* config, int flags) {
  return answer_in_group(__func__, [&] {
    constexpr int kAbortsFirst = 1;
    const MemberPointer parent = parent_of(comm);
    if (count < 1 || (flags & ~kAbortsFirst) != 0) {
      refuse(kInvalidArgument, "Cannot exclude ", count, " ranks with flags ", flags,
             ". Exclude at least one, with NCCL_SHRINK_DEFAULT or NCCL_SHRINK_ABORT.");
    }
    const std::vector<int> ranks(&given(excluded, "excludeRanksList"), excluded + count);
    for (const int rank : ranks) {
      check_rank(rank, parent->ranks);
      if (rank == parent->rank) {
        refuse(kInvalidArgument, "Rank ", rank, " excludes itself. Only the survivors call this.");
      }
    }
    return derive(parent, survivors, config, true, [=](Member* child) {
      if (flags != kAbortsFirst) {
        parent->finish();
      }
      parent->retire("shrunk");
      parent->abort();
      plait_comm_t joined = nullptr;
      check(plait_comm_shrink(parent->comm, ranks.data(), count, &joined));
      child->adopt(joined);
    });
  });
}

NCCL_FUNCTION(Result, CommGetUniqueId, void* comm, UniqueId* id) {
  return answer(__func__, [&] {
    active_member_of(comm);
    given(id, "uniqueId") = make_id(PLAIT_REACH_NETWORK);
  });
}

NCCL_FUNCTION(Result, CommGrow, void* comm, int ranks, const UniqueId* id, int rank, void** grown,
              const void* config) {
  return answer_in_group(__func__, [&] {
    if (comm == nullptr) {
      return join(grown, ranks, given(id, "uniqueId"), rank, config, current_gpu());
    }
    const MemberPointer parent = active_member_of(comm);
    if (ranks <= parent->ranks || rank != -1) {
      refuse(kInvalidArgument, "Cannot grow from ", parent->ranks, " ranks to ", ranks, " as rank ",
             rank, ". Give more ranks, and -1 to keep this one's number.");
    }
    return derive(parent, grown, config, true, [=, own = id ? *id : UniqueId{}](Member* child) {
      child->join(ranks, share_id(parent, own).text.data(), parent->rank);
    });
  });
}

NCCL_FUNCTION(Result, CommFinalize, void* comm) {
  return answer_in_group(__func__, [&] {
    if (comm == nullptr) {
      return kSuccess;
    }
    const MemberPointer member = member_of(comm);
    if (member->retirement() == nullptr) {
      member->retire("finalized");
    }
    return submit(Setup{member, [=] { member->finish(); }});
  });
}

NCCL_FUNCTION(Result, CommDestroy, void* comm) {
  return answer(__func__, [&] {
    if (comm != nullptr) {
      members().take(comm)->finish();
    }
  });
}

NCCL_FUNCTION(Result, CommAbort, void* comm) {
  return answer(__func__, [&] {
    if (comm != nullptr) {
      members().take(comm)->abort();
    }
  });
}

NCCL_FUNCTION(Result, CommRevoke, void* comm, int flags) {
  return answer(__func__, [&] {
    const MemberPointer member = active_member_of(comm);
    if (flags != 0) {
      refuse(kInvalidArgument, "The flags are ", flags, ". Use NCCL_REVOKE_DEFAULT.");
    }
    member->retire(kRevoked);
    member->abort();
    member->finish();
  });
}

NCCL_FUNCTION(Result, CommGetAsyncError, void* comm, Result* error) {
  const char* const function = __func__;
  return answer(function, [&] {
    const Verdict state = members().find(comm)->state();
    given(error, "asyncError") = state.reason.empty() ? state.result : report(function, state);
  });
}

NCCL_FUNCTION(Result, CommCount, void* comm, int* ranks) {
  return answer(__func__, [&] { given(ranks, "count") = member_of(comm)->ranks; });
}

NCCL_FUNCTION(Result, CommUserRank, void* comm, int* rank) {
  return answer(__func__, [&] { given(rank, "rank") = member_of(comm)->rank; });
}

NCCL_FUNCTION(Result, CommCuDevice, void* comm, int* gpu) {
  return answer(__func__, [&] { given(gpu, "device") = member_of(comm)->gpu; });
}

}  // namespace plait::nccl
