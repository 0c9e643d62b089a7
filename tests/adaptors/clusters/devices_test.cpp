// Collectives on each kind of device, with no library.
#include <filesystem>

#include "adaptors/device/stand_ins.h"
#include "comm/api/ranks.h"
#include "comm/conformance/collectives.h"
#include "comm/equipped.h"
#include "plait/device.h"
#include "plait/window.h"

namespace plait::comm {
namespace {

class OnEachDevice : public testing::TestWithParam<std::string> {
  void SetUp() override {
    if (GetParam() == "opencl" &&
        !std::filesystem::exists(PLAIT_BUILD_DIR "/src/plait-adaptors/opencl.so")) {
      GTEST_SKIP() << "OpenCL is not installed.";
    }
  }

  Setting runtime_{"PLAIT_DEVICE_RUNTIME", stand_in_runtime(GetParam())};
};

TEST_P(OnEachDevice, AllCallsConformAndOnlyIpcWithKernelsStagesNothing) {
  job_of({{2, GetParam()}}, [](Communicator& peers) {
    conform(peers);
    EXPECT_EQ(peers.staged_bytes() == 0, GetParam() == "cuda" || GetParam() == "hip");
  }).expect_success();
}

INSTANTIATE_TEST_SUITE_P(Clusters, OnEachDevice,
                         testing::Values("opencl", "cuda", "hip", "musa", "maca", "tops", "tx",
                                         "cnrt", "ascend"),
                         [](const auto& info) { return info.param; });

class OnStreams : public OnEachDevice {};

// One of two ranks whose calls are ordered on a stream.
struct StreamRank {
  StreamRank(SharedStore& store, const Group& group, const std::string& adaptor) {
    require(plait_device_open(&device, adaptor.c_str(), 0) == 0, "test", plait_last_error());
    EXPECT_OK(plait_comm_init_on(&comm, 2, agree_on_id(store, group.rank).c_str(), group.rank,
                                 kPatience.count(), device));
    EXPECT_OK(plait_device_table(device, &table, &handle));
    table->create_stream(handle, &stream);
    EXPECT_OK(plait_comm_set_stream(comm, stream));
  }
  ~StreamRank() {
    EXPECT_OK(plait_comm_destroy(comm));
    EXPECT_OK(plait_device_close(device));
  }
  StreamRank(const StreamRank&) = delete;
  StreamRank& operator=(const StreamRank&) = delete;

  void copy(void* to, const void* from, size_t bytes) const {
    table->copy(handle, stream, to, from, bytes, PLAIT_WITHIN_DEVICE);
  }
  // Null if the device cannot.
  void* hold() const {
    void* gate = nullptr;
    if (table->hold != nullptr) {
      table->hold(handle, stream, &gate);
    }
    return gate;
  }
  void release_after_checking(void* gate, plait_request_t behind_it) const {
    if (gate != nullptr) {
      std::this_thread::sleep_for(Duration(50));
      int done = 1;
      EXPECT_OK(plait_request_test(behind_it, &done));
      EXPECT_EQ(done, 0);
      table->release(handle, gate);
    }
  }

  plait_device_t device = nullptr;
  plait_comm_t comm = nullptr;
  const plait_device_adaptor_t* table = nullptr;
  void* handle = nullptr;
  void* stream = nullptr;
};

// Rank 0's input arrives late on its stream, and the stream's next copy must see the sum.
TEST_P(OnStreams, ACallComesBetweenTheWorkBeforeAndAfterIt) {
  Job(2, [](SharedStore& store, const Group& group) {
    constexpr size_t kCount = 1001;
    constexpr size_t kBytes = kCount * sizeof(int32_t);
    const StreamRank own(store, group, GetParam());
    plait_device_t device = own.device;
    plait_comm_t comm = own.comm;
    std::array<void*, 3> memory = {};
    for (void*& each : memory) {
      EXPECT_OK(plait_device_alloc(device, kBytes, &each));
    }
    const auto [input, values, result] = memory;
    EXPECT_OK(plait_device_copy(device, input, ints_of(group.rank, kCount).data(), kBytes,
                                PLAIT_TO_DEVICE));

    void* const gate = group.rank == 0 ? own.hold() : nullptr;
    own.copy(values, input, kBytes);
    plait_request_t request = nullptr;
    EXPECT_OK(plait_all_reduce(values, values, kCount, PLAIT_INT32, PLAIT_SUM, comm, &request));
    own.copy(result, values, kBytes);
    own.release_after_checking(gate, request);
    EXPECT_OK(plait_barrier(comm, nullptr));  // It follows the last copy.
    EXPECT_OK(plait_request_wait(request));

    Ints sums(kCount);
    EXPECT_OK(plait_device_copy(device, sums.data(), result, kBytes, PLAIT_TO_HOST));
    for (int index = 0; index < std::ssize(sums); ++index) {
      ASSERT_EQ(sums[index], 100 + 2 * index);
    }
    uint64_t staged = 1;
    EXPECT_OK(plait_comm_counter(comm, PLAIT_STAGED_BYTES, &staged));
    EXPECT_EQ(staged == 0, GetParam() == "cuda");
    for (void* each : memory) {
      EXPECT_OK(plait_device_free(device, each));
    }
  }).expect_success();
}

// Rank 0's put follows a late copy, and rank 1's copy follows its wait.
TEST_P(OnStreams, OneSidedCallsTakeTheirPlaceOnTheStream) {
  Job(2, [](SharedStore& store, const Group& group) {
    constexpr size_t kCount = 1001;
    constexpr size_t kBytes = kCount * sizeof(int32_t);
    const StreamRank own(store, group, GetParam());
    plait_window_t window = 0;
    void* memory = nullptr;
    EXPECT_OK(plait_window_alloc(own.comm, 3 * kBytes, &memory, &window));
    char* const parts = static_cast<char*>(memory);
    EXPECT_OK(plait_device_copy(own.device, parts, ints_of(group.rank, kCount).data(), kBytes,
                                PLAIT_TO_DEVICE));
    plait_request_t request = nullptr;
    if (group.rank == 0) {
      void* const gate = own.hold();
      own.copy(parts + kBytes, parts, kBytes);
      EXPECT_OK(plait_put_signal(parts + kBytes, kBytes, window, 1, kBytes, 0, &request));
      own.release_after_checking(gate, request);
    } else {
      EXPECT_OK(plait_wait_signal(window, 0, 0, 1, &request));
      own.copy(parts + 2 * kBytes, parts + kBytes, kBytes);
    }
    EXPECT_OK(plait_flush(window, PLAIT_ALL_PEERS, nullptr));  // It follows the last copy.
    EXPECT_OK(plait_request_wait(request));
    Ints found(kCount);
    EXPECT_OK(
        plait_device_copy(own.device, found.data(), parts + 2 * kBytes, kBytes, PLAIT_TO_HOST));
    EXPECT_EQ(found, group.rank == 1 ? ints_of(0, kCount) : Ints(kCount));
    EXPECT_OK(plait_barrier(own.comm, nullptr));
    EXPECT_OK(plait_window_free(window));
  }).expect_success();
}

// The last cannot hold a stream.
INSTANTIATE_TEST_SUITE_P(Clusters, OnStreams, testing::Values("opencl", "cuda", "ascend"),
                         [](const auto& info) { return info.param; });

TEST(DeviceApi, RefusesWrongArguments) {
  on_ranks(1, [](plait_comm_t& comm, int /*rank*/) {
    plait_device_t device = nullptr;
    uint64_t value = 0;
    int count = 0;
    EXPECT_OK(plait_device_count("host", &count));
    expect_refusal(plait_device_open(&device, "host", count),
                   "There is no host:1: this host has 1");
    expect_refusal(plait_device_open(&device, "cdua", 0), "There is no device adaptor \"cdua\"");
    expect_refusal(plait_device_open(&device, nullptr, 0), "`adaptor` is null");
    expect_refusal(plait_comm_set_stream(comm, nullptr), "Make it with plait_comm_init_on");
    expect_refusal(plait_comm_counter(comm, 7, &value), "There is no counter 7");
    EXPECT_OK(plait_device_open(&device, "host", 0));
    expect_refusal(plait_device_copy(device, &value, &count, 4, 3), "There is no direction 3");
    expect_refusal(plait_device_copy(device, nullptr, &count, 4, PLAIT_TO_HOST), "`to` is null");
    EXPECT_OK(plait_device_close(device));
  });
}

}  // namespace
}  // namespace plait::comm
