#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "comm/bootstrap.h"
#include "comm/device/device.h"

namespace plait::comm {

/// What a rank brings to a communicator.
struct Equipment {
  std::shared_ptr<Device> device = {};
  std::optional<std::string> library = {};  ///< Instead of this rank's in PLAIT_LIBRARY.
  std::exception_ptr failure = {};          ///< Why it lacks its device, for every rank to throw.
};

inline constexpr const char* kOwnLibrary = "plait";

/// The name or path of the library of this rank's cluster.
std::string library_choice(const Group& group, const Equipment& equipment);

/// What a rank knows of its own place.
struct Seat {
  /// Loads its library, and throws a UsageError unless that suits its device.
  static Seat own(const Group& group, const Equipment& equipment);
  static Seat parse(const std::string& text);
  std::string text() const;

  bool shares_cluster_with(const Seat& other) const {
    return cluster == other.cluster && device == other.device && library == other.library;
  }

  int cluster = 0;
  std::string device;   ///< Its adaptor's name, or empty.
  std::string library;  ///< Likewise.
  bool has_ipc = false;
  std::string processor;
  std::set<int> cores;
};

}  // namespace plait::comm
