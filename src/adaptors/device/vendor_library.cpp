#include "adaptors/device/vendor_library.h"

#include <dlfcn.h>
#include <glob.h>
#include <link.h>

#include <vector>

#include "base/error.h"
#include "base/settings.h"

namespace plait::comm {
namespace {

using Files = std::vector<std::string>;

/// With its slash.
std::string_view folder_of(std::string_view path) { return path.substr(0, path.rfind('/') + 1); }

void add_files(Files& files, const LibraryNames& names, std::string_view folder) {
  for (const std::string_view ending : names.endings) {
    if (!ending.empty()) {
      files.push_back(concat(folder, names.stem, ending));
    }
  }
}

// Wheels rename what they bring, as in "libcudart-9335f6a2.so.12".
Files usual_files(const LibraryNames& names) {
  Files files;
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* loaded) {
        static_cast<Files*>(loaded)->emplace_back(object->dlpi_name);
        return 0;
      },
      &files);
  std::erase_if(files, [&](std::string_view path) {
    const std::string_view file = path.substr(folder_of(path).size());
    return file.substr(0, file.find_first_of(".-")) != names.stem ||
           file.find("-builtins") != std::string_view::npos;
  });
  add_files(files, names, "");
  return files;
}

SharedObject load_runtime(const LibraryNames& names, std::string_view product) {
  if (const auto file = text_setting("PLAIT_DEVICE_RUNTIME")) {
    return {{*file},
            concat("Set PLAIT_DEVICE_RUNTIME to the path of ", names.stem, ".so, or unset it.")};
  }
  return {usual_files(names),
          concat("Install ", product, ", or set PLAIT_DEVICE_RUNTIME to the path of that file.")};
}

SharedObject load_beside(const LibraryNames& names, const void* runtime_function) {
  Dl_info runtime = {};
  dladdr(runtime_function, &runtime);
  Files files;
  add_files(files, names, folder_of(runtime.dli_fname));
  for (std::string& file : usual_files(names)) {
    files.push_back(std::move(file));
  }
  SharedObject library(files, "Put it there, or on LD_LIBRARY_PATH.");
  // NVRTC asks the loader for its second half, which does not look in a wheel's folder.
  glob_t halves = {};
  const std::string pattern = concat(folder_of(library.file()), names.stem, "-builtins.so.*");
  if (glob(pattern.c_str(), 0, nullptr, &halves) == 0) {
    dlopen(halves.gl_pathv[0], RTLD_NOW | RTLD_LOCAL);
  }
  globfree(&halves);
  return library;
}

}  // namespace

VendorLibrary::VendorLibrary(const LibraryNames& names, std::string_view product)
    : names_(names), object_(load_runtime(names, product)) {}

VendorLibrary::VendorLibrary(const LibraryNames& names, const VendorLibrary& runtime,
                             std::string_view witness)
    : names_(names),
      object_(names.stem.empty() || runtime.object_.find(symbol_for(witness)) != nullptr
                  ? runtime.object_
                  : load_beside(names, runtime.get("GetDeviceCount"))) {}

void VendorLibrary::check(std::string_view function, int status) const {
  if (status != 0) {
    const char* const words =
        has("GetErrorString") ? result_of<const char*>("GetErrorString", status) : nullptr;
    forget_error();
    fail("device", symbol_for(function), " failed with error ", status,
         words != nullptr ? concat(" (", words, ")") : "", '.');
  }
}

void VendorLibrary::forget_error() const {
  if (has("GetLastError")) {
    result_of("GetLastError");
  }
}

std::string VendorLibrary::symbol_for(std::string_view function) const {
  for (const auto& [cuda, own] : names_.renamed) {
    if (cuda == function) {
      return own.empty() ? "" : concat(names_.prefix, own);
    }
  }
  return concat(names_.prefix, function);
}

void* VendorLibrary::find(std::string_view function) const {
  const std::scoped_lock lock(mutex_);
  auto known = found_.find(function);
  if (known == found_.end()) {
    const std::string symbol = symbol_for(function);
    known = found_.emplace(function, symbol.empty() ? nullptr : object_.find(symbol)).first;
  }
  return known->second;
}

void* VendorLibrary::get(std::string_view function) const {
  void* const address = find(function);
  return address != nullptr ? address : object_.get(symbol_for(function));
}

}  // namespace plait::comm
