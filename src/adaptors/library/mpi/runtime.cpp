#include "adaptors/library/mpi/runtime.h"

#include <dlfcn.h>
#include <mpi.h>
#include <unistd.h>

#include <cstdlib>

#include "adaptors/library/worker.h"
#include "base/error.h"
#include "base/settings.h"

namespace plait::comm::library::mpi {
namespace {

/// How long `begin` stays with MPI_Init, which changes the environment under other threads.
constexpr Duration kUsualStart = std::chrono::seconds(10);

struct Runtime {
  std::once_flag begun;
  pid_t process = 0;
  /// Only if MPI is Plait's to end, which the thread that initialised it must do.
  std::unique_ptr<Worker> owner;
  std::shared_timed_mutex in_use;
  /// Other MPIs than Open MPI finalise only once all processes do.
  std::atomic<Duration> exit_limit = Duration(std::chrono::minutes(10));
};

// Communicators may be closed after static objects are destroyed.
Runtime& runtime = *new Runtime;

bool is(int (*question)(int*)) {
  int answer = 0;
  question(&answer);
  return answer != 0;
}

std::string first_set(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const auto value = text_setting(name)) {
      return *value;
    }
  }
  return "";
}

void initialise() {
  // Open MPI's components may expect its symbols in the global scope.
  Dl_info library = {};
  if (dladdr(reinterpret_cast<void*>(&PMPI_Init_thread), &library) != 0) {
    dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
  }
  // So that a process can exit while another is frozen, or has more to do.
  setenv("OMPI_MCA_async_mpi_finalize", "1", 0);
  int level = 0;
  check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level), "MPI_Init_thread");
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
}

/// A process that fails does not finalise, and so mpirun ends the others.
void end(int status, void* /*unused*/) {
  if (status != 0 || runtime.process != getpid() || runtime.owner->is_busy()) {
    return;
  }
  runtime.owner->start([] {
    const std::unique_lock lock(runtime.in_use, std::chrono::seconds(1));
    if (lock && is(MPI_Initialized) && !is(MPI_Finalized)) {
      MPI_Finalize();
    }
  });
  runtime.owner->wait(runtime.exit_limit);
}

}  // namespace

void begin() {
  std::call_once(runtime.begun, [] {
    runtime.process = getpid();
    // One process is no cluster. Its children inherit its place, and must not all claim it.
    if (is(MPI_Initialized) || first_set({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) == "1" ||
        first_set({"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"}).empty()) {
      return;
    }
    runtime.owner = std::make_unique<Worker>();
    runtime.owner->start(initialise);
    on_exit(end, nullptr);
    runtime.owner->wait(kUsualStart);
  });
}

void await_runtime(int ranks, Duration timeout) {
  begin();
  require(runtime.process == getpid(), "mpi",
          "This process was forked from one that uses MPI, and cannot use it too. Start every rank "
          "of the cluster with mpirun.");
  if (runtime.owner) {
    if (!runtime.owner->wait(timeout)) {
      fail("mpi", "MPI_Init_thread has not returned after ", in_seconds(timeout),
           ". Every process of the mpirun must join a group that has an mpi cluster.");
    }
    runtime.owner->test();
    runtime.exit_limit = timeout;
  }
  require(is(MPI_Initialized), "mpi", "This process is not one of an mpirun of several. Start all ",
          ranks, " ranks of the cluster with one mpirun.");
  const auto in_use = use_runtime();
  int level = 0;
  check(MPI_Query_thread(&level), "MPI_Query_thread");
  require(level == MPI_THREAD_MULTIPLE, "mpi", "MPI runs with thread level ", level,
          ". Initialise it with MPI_THREAD_MULTIPLE, or leave that to Plait.");
}

std::string job_name() {
  return first_set({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME"});
}

std::shared_lock<std::shared_timed_mutex> use_runtime() {
  std::shared_lock lock(runtime.in_use, std::try_to_lock);
  require(lock && !is(MPI_Finalized), "mpi",
          "MPI has been finalised. Destroy Plait's communicators first.");
  return lock;
}

void check(int status, const char* function) {
  if (status != MPI_SUCCESS) {
    char text[MPI_MAX_ERROR_STRING] = {};
    int length = 0;
    MPI_Error_string(status, text, &length);
    fail("mpi", function, " failed: ", text, '.');
  }
}

}  // namespace plait::comm::library::mpi
