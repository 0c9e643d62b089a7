// Starts MPI for a program that does not, and ends it at exit.
#pragma once

#include <shared_mutex>
#include <string>

#include "comm/bootstrap.h"

namespace plait::comm::library::mpi {

/// Under mpirun, begins to initialise MPI. That takes every process of the mpirun, also those that
/// will not use it.
void begin();
/// Throws unless MPI is ready for `ranks` processes within `timeout`.
void await_runtime(int ranks, Duration timeout);
/// Equal for the processes of one mpirun.
std::string job_name();

/// Keeps MPI from being finalised. Throws if it has been.
[[nodiscard]] std::shared_lock<std::shared_timed_mutex> use_runtime();
/// Throws unless `status` is MPI_SUCCESS.
void check(int status, const char* function);

}  // namespace plait::comm::library::mpi
