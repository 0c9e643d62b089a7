#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace plait {

/// An open file whose failures name it.
class File {
 public:
  enum class Mode : uint8_t { kRead, kCreate, kLock };

  /// A file to read that is missing is a DamagedFile.
  File(std::string path, Mode mode);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  const std::string& path() const { return path_; }
  int64_t size() const;
  void read(int64_t offset, void* target, int64_t bytes) const;
  void write(int64_t offset, const void* source, int64_t bytes) const;
  /// Has the disk begin with what was written so far, so that `sync` has less to wait for.
  void start_sync() const;
  /// Returns once what was written is on the disk.
  void sync() const;
  /// False if another process keeps it locked. True too on a file system that has no locks.
  bool lock(std::chrono::milliseconds patience) const;

 private:
  std::string path_;
  int descriptor_;
};

void rename_file(const std::string& from, const std::string& to);

/// The next contents of a file, written beside it. Readers see the old contents or the new. One
/// that is not published is removed.
class Draft {
 public:
  /// Under a name that no other writer has.
  explicit Draft(const std::string& target);
  /// For an only writer, who then overwrites the draft that a crash left.
  Draft(const std::string& target, std::string_view suffix);
  ~Draft();
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  void write(std::string_view contents) const {
    file_.write(0, contents.data(), std::ssize(contents));
  }
  void sync() const { file_.sync(); }
  void publish() const { rename_file(file_.path(), target_); }

 private:
  std::string target_;
  File file_;
};

}  // namespace plait
