#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "comm/bootstrap.h"
#include "comm/reduce.h"
#include "comm/regions.h"
#include "comm/task.h"

namespace plait::comm {

/// What one rank tells another before a call whose Call does not say it all.
struct Offer {
  Location input;         ///< Of what the other rank reads.
  Location output;        ///< Of what it writes.
  uint64_t sent = 0;      ///< For all_to_allv: the elements for the other rank,
  uint64_t expected = 0;  ///< and those from it.
};

/// In the place of a buffer that the other rank has no need of.
inline constexpr Location kUnneeded{.offset = 1, .region = 0};

/// The leaf for shared buffers: each rank reads its peers' inputs where they lie. Of an all-reduce
/// or a reduce, each computes a share, in rank order, and writes it to every output. It needs all
/// ranks to have offered beforehand, and a barrier afterwards.
class ZeroCopy {
 public:
  ZeroCopy(const Regions& regions, const Group& group);

  /// The same on every rank that makes the same call.
  bool may_serve(const Task& task) const;
  /// Fills in the locations of the offers, or none if a buffer is not shared.
  void offer(const Task& task, std::span<Offer> offers);
  /// Given each rank's offer to this one.
  static bool serves(std::span<const Offer> offers);
  /// False if a peer has failed and withdrawn its buffers, before or meanwhile.
  bool transfer(const Task& task, std::span<const Offer> offers);
  /// One of these two ends each call that was offered.
  void finish(const Task& task);
  void decline() { output_ = {}; }

 private:
  bool are_offered(std::span<const Offer> offers) const;
  void reduce(const Task& task, std::span<const Offer> offers);
  void pull(const Task& task, std::span<const Offer> offers);

  const Regions& regions_;
  const int rank_;
  const int ranks_;
  Regions::Found output_;
  std::vector<Source> sources_;
  std::vector<Target> targets_;
};

}  // namespace plait::comm
