#include "comm/regroup.h"

#include <algorithm>
#include <array>
#include <sstream>
#include <utility>

#include "comm/unique_id.h"

namespace plait::comm {
namespace {

// A survivor's note is this word. The first survivor then adds the id, and a digit for each rank
// that says whether it belongs.
constexpr std::string_view kSurvives = "survives";

std::string create_id(const Fabric& fabric, const std::vector<int>& members, Duration timeout) {
  return create_unique_id(fabric.are_on_one_host(members) ? Reach::kThisHost : Reach::kNetwork,
                          timeout);
}

Group group_of(const Group& parent, const std::vector<int>& members) {
  Group group{.rank = static_cast<int>(std::ranges::find(members, parent.rank) - members.begin()),
              .ranks = static_cast<int>(members.size())};
  for (const int member : members) {
    group.job_ranks.push_back(parent.job_rank(member));
  }
  return group;
}

// Waits for each rank that may yet come, unless one has already drawn the list up.
std::vector<int> await_survivors(const Fabric& fabric, const std::vector<int>& excluded,
                                 Duration timeout) {
  for (const auto start = Clock::now();; pause_polling(start)) {
    std::vector<int> survivors;
    bool complete = true;
    for (int rank = 0; rank < fabric.group().ranks; ++rank) {
      const Status status = fabric.status(rank);
      if (std::ranges::count(excluded, rank) > 0 || status.presence != Status::Presence::kPresent) {
        continue;
      }
      if (status.note.size() > kSurvives.size()) {
        return {rank};
      }
      if (status.note.empty()) {
        complete = false;
      } else {
        survivors.push_back(rank);
      }
    }
    if (complete || std::chrono::floor<Duration>(Clock::now() - start) >= timeout) {
      return survivors;
    }
  }
}

std::string await_list(const Fabric& fabric, int first, Duration timeout) {
  const std::string name = fabric.group().name(first);
  for (const auto start = Clock::now();; pause_polling(start)) {
    const Status status = fabric.status(first);
    if (status.note.size() > kSurvives.size()) {
      return status.note.substr(kSurvives.size());
    }
    if (status.presence != Status::Presence::kPresent) {
      fail<PeerLost>("shrink", "Lost ", name, " while it listed the survivors. Shrink again.");
    }
    if (std::chrono::floor<Duration>(Clock::now() - start) / 2 >= timeout) {
      fail<Timeout>("shrink", "Waited ", in_seconds(2 * timeout), " for ", name,
                    " to list the survivors. Shrink again, and exclude it.");
    }
  }
}

std::vector<std::string> gather_answers(Engine& engine, const Group& group,
                                        std::string_view operation,
                                        const std::function<std::string()>& action) {
  // Most answers are short, and take one call.
  struct Start {
    uint32_t bytes;
    bool failed;
    std::array<char, 507> text;
  };
  std::vector<Start> starts(group.ranks);
  Start& own = starts[group.rank];
  std::string answer;
  try {
    answer = action();
  } catch (const Error& error) {
    own.failed = true;
    answer = error.message();
  }
  own.bytes = answer.size();
  answer.copy(own.text.data(), own.text.size());
  engine.run(Task::all_gather(&own, starts.data(), sizeof(Start), DataType::kUInt8), {});
  const size_t longest = std::ranges::max(starts, {}, &Start::bytes).bytes;
  std::string all;
  if (longest > own.text.size()) {
    answer.resize(longest);
    all.resize(longest * group.ranks);
    engine.run(Task::all_gather(answer.data(), all.data(), longest, DataType::kUInt8), {});
  }
  std::vector<std::string> texts;
  for (int rank = 0; rank < group.ranks; ++rank) {
    const auto& [bytes, failed, text] = starts[rank];
    texts.emplace_back(all.empty() ? text.data() : &all[rank * longest], bytes);
    require(!failed, operation, "On ", group.name(rank), ": ", texts.back());
  }
  return texts;
}

}  // namespace

Gather gather_through(Engine& engine, const Group& group, std::string_view operation) {
  return std::bind_front(gather_answers, std::ref(engine), std::cref(group), operation);
}

std::optional<Meeting> agree_on_split(Engine& engine, const Fabric& fabric, int colour, int key) {
  const Group& parent = fabric.group();
  std::vector<std::array<int32_t, 2>> wishes(parent.ranks, {colour, key});
  engine.run(Task::all_gather(&wishes[parent.rank], wishes.data(), 2, DataType::kInt32), {});
  std::vector<int> members;
  for (int rank = 0; rank < parent.ranks && colour >= 0; ++rank) {
    if (wishes[rank][0] == colour) {
      members.push_back(rank);
    }
  }
  std::ranges::stable_sort(members, {}, [&](int rank) { return wishes[rank][1]; });
  const auto ids = gather_answers(engine, parent, "split", [&] {
    return colour >= 0 && members.front() == parent.rank
               ? create_id(fabric, members, engine.timeout)
               : "";
  });
  if (colour < 0) {
    return std::nullopt;
  }
  return Meeting{.id = ids[members.front()], .group = group_of(parent, members)};
}

Meeting agree_on_survivors(const Fabric& fabric, const std::vector<int>& excluded,
                           Duration timeout) {
  const Group& parent = fabric.group();
  const auto add_to_note = [&](std::string_view text) {
    fabric.journal().add_to_note(text);
    fabric.announce();
  };
  if (fabric.status(parent.rank).note.empty()) {
    add_to_note(kSurvives);
  }
  const std::vector<int> survivors = await_survivors(fabric, excluded, timeout);
  if (survivors.front() == parent.rank && fabric.status(parent.rank).note == kSurvives) {
    std::string belongs(parent.ranks, '0');
    for (const int rank : survivors) {
      belongs[rank] = '1';
    }
    add_to_note(concat(create_id(fabric, survivors, timeout), ' ', belongs));
  }
  std::string id;
  std::string belongs;
  std::istringstream(await_list(fabric, survivors.front(), timeout)) >> id >> belongs;
  std::vector<int> members;
  for (int rank = 0; rank < parent.ranks && std::cmp_less(rank, belongs.size()); ++rank) {
    if (belongs[rank] == '1') {
      members.push_back(rank);
    }
  }
  if (std::ranges::count(members, parent.rank) == 0) {
    fail("shrink", "The others went on without ", parent.name(parent.rank),
         ", which they excluded or which came after their timeout.");
  }
  return {.id = id, .group = group_of(parent, members)};
}

}  // namespace plait::comm
