// Plait beside MPI in the same processes. benchmarks/collectives.py runs it and judges the figures.
//
//   mpirun -n 2 collectives [--in-place] [--rounds N] [--sizes BYTES,BYTES,...] [ROW...]
//
// A row is all_reduce (the default), reduce_scatter, all_gather, all_to_all, or shared: all_reduce
// with Plait's buffers from plait_mem_alloc. A size is that of the larger buffer, in float32.
// The row put sets rank 0's put with a signal and a flush beside MPI's put and flush.

#include <mpi.h>
#include <plait/comm.h>
#include <plait/window.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <cstring>
#include <map>
#include <numeric>
#include <sstream>
#include <string>
#include <vector>

#include "base/error.h"
#include "comm/measure/race.h"
#include "comm/measure/workload.h"

namespace plait::comm {
namespace {

constexpr int64_t kTimeoutMs = 60'000;

const std::map<std::string, Collective> kRows = {{"all_reduce", Collective::kAllReduce},
                                                 {"shared", Collective::kAllReduce},
                                                 {"reduce_scatter", Collective::kReduceScatter},
                                                 {"all_gather", Collective::kAllGather},
                                                 {"all_to_all", Collective::kAllToAll}};

struct Options {
  std::vector<std::string> rows;
  std::vector<size_t> sizes;
  bool in_place = false;
  int rounds = 15;
};

size_t parse_number(const std::string& text) {
  int number = 0;  // As MPI's counts are.
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  require(error == std::errc() && *end == '\0' && number > 0, "collectives", '"', text,
          "\" is not a number from 1 to 2147483647.");
  return number;
}

Options parse_options(const std::vector<std::string>& words) {
  Options options;
  for (size_t i = 0; i < words.size(); ++i) {
    const bool has_value = i + 1 < words.size();
    if (words[i] == "--in-place") {
      options.in_place = true;
    } else if (words[i] == "--rounds" && has_value) {
      options.rounds = static_cast<int>(parse_number(words[++i]));
    } else if (words[i] == "--sizes" && has_value) {
      std::istringstream list(words[++i]);
      for (std::string size; std::getline(list, size, ',');) {
        options.sizes.push_back(parse_number(size));
      }
    } else {
      require(kRows.contains(words[i]) || words[i] == "put", "collectives", "Cannot understand ",
              words[i],
              ". Give --in-place, --rounds N, --sizes BYTES,BYTES, or the rows all_reduce, shared, "
              "reduce_scatter, all_gather, all_to_all and put.");
      options.rows.push_back(words[i]);
    }
  }
  if (options.rows.empty()) {
    options.rows = {"all_reduce"};
  }
  if (options.sizes.empty()) {
    for (size_t bytes = 8; bytes <= size_t{128} << 20; bytes *= 2) {
      options.sizes.push_back(bytes);
    }
  }
  return options;
}

void succeed(plait_status_t status) {
  if (status != PLAIT_SUCCESS) {
    throw std::runtime_error(plait_last_error());
  }
}

template <class Once>
Contender repeat(const Once& once) {
  return [once](size_t calls) {
    for (size_t call = 0; call < calls; ++call) {
      once();
    }
  };
}

Contender with_plait(const Task& task, plait_comm_t comm) {
  const void* input = task.input;
  void* output = task.output;
  const size_t count = task.call.count;
  return repeat([=, collective = task.call.collective] {
    switch (collective) {
      case Collective::kAllGather:
        return succeed(plait_all_gather(input, output, count, PLAIT_FLOAT32, comm, nullptr));
      case Collective::kAllToAll:
        return succeed(plait_all_to_all(input, output, count, PLAIT_FLOAT32, comm, nullptr));
      case Collective::kReduceScatter:
        return succeed(
            plait_reduce_scatter(input, output, count, PLAIT_FLOAT32, PLAIT_SUM, comm, nullptr));
      default:
        return succeed(
            plait_all_reduce(input, output, count, PLAIT_FLOAT32, PLAIT_SUM, comm, nullptr));
    }
  });
}

/// MPI's errors end the job.
Contender with_mpi(const Task& task, bool in_place, void* buffer) {
  const void* input = in_place ? MPI_IN_PLACE : task.input;
  void* output = in_place ? buffer : task.output;
  const auto count = static_cast<int>(task.call.count);
  return repeat([=, collective = task.call.collective] {
    switch (collective) {
      case Collective::kAllGather:
        return MPI_Allgather(input, count, MPI_FLOAT, output, count, MPI_FLOAT, MPI_COMM_WORLD);
      case Collective::kAllToAll:
        return MPI_Alltoall(input, count, MPI_FLOAT, output, count, MPI_FLOAT, MPI_COMM_WORLD);
      case Collective::kReduceScatter:
        return MPI_Reduce_scatter_block(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      default:
        return MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
  });
}

/// MPI has two calls for this, and which is faster depends on the size.
Contender with_mpi_reduce_scatter(const Task& task, bool in_place, void* buffer, int ranks) {
  return repeat([input = in_place ? MPI_IN_PLACE : task.input,
                 output = in_place ? buffer : task.output,
                 counts = std::vector<int>(ranks, static_cast<int>(task.call.count))] {
    MPI_Reduce_scatter(input, output, counts.data(), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  });
}

double slowest(double seconds) {
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

class Comparison {
 public:
  explicit Comparison(Options options) : options_(std::move(options)) {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks_);
    std::array<char, PLAIT_UNIQUE_ID_BYTES> id = {};
    if (rank_ == 0) {
      succeed(plait_unique_id_create(id.data(), PLAIT_REACH_THIS_HOST, kTimeoutMs));
    }
    MPI_Bcast(id.data(), id.size(), MPI_CHAR, 0, MPI_COMM_WORLD);
    succeed(plait_comm_init(&comm_, ranks_, id.data(), rank_, kTimeoutMs));
  }
  ~Comparison() { plait_comm_destroy(comm_); }
  Comparison(const Comparison&) = delete;
  Comparison& operator=(const Comparison&) = delete;

  void run() const {
    const size_t most = std::max(std::ranges::max(options_.sizes), ranks_ * sizeof(float));
    const Buffers ordinary = Buffers::ordinary(most);
    if (rank_ == 0) {
      std::printf("%-16s%12s%14s%14s%8s\n", "row", "bytes", "Plait/us", "MPI/us", "ratio");
    }
    for (const std::string& row : options_.rows) {
      const Buffers own = row == "shared" ? Buffers{share(most), share(most)} : ordinary;
      for (const size_t bytes : options_.sizes) {
        row == "put"
            ? compare_puts(bytes)
            : compare(row, call_of_size(kRows.at(row), DataType::kFloat32, {}, bytes, ranks_), own,
                      ordinary);
      }
    }
  }

 private:
  std::shared_ptr<void> share(size_t bytes) const {
    void* memory = nullptr;
    succeed(plait_mem_alloc(comm_, bytes, &memory));
    return {memory, plait_mem_free};
  }

  void compare(const std::string& row, const Call& call, const Buffers& own,
               const Buffers& ordinary) const {
    const bool in_place = options_.in_place;
    const Workload ours(call, rank_, ranks_, own, in_place);
    const Workload theirs(call, rank_, ranks_, ordinary, in_place);
    const Task& task = theirs.tasks().front();
    void* start = ordinary.first.get();
    const bool scatters = call.collective == Collective::kReduceScatter;
    std::vector<Contender> contenders = {with_plait(ours.tasks().front(), comm_),
                                         with_mpi(task, in_place, start)};
    if (scatters) {
      contenders.push_back(with_mpi_reduce_scatter(task, in_place, start, ranks_));
    }
    for (size_t i = 0; i < contenders.size(); ++i) {
      const Workload& workload = i == 0 ? ours : theirs;
      workload.reset();
      contenders[i](1);
      if (i > 0 && scatters && in_place) {  // MPI leaves each rank's part at the start.
        std::copy_n(static_cast<const float*>(start), rank_ == 0 ? 0 : call.count,
                    static_cast<float*>(task.output));
      }
      if (const size_t wrong = workload.count_wrong(); wrong > 0) {
        fail("collectives", i == 0 ? "Plait" : "MPI", " got ", wrong, " elements of ", call,
             " wrong on rank ", rank_, '.');
      }
    }
    report(row, size_of(call, ranks_), contenders);
  }

  // Meanwhile rank 1 waits in each library: for the signals, and in a barrier.
  void compare_puts(size_t bytes) const {
    std::vector<char> input(bytes);
    std::iota(input.begin(), input.end(), 1);
    const auto count = static_cast<int>(bytes);
    std::array<void*, 2> memory = {};
    plait_window_t ours = 0;
    MPI_Win theirs = MPI_WIN_NULL;
    succeed(plait_window_alloc(comm_, bytes, memory.data(), &ours));
    MPI_Win_allocate(count, 1, MPI_INFO_NULL, MPI_COMM_WORLD, static_cast<void*>(&memory[1]),
                     &theirs);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, theirs);
    uint64_t signals = 0;
    const Contender with_plait = [&](size_t calls) {
      for (size_t call = 0; rank_ == 0 && call < calls; ++call) {
        succeed(plait_put_signal(input.data(), bytes, ours, 1, 0, 0, nullptr));
        succeed(plait_flush(ours, 1, nullptr));
      }
      succeed(rank_ == 1 ? plait_wait_signal(ours, 0, 0, signals += calls, nullptr) : 0);
    };
    const Contender with_mpi = [&](size_t calls) {
      for (size_t call = 0; rank_ == 0 && call < calls; ++call) {
        MPI_Put(input.data(), count, MPI_CHAR, 1, 0, count, MPI_CHAR, theirs);
        MPI_Win_flush(1, theirs);
      }
      MPI_Barrier(MPI_COMM_WORLD);
    };
    report("put", bytes, {with_plait, with_mpi});
    MPI_Win_sync(theirs);
    for (const void* landed : memory) {
      if (rank_ == 1 && std::memcmp(landed, input.data(), bytes) != 0) {
        fail("collectives", landed == memory[0] ? "Plait" : "MPI", " put wrong bytes.");
      }
    }
    MPI_Win_unlock_all(theirs);
    MPI_Win_free(&theirs);
    succeed(plait_window_free(ours));
  }

  void report(const std::string& row, size_t bytes,
              const std::vector<Contender>& contenders) const {
    const std::vector<Laps> laps = race(contenders, slowest, {.rounds = options_.rounds});
    const double plait = median(laps.front());
    const double mpi = std::min(median(laps[1]), median(laps.back()));
    if (rank_ == 0) {
      std::printf("%-16s%12zu%14.4f%14.4f%8.2f\n", row.c_str(), bytes, plait * 1e6, mpi * 1e6,
                  mpi / plait);
      std::fflush(stdout);
    }
  }

  Options options_;
  int rank_ = 0;
  int ranks_ = 1;
  plait_comm_t comm_ = nullptr;
};

}  // namespace
}  // namespace plait::comm

int main(int count, char** words) {
  MPI_Init(&count, &words);
  try {
    plait::comm::Comparison(plait::comm::parse_options({words + 1, words + count})).run();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 3);  // Tells it from a setting that MPI cannot run.
  }
  MPI_Finalize();
}
