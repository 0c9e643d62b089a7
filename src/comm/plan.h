#pragma once

#include <array>
#include <vector>

#include "comm/fabric.h"
#include "comm/schedule/pipeline.h"
#include "comm/vendor/errands.h"

namespace plait::comm {

/// What a cluster's library does of a schedule.
enum class Help : uint8_t { kNone, kMessages, kMessagesAndSums };
inline constexpr int kHelps = 3;

/// One rank's share of a schedule, with each message bound to its transport or to the library.
struct Plan {
  /// One message, to peers that one transport reaches.
  struct Send {
    Transport* transport = nullptr;
    std::vector<int> peers;
    Content content = Content::kOriginal;
  };

  struct Move : Step {  // `to` keeps only the buffers.
    std::vector<Send> sends = {};
    bool finishes = false;  ///< Turns contributions into a result.
  };

  Plan(const Verified& schedule, const Fabric& fabric, Help help);

  /// `pipeline.slice`, whose divisions would show in the time of a small call.
  size_t slice(size_t burst, const Widths& widths) const {
    if (const std::array key = {burst, widths.narrow, widths.wide}; key != sliced_for_) {
      slice_ = pipeline.slice(burst, widths);
      sliced_for_ = key;
    }
    return slice_;
  }

  Schedule outline;  ///< Without its steps.
  Pipeline pipeline;
  std::vector<Move> moves;
  /// With help, these replace the moves that have elements. Empty messages keep to the transports,
  /// so that every rank still hears from all.
  std::vector<Move> helped_moves;
  std::vector<Errand> errands;
  int rounds = 1;          ///< Up to this rank's last.
  int scratch_chunks = 0;  ///< For each slice.

 private:
  std::vector<Move> bind_all(const std::vector<Step>& steps, const Fabric& fabric);

  mutable std::array<size_t, 3> sliced_for_ = {};
  mutable size_t slice_ = 0;
};

}  // namespace plait::comm
