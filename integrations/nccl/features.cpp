// What NCCL tells of itself, and those of its features that Plait lacks.
#include <cstddef>

#include "nccl/member.h"

namespace plait::nccl {

struct Team {
  int ranks;
  int rank;
  int stride;
};

namespace {

/// The release whose header this matches. Callers compare it with their own header's, and find
/// what is missing through ncclCommQueryProperties.
constexpr int kVersion = 23207;

/// The start of ncclCommProperties_t. In the rest, zero means "none".
struct Properties {
  Stamp stamp;
  int rank;
  int ranks;
  int gpu;
  int management_gpu = -1;
  bool has_device_api = false;
  bool has_multicast = false;
  int kernel_network = 0;
  int load_store_teams;
  bool has_one_sided_calls = true;
};
static_assert(offsetof(Properties, has_one_sided_calls) == 44);

/// ncclEncryptionConfig_t.
struct Encryption {
  Stamp stamp = {};
  int mode = 0;
};

Team team_of(const char* function, void* comm, bool is_world) {
  Team team = {};
  answer(function, [&] {
    const MemberPointer member = member_of(comm);
    team = is_world ? Team{member->ranks, member->rank, 1} : Team{1, 0, 1};
  });
  return team;
}

int renumbered(const Team& from, int rank, const Team& to) {
  return to.ranks > 0 ? to.rank + (rank - from.rank) * from.stride : -1;
}

constexpr const char* kNoDeviceApi =
    "NCCL's device API needs NVIDIA's own communicators. Ask ncclCommQueryProperties first, or "
    "write the kernel on Plait's device API.";
constexpr const char* kNoSuspending =
    "Plait cannot give up a communicator's memory for a while. Destroy it, and make another later.";
constexpr const char* kNoParameters =
    "Plait has none of NCCL's parameters. Its own are the PLAIT_ variables.";

}  // namespace

NCCL_FUNCTION(Result, GetVersion, int* version) {
  return answer(__func__, [&] { given(version, "version") = kVersion; });
}

NCCL_FUNCTION(Result, CommQueryProperties, void* comm, Stamp* theirs) {
  return answer(__func__, [&] {
    const MemberPointer member = member_of(comm);
    given(theirs, "props").check("NCCL_COMM_PROPERTIES_INITIALIZER");
    const Properties own = {.stamp = *theirs,
                            .rank = member->rank,
                            .ranks = member->ranks,
                            .gpu = member->gpu,
                            .load_store_teams = member->ranks};
    std::memset(static_cast<void*>(theirs), 0, own.stamp.size);
    std::memcpy(static_cast<void*>(theirs), &own, std::min(own.stamp.size, sizeof own));
  });
}

// Each rank is a load-store team of its own.
NCCL_FUNCTION(Team, TeamWorld, void* comm) { return team_of(__func__, comm, true); }
NCCL_FUNCTION(Team, TeamRail, void* comm) { return team_of(__func__, comm, true); }
NCCL_FUNCTION(Team, TeamLsa, void* comm) { return team_of(__func__, comm, false); }
NCCL_FUNCTION(Team, TeamCft, void* comm, int /*mode*/) { return team_of(__func__, comm, false); }
NCCL_FUNCTION(Team, TeamCftMultimem, void* comm) { return team_of(__func__, comm, false); }

NCCL_FUNCTION(int, TeamRankToWorld, void* comm, Team team, int rank) {
  return renumbered(team, rank, team_of(__func__, comm, true));
}

NCCL_FUNCTION(int, TeamRankToLsa, void* comm, Team team, int rank) {
  return renumbered(team, rank, team_of(__func__, comm, false));
}

NCCL_FUNCTION(int, LLA2ACalcSlots, int count, int bytes) { return count * ((bytes + 7) / 8); }

// Null says that there is no multicast.
NCCL_FUNCTION(Result, GetLsaMultimemDevicePointer, void*, size_t, void** memory) {
  return answer(__func__, [&] { given(memory, "outPtr") = nullptr; });
}

NCCL_FUNCTION(Result, CommMemStats, void* comm, int statistic, uint64_t* value) {
  return answer(__func__, [&] {
    member_of(comm);
    if (statistic != 0 && statistic != 1) {  // How much can be suspended, and whether it is.
      refuse(kInvalidUsage, "Plait does not count a communicator's memory.");
    }
    given(value, "value") = 0;
  });
}

NCCL_FUNCTION(Result, SetEncryption, const Stamp* config) {
  return answer(__func__, [&] {
    const char* const initializer = "NCCL_ENCRYPTION_CONFIG_INITIALIZER";
    if (read_stamped<Encryption>(&given(config, "config"), initializer).mode != 0) {
      refuse(kInvalidUsage, "Plait does not encrypt. Use a network that does, such as WireGuard.");
    }
  });
}

NCCL_FUNCTION(Result, ParamGetAllParameterKeys, const char*** keys, int* count) {
  return answer(__func__, [&] {
    static const char* none[1] = {};
    given(keys, "table") = none;
    given(count, "tableLen") = 0;
  });
}

NCCL_FUNCTION(void, ParamDumpAll) { notify(__func__, kNoParameters); }
// NCCL_DEBUG is read anew each time.
NCCL_FUNCTION(void, ResetDebugInit) {}
NCCL_FUNCTION(void, ResetDebugInitInternal) {}

/// C's callers remove their own arguments, so these need not name any.
#define REFUSED(name, result, reason) \
  NCCL_FUNCTION(Result, name) { return report(__func__, {result, reason}); }

REFUSED(CommSuspend, kInvalidUsage, kNoSuspending)
REFUSED(CommResume, kInvalidUsage, kNoSuspending)
REFUSED(DevCommCreate, kInvalidUsage, kNoDeviceApi)
REFUSED(DevCommDestroy, kInvalidUsage, kNoDeviceApi)
REFUSED(GetMultimemDevicePointer, kInvalidUsage, kNoDeviceApi)
REFUSED(GetMultimemDeviceLeInfo, kInvalidUsage, kNoDeviceApi)
REFUSED(GetCftDeviceLeInfo, kInvalidUsage, kNoDeviceApi)
REFUSED(GetPeerDeviceLeInfo, kInvalidUsage, kNoDeviceApi)
REFUSED(LsaBarrierCreateRequirement, kInvalidUsage, kNoDeviceApi)
REFUSED(GinBarrierCreateRequirement, kInvalidUsage, kNoDeviceApi)
REFUSED(CftBarrierCreateRequirement, kInvalidUsage, kNoDeviceApi)
REFUSED(LLA2ACreateRequirement, kInvalidUsage, kNoDeviceApi)
REFUSED(GinOutboxCreateRequirement, kInvalidUsage, kNoDeviceApi)
REFUSED(GinInboxA2ACreateRequirement, kInvalidUsage, kNoDeviceApi)
REFUSED(ParamBind, kInvalidArgument, kNoParameters)
REFUSED(ParamGet, kInvalidArgument, kNoParameters)
REFUSED(ParamGetStr, kInvalidArgument, kNoParameters)
REFUSED(ParamGetParameter, kInvalidArgument, kNoParameters)
REFUSED(ParamGetI8, kInvalidArgument, kNoParameters)
REFUSED(ParamGetI16, kInvalidArgument, kNoParameters)
REFUSED(ParamGetI32, kInvalidArgument, kNoParameters)
REFUSED(ParamGetI64, kInvalidArgument, kNoParameters)
REFUSED(ParamGetU8, kInvalidArgument, kNoParameters)
REFUSED(ParamGetU16, kInvalidArgument, kNoParameters)
REFUSED(ParamGetU32, kInvalidArgument, kNoParameters)
REFUSED(ParamGetU64, kInvalidArgument, kNoParameters)

}  // namespace plait::nccl
