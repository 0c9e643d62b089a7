// Calls a vendor's library by name, so that Plait builds without its headers.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "base/shared_object.h"

namespace plait::comm {

/// How to find a library, and what it calls CUDA's functions.
struct LibraryNames {
  struct Renamed {
    std::string_view cuda;
    std::string_view own;  ///< Empty if it has none that is known to fit.
  };

  std::string_view stem = {};  ///< "libcudart". Empty for the runtime's own file.
  std::string_view prefix = {};
  std::array<std::string_view, 4> endings = {".so"};
  std::array<Renamed, 12> renamed = {};
};

/// Its functions are named as in CUDA but without the prefix, and return 0 for success. The types
/// of the arguments given to one are taken for those of its parameters.
class VendorLibrary {
 public:
  /// The runtime: the file in PLAIT_DEVICE_RUNTIME, else the one that the process has loaded, else
  /// the one that the loader finds. Throws a UsageError that says to install `product`.
  VendorLibrary(const LibraryNames& names, std::string_view product);
  /// Another library of `runtime`'s, which is first sought beside it. `witness` is one of its
  /// functions: a runtime that has it serves itself.
  VendorLibrary(const LibraryNames& names, const VendorLibrary& runtime, std::string_view witness);

  bool has(std::string_view function) const { return find(function) != nullptr; }

  template <class Result = int, class... Arguments>
  Result result_of(std::string_view function, Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(get(function))(arguments...);
  }
  template <class... Arguments>
  void call(std::string_view function, Arguments... arguments) const {
    check(function, result_of(function, arguments...));
  }
  /// Throws unless `status` is 0.
  void check(std::string_view function, int status) const;
  /// Keeps a status that was dealt with from those who ask the runtime for its last error.
  void forget_error() const;

 private:
  std::string symbol_for(std::string_view function) const;
  void* find(std::string_view function) const;
  void* get(std::string_view function) const;

  const LibraryNames& names_;
  const SharedObject object_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, void*, std::less<>> found_;
};

}  // namespace plait::comm
