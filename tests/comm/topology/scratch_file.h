#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <string>

#include "comm/job.h"

namespace plait::comm {

/// Points a variable at a file without a name that holds `text`, also in forked children.
class ScratchFile {
 public:
  ScratchFile(const char* variable, const std::string& text) : setting_(variable, path()) {
    EXPECT_EQ(write(descriptor_, text.data(), text.size()), std::ssize(text));
  }
  ~ScratchFile() { close(descriptor_); }
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;

  std::string path() const { return concat("/proc/self/fd/", descriptor_); }

 private:
  int descriptor_ = memfd_create("scratch", MFD_CLOEXEC);
  Setting setting_;
};

}  // namespace plait::comm
