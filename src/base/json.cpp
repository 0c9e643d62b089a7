#include "base/json.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <set>

#include "base/text.h"

namespace plait {
namespace {

using Json = nlohmann::json;

constexpr size_t kMostLevels = 8;
constexpr size_t kMostItems = 1024;
constexpr size_t kLongestWord = 255;
constexpr size_t kLongestExcerpt = 60;

Json parse_json(const JsonFile& file, std::string_view text, const Json::parser_callback_t& watch,
                bool skips_comments) {
  try {
    return Json::parse(text.begin(), text.end(), watch, true, skips_comments);
  } catch (const Json::parse_error& flaw) {
    const std::string_view before = text.substr(0, flaw.byte - 1);
    file.refuse(" is not JSON at line ", std::ranges::count(before, '\n') + 1, ", column ",
                before.size() - before.rfind('\n'),
                ". Check the commas and quotes there, and save it as UTF-8.");
  } catch (const Json::out_of_range&) {
    file.refuse(" holds a number that is too large. Correct it.");
  }
}

/// Without what lies deeper, since printing takes a stack frame for each level.
Json top_of(const Json& value, size_t levels) {
  if (!value.is_structured()) {
    return value;
  }
  Json top(value.type());
  for (auto item = value.begin(); levels > 0 && item != value.end(); ++item) {
    (value.is_array() ? top.emplace_back() : top[item.key()]) = top_of(*item, levels - 1);
  }
  return top;
}

}  // namespace

std::string JsonFile::contents(size_t most, std::string_view remedy) const {
  std::error_code error;
  const uintmax_t bytes = std::filesystem::file_size(name, error);
  std::string text(error ? 0 : std::min<uintmax_t>(bytes, most + 1), '\0');
  if (error || !std::ifstream(name, std::ios::binary).read(text.data(), std::ssize(text))) {
    refuse(" cannot be read: ", error ? error.message() : system_error_text(), ". ", remedy);
  }
  return text;
}

// The parser would keep the last of two equal keys, and take any depth.
Json JsonFile::parse(std::string_view text) const {
  struct Level {
    std::set<std::string> keys;
    size_t items = 0;
  };
  std::vector<Level> levels;
  const auto watch = [&](int, Json::parse_event_t event, const Json& value) {
    using Event = Json::parse_event_t;
    if (event == Event::key) {
      if (!levels.back().keys.insert(value.get<std::string>()).second) {
        refuse(" has the key ", JsonValue{value, *this}.excerpt(),
               " twice in one object. Keep one.");
      }
    } else if (event == Event::object_end || event == Event::array_end) {
      levels.pop_back();
    } else if (!levels.empty() && ++levels.back().items > kMostItems) {
      refuse(" has a list of more than ", kMostItems, " items. Shorten it.");
    } else if (event != Event::value) {
      levels.emplace_back();
    }
    if (levels.size() > kMostLevels) {
      refuse(" nests more than ", kMostLevels, " levels deep. Check its brackets.");
    }
    return true;
  };
  return parse_json(*this, text, watch, /*skips_comments=*/true);
}

Json JsonFile::parse_plainly(std::string_view text) const {
  return parse_json(*this, text, nullptr, /*skips_comments=*/false);
}

std::string json_text(const Json& value) {
  return value.dump(-1, ' ', true, Json::error_handler_t::replace);
}

void JsonValue::expect_keys(const std::vector<std::string>& known) const {
  const auto names = listed(known, [](const std::string& key) { return concat('"', key, '"'); });
  expect(json.is_object(), "Write an object with the keys ", names, '.');
  for (auto item = json.begin(); item != json.end(); ++item) {
    JsonValue{Json(item.key()), file, path}.expect(std::ranges::count(known, item.key()) > 0,
                                                   "The keys there are ", names, '.');
  }
}

void JsonValue::expect_version(int version) const {
  const JsonValue given = (*this)["version"];
  given.expect(given.whole_number() == version, "This release reads version ", version,
               ". Upgrade Plait, or write that version.");
}

JsonValue JsonValue::operator[](const char* key) const {
  expect(has(key), "Give it \"", key, "\".");
  return {json[key], file, concat(path, path.empty() ? "" : ".", key)};
}

std::vector<JsonValue> JsonValue::items_if_any(const char* key) const {
  return has(key) ? (*this)[key].items() : std::vector<JsonValue>();
}

std::vector<JsonValue> JsonValue::items() const {
  expect(json.is_array(), "Write a list, in square brackets.");
  std::vector<JsonValue> items;
  for (const Json& item : json) {
    items.push_back({item, file, concat(path, '[', items.size(), ']')});
  }
  return items;
}

std::vector<std::pair<std::string, JsonValue>> JsonValue::members() const {
  expect(json.is_object(), "Write an object, in curly brackets.");
  std::vector<std::pair<std::string, JsonValue>> members;
  for (auto item = json.begin(); item != json.end(); ++item) {
    const std::string key = json_text(item.key().substr(0, kLongestWord));
    members.emplace_back(item.key(), JsonValue{*item, file, concat(path, '.', key)});
  }
  return members;
}

int JsonValue::whole_number(int least, int most) const {
  expect(json.is_number_unsigned() && json.get<double>() >= least && json.get<double>() <= most,
         "Write a whole number from ", least, " to ", most, ", without quotes.");
  return json.get<int>();
}

double JsonValue::number(double least, double most) const {
  expect(json.is_number() && json.get<double>() >= least && json.get<double>() <= most,
         "Write a number from ", least, " to ", most, ", without quotes.");
  return json.get<double>();
}

std::string JsonValue::text() const {
  expect(json.is_string(), "Write text, in quotes.");
  const auto& text = json.get_ref<const std::string&>();
  const size_t first = text.find_first_not_of(' ');
  return first == std::string::npos ? ""
                                    : text.substr(first, text.find_last_not_of(' ') + 1 - first);
}

std::string JsonValue::word() const {
  std::string word = text();
  expect(!word.empty() && word.size() <= kLongestWord &&
             std::ranges::none_of(word, [](unsigned char c) { return c <= ' ' || c == ','; }),
         "Write one name of 1 to ", kLongestWord, " bytes, without spaces or commas.");
  return word;
}

std::string JsonValue::excerpt() const {
  const std::string text = json_text(top_of(json, kLongestExcerpt));
  return text.size() > kLongestExcerpt ? text.substr(0, kLongestExcerpt - 3) + "..." : text;
}

}  // namespace plait
