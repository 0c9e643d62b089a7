#include "storage/file.h"

namespace plait::storage {
namespace {

void sync_folder_of(const Path& path) {
  File(std::filesystem::absolute(path).parent_path(), File::Mode::kRead).sync();
}

}  // namespace

void make_folder(const Path& folder) {
  std::error_code error;
  const Path path = std::filesystem::absolute(folder);
  if (std::filesystem::is_directory(path, error)) {
    return;
  }
  make_folder(path.parent_path());
  std::filesystem::create_directory(path, error);
  require(!error, "file", "Cannot create the folder ", path.string(), ": ", error.message(), '.');
  sync_folder_of(path);
}

void rename_durably(const Path& from, const Path& to) {
  rename_file(from, to);
  sync_folder_of(to);
}

void replace_file(const Path& path, const std::string& contents) {
  const Draft draft(path, ".partial");
  draft.write(contents);
  draft.sync();
  sync_folder_of(path);  // The files that it speaks of must be there first.
  draft.publish();
  sync_folder_of(path);
}

}  // namespace plait::storage
