#include <thread>

#include "comm/api/ranks.h"

namespace plait::comm {
namespace {

/// Far more than a transport buffers, so a send cannot finish before its receive begins.
constexpr size_t kMany = 1'000'003;

TEST(CApiGroups, NestAndSpanCommunicatorsInAnyOrder) {
  on_ranks(2, [](plait_comm_t comm, int rank) {
    plait_comm_t copy = nullptr;
    EXPECT_OK(plait_comm_split(comm, 0, rank, &copy));
    const std::array<plait_comm_t, 2> comms = {comm, copy};
    std::array<Ints, 2> sent = {ints_of(rank, kMany), ints_of(rank + 2, kMany)};
    std::array<Ints, 2> received = {Ints(kMany), Ints(kMany)};
    std::array<int, 2> sources = {7, 7};
    std::array<int32_t, 2> sums = {rank + 1, rank + 10};

    EXPECT_OK(plait_group_start());
    for (const int i : {rank, 1 - rank}) {
      EXPECT_OK(plait_group_start());
      EXPECT_OK(plait_send(sent[i].data(), kMany, PLAIT_INT32, 1 - rank, 0, comms[i], nullptr));
      EXPECT_OK(plait_all_reduce(&sums[i], &sums[i], 1, PLAIT_INT32, PLAIT_SUM, comms[i], nullptr));
      EXPECT_OK(plait_recv_any(received[i].data(), kMany, PLAIT_INT32, &sources[i], 0, comms[i],
                               nullptr));
      EXPECT_OK(plait_group_end(nullptr));
    }
    EXPECT_OK(plait_group_end(nullptr));

    EXPECT_TRUE(received[0] == ints_of(1 - rank, kMany));
    EXPECT_TRUE(received[1] == ints_of(3 - rank, kMany));
    EXPECT_EQ(sources, (std::array{1 - rank, 1 - rank}));
    EXPECT_EQ(sums, (std::array{3, 21}));
    EXPECT_OK(plait_comm_destroy(copy));
  });
}

TEST(CApiGroups, StartNothingAfterARefusal) {
  on_ranks(1, [](plait_comm_t comm, int /*rank*/) {
    const int32_t input = 5;
    int32_t output = 0;
    plait_request_t request = nullptr;
    const auto copy_from = [&](int root) {
      return plait_broadcast(&input, &output, 1, PLAIT_INT32, root, comm, nullptr);
    };
    const std::vector<std::pair<std::string, std::function<plait_status_t()>>> mistakes = {
        {"[broadcast]", [&] { return copy_from(1); }},
        {"[barrier] A call inside a group has no", [&] { return plait_barrier(comm, &request); }},
        {"[group_end] A call inside a group has no", [&] {
           plait_group_start();
           return plait_group_end(&request);
         }}};
    for (const auto& [phrase, mistake] : mistakes) {
      EXPECT_OK(plait_group_start());
      EXPECT_OK(copy_from(0));
      expect_refusal(mistake(), phrase);
      expect_refusal(plait_barrier(nullptr, nullptr), "`comm` is null");
      expect_refusal(plait_group_end(nullptr), phrase);
      EXPECT_EQ(output, 0);
    }
    EXPECT_OK(copy_from(0));
    EXPECT_EQ(output, 5);
  });
}

TEST(CApiGroups, RefuseWhatCannotBePutOff) {
  on_ranks(1, [](plait_comm_t comm, int /*rank*/) {
    plait_comm_t other = nullptr;
    plait_registration_t registration = nullptr;
    void* memory = nullptr;
    const auto expect = [](plait_status_t status) { expect_refusal(status, "part of a group"); };
    EXPECT_OK(plait_group_start());
    expect(plait_comm_init(&other, 1, "", 0, 1));
    expect(plait_comm_tune(comm, 8));
    expect(plait_comm_split(comm, 0, 0, &other));
    expect(plait_comm_shrink(comm, nullptr, 0, &other));
    expect(plait_mem_alloc(comm, 1, &memory));
    expect(plait_mem_register(comm, nullptr, 0, &registration));
    expect(plait_comm_destroy(comm));
    EXPECT_OK(plait_group_end(nullptr));
  });
}

TEST(CApiGroups, BelongToOneThread) {
  on_ranks(1, [](plait_comm_t comm, int /*rank*/) {
    EXPECT_OK(plait_group_start());
    std::thread([&] {
      const int32_t input = 5;
      int32_t output = 0;
      EXPECT_OK(plait_all_gather(&input, &output, 1, PLAIT_INT32, comm, nullptr));
      EXPECT_EQ(output, 5);
      expect_refusal(plait_group_end(nullptr), "no open group");
    }).join();
    EXPECT_OK(plait_group_end(nullptr));
  });
}

TEST(CApiGroups, FinishOnOneCommunicatorWhenAnotherFails) {
  on_ranks(2, [](plait_comm_t comm, int rank) {
    plait_comm_t alone = nullptr;
    EXPECT_OK(plait_comm_split(comm, rank, 0, &alone));
    EXPECT_OK(plait_comm_abort(alone));
    Ints values(kMany, 1);
    EXPECT_OK(plait_group_start());
    EXPECT_OK(plait_barrier(alone, nullptr));
    EXPECT_OK(plait_all_reduce(values.data(), values.data(), kMany, PLAIT_INT32, PLAIT_SUM, comm,
                               nullptr));
    expect_error(plait_group_end(nullptr), PLAIT_ERROR_OTHER, "abort");
    EXPECT_TRUE(values == Ints(kMany, 2));
    EXPECT_OK(plait_comm_destroy(alone));
  });
}

TEST(CApiGroups, GiveARequestEvenIfEmpty) {
  plait_request_t request = nullptr;
  int done = 0;
  EXPECT_OK(plait_group_start());
  EXPECT_OK(plait_group_end(&request));
  EXPECT_OK(plait_request_test(request, &done));
  EXPECT_EQ(done, 1);
  EXPECT_OK(plait_request_wait(request));
}

}  // namespace
}  // namespace plait::comm
