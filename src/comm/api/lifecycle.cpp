// The communicators of the C API, from their id to their end.
#include <algorithm>
#include <chrono>
#include <cstring>
#include <string>
#include <utility>

#include "comm/api/boundary.h"
#include "comm/api/open_group.h"
#include "comm/api/part.h"
#include "comm/tuning/tuner.h"
#include "comm/unique_id.h"

using namespace plait::comm;
using namespace plait::comm::api;
using plait::require;

namespace {

static_assert(kLongestUniqueId < PLAIT_UNIQUE_ID_BYTES);

Duration duration_of(int64_t milliseconds, std::string_view operation, std::string_view argument) {
  require(milliseconds > 0, operation, "`", argument, "` must be positive, not ", milliseconds,
          ".");
  return std::min(Duration(milliseconds), kLongestTimeout);
}

plait_comm_t handle_of(std::unique_ptr<Communicator> communicator) {
  return communicator ? new plait_comm{std::move(communicator)} : nullptr;
}

void join(plait_comm_t& result, int size, const char* id, int rank, int64_t timeout_ms,
          Equipment equipment, std::optional<int> job_rank = {}) {
  constexpr std::string_view kOperation = "comm_init";
  require_no_group(kOperation);
  require(rank >= 0 && rank < size, kOperation, "There is no rank ", rank, " among ", size,
          ". Ranks count from 0, and the size comes first.");
  const size_t length = strnlen(&pointee(id, kOperation, "id"), PLAIT_UNIQUE_ID_BYTES);
  const Duration timeout = duration_of(timeout_ms, kOperation, "timeout_ms");
  Group group = {.rank = rank, .ranks = size};
  const auto store = open_store(std::string(id, length), group, timeout);
  if (job_rank) {
    for (const auto& each : exchange(*store, group, "job", std::to_string(*job_rank), timeout)) {
      group.job_ranks.push_back(std::stoi(each));
    }
  }
  result = handle_of(std::make_unique<Communicator>(*store, group, timeout, std::move(equipment)));
}

}  // namespace

plait_status_t plait_unique_id_create(char id[PLAIT_UNIQUE_ID_BYTES], plait_reach_t reach,
                                      int64_t lifetime_ms) {
  return status_of([&] {
    constexpr std::string_view kOperation = "unique_id_create";
    std::memset(&pointee(id, kOperation, "id"), 0, PLAIT_UNIQUE_ID_BYTES);
    require(reach == PLAIT_REACH_THIS_HOST || reach == PLAIT_REACH_NETWORK, kOperation,
            "There is no reach ", reach, ". Use PLAIT_REACH_THIS_HOST or PLAIT_REACH_NETWORK.");
    create_unique_id(reach == PLAIT_REACH_NETWORK ? Reach::kNetwork : Reach::kThisHost,
                     duration_of(lifetime_ms, kOperation, "lifetime_ms"))
        .copy(id, kLongestUniqueId);
  });
}

plait_status_t plait_comm_init(plait_comm_t* comm, int size, const char* id, int rank,
                               int64_t timeout_ms) {
  return status_of(
      [&] { join(cleared(comm, "comm_init", "comm"), size, id, rank, timeout_ms, {}); });
}

plait_status_t plait_comm_init_on(plait_comm_t* comm, int size, const char* id, int rank,
                                  int64_t timeout_ms, plait_device_t device) {
  return status_of([&] {
    plait_comm_t& result = cleared(comm, "comm_init", "comm");
    join(result, size, id, rank, timeout_ms, {pointee(device, "comm_init", "device").device});
  });
}

plait_status_t api::init_part(plait_comm_t* comm, int size, const char* id, int rank, int job_rank,
                              int64_t timeout_ms) {
  return status_of(
      [&] { join(cleared(comm, "comm_init", "comm"), size, id, rank, timeout_ms, {}, job_rank); });
}

plait_status_t plait_comm_destroy(plait_comm_t comm) {
  return status_of([&] {
    if (comm != nullptr) {
      require_no_group("comm_destroy");
      const std::unique_ptr<plait_comm> owner(comm);
      comm->communicator->drain();
    }
  });
}

plait_status_t plait_comm_rank(plait_comm_t comm, int* rank) {
  return status_of(
      [&] { pointee(rank, "comm_rank", "rank") = communicator_of(comm, "comm_rank").rank(); });
}

plait_status_t plait_comm_size(plait_comm_t comm, int* size) {
  return status_of(
      [&] { pointee(size, "comm_size", "size") = communicator_of(comm, "comm_size").ranks(); });
}

plait_status_t plait_comm_timeout(plait_comm_t comm, int64_t* timeout_ms) {
  return status_of([&] {
    pointee(timeout_ms, "comm_timeout", "timeout_ms") =
        communicator_of(comm, "comm_timeout").timeout().count();
  });
}

plait_status_t plait_comm_set_timeout(plait_comm_t comm, int64_t timeout_ms) {
  return status_of([&] {
    communicator_of(comm, "comm_set_timeout")
        .set_timeout(duration_of(timeout_ms, "comm_set_timeout", "timeout_ms"));
  });
}

plait_status_t plait_comm_tune(plait_comm_t comm, size_t max_bytes) {
  return status_of([&] {
    Communicator& communicator = communicator_of(comm, "comm_tune");
    require_no_group("comm_tune");
    communicator.drain();
    tune(communicator, {.most_bytes = max_bytes});
  });
}

plait_status_t plait_comm_split(plait_comm_t comm, int colour, int key, plait_comm_t* part) {
  return status_of([&] {
    constexpr std::string_view kOperation = "comm_split";
    plait_comm_t& result = cleared(part, kOperation, "part");
    require_no_group(kOperation);
    require(colour >= PLAIT_NO_COLOUR, kOperation, "There is no colour ", colour,
            ". Use 0 or more, or PLAIT_NO_COLOUR.");
    result = handle_of(communicator_of(comm, kOperation).split(colour, key));
  });
}

plait_status_t plait_comm_shrink(plait_comm_t comm, const int* excluded, int excluded_count,
                                 plait_comm_t* survivors) {
  return status_of([&] {
    constexpr std::string_view kOperation = "comm_shrink";
    plait_comm_t& result = cleared(survivors, kOperation, "survivors");
    require_no_group(kOperation);
    require(excluded_count >= 0, kOperation, "`excluded_count` must not be negative, but is ",
            excluded_count, ".");
    if (excluded == nullptr && excluded_count > 0) {
      refuse_null(kOperation, "excluded");
    }
    const std::vector<int> ranks(excluded, excluded + excluded_count);
    result = handle_of(communicator_of(comm, kOperation).shrink(ranks));
  });
}

plait_status_t plait_comm_abort(plait_comm_t comm) {
  return status_of([&] { communicator_of(comm, "comm_abort").abort(); });
}

plait_status_t plait_comm_async_error(plait_comm_t comm) {
  return status_of([&] {
    if (const auto error = communicator_of(comm, "comm_async_error").error()) {
      std::rethrow_exception(error);
    }
  });
}

plait_status_t plait_comm_record(plait_comm_t comm, const char** text) {
  return status_of([&] {
    thread_local std::string record;
    const char*& result = cleared(text, "comm_record", "text");
    record = communicator_of(comm, "comm_record").record();
    result = record.c_str();
  });
}
