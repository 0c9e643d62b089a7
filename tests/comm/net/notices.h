#pragma once

#include <thread>

#include "comm/job.h"

namespace plait::comm {

/// What ranks write to stderr. The process that makes this shows it if the test has failed, so that
/// a sanitizer's report is not lost.
class Notices {
 public:
  Notices() = default;
  ~Notices() { std::cerr << (testing::Test::HasFailure() ? text() : ""); }
  Notices(const Notices&) = delete;
  Notices& operator=(const Notices&) = delete;

  void capture() const { dup2(fileno(file_.get()), STDERR_FILENO); }
  bool have(const std::string& words) const { return text().find(words) != std::string::npos; }

  /// Until each of `peers` has its `words` among its own notices.
  void repeat_until_all_have(Communicator& peers, const std::string& words,
                             const std::function<void()>& action) const {
    const auto start = Clock::now();
    for (int32_t all = 0; all == 0; std::this_thread::sleep_for(Duration(20))) {
      ASSERT_LT(Clock::now() - start, kPatience) << words;
      action();
      all = have(words) ? 1 : 0;
      peers.run(Task::all_reduce(&all, &all, 1, DataType::kInt32, Reduction::kMin));
    }
  }

 private:
  std::string text() const {
    std::string text(1 << 16, '\0');
    text.resize(std::max<ssize_t>(0, pread(fileno(file_.get()), text.data(), text.size(), 0)));
    return text;
  }

  std::unique_ptr<FILE, int (*)(FILE*)> file_{tmpfile(), fclose};
};

}  // namespace plait::comm
