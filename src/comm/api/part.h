// For integrations whose framework makes each sub-group from a new id. It is no part of the C API.
#pragma once

#include "plait/comm.h"

namespace plait::comm::api {

/// As plait_comm_init, for some ranks of a job. Each keeps the name and the cluster of `job_rank`.
plait_status_t init_part(plait_comm_t* comm, int size, const char* id, int rank, int job_rank,
                         int64_t timeout_ms);

}  // namespace plait::comm::api
