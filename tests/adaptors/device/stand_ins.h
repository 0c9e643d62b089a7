#pragma once

#include <map>
#include <string>

#include "base/error.h"

namespace plait::comm {

/// The value of PLAIT_DEVICE_RUNTIME that makes a vendor's adaptor use its stand-in, which has
/// eight devices. "" for other adaptors.
inline std::string stand_in_runtime(const std::string& adaptor) {
  static const std::map<std::string, std::string> files = {
      {"cuda", "cudart"}, {"hip", "amdhip64"}, {"musa", "musart"}, {"maca", "mcruntime"},
      {"tops", "topsrt"}, {"tx", "hpgr"},      {"cnrt", "cnrt"},   {"ascend", "ascendcl"}};
  const auto file = files.find(adaptor);
  return file == files.end()
             ? ""
             : concat(PLAIT_BUILD_DIR "/stand-ins/", adaptor, "/lib", file->second, ".so");
}

}  // namespace plait::comm
