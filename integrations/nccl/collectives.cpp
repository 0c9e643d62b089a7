// NCCL's collectives, sends, receives and reductions.
#include "nccl/group.h"

namespace plait::nccl {
namespace {

constexpr int kBuiltInReductions = 5;
constexpr int kFirstFp8 = 10;

/// ncclCollConfig_t, of which only what has a name here counts.
struct CallConfig {
  Stamp stamp = {};
  char extensions_and_kernels[24] = {};
  const char* algorithms = nullptr;
  int forces_algorithms = 1;
  char policy_and_tag[12] = {};
  void* launch_event = nullptr;
};
static_assert(offsetof(CallConfig, algorithms) == 40 && sizeof(CallConfig) == 72);

/// The arguments that all these functions have.
struct Common {
  const void* input;
  void* output;
  size_t count;
  int type;
  void* comm;
  void* stream;
  const void* config;
};

/// How many times `count` elements a buffer holds.
enum Parts { kNone, kOne, kAll, kOneAtRoot, kAllAtRoot };

struct Shape {
  Parts input;
  Parts output;
  std::optional<int> root = {};  ///< Or the peer.
  std::optional<int> reduction = {};
};

void set_reduction(Call& call, int reduction, int type) {
  if (type >= kFirstFp8) {
    refuse(kInvalidArgument, "Plait moves fp8 but does not reduce it. Convert it to a wider type.");
  }
  const auto scale = call.member->scales.find(reduction);
  if (reduction >= 0 && reduction < kBuiltInReductions) {
    call.operands.reduction = reduction;
  } else if (scale == call.member->scales.end()) {
    refuse(kInvalidArgument, "There is no reduction ", reduction,
           ". Use a constant such as ncclSum, or one that was made for this communicator.");
  } else if (scale->second.type != type) {
    refuse(kInvalidArgument, "The pre-multiplied sum was made for type ", scale->second.type,
           ", not ", type, '.');
  } else {
    call.scale = scale->second;
  }
}

Call describe(const Common& common, const Shape& shape) {
  Call call = {active_member_of(common.comm), common.stream, {}, {common.input, common.output}};
  const Member& member = *call.member;
  if (shape.root && (*shape.root < 0 || *shape.root >= member.ranks)) {
    refuse(kInvalidArgument, "There is no rank ", *shape.root, ". Use one from 0 to ",
           member.ranks - 1, '.');
  }
  if (common.count >> 47 != 0) {
    refuse(kInvalidArgument, "The count is ", common.count, ", which no buffer holds.");
  }
  const auto bytes_of = [&](Parts parts, const void* buffer, const char* name) {
    const size_t part = common.count * size_of(common.type);
    const bool is_used = parts >= kOneAtRoot ? shape.root == member.rank : parts != kNone;
    if (is_used && part > 0) {
      given(static_cast<const char*>(buffer), name);
    }
    return !is_used ? 0 : parts == kAll || parts == kAllAtRoot ? part * member.ranks : part;
  };
  call.input_bytes = bytes_of(shape.input, common.input, "sendbuff");
  call.output_bytes = bytes_of(shape.output, common.output, "recvbuff");
  if (shape.reduction) {
    set_reduction(call, *shape.reduction, common.type);
  }
  const auto config = read_stamped<CallConfig>(common.config, "NCCL_COLLCONFIG_INITIALIZER");
  if (config.algorithms != nullptr && *config.algorithms != '\0' && config.forces_algorithms != 0) {
    refuse(kInvalidArgument, "Plait has none of NCCL's algorithms, such as \"", config.algorithms,
           "\". Set forceAlgSelection to 0, or choose with PLAIT_ALGORITHM.");
  }
  call.launch_event = config.launch_event;
  return call;
}

/// Plait's arguments. What is only moved goes as bytes, whatever its type.
struct Arguments : Operands {
  size_t count;
  plait_type_t type;
  int root;
  plait_comm_t comm;
  plait_request_t* request;
};

Result serve(const char* function, const Common& common, const Shape& shape,
             plait_status_t (*start)(const Arguments&)) {
  return answer_in_group(function, [&] {
    Call call = describe(common, shape);
    const size_t count = shape.reduction ? common.count : common.count * size_of(common.type);
    const plait_type_t type = shape.reduction ? common.type : PLAIT_UINT8;
    call.start = [=, root = shape.root.value_or(0), comm = call.member->comm](
                     const Operands& operands, plait_request_t* request) {
      return start({operands, count, type, root, comm, request});
    };
    // An empty send needs no receive.
    if (count > 0 || (shape.input != kNone && shape.output != kNone)) {
      submit(std::move(call));
    }
  });
}

Result broadcast(const char* function, const Common& common, int root) {
  return serve(function, common, {kOneAtRoot, kOne, root}, [](const Arguments& a) {
    return plait_broadcast(a.input, a.output, a.count, a.type, a.root, a.comm, a.request);
  });
}

Result gather(const char* function, const Common& common, int root) {
  return serve(function, common, {kOne, kAllAtRoot, root}, [](const Arguments& a) {
    return plait_gather(a.input, a.output, a.count, a.type, a.root, a.comm, a.request);
  });
}

Result scatter(const char* function, const Common& common, int root) {
  return serve(function, common, {kAllAtRoot, kOne, root}, [](const Arguments& a) {
    return plait_scatter(a.input, a.output, a.count, a.type, a.root, a.comm, a.request);
  });
}

Result all_gather(const char* function, const Common& common) {
  return serve(function, common, {kOne, kAll}, [](const Arguments& a) {
    return plait_all_gather(a.input, a.output, a.count, a.type, a.comm, a.request);
  });
}

Result all_to_all(const char* function, const Common& common) {
  return serve(function, common, {kAll, kAll}, [](const Arguments& a) {
    return plait_all_to_all(a.input, a.output, a.count, a.type, a.comm, a.request);
  });
}

Result reduce(const char* function, const Common& common, int reduction, int root) {
  return serve(function, common, {kOne, kOneAtRoot, root, reduction}, [](const Arguments& a) {
    return plait_reduce(a.input, a.output, a.count, a.type, a.reduction, a.root, a.comm, a.request);
  });
}

Result all_reduce(const char* function, const Common& common, int reduction) {
  return serve(function, common, {kOne, kOne, {}, reduction}, [](const Arguments& a) {
    return plait_all_reduce(a.input, a.output, a.count, a.type, a.reduction, a.comm, a.request);
  });
}

Result reduce_scatter(const char* function, const Common& common, int reduction) {
  return serve(function, common, {kAll, kOne, {}, reduction}, [](const Arguments& a) {
    return plait_reduce_scatter(a.input, a.output, a.count, a.type, a.reduction, a.comm, a.request);
  });
}

}  // namespace

/// A collective and its variant with a configuration. `call` may use `common`, and the parameters
/// that follow it here, which come between the type and the communicator.
#define COLLECTIVE(name, call, ...)                                                            \
  NCCL_FUNCTION(Result, name, const void* input, void* output, size_t count, int type,         \
                __VA_OPT__(__VA_ARGS__, ) void* comm, void* stream) {                          \
    const Common common = {input, output, count, type, comm, stream, nullptr};                 \
    return call;                                                                               \
  }                                                                                            \
  NCCL_FUNCTION(Result, name##Config, const void* input, void* output, size_t count, int type, \
                __VA_OPT__(__VA_ARGS__, ) void* comm, void* stream, const void* config) {      \
    const Common common = {input, output, count, type, comm, stream, config};                  \
    return call;                                                                               \
  }

COLLECTIVE(Broadcast, broadcast(__func__, common, root), int root)
COLLECTIVE(Gather, gather(__func__, common, root), int root)
COLLECTIVE(Scatter, scatter(__func__, common, root), int root)
COLLECTIVE(AllGather, all_gather(__func__, common))
COLLECTIVE(AlltoAll, all_to_all(__func__, common))
COLLECTIVE(Reduce, reduce(__func__, common, reduction, root), int reduction, int root)
COLLECTIVE(AllReduce, all_reduce(__func__, common, reduction), int reduction)
COLLECTIVE(ReduceScatter, reduce_scatter(__func__, common, reduction), int reduction)

NCCL_FUNCTION(Result, Bcast, void* buffer, size_t count, int type, int root, void* comm,
              void* stream) {
  return broadcast(__func__, {buffer, buffer, count, type, comm, stream, nullptr}, root);
}

NCCL_FUNCTION(Result, Send, const void* input, size_t count, int type, int peer, void* comm,
              void* stream) {
  return serve(__func__, {input, nullptr, count, type, comm, stream, nullptr}, {kOne, kNone, peer},
               [](const Arguments& a) {
                 return plait_send(a.input, a.count, a.type, a.root, 0, a.comm, a.request);
               });
}

NCCL_FUNCTION(Result, Recv, void* output, size_t count, int type, int peer, void* comm,
              void* stream) {
  return serve(__func__, {nullptr, output, count, type, comm, stream, nullptr}, {kNone, kOne, peer},
               [](const Arguments& a) {
                 return plait_recv(a.output, a.count, a.type, a.root, 0, a.comm, a.request);
               });
}

NCCL_FUNCTION(Result, RedOpCreatePreMulSum, int* reduction, void* scalar, int type, int residence,
              void* comm) {
  return answer(__func__, [&] {
    constexpr int kImmediate = 1;
    static std::atomic<unsigned> made = 0;
    Scale scale = {type, &given(static_cast<char*>(scalar), "scalar"), 0};
    const size_t bytes = size_of(type);
    if (residence == kImmediate) {
      std::memcpy(&scale.value, std::exchange(scale.scalar, nullptr), bytes);
    } else if (residence != 0) {
      refuse(kInvalidArgument, "There is no residence ", residence,
             ". Use ncclScalarDevice or ncclScalarHostImmediate.");
    }
    const MemberPointer member = member_of(comm);
    given(reduction, "op") = kBuiltInReductions + made++ % (INT_MAX - kBuiltInReductions);
    member->scales[*reduction] = scale;
  });
}

NCCL_FUNCTION(Result, RedOpDestroy, int reduction, void* comm) {
  return answer(__func__, [&] {
    if (member_of(comm)->scales.erase(reduction) == 0) {
      refuse(kInvalidArgument, "Reduction ", reduction,
             " was not made for this communicator, or was destroyed.");
    }
  });
}

}  // namespace plait::nccl
