#include "base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <thread>
#include <utility>

#include "base/error.h"

namespace plait {
namespace {

/// Repeats transfer(done), a pread or pwrite, until `bytes` have moved. False on an error or EOF.
template <class Transfer>
bool transfer_all(int64_t bytes, Transfer transfer) {
  for (int64_t done = 0; done < bytes;) {
    errno = ENODATA;
    const ssize_t moved = transfer(done);
    if (moved > 0) {
      done += moved;
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

/// Without O_NONBLOCK, a pipe in a file's place would hold the reader for ever.
int flags_for(File::Mode mode) {
  const int writing = O_WRONLY | O_CREAT | (mode == File::Mode::kCreate ? O_TRUNC : 0);
  return O_CLOEXEC | (mode == File::Mode::kRead ? O_RDONLY | O_NONBLOCK : writing);
}

/// Writers on other hosts may share a folder, so a process's id is not enough.
std::string unique_suffix() {
  std::random_device random;
  return concat('.', getpid(), '.', std::hex, random(), random());
}

}  // namespace

File::File(std::string path, Mode mode)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags_for(mode), 0666)) {
  if (descriptor_ < 0 && errno == ENOENT && mode == Mode::kRead) {
    fail<DamagedFile>("file", path_, " is missing.");
  }
  if (descriptor_ < 0) {
    fail<UsageError>("file", "Cannot open ", path_, ": ", system_error_text(), '.');
  }
}

File::~File() { close(descriptor_); }

int64_t File::size() const {
  struct stat facts = {};
  return fstat(descriptor_, &facts) == 0 && S_ISREG(facts.st_mode) ? facts.st_size : 0;
}

void File::read(int64_t offset, void* target, int64_t bytes) const {
  if (!transfer_all(bytes, [&](int64_t done) {
        return pread(descriptor_, static_cast<char*>(target) + done, bytes - done, offset + done);
      })) {
    fail<DamagedFile>("file", "Cannot read ", path_, ": ", system_error_text(), '.');
  }
}

void File::write(int64_t offset, const void* source, int64_t bytes) const {
  if (!transfer_all(bytes, [&](int64_t done) {
        return pwrite(descriptor_, static_cast<const char*>(source) + done, bytes - done,
                      offset + done);
      })) {
    fail("file", "Cannot write ", path_, ": ", system_error_text(), '.');
  }
}

void File::start_sync() const { sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE); }

void File::sync() const {
  if (fsync(descriptor_) != 0 && errno != EINVAL) {
    fail("file", "Cannot write ", path_, ": ", system_error_text(), '.');
  }
}

bool File::lock(std::chrono::milliseconds patience) const {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    if (std::chrono::steady_clock::now() > deadline) {
      return false;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return true;
}

void rename_file(const std::string& from, const std::string& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) {
    fail("file", "Cannot rename ", from, " to ", to, ": ", system_error_text(), '.');
  }
}

Draft::Draft(const std::string& target) : Draft(target, unique_suffix()) {}

Draft::Draft(const std::string& target, std::string_view suffix)
    : target_(target), file_(concat(target, suffix), File::Mode::kCreate) {}

Draft::~Draft() { unlink(file_.path().c_str()); }

}  // namespace plait
