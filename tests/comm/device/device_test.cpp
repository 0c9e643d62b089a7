#include <random>

#include "comm/conformance/collectives.h"
#include "comm/device/staging.h"
#include "comm/equipped.h"
#include "comm/values.h"

namespace plait::comm {
namespace {

// The host's own memory serves as its device's.
Task on_device(Task task) {
  task.on_device = true;
  return task;
}

TEST(OnDevices, RanksOfOneHostStageNothing) {
  job_of({{3, "host"}}, [](Communicator& peers) {
    EXPECT_EQ(conform(peers).size(), 11);
    EXPECT_EQ(peers.staged_bytes(), 0);
  }).expect_success();
}

TEST(OnDevices, AClusterOfThemJoinsOneOfHosts) {
  job_of({{2, "host"}, {2}}, conform).expect_success();
}

TEST(OnDevices, WithoutIpcEachByteIsStagedOnceOnEachSide) {
  const Setting ipc("PLAIT_DEVICE_IPC", "off");
  job_of({{2, "host"}}, [](Communicator& peers) {
    const Values sent = values_of(peers.rank(), 100'001);
    Values received(sent.size());
    const int other = 1 - peers.rank();
    peers.wait(*peers.start({on_device(Task::send(sent.data(), sent.size(), kInt, other)),
                             on_device(Task::receive(received.data(), sent.size(), kInt, other))}));
    EXPECT_EQ(received, values_of(other, sent.size()));
    EXPECT_EQ(peers.staged_bytes(), 2 * 400'004);
  }).expect_success();
}

TEST(OnDevices, RanksMayMixKindsOfMemoryAndTakeSendsOutOfOrder) {
  job_of({{2, "host"}}, [](Communicator& peers) {
    const bool is_first = peers.rank() == 0;
    Values memory(room_for(300'001, 2));
    for (const Collective collective : kEvenCollectives) {
      run_and_check(peers, {.call = {collective, kInt, {}, 0, 300'001}, .on_device = is_first},
                    false, memory.data());
    }
    for (const int turn : {0, 1}) {
      const int tag = is_first ? turn : 1 - turn;
      Values values = is_first ? values_of(tag, 700'001) : Values(700'001);
      peers.run(on_device(is_first ? Task::send(values.data(), values.size(), kInt, 1, tag)
                                   : Task::receive(values.data(), values.size(), kInt, 0, tag)));
      EXPECT_EQ(values, values_of(tag, values.size()));
    }
  }).expect_success();
}

TEST(OnDevices, ALateDeviceIsStagedAndNoDeviceIsRefused) {
  Job(2, [](Communicator& peers) {
    int32_t value = peers.rank() + 1;
    const Task sum = on_device(Task::all_reduce(&value, &value, 1, kInt, Reduction::kSum));
    EXPECT_EQ(outcome_of([&] { peers.run(sum); }),
              "UsageError [all_reduce] The communicator has no device.");
    peers.adopt(Device::open("host", 0));
    peers.run(sum);
    EXPECT_EQ(value, 3);
    EXPECT_EQ(peers.staged_bytes(), 8);
  }).expect_success();
}

TEST(OnDevices, WorkWaitsUntilItIsReadyButNotForEver) {
  Job(1, [](Communicator& peers) {
    std::atomic<bool> is_ready = false;
    const auto first =
        peers.start({Task::barrier()}, {.is_ready = [&] { return is_ready.load(); }});
    const auto second = peers.start({Task::barrier()});
    EXPECT_FALSE(peers.wait(*second, Duration(20)));
    is_ready = true;
    peers.wait(*second);
    EXPECT_TRUE(first->is_done());
    peers.wait(*peers.start({Task::send(nullptr, 0, kInt, 0)},
                            {.timeout = kBrief, .is_ready = [] { return false; }}));
  }).expect({0}, {"Waited 0.2 s for the work before a call on its stream"});
}

// More sources than a kernel takes, in more passes than one, wherever each lies.
TEST(Staging, AddsAsTheHostDoes) {
  constexpr size_t kCount = 1003;
  const Call call = {Collective::kAllReduce, DataType::kBFloat16, Reduction::kAverage};
  std::mt19937 random(1);
  std::vector inputs(19, std::vector<uint16_t>(kCount));
  for (auto& input : inputs) {
    std::ranges::generate(input, [&] { return 0x3c00 + random() % 0x800; });
  }
  Staging staging(Device::open("host", 0), kPatience, 16 << 10);
  for (const unsigned places : {0U, ~0U, 0x5a5a5U}) {
    std::vector<Source> sources;
    sources.reserve(inputs.size());
    for (const auto& input : inputs) {
      sources.push_back({.data = reinterpret_cast<const std::byte*>(input.data()),
                         .on_device = (places >> sources.size() & 1) != 0});
    }
    std::vector outputs(3, std::vector<uint16_t>(kCount));
    std::vector<Target> targets;
    targets.reserve(outputs.size());
    for (auto& output : outputs) {
      targets.push_back(
          {.data = reinterpret_cast<std::byte*>(output.data()), .on_device = targets.size() == 2});
    }
    reducer_for(call.type, call.reduction).reduce({sources, {targets.data(), 1}, kCount, 1, 19});
    staging.combine(call, {sources, std::span(targets).subspan(1), kCount, 1, 19});
    staging.finish();
    EXPECT_EQ(outputs[1], outputs[0]);
    EXPECT_EQ(outputs[2], outputs[0]);
  }
}

}  // namespace
}  // namespace plait::comm
