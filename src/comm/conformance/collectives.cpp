#include "comm/conformance/collectives.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "comm/conformance/windows.h"
#include "comm/measure/workload.h"

namespace plait::comm {
namespace {

constexpr size_t kFewElements = 67;
// Of a call's larger buffer: more than any transport takes at once.
constexpr size_t kLargeBytes = (size_t{5} << 19) + 4004;
constexpr size_t kShortBurst = size_t{4} << 10;

struct Case {
  Call call;
  bool in_place = false;
  std::optional<Method> method = {};
};

std::vector<Case> cases_of(Collective collective, const Communicator& communicator) {
  const int ranks = communicator.ranks();
  std::vector<Case> cases;
  const auto add = [&](Call call, std::optional<Method> method = {}) {
    const size_t turn = cases.size();
    call.root = has_root(collective) ? static_cast<int>(turn / 2 % ranks) : 0;
    cases.push_back({call, turn % 2 == 1 && Workload::can_be_in_place(collective), method});
  };
  const auto of_floats = [&](size_t count) {
    return Call{.collective = collective, .type = DataType::kFloat32, .count = count};
  };
  for (int turn = 0; turn < 2 * (has_root(collective) ? ranks : 1); ++turn) {
    add(of_floats(1001));
  }
  const size_t large = call_of_size(collective, DataType::kFloat32, {}, kLargeBytes, ranks).count;
  for (const size_t count : {size_t{0}, size_t{1}, large, large}) {
    add(of_floats(count));
  }
  for (int type = 0; type < kDataTypes; ++type) {
    for (int reduction = 0; reduction < (reduces(collective) ? kReductions : 1); ++reduction) {
      const Call call = {collective, static_cast<DataType>(type), static_cast<Reduction>(reduction),
                         0, kFewElements};
      if (reducer_for(call.type, call.reduction).reduce != nullptr) {
        add(call);
      }
    }
  }
  if (collective < Collective::kAllToAllV) {
    for (const Algorithm algorithm : algorithms_for(collective, communicator.clusters())) {
      // A library may add the first. The others widen as they go.
      for (const auto& [type, reduction] : {std::pair(DataType::kFloat32, Reduction::kAverage),
                                            std::pair(DataType::kBFloat16, Reduction::kAverage),
                                            std::pair(DataType::kFloat16, Reduction::kScaledSum)}) {
        add({collective, type, reduces(collective) ? reduction : Reduction::kSum, 0, 2053},
            Method{algorithm, kShortBurst});
      }
    }
  }
  return cases;
}

size_t count_wrong(const Case& one, Communicator& communicator, const Buffers& buffers) {
  const Workload workload(one.call, communicator.rank(), communicator.ranks(), buffers,
                          one.in_place);
  workload.reset();
  std::vector<Task> tasks = workload.tasks();
  tasks.front().method = one.method;
  if (tasks.size() == 1) {
    communicator.run(tasks.front());
  } else {
    communicator.wait(*communicator.start(std::move(tasks)));
  }
  return workload.count_wrong();
}

// By sends, which no library carries, so that one that is wrong cannot hide it.
std::vector<std::vector<uint64_t>> tell_all(Communicator& communicator,
                                            const std::vector<uint64_t>& own) {
  std::vector all(communicator.ranks(), own);
  std::vector<Task> tasks;
  for (int peer = 0; peer < communicator.ranks(); ++peer) {
    tasks.push_back(Task::send(own.data(), own.size(), DataType::kUInt64, peer));
    tasks.push_back(Task::receive(all[peer].data(), own.size(), DataType::kUInt64, peer));
  }
  communicator.wait(*communicator.start(std::move(tasks)));
  return all;
}

}  // namespace

std::vector<std::string> conform(Communicator& communicator) {
  const Buffers buffers =
      Buffers::of(communicator, std::max(kLargeBytes, size_t{17'000} * communicator.ranks()));
  std::vector<std::string> lines;
  for (int index = 1; index <= static_cast<int>(Collective::kSend); ++index) {
    const auto collective = static_cast<Collective>(index);
    const std::vector<Case> cases = cases_of(collective, communicator);
    std::vector<uint64_t> wrong(cases.size());
    std::ranges::transform(cases, wrong.begin(), [&](const Case& one) {
      return count_wrong(one, communicator, buffers);
    });
    for (int rank = 0; const auto& theirs : tell_all(communicator, wrong)) {
      const auto found = std::ranges::find_if(theirs, [](uint64_t count) { return count > 0; });
      if (found != theirs.end()) {
        const auto& [call, in_place, method] = cases[found - theirs.begin()];
        fail("conform", call, in_place ? " in place" : "",
             method ? concat(" by ", name_of(method->algorithm)) : "", " left ", *found,
             " wrong elements on ", communicator.group().name(rank), '.');
      }
      ++rank;
    }
    lines.push_back(
        concat(collective == Collective::kSend ? "send and receive" : name_of(collective), ": ",
               cases.size(), " cases"));
  }
  for (int rank = 0;
       const auto& faults : tell_all(communicator, {count_window_faults(communicator)})) {
    if (faults[0] > 0) {
      fail("conform", faults[0], " checks of one-sided calls failed on ",
           communicator.group().name(rank), '.');
    }
    ++rank;
  }
  lines.emplace_back("one-sided calls: on an allocated and a registered window");
  return lines;
}

}  // namespace plait::comm
