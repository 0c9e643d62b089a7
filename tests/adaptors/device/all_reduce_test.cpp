// The all-reduce kernel as GPUs get it: compiled by the real compilers, and run on the stand-ins.
#include <atomic>
#include <filesystem>
#include <fstream>

#include "adaptors/device/stand_ins.h"
#include "base/shared_object.h"
#include "comm/equipped.h"
#include "comm/measure/stopwatch.h"

namespace plait::comm {
namespace {

class KernelOnGpu : public testing::TestWithParam<std::string> {
 protected:
  static int launches() {
    const SharedObject runtime({stand_in_runtime(GetParam())}, "");
    return *static_cast<std::atomic<int>*>(runtime.get("stand_in_all_reduces"));
  }

  static Task sum_of(const Device::Memory& memory, size_t count) {
    Task task = Task::all_reduce(memory.get(), memory.get(), count, DataType::kInt32, {});
    task.on_device = true;
    return task;
  }

 private:
  Setting runtime_{"PLAIT_DEVICE_RUNTIME", stand_in_runtime(GetParam())};
  Setting forced_{"PLAIT_ALGORITHM", GetParam() == "cuda" ? "kernel_two_shot" : "kernel_one_shot"};
};

INSTANTIATE_TEST_SUITE_P(Shots, KernelOnGpu, testing::Values("cuda", "hip"),
                         [](const auto& info) { return info.param; });

TEST_P(KernelOnGpu, EachCallIsOneLaunchAndRight) {
  job_of({{3, GetParam()}}, [](Communicator& peers) {
    const Stopwatch stopwatch(peers, Buffers::of(peers, 1 << 20));
    int calls = 0;
    const auto check = [&](const Call& call, size_t burst) {
      Method method = peers.method_for(call);
      method.burst = burst;
      const int before = launches();
      EXPECT_EQ(stopwatch.count_wrong(call, ++calls % 2 == 0, method), 0) << call;
      EXPECT_EQ(launches() - before, kernel_serves(call) ? 1 : 0) << call;
    };
    for (int index = 0; index < kDataTypes * kReductions; ++index) {
      const Call call = {Collective::kAllReduce, static_cast<DataType>(index / kReductions),
                         static_cast<Reduction>(index % kReductions), 0, 101};
      if (reducer_for(call.type, call.reduction).reduce != nullptr) {
        check(call, 1 << 20);
      }
    }
    for (const size_t count : {0, 1, 3001}) {  // The last takes each block more than a lap.
      check({Collective::kAllReduce, DataType::kFloat32, Reduction::kSum, 0, count}, 64);
    }
    EXPECT_EQ(peers.staged_bytes(), 0);
  }).expect_success();
}

TEST_P(KernelOnGpu, TakesBuffersThatAreNotAlignedButNoneOfTheHosts) {
  job_of({{2, GetParam()}}, [](Communicator& peers) {
    constexpr size_t kCount = 333;
    constexpr size_t kBytes = kCount * sizeof(int32_t);
    const Device::Memory whole = peers.device()->allocate(kBytes + 8);
    const Device::Memory memory(whole, whole.get() + 4 * peers.rank());
    std::vector<int32_t> values(kCount, 1 + peers.rank());
    auto* const host = reinterpret_cast<std::byte*>(values.data());
    Staging staging(peers.device(), kPatience, kBytes);
    staging.copy({host}, {.data = memory.get(), .on_device = true}, kBytes);
    staging.finish();
    peers.run(sum_of(memory, kCount));
    peers.run(peers.rank() == 0 ? sum_of(memory, kCount)
                                : Task::all_reduce(host, host, kCount, DataType::kInt32, {}));
    staging.copy({.data = memory.get(), .on_device = true}, {host}, kBytes);
    staging.finish();
    EXPECT_EQ(values, std::vector<int32_t>(kCount, peers.rank() == 0 ? 5 : 3));
    EXPECT_EQ(launches(), 1);
  }).expect_success();
}

TEST_P(KernelOnGpu, IsNotLaunchedWhereRanksDisagree) {
  job_of({{2, GetParam()}}, [](Communicator& peers) {
    const Device::Memory memory = peers.device()->allocate(64);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "The ranks disagree",
                        outcome_of([&] { peers.run(sum_of(memory, 8 + peers.rank())); }));
    EXPECT_EQ(launches(), 0);
  }).expect_success();
}

// Rank 1 dies between the huddle and its launch. Freeing memory waits for every kernel.
TEST_P(KernelOnGpu, EndsWhenAPeerDies) {
  job_of({{2, GetParam()}}, [](Communicator& peers) {
    const Device::Memory memory = peers.device()->allocate(64);
    if (peers.rank() == 1) {
      const_cast<DeviceAdaptor&>(peers.device()->table()).launch =
          [](void*, void*, void*, int, int, void**) -> plait_failure_t { _exit(0); };
    }
    const std::string outcome = outcome_of([&] { peers.run(sum_of(memory, 8)); });
    EXPECT_TRUE(outcome.starts_with("PeerLost [all_reduce] Lost rank 1")) << outcome;
    EXPECT_EQ(launches(), 1);
  }).expect({0}, {"ok"});
}

TEST_P(KernelOnGpu, IsOfferedToNoneIfOneRankCannotCompileIt) {
  Job(2, [](SharedStore& store, const Group& group) {
    const auto device = Device::open(GetParam(), 0);
    if (group.rank == 1) {
      setenv("STAND_IN_NO_COMPILER", "1", 1);
    }
    Communicator peers(store, group, kPatience, {device});
    EXPECT_FALSE(peers.method_for({Collective::kAllReduce}).kernel);
    peers.run(sum_of(device->allocate(64), 8));
  }).expect_success();
}

}  // namespace
}  // namespace plait::comm
