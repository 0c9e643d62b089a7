// Collectives on each kind of device, with no library.
#include <filesystem>

#include "adaptors/device/stand_ins.h"
#include "comm/api/ranks.h"
#include "comm/conformance/collectives.h"
#include "comm/equipped.h"
#include "plait/device.h"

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

// Rank 0's input arrives late on its stream, and the stream's next copy must see the sum.
TEST_P(OnStreams, ACallComesBetweenTheWorkBeforeAndAfterIt) {
  Job(2, [](SharedStore& store, const Group& group) {
    constexpr size_t kCount = 1001;
    constexpr size_t kBytes = kCount * sizeof(int32_t);
    plait_device_t device = nullptr;
    plait_comm_t comm = nullptr;
    ASSERT_EQ(plait_device_open(&device, GetParam().c_str(), 0), 0) << plait_last_error();
    EXPECT_OK(plait_comm_init_on(&comm, 2, agree_on_id(store, group.rank).c_str(), group.rank,
                                 kPatience.count(), device));
    const plait_device_adaptor_t* table = nullptr;
    void* handle = nullptr;
    void* stream = nullptr;
    EXPECT_OK(plait_device_table(device, &table, &handle));
    table->create_stream(handle, &stream);
    EXPECT_OK(plait_comm_set_stream(comm, stream));
    std::array<void*, 3> memory = {};
    for (void*& each : memory) {
      EXPECT_OK(plait_device_alloc(device, kBytes, &each));
    }
    const auto [input, values, result] = memory;
    EXPECT_OK(plait_device_copy(device, input, ints_of(group.rank, kCount).data(), kBytes,
                                PLAIT_TO_DEVICE));

    void* gate = nullptr;
    const bool is_late = group.rank == 0 && table->hold != nullptr;
    if (is_late) {
      table->hold(handle, stream, &gate);
    }
    table->copy(handle, stream, values, input, kBytes, PLAIT_WITHIN_DEVICE);
    plait_request_t request = nullptr;
    EXPECT_OK(plait_all_reduce(values, values, kCount, PLAIT_INT32, PLAIT_SUM, comm, &request));
    table->copy(handle, stream, result, values, kBytes, PLAIT_WITHIN_DEVICE);
    if (is_late) {
      std::this_thread::sleep_for(Duration(50));
      int done = 1;
      EXPECT_OK(plait_request_test(request, &done));
      EXPECT_EQ(done, 0);
      table->release(handle, gate);
    }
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
    EXPECT_OK(plait_comm_destroy(comm));
    for (void* each : memory) {
      EXPECT_OK(plait_device_free(device, each));
    }
    EXPECT_OK(plait_device_close(device));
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
