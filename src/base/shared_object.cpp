#include "base/shared_object.h"

#include <dlfcn.h>

#include "base/error.h"

namespace plait {

SharedObject::SharedObject(const std::vector<std::string>& files, const std::string& remedy) {
  std::string reasons;
  for (const std::string& file : files) {
    handle_ = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) {
      file_ = file;
      return;
    }
    reasons += concat(reasons.empty() ? "" : "; ", dlerror());
  }
  fail<UsageError>("load", "Cannot load ", files.at(0), " (", reasons, "). ", remedy);
}

void* SharedObject::find(const std::string& symbol) const { return dlsym(handle_, symbol.c_str()); }

void* SharedObject::get(const std::string& symbol) const {
  void* const found = find(symbol);
  require(found != nullptr, "load", file_, " has no ", symbol,
          ". Check that it is the right library, and recent enough.");
  return found;
}

}  // namespace plait
