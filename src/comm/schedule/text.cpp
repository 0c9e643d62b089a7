#include "comm/schedule/text.h"

#include <algorithm>
#include <fstream>
#include <set>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "comm/schedule/pipeline.h"
#include "comm/schedule/rounds.h"
#include "comm/schedule/shape.h"

namespace plait::comm {
namespace schedules {
namespace {

constexpr int kFileVersion = 1;
constexpr size_t kLongestScheduleFile = size_t{16} << 20;
constexpr size_t kLongestName = 40;
constexpr size_t kMostChunkMoves = size_t{1} << 23;  // Bounds the verifier's time and memory.
constexpr size_t kMostLoad = 1024;

bool is_in_word(char each) {
  return (each >= '0' && each <= '9') || (each >= 'a' && each <= 'z') ||
         (each >= 'A' && each <= 'Z') || each == '_';
}

/// From UTF-8 or UTF-16 with any line ends. Only comments can hold more than ASCII.
std::string as_ascii(std::string_view bytes) {
  const bool is_big = bytes.starts_with("\xFE\xFF");
  const size_t unit = is_big || bytes.starts_with("\xFF\xFE") ? 2 : 1;
  bytes.remove_prefix(unit == 2 ? 2 : bytes.starts_with("\xEF\xBB\xBF") ? 3 : 0);
  std::string text;
  for (unsigned previous = 0; bytes.size() >= unit; bytes.remove_prefix(unit)) {
    unsigned code = 0;
    for (size_t i = 0; i < unit; ++i) {
      code = code << 8U | static_cast<unsigned char>(bytes[is_big ? i : unit - 1 - i]);
    }
    if (code == '\r' || code == '\n') {
      text.append(code == '\n' && previous == '\r' ? 0 : 1, '\n');
    } else {
      text += code == '\t' ? ' ' : code >= ' ' && code <= '~' ? static_cast<char>(code) : '?';
    }
    previous = code;
  }
  return text;
}

/// The words and signs of one line, taken from the left.
class Tokens {
 public:
  explicit Tokens(std::string_view line) : rest_(line.substr(0, line.find('#'))) { advance(); }

  bool is_done() const { return next_.empty(); }

  bool take(std::string_view token) {
    const bool is_next = next_ == token;
    if (is_next) {
      advance();
    }
    return is_next;
  }

  void expect(std::string_view token) {
    if (!take(token)) {
      refuse(concat('"', token, '"'));
    }
  }

  std::string_view word(std::string_view meaning) {
    const std::string_view word = next_;
    if (word.empty() || !is_in_word(word[0]) || word.size() > kLongestName) {
      refuse(meaning);
    }
    advance();
    return word;
  }

  int number() {
    const auto number = parse_number<int>(next_);
    if (!number) {
      refuse("a number from 0 to 65536");
    }
    advance();
    return *number;
  }

  [[noreturn]] void refuse(std::string_view expected) const {
    fail<UsageError>("schedule", "Expected ", expected, ", but ",
                     is_done() ? "the line ends" : concat("found \"", next_.substr(0, 60), '"'),
                     '.');
  }

 private:
  void advance() {
    rest_.remove_prefix(std::min(rest_.size(), rest_.find_first_not_of(' ')));
    const size_t letters = std::ranges::find_if_not(rest_, is_in_word) - rest_.begin();
    next_ = rest_.substr(0, rest_.starts_with("<-") ? 2 : std::max<size_t>(1, letters));
    rest_.remove_prefix(next_.size());
  }

  std::string_view rest_;
  std::string_view next_;
};

Operand operand_in(Tokens& tokens) {
  if (tokens.take("rank")) {
    return {.place = Place::kPeer, .peer = tokens.number()};
  }
  for (const Place place : {Place::kInput, Place::kOutput, Place::kScratch}) {
    if (tokens.take(name_of_place(place))) {
      tokens.expect("[");
      Operand operand = {.place = place, .chunks = {tokens.number()}};
      while (!tokens.take("]")) {
        operand.chunks.push_back(tokens.number());
      }
      return operand;
    }
  }
  tokens.refuse("rank, input, output or scratch");
}

std::vector<Operand> operands_in(Tokens& tokens) {
  std::vector<Operand> operands;
  for (bool goes_on = !tokens.take("nothing"); goes_on;) {
    operands.push_back(operand_in(tokens));
    goes_on = tokens.take(",") || tokens.take("+");
  }
  return operands;
}

Step step_in(Tokens& tokens) {
  Step step = {.round = tokens.number()};
  require(step.round < kLimit, "schedule", "Use a round below ", kLimit, '.');
  tokens.expect(":");
  step.to = operands_in(tokens);
  tokens.expect("<-");
  step.from = operands_in(tokens);
  if (tokens.take("(")) {
    tokens.expect("empty");
    tokens.expect(")");
    step.width = 0;
  }
  return step;
}

Schedule title_in(Tokens& tokens) {
  Schedule schedule = {.name = std::string(tokens.word("rank, round or a schedule's name"))};
  schedule.collective = scheduled_collective(tokens.word("a collective"));
  const auto field = [&](std::string_view before, std::string_view name) {
    tokens.expect(before);
    tokens.expect(name);
    return tokens.number();
  };
  const int ranks = field(":", "ranks");
  schedule.root = has_root(schedule.collective) ? field(",", "root") : 0;
  schedule.chunks = cuts_buffer(schedule.collective) ? field(",", "chunks") : 1;
  check_custom_title(schedule, ranks);
  schedule.steps.resize(ranks);
  return schedule;
}

/// A step is as wide as its buffers or, if it only passes a message on, as that. Returns the number
/// of chunks that all steps read and write.
size_t infer_widths(Schedule& schedule) {
  Mail<int> widths;
  size_t moves = 0;
  for (const auto& [round, positions] : rounds_of(schedule)) {
    for (const Position at : positions) {
      Step& step = schedule.steps[at.rank][at.index];
      int width = 1;
      for_each_peer(step.from, [&](int peer) {
        const auto sent = widths.find(message_key(step.round - 1, peer, at.rank));
        width = sent == widths.end() ? width : std::max(1, sent->second);
      });
      for (const auto* operands : {&step.to, &step.from}) {
        for (const Operand& operand : *operands) {
          width = operand.chunks.empty() ? width : static_cast<int>(operand.chunks.size());
        }
      }
      step.width = step.width == 0 ? 0 : width;
      for_each_peer(step.to,
                    [&](int peer) { widths[message_key(step.round, at.rank, peer)] = step.width; });
      moves += width * (step.from.size() + step.to.size());
    }
  }
  return moves;
}

class FileReader {
 public:
  explicit FileReader(const std::string& file) : file_(file) {}

  std::vector<Verified> read(std::string_view text) {
    for (int line = 1; !text.empty(); ++line) {
      const size_t end = std::min(text.size(), text.find('\n'));
      at(line, [&] { read_line(Tokens(text.substr(0, end)), line); });
      text.remove_prefix(std::min(text.size(), end + 1));
    }
    require(!drafts_.empty(), "schedule", file_,
            " holds no schedule. `plait schedule ring` prints one to start from.");
    std::vector<Verified> schedules;
    for (Draft& draft : drafts_) {
      at(draft.line, [&] {
        count(infer_widths(draft.schedule));
        schedules.push_back(playable(std::move(draft.schedule)));
      });
    }
    return schedules;
  }

 private:
  struct Draft {
    int line;
    Schedule schedule;
  };

  void at(int line, const auto& action) const {
    try {
      action();
    } catch (const UsageError& error) {
      fail<UsageError>("schedule", file_, ", line ", line, ": ", error.message());
    }
  }

  void count(size_t moves) {
    moves_ += moves;
    require(moves_ <= kMostChunkMoves, "schedule", "The schedules move more than ", kMostChunkMoves,
            " chunks. Use fewer.");
  }

  void read_line(Tokens tokens, int line) {
    if (tokens.is_done()) {
      return;
    }
    if (tokens.take("plait")) {
      tokens.expect("schedule");
      const int version = tokens.number();
      require(version == kFileVersion, "schedule", "The format is version ", version,
              ", but this Plait reads ", kFileVersion, ". Upgrade Plait.");
      has_version_ = true;
    } else if (!has_version_) {
      tokens.refuse(concat("\"plait schedule ", kFileVersion, '"'));
    } else if (!drafts_.empty() && tokens.take("rank")) {
      rank_ = tokens.number();
      const int ranks = drafts_.back().schedule.ranks();
      require(rank_ < ranks, "schedule", "There is no rank ", rank_, " among ", ranks, '.');
    } else if (tokens.take("round")) {
      require(rank_ >= 0, "schedule", "This step is of no rank. Put \"rank 0\" above it.");
      drafts_.back().schedule.steps[rank_].push_back(step_in(tokens));
    } else {
      const Schedule& added = drafts_.emplace_back(Draft{line, title_in(tokens)}).schedule;
      require(served_.emplace(added.collective, added.ranks(), added.root).second, "schedule",
              "This is a second ", name_of(added.collective), " for ", added.ranks(),
              " ranks. Keep one.");
      count(added.ranks() * size_t{8});
      rank_ = -1;
    }
    if (!tokens.is_done()) {
      tokens.refuse("the end of the line");
    }
  }

  const std::string& file_;
  bool has_version_ = false;
  std::vector<Draft> drafts_;
  std::set<std::tuple<Collective, int, int>> served_;
  int rank_ = -1;
  size_t moves_ = 0;
};

}  // namespace
}  // namespace schedules

std::string text_of(const std::vector<Verified>& schedules) {
  std::string text = concat("plait schedule ", schedules::kFileVersion, '\n');
  for (const Verified& schedule : schedules) {
    text += concat('\n', *schedule);
  }
  return text;
}

std::vector<Verified> parse_schedules(std::string_view text, const std::string& file) {
  require(text.size() <= schedules::kLongestScheduleFile, "schedule", file, " has more than ",
          schedules::kLongestScheduleFile >> 20, " MiB. Use fewer ranks or rounds.");
  return schedules::FileReader(file).read(schedules::as_ascii(text));
}

std::vector<Verified> read_schedules(const std::filesystem::path& path) {
  std::error_code error;
  const uintmax_t bytes = std::filesystem::file_size(path, error);  // So never a pipe, which waits.
  require(!error, "schedule", path.string(), " is not a readable file: ", error.message(),
          ". Every host needs it at that path.");
  std::string text(std::min<uintmax_t>(bytes, schedules::kLongestScheduleFile + 1), '\0');
  std::ifstream file(path, std::ios::binary);
  file.read(text.data(), std::ssize(text));
  require(file.good(), "schedule", path.string(), " cannot be read: ", system_error_text(), '.');
  return parse_schedules(text, path.string());
}

Collective scheduled_collective(std::string_view name) {
  std::string names;
  for (int index = 0; index < static_cast<int>(Collective::kAllToAllV); ++index) {
    const auto collective = static_cast<Collective>(index);
    if (name_of(collective) == name) {
      return collective;
    }
    names += concat(index == 0 ? "" : ", ", name_of(collective));
  }
  fail<UsageError>("schedule", '"', name, "\" is not a collective with schedules. Use one of ",
                   names, '.');
}

void check_custom_title(const Schedule& schedule, int ranks) {
  const std::string& name = schedule.name;
  require(!name.empty() && name.size() <= schedules::kLongestName &&
              std::ranges::all_of(name, schedules::is_in_word) && name != "plait" &&
              name != "rank" && name != "round",
          "schedule", "A schedule's name has up to ", schedules::kLongestName,
          " letters, digits and underscores, and is not plait, rank or round.");
  require(ranks >= 1 && ranks <= kMostScheduleRanks, "schedule", "There are ", ranks,
          " ranks. Use 1 to ", kMostScheduleRanks, '.');
  require(schedule.root >= 0 && schedule.root < ranks, "schedule", "The root is ", schedule.root,
          ". Use a rank from 0 to ", ranks - 1, '.');
  require(schedule.chunks >= 1 && schedule.chunks <= kMostScheduleRanks, "schedule", "There are ",
          schedule.chunks, " chunks. Use 1 to ", kMostScheduleRanks, '.');
}

Verified playable(Schedule schedule) {
  Verified verified(std::move(schedule));
  const size_t load = Pipeline::of(verified, {std::vector<int>(verified->ranks())}).load;
  require(load <= schedules::kMostLoad, "schedule", "In ", verified->name, " a rank sends ", load,
          " chunks at once. Send at most ", schedules::kMostLoad, " in four rounds.");
  return verified;
}

}  // namespace plait::comm
