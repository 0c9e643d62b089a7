// The collectives, sends and receives of the C API.
#include <bit>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "comm/api/boundary.h"
#include "comm/api/open_group.h"
#include "comm/numbering.h"

namespace plait::comm::api {
namespace {

/// A scaled sum is its factor's bits less this, the middle of the quiet NaNs. No number then comes
/// within 2^50 of zero, which leaves that range to the constants.
constexpr uint64_t kScaledSumBias = 0x7FFC'0000'0000'0000;

[[noreturn, gnu::cold]] void refuse_type(const char* operation, plait_type_t type) {
  fail<UsageError>(operation, "There is no type ", type, ". Use a constant such as PLAIT_FLOAT32.");
}

[[noreturn, gnu::cold]] void refuse_reduction(const char* operation, plait_reduction_t reduction) {
  require(reduction != plait_scaled_sum(std::numeric_limits<double>::quiet_NaN()), operation,
          "The factor of the scaled sum is not a number.");
  fail<UsageError>(operation, "There is no reduction ", reduction,
                   ". Use a constant such as PLAIT_SUM, or plait_scaled_sum.");
}

/// Translates the arguments of one call, which errors name.
struct Arguments {
  const char* operation;

  DataType type(plait_type_t type) const {
    const auto known = type_numbered(type);
    if (!known) {
      refuse_type(operation, type);
    }
    return *known;
  }

  void set_reduction(Task& task, plait_reduction_t reduction) const {
    if (const auto known = reduction_numbered(reduction); known && known != Reduction::kScaledSum) {
      task.call.reduction = *known;
    } else {
      task.call.reduction = Reduction::kScaledSum;
      task.factor = std::bit_cast<double>(static_cast<uint64_t>(reduction) + kScaledSumBias);
      if (std::isnan(task.factor)) {
        refuse_reduction(operation, reduction);
      }
    }
  }

  std::vector<Portion> portions(const size_t* counts, const size_t* offsets, int ranks) const {
    require(counts != nullptr && offsets != nullptr, operation,
            "An array of counts or offsets is null. Each needs ", ranks, " entries.");
    std::vector<Portion> portions(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      portions[rank] = {.offset = offsets[rank], .count = counts[rank]};
    }
    return portions;
  }
};

[[gnu::noinline]] void start_alone(plait_comm& comm, Task task, int* source,
                                   plait_request_t* request) {
  Batch batch;
  batch.add(comm, std::move(task), source);
  std::move(batch).start(request);
}

/// Runs, starts or notes the task that `describe` returns.
template <class Describe>
plait_status_t submit(const char* operation, plait_comm_t comm, plait_request_t* request,
                      const Describe& describe, int* source = nullptr) noexcept {
  OpenGroup* const group = OpenGroup::of_this_thread();
  if (request != nullptr) {
    *request = nullptr;
  }
  try {
    Communicator& communicator = communicator_of(comm, operation);
    Task task = describe(Arguments{operation});
    task.on_device = comm->has_device;
    if (group != nullptr) {
      group->add(operation, *comm, std::move(task), source, request);
    } else if (request != nullptr || comm->has_stream()) {
      start_alone(*comm, std::move(task), source, request);
    } else if (const int peer = communicator.run(task); source != nullptr) {
      *source = peer;
    }
    return PLAIT_SUCCESS;
  } catch (...) {
    if (group != nullptr) {
      group->spoil();
    }
    return note_current_exception();
  }
}

}  // namespace
}  // namespace plait::comm::api

using namespace plait::comm::api;
using plait::comm::kAnyRank;
using plait::comm::Task;

plait_reduction_t plait_scaled_sum(double factor) {
  // Some other NaNs would land on the constants.
  const double safe = std::isnan(factor) ? std::numeric_limits<double>::quiet_NaN() : factor;
  return static_cast<plait_reduction_t>(std::bit_cast<uint64_t>(safe) - kScaledSumBias);
}

plait_status_t plait_barrier(plait_comm_t comm, plait_request_t* request) {
  return submit("barrier", comm, request, [](Arguments) { return Task::barrier(); });
}

plait_status_t plait_broadcast(const void* input, void* output, size_t count, plait_type_t type,
                               int root, plait_comm_t comm, plait_request_t* request) {
  return submit("broadcast", comm, request, [&](Arguments given) {
    return Task::broadcast(input, output, count, given.type(type), root);
  });
}

plait_status_t plait_gather(const void* input, void* output, size_t count, plait_type_t type,
                            int root, plait_comm_t comm, plait_request_t* request) {
  return submit("gather", comm, request, [&](Arguments given) {
    return Task::gather(input, output, count, given.type(type), root);
  });
}

plait_status_t plait_scatter(const void* input, void* output, size_t count, plait_type_t type,
                             int root, plait_comm_t comm, plait_request_t* request) {
  return submit("scatter", comm, request, [&](Arguments given) {
    return Task::scatter(input, output, count, given.type(type), root);
  });
}

plait_status_t plait_reduce(const void* input, void* output, size_t count, plait_type_t type,
                            plait_reduction_t reduction, int root, plait_comm_t comm,
                            plait_request_t* request) {
  return submit("reduce", comm, request, [&](Arguments given) {
    Task task = Task::reduce(input, output, count, given.type(type), {}, root);
    given.set_reduction(task, reduction);
    return task;
  });
}

plait_status_t plait_all_reduce(const void* input, void* output, size_t count, plait_type_t type,
                                plait_reduction_t reduction, plait_comm_t comm,
                                plait_request_t* request) {
  return submit("all_reduce", comm, request, [&](Arguments given) {
    Task task = Task::all_reduce(input, output, count, given.type(type), {});
    given.set_reduction(task, reduction);
    return task;
  });
}

plait_status_t plait_all_gather(const void* input, void* output, size_t count, plait_type_t type,
                                plait_comm_t comm, plait_request_t* request) {
  return submit("all_gather", comm, request, [&](Arguments given) {
    return Task::all_gather(input, output, count, given.type(type));
  });
}

plait_status_t plait_reduce_scatter(const void* input, void* output, size_t count,
                                    plait_type_t type, plait_reduction_t reduction,
                                    plait_comm_t comm, plait_request_t* request) {
  return submit("reduce_scatter", comm, request, [&](Arguments given) {
    Task task = Task::reduce_scatter(input, output, count, given.type(type), {});
    given.set_reduction(task, reduction);
    return task;
  });
}

plait_status_t plait_all_to_all(const void* input, void* output, size_t count, plait_type_t type,
                                plait_comm_t comm, plait_request_t* request) {
  return submit("all_to_all", comm, request, [&](Arguments given) {
    return Task::all_to_all(input, output, count, given.type(type));
  });
}

plait_status_t plait_all_to_allv(const void* input, const size_t* input_counts,
                                 const size_t* input_offsets, void* output,
                                 const size_t* output_counts, const size_t* output_offsets,
                                 plait_type_t type, plait_comm_t comm, plait_request_t* request) {
  return submit("all_to_allv", comm, request, [&](Arguments given) {
    const int ranks = comm->communicator->ranks();
    return Task::all_to_allv(input, given.portions(input_counts, input_offsets, ranks), output,
                             given.portions(output_counts, output_offsets, ranks),
                             given.type(type));
  });
}

plait_status_t plait_send(const void* input, size_t count, plait_type_t type, int peer, int tag,
                          plait_comm_t comm, plait_request_t* request) {
  return submit("send", comm, request, [&](Arguments given) {
    return Task::send(input, count, given.type(type), peer, tag);
  });
}

plait_status_t plait_recv(void* output, size_t count, plait_type_t type, int peer, int tag,
                          plait_comm_t comm, plait_request_t* request) {
  return submit("receive", comm, request, [&](Arguments given) {
    plait::require(peer != kAnyRank, given.operation, "There is no rank ", peer,
                   ". To receive from any rank, call plait_recv_any.");
    return Task::receive(output, count, given.type(type), peer, tag);
  });
}

plait_status_t plait_recv_any(void* output, size_t count, plait_type_t type, int* source, int tag,
                              plait_comm_t comm, plait_request_t* request) {
  const auto describe = [&](Arguments given) {
    pointee(source, given.operation, "source") = kAnyRank;
    return Task::receive(output, count, given.type(type), kAnyRank, tag);
  };
  return submit("receive", comm, request, describe, source);
}
