#include "comm/topology/apart.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <iomanip>
#include <memory>
#include <optional>
#include <sstream>

#include "base/error.h"
#include "comm/net/descriptor.h"

namespace plait::comm::hardware {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMostAnswerBytes = size_t{1} << 20;

[[noreturn]] void be_child(const std::string& subject, const std::function<Findings()>& check,
                           char* answer) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core = {};
  setrlimit(RLIMIT_CORE, &no_core);
  const int nowhere = open("/dev/null", O_WRONLY);
  dup2(nowhere, STDOUT_FILENO);
  dup2(nowhere, STDERR_FILENO);
  Findings findings;
  try {
    findings = check();
  } catch (const std::exception& error) {
    findings = {{subject, error.what(), true}};
  }
  std::string text = "\n";  // An answer, also if there are no findings.
  for (const Finding& each : findings) {
    text += concat(std::quoted(each.subject), std::quoted(each.text), each.is_problem, '\n');
  }
  text.copy(answer, kMostAnswerBytes - 1);
  _exit(0);
}

// Nothing if it is still running by then.
std::optional<int> status_within(pid_t child, Duration patience) {
  int status = 0;
  for (const auto start = Clock::now(); waitpid(child, &status, WNOHANG) == 0;) {
    if (Clock::now() - start > patience) {
      return std::nullopt;
    }
    pause_polling(start);
  }
  return status;
}

}  // namespace

Findings check_apart(const std::string& subject, Duration patience,
                     const std::function<Findings()>& check) {
  void* const shared =
      mmap(nullptr, kMostAnswerBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) {
    fail_system_call("map memory");
  }
  const std::unique_ptr<char, void (*)(char*)> answer(
      static_cast<char*>(shared), [](char* memory) { munmap(memory, kMostAnswerBytes); });
  const pid_t child = fork();
  if (child < 0) {
    fail_system_call("fork");
  }
  if (child == 0) {
    be_child(subject, check, answer.get());
  }
  const auto status = status_within(child, patience);
  if (!status) {
    kill(child, SIGKILL);
    status_within(child, 1s);  // One that is stuck in a driver does not die.
  }
  if (!status || *answer == '\0') {
    const std::string fate = !status ? concat("hung for ", in_seconds(patience))
                             : WIFSIGNALED(*status)
                                 ? concat("crashed (", strsignal(WTERMSIG(*status)), ')')
                                 : concat("exited with status ", WEXITSTATUS(*status));
    return {{subject, fate + " when it was tried. Check its library and driver.", true}};
  }
  Findings findings;
  std::istringstream lines(answer.get());
  for (Finding each;
       lines >> std::quoted(each.subject) >> std::quoted(each.text) >> each.is_problem;) {
    findings.push_back(each);
  }
  return findings;
}

}  // namespace plait::comm::hardware
