// Reads JSON files that people write. Each error names the file, the value, its place and a remedy.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"

namespace plait {

struct JsonFile {
  /// Throws a UsageError that goes on after "The file NAME".
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... flaw) const {
    fail<UsageError>(operation, "The file ", name, flaw..., way_out);
  }

  /// The file's text, but no more than `most` bytes and one. A pipe is refused, not waited for.
  std::string contents(size_t most, std::string_view remedy) const;
  /// Skips comments. Refuses a key that stands twice, deep nesting and long lists.
  nlohmann::json parse(std::string_view text) const;
  /// Takes all that is JSON, and nothing else. Of two equal keys the last counts.
  nlohmann::json parse_plainly(std::string_view text) const;

  std::string_view operation;
  std::string name;
  std::string_view way_out = {};  ///< Ends every refusal.
};

/// On one line, in ASCII.
std::string json_text(const nlohmann::json& value);

/// A value, and where in the file it is. A key whose value is null counts as left out.
struct JsonValue {
  template <class... Parts>
  void expect(bool holds, const Parts&... remedy) const {
    if (!holds) {
      file.refuse(" has ", excerpt(), " at ", path.empty() ? "its top" : path, ". ", remedy...);
    }
  }

  /// That it is an object with no other keys.
  void expect_keys(const std::vector<std::string>& known) const;
  /// That it is an object of this "version".
  void expect_version(int version) const;

  bool has(const char* key) const { return json.contains(key) && !json[key].is_null(); }
  JsonValue operator[](const char* key) const;
  std::vector<JsonValue> items_if_any(const char* key) const;
  std::vector<JsonValue> items() const;
  /// Of an object whose keys are data.
  std::vector<std::pair<std::string, JsonValue>> members() const;

  int whole_number(int least = 0, int most = 1 << 20) const;
  double number(double least, double most) const;
  /// Without the spaces around it.
  std::string text() const;
  /// Text without spaces or commas.
  std::string word() const;
  std::string excerpt() const;

  const nlohmann::json& json;
  const JsonFile& file;
  std::string path = {};
};

}  // namespace plait
