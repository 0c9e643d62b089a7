#include "base/mappings.h"

#include <fnmatch.h>

#include <cstdint>
#include <fstream>
#include <sstream>
#include <string>

namespace plait {

bool is_mapped_as(const void* memory, size_t bytes, const char* pattern) {
  auto next = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t end = next + bytes;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; next < end && std::getline(maps, line);) {
    uintptr_t low = 0;
    uintptr_t high = 0;
    char dash = 0;
    std::string access;
    std::istringstream(line) >> std::hex >> low >> dash >> high >> access;
    if (low <= next && next < high && fnmatch(pattern, access.c_str(), 0) == 0) {
      next = high;
    }
  }
  return next >= end;
}

}  // namespace plait
