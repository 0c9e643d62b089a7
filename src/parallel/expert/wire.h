// Carries one pass's rows out and back, expert by expert.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "comm/window/window.h"
#include "parallel/expert/routes.h"

namespace plait::parallel {

inline at::Tensor rows_in(const at::Tensor& matrix, layout::Range range) {
  return matrix.narrow(0, range.offset, range.size);
}

/// All ranks send in one order: each expert out, then each back. Any thread may ask for arrivals
/// that follow its own rank's send.
class Wire {
 public:
  virtual ~Wire() = default;

  /// Where a leg's rows arrive.
  virtual at::Tensor landing(Leg leg) const = 0;
  /// Whether the next pass overwrites that.
  virtual bool reuses_memory() const = 0;

  /// `rows` are all that leave on this leg.
  virtual void send(Leg leg, int64_t expert, const at::Tensor& rows) = 0;
  virtual bool has_arrived(Leg leg, int64_t expert) = 0;
  virtual void await(Leg leg, int64_t expert) = 0;
  /// Waits for the sends.
  virtual void finish() = 0;
};

/// One all-to-all for each expert, on any backend. `row` has a row's width, type and device.
std::unique_ptr<Wire> collective_wire(const ProcessGroup& group, const Routes& routes,
                                      const at::Tensor& row);

/// A window, and for each leg and peer the signals that all passes so far bring.
struct WireWindow {
  std::shared_ptr<comm::Window> window;
  std::array<std::vector<uint64_t>, 2> signals;
};

/// Puts rows into the peers' `window`, which grows as needed. Null if the group has no windows.
/// Unless all ranks `have_met` since their last pass, it waits for that. Collective.
std::unique_ptr<Wire> window_wire(const ProcessGroup& group, const Routes& routes,
                                  const at::Tensor& row, WireWindow& window, bool have_met);

}  // namespace plait::parallel
