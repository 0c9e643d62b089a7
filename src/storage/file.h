// Changes to files and folders that outlast a crash.
#pragma once

#include <filesystem>
#include <string>

#include "base/error.h"
#include "base/file.h"

namespace plait::storage {

using Path = std::filesystem::path;

template <class... Parts>
[[noreturn]] void damaged(const std::string& path, const Parts&... parts) {
  fail<DamagedFile>("file", path, " is damaged: ", parts..., '.');
}

// These return once the change is on the disk.

void make_folder(const Path& folder);
void rename_durably(const Path& from, const Path& to);
/// Readers see the old contents or the new. For one writer at a time.
void replace_file(const Path& path, const std::string& contents);

}  // namespace plait::storage
