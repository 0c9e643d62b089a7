#include <dlfcn.h>

#include <filesystem>
#include <fstream>

#include "adaptors/library/checks.h"
#include "base/settings.h"
#include "comm/net/two_hosts.h"
#include "comm/unique_id.h"

namespace plait::comm {
namespace {

std::string plugin_file(const char* name) {
  return concat(PLAIT_BUILD_DIR "/src/plait-adaptors/", name, ".so");
}

void expect_variants_work(Communicator& peers, size_t count) {
  const std::vector<int> variants = peers.join_variants();
  ASSERT_EQ(variants.size(), count);
  for (const int variant : variants) {
    std::vector<int64_t> values(100'001, peers.rank() + 1);
    Task task = Task::all_reduce(values.data(), values.data(), values.size(), DataType::kInt64,
                                 Reduction::kProduct);
    task.method = Method{.variant = variant};
    peers.run(task);
    EXPECT_EQ(values, std::vector<int64_t>(values.size(), 6));
  }
}

/// Rank 0 leaves a sum that rank 1 only then joins, and goes on using the library.
void expect_closing_frees_the_buffers(Communicator& peers, const char* name) {
  constexpr size_t kBytes = size_t{1} << 20;
  Library library(load_library_adaptor(name), {peers.rank(), 2, kPatience, "lo", "", {}});
  const auto gather = [&](const void* own, void* all, size_t bytes) {
    peers.run(Task::all_gather(own, all, bytes, DataType::kUInt8));
  };
  std::array<size_t, 2> sizes = {};
  const size_t size = library.address().size();
  gather(&size, sizes.data(), sizeof size);
  std::string own = library.address();
  own.resize(4096);
  std::string all(2 * own.size(), '\0');
  gather(own.data(), all.data(), own.size());
  library.connect({all.substr(0, sizes[0]), all.substr(own.size(), sizes[1])});

  void* const memory =
      mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const LibraryCall sum = {memory, memory, kBytes / 4, PLAIT_ALL_REDUCE, PLAIT_INT32, PLAIT_SUM, 0};
  for (int turn = 0; turn < 2; ++turn) {
    if (peers.rank() == turn) {
      library.start({&sum, 1});
    }
    if (peers.rank() == 0 && turn == 0) {
      EXPECT_FALSE(library.is_done());
      library.abandon();
      mprotect(memory, kBytes, PROT_NONE);
    }
    for (int round = 0; round < 20; ++round) {
      sum_zeros(peers);
    }
  }
}

TEST(ExampleLibrary, Conforms) {
  job_of({{3, "", PLAIT_BUILD_DIR "/tests/adaptors/library/example/sockets.so"}},
         expect_conformance)
      .expect_success();
}

// --- Gloo ---

class WithGloo : public testing::Test {
  void SetUp() override {
    if (!std::filesystem::exists(plugin_file("gloo"))) {
      GTEST_SKIP() << "Gloo is not installed.";
    }
  }
};

TEST_F(WithGloo, ConformsInEachVariant) {
  job_of({{3, "", "gloo"}}, [](Communicator& peers) {
    expect_conformance(peers);
    expect_variants_work(peers, 4);
  }).expect_success();
}

TEST_F(WithGloo, ClosingFreesTheBuffers) {
  job_of({{2, "", "gloo"}}, [](Communicator& peers) {
    expect_closing_frees_the_buffers(peers, "gloo");
  }).expect_success();
}

TEST_F(WithGloo, ARankThatDiesOrFreezesInsideIsNamed) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    job_of({{3, "", "gloo"}}, [&](Communicator& peers) {
      // Rank 1 gets the signal as soon as its library reads the input.
      static const int fate = signal;
      std::signal(SIGSEGV, [](int) { raise(fate); });
      void* const memory = mmap(nullptr, 4096, peers.rank() == 1 ? PROT_NONE : PROT_READ,
                                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      std::vector<int32_t> sums(1024);
      peers.run(
          Task::all_reduce(memory, sums.data(), sums.size(), DataType::kInt32, Reduction::kSum),
          signal == SIGSTOP ? kBrief : kPatience);
    }).expect({0, 2}, {signal == SIGSTOP ? "Timeout" : "PeerLost", "rank 1"});
  }
}

TEST_F(WithGloo, KeepsApartFromTheGlooInLibtorch) {
  if (!std::filesystem::exists(PLAIT_LIBTORCH)) {
    GTEST_SKIP() << "This build has no libtorch.";
  }
  Job(2, [](SharedStore& store, const Group& group) {
    // As in Python, and as in a program that links to it.
    ASSERT_TRUE(dlopen(PLAIT_LIBTORCH, RTLD_LAZY | (group.rank == 0 ? RTLD_LOCAL : RTLD_GLOBAL)));
    Communicator peers(store, group, kPatience, {.library = "gloo"});
    expect_exact(peers);
  }).expect_success();
}

// --- MPI ---

class WithMpi : public testing::Test {
 protected:
  using Body = std::function<void(KeyValueStore&, const Group&)>;

  /// Starts this test again in each process of some mpiruns, of those sizes, and in `others` ranks
  /// after them. All run `body` as one group, and must exit with 0. With `hosts`, the others are on
  /// the second.
  static void launch(const std::vector<int>& mpiruns, int others, const Body& body,
                     const TwoHosts* hosts = nullptr) {
    const auto told = text_setting("TEST_RANKS");
    const int ranks = told ? std::stoi(*told) : std::reduce(mpiruns.begin(), mpiruns.end(), others);
    const auto join = [&](const std::string& id, int rank) {
      const Group group = {rank, ranks};
      body(*open_store(id, group, kPatience), group);
    };
    if (const auto id = text_setting("TEST_ID")) {
      join(*id, std::stoi(*text_setting("TEST_FIRST_RANK")) +
                    std::stoi(*text_setting("OMPI_COMM_WORLD_RANK")));
      return;
    }
    const int count = std::ssize(mpiruns);
    Job(count + others, [&](SharedStore& store, const Group& place) {
      if (hosts != nullptr) {
        hosts->enter(place.rank < count ? 0 : 1);
      }
      if (place.rank == 0) {
        store.set("id", create_unique_id(hosts != nullptr ? Reach::kNetwork : Reach::kThisHost,
                                         kPatience));
      }
      if (place.rank >= count) {
        return join(store.await("id"), ranks - others + place.rank - count);
      }
      setenv("TEST_ID", store.await("id").c_str(), 1);
      setenv("TEST_RANKS", concat(ranks).c_str(), 1);
      const int first = std::reduce(mpiruns.begin(), mpiruns.begin() + place.rank);
      setenv("TEST_FIRST_RANK", concat(first).c_str(), 1);
      run_mpirun(mpiruns[place.rank]);
    }).expect_success();
  }

 private:
  void SetUp() override {
    if (!std::filesystem::exists(plugin_file("mpi")) || *PLAIT_OPEN_MPIRUN == '\0') {
      GTEST_SKIP() << "Open MPI is not installed.";
    }
  }

  static void run_mpirun(int processes) {
    // Two that start at once would race to make one folder.
    std::string folder = testing::TempDir() + "plait-mpi-XXXXXX";
    ASSERT_TRUE(mkdtemp(folder.data()));
    const std::string command = concat(
        "env -u GTEST_TOTAL_SHARDS -u GTEST_SHARD_INDEX TMPDIR='", folder,
        "' '" PLAIT_OPEN_MPIRUN
        "' --allow-run-as-root --oversubscribe --bind-to none --timeout 50 --mca btl self,vader "
        "--mca oob_tcp_if_include lo -n ",
        processes, " /proc/", getpid(), "/exe --gtest_filter=WithMpi.",
        testing::UnitTest::GetInstance()->current_test_info()->name(), " </dev/null >'", folder,
        "/log' 2>&1");
    // NOLINTNEXTLINE(bugprone-command-processor)
    EXPECT_EQ(std::system(command.c_str()), 0) << std::ifstream(folder + "/log").rdbuf();
    std::filesystem::remove_all(folder);
  }

  Setting library_{"PLAIT_LIBRARY", "mpi"};
};

TEST_F(WithMpi, ConformsAndServesSubGroupsButNoForkedChild) {
  launch({3}, 0, [](KeyValueStore& store, const Group& group) {
    Communicator peers(store, group, kPatience);
    expect_conformance(peers);
    const auto part = peers.split(group.rank % 2, -group.rank);
    if (group.rank != 1) {
      expect_exact(*part);
      EXPECT_GT(part->library_calls(), 0U);
    }

    fflush(nullptr);
    if (const pid_t child = fork(); child != 0) {
      int status = -1;
      waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
    } else {
      const std::string outcome =
          outcome_of([] { Library(load_library_adaptor("mpi"), {0, 2, kPatience, "lo", "", {}}); });
      std::exit(outcome.find("was forked from one that uses MPI") == outcome.npos ? 1 : 0);
    }
    sum_zeros(peers);
  });
}

TEST_F(WithMpi, OneClusterJoinsOthersOfItsOwnMpirunAndOfNone) {
  const Setting clusters("PLAIT_CLUSTERS", "0,0,1,1");
  const Setting libraries("PLAIT_LIBRARY",
                          std::filesystem::exists(plugin_file("gloo")) ? "mpi,gloo" : "mpi,plait");
  launch({3}, 1, [](KeyValueStore& store, const Group& group) {
    Communicator peers(store, group, kPatience);
    expect_exact(peers);
    EXPECT_TRUE(group.rank >= 2 || peers.library_calls() > 0);
  });
}

TEST_F(WithMpi, AHostClusterJoinsOpenClClustersInAnotherNamespace) {
  const auto body = [](KeyValueStore& store, const Group& group) {
    const bool is_on_mpi = text_setting("TEST_ID").has_value();
    Communicator peers(store, group, kPatience,
                       is_on_mpi ? Equipment{} : Equipment{Device::open("opencl", 0), kOwnLibrary});
    conform(peers);
    EXPECT_EQ(peers.library_calls() > 0, is_on_mpi && peers.clusters().host_of[1] == 0);
    EXPECT_EQ(peers.staged_bytes() > 0, !is_on_mpi);
  };
  if (text_setting("TEST_ID")) {
    return launch({}, 0, body);
  }
  if (!TwoHosts::are_possible() || !std::filesystem::exists(plugin_file("opencl"))) {
    GTEST_SKIP() << "This needs network namespaces and OpenCL.";
  }
  Job(1, [&](SharedStore&, const Group&) {
    const TwoHosts hosts({"10.7.0.1/24", "10.7.0.2/24"});
    for (const std::string split : {"0,0,1,1", "0,1,1,1", "0,0,0,1", "0,0,1,2,2"}) {
      SCOPED_TRACE(split);
      const Setting clusters("PLAIT_CLUSTERS", split);
      const int on_mpi = std::ranges::count(split, '0');
      launch({on_mpi}, std::ranges::count(split, ',') + 1 - on_mpi, body, &hosts);
    }
  }).expect_success();
}

TEST_F(WithMpi, ClosingFreesTheBuffersAndMpirunEndsWell) {
  launch({2}, 0, [](KeyValueStore& store, const Group& group) {
    Communicator peers(store, group, kPatience);
    expect_closing_frees_the_buffers(peers, "mpi");
  });
}

TEST_F(WithMpi, AProgramMayStartAndEndItItself) {
  launch({2}, 0, [](KeyValueStore& store, const Group& group) {
    const SharedObject mpi({plugin_file("mpi")}, "");
    int (*start)(int*, char***, int, int*) = nullptr;
    int (*end)() = nullptr;
    mpi.bind(start, "MPI_Init_thread");
    mpi.bind(end, "MPI_Finalize");
    constexpr int kThreadMultiple = 3;
    int level = 0;
    ASSERT_EQ(start(nullptr, nullptr, kThreadMultiple, &level), 0);
    Communicator peers(store, group, kPatience);
    sum_zeros(peers);
    ASSERT_EQ(end(), 0);
    EXPECT_PRED_FORMAT2(testing::IsSubstring,
                        "MPI has been finalised. Destroy Plait's communicators first.",
                        outcome_of([&] { sum_zeros(peers); }));
  });
}

TEST_F(WithMpi, RanksOfTwoMpirunsAreRefused) {
  launch({2, 2}, 0, [](KeyValueStore& store, const Group& group) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring,
                        "The cluster's ranks belong to different mpiruns. Start all 4 with one",
                        outcome_of([&] { Communicator(store, group, kPatience); }));
  });
}

TEST_F(WithMpi, RanksOfNoMpirunAreRefused) {
  Job(2, sum_zeros)
      .expect({0, 1}, {"This process is not one of an mpirun of several. Start all 2 ranks of the "
                       "cluster with one mpirun."});
}

}  // namespace
}  // namespace plait::comm
