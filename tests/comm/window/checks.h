// What windows promise on every network. Each is run by two ranks.
#pragma once

#include <algorithm>
#include <numeric>
#include <random>

#include "comm/job.h"
#include "comm/window/window.h"

namespace plait::comm {

inline uint64_t* words_of(const Window& window) {
  return reinterpret_cast<uint64_t*>(window.data());
}

/// Both ranks at once start puts of many sizes, which overwrite each other, and only then a signal.
inline void check_signals_follow_their_data(Communicator& peers) {
  constexpr size_t kWords = 40'001;
  const auto window = peers.open_window(kWords * 8);
  const int peer = 1 - peers.rank();
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): both ranks draw alike.
  std::vector<uint64_t> expected(kWords);
  for (uint64_t round = 1; round <= 30; ++round) {
    std::vector<std::vector<uint64_t>> inputs;
    std::vector<std::shared_ptr<Request>> requests;
    for (int turn = 0; turn < 4; ++turn) {
      const size_t count = 1 + random() % (turn % 2 == 0 ? kWords : 3);
      const size_t offset = random() % (kWords - count + 1);
      const auto& input = inputs.emplace_back(count, 10 * round + turn);
      std::ranges::copy(input, expected.data() + offset);
      requests.push_back(
          window->start(count == 1 ? Access::put_value(input[0], peer, offset * 8)
                                   : Access::put(input.data(), count * 8, peer, offset * 8)));
    }
    window->run(Access::signal(peer, 0));
    window->run(Access::wait(peer, 0, round));
    ASSERT_TRUE(std::equal(expected.begin(), expected.end(), words_of(*window))) << round;
    window->run(Access::signal(peer, 1));
    window->run(Access::wait(peer, 1, round));
    for (const auto& request : requests) {
      peers.wait(*request);
    }
  }
  peers.run(Task::barrier());
}

/// Rank 1 is in a barrier throughout.
inline void check_a_get_sees_earlier_puts_and_no_later_one(Communicator& peers) {
  constexpr size_t kWords = 300'001;  // More than any connection buffers.
  const auto window = peers.open_window(kWords * 8);
  if (peers.rank() == 0) {
    const std::vector<uint64_t> earlier(kWords, 1);
    std::vector<uint64_t> found(kWords);
    const auto put = window->start(Access::put(earlier.data(), kWords * 8, 1, 0));
    const auto get = window->start(Access::get(found.data(), kWords * 8, 1, 0));
    window->run(Access::put_value(2, 1, (kWords - 1) * 8));
    window->run(Access::flush(kAnyRank));
    EXPECT_TRUE(put->is_done() && get->is_done());
    EXPECT_TRUE(found == earlier);
  }
  peers.run(Task::barrier());
  uint64_t last = 0;
  window->run(
      Access::flush(kAnyRank));  // The sanitizer cannot see the order that the barrier gives.
  window->run(Access::get(&last, 8, peers.rank(), (kWords - 1) * 8));
  EXPECT_EQ(last, 2 * peers.rank());
}

inline void check_mistakes_touch_nothing(Communicator& peers) {
  std::array<uint64_t, 4> memory = {};  // The window is its middle.
  const auto registered = peers.register_window(&memory[1], 16);
  const int peer = 1 - peers.rank();
  uint64_t word = 9;
  for (const auto& window : {peers.open_window(16), registered}) {
    const auto refusal = [&](const Access& access, const std::string& phrase) {
      EXPECT_PRED_FORMAT2(testing::IsSubstring, "UsageError " + phrase,
                          outcome_of([&] { window->run(access); }));
      EXPECT_THROW(window->start(access), UsageError);
    };
    refusal(Access::put(&word, 8, peer, 9, 0),
            "[put_signal] 8 bytes at offset 9 lie outside the window, which has 16 bytes.");
    refusal(Access::put(&word, 8, peer, SIZE_MAX - 3), "[put] 8 bytes at offset");
    refusal(Access::put(&word, SIZE_MAX, peer, 8), "[put] ");
    refusal(Access::put(&word, 0, peer, 17), "[put] 0 bytes at offset 17");
    refusal(Access::get(&word, 8, peer, 16), "[get] 8 bytes at offset 16");
    refusal(Access::put_value(1, peer, 16), "[put_value] 8 bytes at offset 16");
    refusal(Access::put_value(1, peer, 4), "[put_value] The offset is 4. Use a multiple of 8.");
    refusal(Access::put(nullptr, 8, peer, 0), "[put] The buffer of 8 bytes is null.");
    refusal(Access::put(&word, 8, 2, 0), "[put] The peer is 2. Use a rank from 0 to 1.");
    refusal(Access::wait(kAnyRank, 0, 1), "[wait_signal] The peer is -1.");
    refusal(Access::signal(peer, kSignals), "[signal] There is no signal 288.");
    window->run(Access::signal(peer, 1));
    window->run(Access::wait(peer, 1, 1));
    EXPECT_EQ(window->count(peer, 0), 0);
    EXPECT_EQ(words_of(*window)[0] | words_of(*window)[1], 0);
    peers.run(Task::barrier());
  }
  EXPECT_EQ(word, 9);
  EXPECT_EQ(memory[0] | memory[3], 0);
}

/// Whether or not rank 0 has heard of it yet.
inline void check_a_freed_window_is_left_alone(Communicator& peers) {
  alignas(65536) static std::array<uint64_t, 8192> pages = {};
  for (const size_t bytes : {sizeof pages, size_t{8}}) {
    auto window = peers.register_window(pages.data(), bytes);
    if (peers.rank() == 1) {
      window.reset();
    }
    peers.run(Task::barrier());
    if (peers.rank() == 0) {
      const std::string freed = "The window was freed on rank 1";
      const auto put_and_flush = [&] {
        window->run(Access::put_value(5, 1, 0));
        window->run(Access::flush(1));
      };
      uint64_t word = 0;
      for (const std::string& outcome : {outcome_of(put_and_flush), outcome_of([&] {
                                           window->run(Access::get(&word, 8, 1, 0));
                                         }),
                                         outcome_of([&] { window->run(Access::wait(1, 0, 1)); })}) {
        EXPECT_TRUE(outcome.starts_with("UsageError") && outcome.find(freed) != outcome.npos)
            << outcome;
      }
    }
    peers.run(Task::barrier());
    EXPECT_EQ(pages[0], 0);
  }
}

inline constexpr std::array kWindowChecks = {
    check_signals_follow_their_data, check_a_get_sees_earlier_puts_and_no_later_one,
    check_mistakes_touch_nothing, check_a_freed_window_is_left_alone};

}  // namespace plait::comm
