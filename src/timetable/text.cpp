// The text form: a line with the version, then one for each rank, such as "rank 0: 0F0 0B0".
#include "base/text.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <sstream>
#include <utility>

#include "base/error.h"
#include "timetable/order.h"

namespace plait {
namespace {

constexpr std::string_view kHeading = "plait timetable 1";
constexpr std::array<std::string_view, 15> kLetters = {
    "F",  "B",  "I",      "W",      "RF",      "RB",       "SF",  "SB",
    "DF", "DB", "GATHER", "REDUCE", "OFFLOAD", "PREFETCH", "PAIR"};
constexpr size_t kLongestShown = 40;

std::optional<int> number_in(std::string_view text) {
  const auto number = parse_number<int>(text);
  return number >= 0 ? number : std::nullopt;
}

std::optional<Action> computation_in(std::string_view word) {
  constexpr std::string_view kComputations = "fbiw";
  const size_t letter = word.find_first_of(kComputations);
  if (letter == std::string_view::npos) {
    return std::nullopt;
  }
  const auto stage = word.substr(0, letter) == "e" ? std::optional(Action::kEncoder)
                                                   : number_in(word.substr(0, letter));
  const auto micro_batch = number_in(word.substr(letter + 1));
  if (!stage || !micro_batch) {
    return std::nullopt;
  }
  return Action{static_cast<Action::Kind>(kComputations.find(word[letter])), *stage, *micro_batch};
}

/// In lower case, and without a comment or punctuation.
std::vector<std::string> words_in(std::string line) {
  line.resize(std::min(line.size(), line.find('#')));
  for (char& each : line) {
    const bool separates = each == ',' || each == ':';
    each = separates ? ' ' : static_cast<char>(std::tolower(static_cast<unsigned char>(each)));
  }
  std::istringstream stream(line);
  std::vector<std::string> words;
  for (std::string word; stream >> word;) {
    words.push_back(word);
  }
  return words;
}

std::string shown(std::string word) {
  word.resize(std::min(word.size(), kLongestShown));
  std::ranges::replace_if(word, [](char each) { return each < ' ' || each > '~'; }, '?');
  return word;
}

}  // namespace

std::string Action::text() const {
  const bool is_of_step = kind == Kind::kGather || kind == Kind::kReduce;
  return (stage == kEncoder ? "E" : std::to_string(stage)) +
         std::string(kLetters.at(static_cast<size_t>(kind))) +
         (is_of_step ? "" : std::to_string(micro_batch));
}

std::string Timetable::text() const {
  std::string text(kHeading);
  for (int rank = 0; rank < ranks(); ++rank) {
    text += concat("\nrank ", rank, ':');
    for (const Action& action : rows_[rank]) {
      text += ' ' + action.text();
    }
  }
  return text + '\n';
}

Timetable Timetable::parse(std::string_view text, std::string_view source) {
  std::istringstream lines{std::string(text)};
  std::vector<Row> rows;
  bool has_heading = false;
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    const auto refuse = [&, place = ++number](const auto&... problem) {
      fail<UsageError>("timetable", source, ", line ", place, ": ", problem...);
    };
    std::vector<std::string> words = words_in(line);
    if (words.empty()) {
      continue;
    }
    if (!std::exchange(has_heading, true)) {
      if (words != words_in(std::string(kHeading))) {
        refuse("this version reads files that start with \"", kHeading, "\".");
      }
      continue;
    }
    if (words[0] == "rank" && words.size() > 1 && words[1] == std::to_string(rows.size())) {
      rows.emplace_back();
      words.erase(words.begin(), words.begin() + 2);
    } else if (words[0] == "rank" || rows.empty()) {
      refuse("start the line with \"rank ", rows.size(), ":\".");
    }
    for (const std::string& word : words) {
      if (const auto action = computation_in(word)) {
        rows.back().push_back(*action);
      } else {
        refuse(shown(word), " is no action. Write a stage, one of F, B, I and W, and a ",
               "micro-batch, such as 0F3.");
      }
    }
  }
  require(has_heading, "timetable", source, " is empty. Start it with \"", kHeading, "\".");
  try {
    return Timetable(std::move(rows));
  } catch (const UsageError& error) {
    fail<UsageError>("timetable", source, ": ", error.message());
  }
}

}  // namespace plait
