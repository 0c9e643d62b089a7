// The all-reduce kernel at its best beside the best schedule, on float32 in ordinary buffers.
//
//   all_reduce_kernel [RANKS]
//
// It forks its ranks, two by default, and binds each to a core. Use an otherwise idle machine.

#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>

#include "comm/tuning/tuner.h"
#include "comm/unique_id.h"

namespace plait::comm {
namespace {

constexpr Duration kTimeout = std::chrono::seconds(60);
constexpr int kLargestClass = 26;
constexpr Effort kDuel = {.rounds = 41, .batch_seconds = 0.3e-3};
constexpr double kTarget = 1.1;

void bind_to_core(int rank) {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  int others = rank % CPU_COUNT(&cores);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && others-- != 0) {
      CPU_CLR(core, &cores);
    }
  }
  sched_setaffinity(0, sizeof cores, &cores);
}

std::string describe(const Method& method) {
  return concat(name_of(method), '/', method.burst >> 10, 'K');
}

void compare(Communicator& peers) {
  require(peers.open_all_reduce_kernel(), "benchmark", "These ranks cannot run the kernel.");
  const Stopwatch stopwatch(peers, Buffers::ordinary(size_t{1} << kLargestClass));
  const Track track = track_of(peers, stopwatch);
  const auto print = [&](const char* format, auto... values) {
    if (peers.rank() == 0) {
      std::printf(format, values...);
    }
  };
  print("%9s  %-18s %9s  %-21s %9s %6s\n", "bytes", "schedule", "us", "kernel", "us", "ratio");
  double worst = 0;
  for (int size_class = 3; size_class <= kLargestClass; ++size_class) {
    const Call call = largest_call(Collective::kAllReduce, size_class);
    // Each side also runs as the model would, in case its heats were unlucky.
    std::vector<Method> methods = {fastest_method(track, call, false), track.modelled(call),
                                   fastest_method(track, call, true), track.modelled(call)};
    methods[3].algorithm = std::min(methods[3].algorithm, Algorithm::kTwoShot);
    methods[3].kernel = true;
    const std::vector<Laps> laps = track.race(call, false, methods, kDuel);
    const auto better_of = [&](int first) {
      return median(ratios(laps[first + 1], laps[first])) < 1 ? first + 1 : first;
    };
    const int schedule = better_of(0);
    const int kernel = better_of(2);
    require(stopwatch.count_wrong(call, false, methods[kernel]) == 0, "benchmark", call,
            " is wrong.");
    const double ratio = median(ratios(laps[kernel], laps[schedule]));
    worst = std::max(worst, ratio);
    print("%9zu  %-18s %9.2f  %-21s %9.2f %6.2f\n", size_t{1} << size_class,
          describe(methods[schedule]).c_str(), median(laps[schedule]) * 1e6,
          describe(methods[kernel]).c_str(), median(laps[kernel]) * 1e6, ratio);
  }
  print("The kernel takes at most %.2f times as long. The target is %.2f.\n", worst, kTarget);
}

/// This process only serves the id, so that no rank is forked from one with threads.
int run(int ranks) {
  require(ranks >= 2 && ranks <= 64, "benchmark", "Give a number of ranks from 2 to 64.");
  std::array<int, 2> ends = {};
  std::array<char, kLongestUniqueId + 1> id = {};
  require(pipe(ends.data()) == 0, "benchmark", "Cannot open a pipe.");
  for (int rank = 0; rank < ranks; ++rank) {
    if (fork() == 0) {
      close(ends[1]);
      require(read(ends[0], id.data(), id.size()) > 0, "benchmark", "No id came.");
      bind_to_core(rank);
      const Group group = {.rank = rank, .ranks = ranks};
      Communicator peers(*open_store(id.data(), group, kTimeout), group, kTimeout);
      compare(peers);
      return 0;
    }
  }
  create_unique_id(Reach::kThisHost, kTimeout).copy(id.data(), kLongestUniqueId);
  for (int rank = 0; rank < ranks; ++rank) {
    require(write(ends[1], id.data(), id.size()) > 0, "benchmark", "Cannot hand out the id.");
  }
  int failed = 0;
  for (int status = 0; wait(&status) > 0;) {
    failed |= status != 0;
  }
  return failed;
}

}  // namespace
}  // namespace plait::comm

int main(int count, char** words) {
  try {
    return plait::comm::run(count > 1 ? static_cast<int>(std::strtol(words[1], nullptr, 10)) : 2);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
