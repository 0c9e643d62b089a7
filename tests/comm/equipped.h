#pragma once

#include <functional>
#include <string>
#include <vector>

#include "comm/job.h"

namespace plait::comm {

/// One cluster of a job. An empty name is none.
struct ClusterOf {
  int ranks = 1;
  std::string device = {};
  std::string library = {};
};

/// Its ranks follow the order of `clusters`. `prepare` runs first, with the cluster's number.
inline Job job_of(const std::vector<ClusterOf>& clusters,
                  const std::function<void(Communicator&)>& body,
                  const std::function<void(int)>& prepare = nullptr) {
  std::vector<int> numbers;
  std::string setting;
  for (int number = 0; number < std::ssize(clusters); ++number) {
    for (int member = 0; member < clusters[number].ranks; ++member) {
      numbers.push_back(number);
      setting += concat(setting.empty() ? "" : ",", number);
    }
  }
  return {static_cast<int>(numbers.size()), [&](SharedStore& store, const Group& group) {
            const auto& [ranks, device, library] = clusters[numbers[group.rank]];
            setenv("PLAIT_CLUSTERS", setting.c_str(), 1);
            setenv("PLAIT_LIBRARY", library.c_str(), 1);
            if (prepare) {
              prepare(numbers[group.rank]);
            }
            Communicator communicator(store, group, kPatience,
                                      {device.empty() ? nullptr : Device::open(device, 0)});
            body(communicator);
          }};
}

}  // namespace plait::comm
