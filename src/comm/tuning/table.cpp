#include "comm/tuning/table.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/settings.h"
#include "base/text.h"
#include "comm/tuning/memo.h"

namespace plait::comm {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr int kVersion = 1;
constexpr size_t kLongestFile = size_t{16} << 20;
constexpr int kLargestBurst = 1 << 30;
constexpr auto kLockPatience = std::chrono::seconds(10);

std::pair<Collective, int> key_of(const Choice& choice) {
  return {choice.collective, choice.size_class};
}

JsonFile table_file(const std::string& name) {
  return {"tuning", name, " Or delete it, or set PLAIT_TUNING to another file or to off."};
}

Choice read_choice(Collective collective, const JsonValue& entry) {
  const JsonValue bytes = entry["bytes"];
  bytes.expect(bytes.json.is_number_unsigned() && std::has_single_bit(bytes.json.get<uint64_t>()),
               "Write a power of two, without quotes.");
  const size_t burst = entry["burst"].whole_number(1, kLargestBurst);
  const auto algorithm = find_algorithm(entry["algorithm"].text());
  entry["algorithm"].expect(algorithm.has_value(), "There is no such algorithm. Correct it.");
  Method method = {*algorithm, burst};
  if (entry.has("variant")) {
    method.variant = entry["variant"].whole_number(0, kLastVariant);
  }
  if (entry.has("kernel")) {
    const JsonValue kernel = entry["kernel"];
    kernel.expect(kernel.json.is_boolean(), "Write true or false, without quotes.");
    method.kernel = kernel.json.get<bool>();
    kernel.expect(
        !method.kernel || (collective == Collective::kAllReduce && kernel_has(*algorithm)),
        "The kernel has only all_reduce by direct and two_shot. Leave it out.");
  }
  return {collective, size_class_of(bytes.json.get<uint64_t>()), method};
}

Choices read_choices(const JsonValue& collectives) {
  const auto name = [](Collective known) { return name_of(known); };
  Choices choices;
  for (const auto& [key, entries] : collectives.members()) {
    const auto collective = std::ranges::find(kTunedCollectives, key, name);
    entries.expect(collective != kTunedCollectives.end(), "Put it under one of ",
                   listed(kTunedCollectives, name), '.');
    for (const JsonValue& entry : entries.items()) {
      const Choice choice = read_choice(*collective, entry);
      entry["bytes"].expect(std::ranges::count(choices, key_of(choice), key_of) == 0,
                            "Give one choice for each size.");
      choices.push_back(choice);
    }
  }
  std::ranges::sort(choices, {}, key_of);
  return choices;
}

/// Keys that it does not know are passed over, since a later release may have written them.
Table parse_table(const JsonFile& file, std::string_view text) {
  const Json json = file.parse_plainly(text);
  const JsonValue root{json, file};
  if (const int version = root["version"].whole_number(1); version > kVersion) {
    file.refuse(" has version ", version, ", and this release reads up to version ", kVersion,
                ". Upgrade Plait.");
  }
  Table table;
  for (const auto& [signature, collectives] : root["topologies"].members()) {
    table[signature] = read_choices(collectives);
  }
  return table;
}

Json json_of(const Table& table) {
  Json topologies = Json::object();
  for (const auto& [signature, choices] : table) {
    Json& collectives = topologies[signature] = Json::object();
    for (const Choice& choice : choices) {
      Json entry = {{"bytes", uint64_t{1} << choice.size_class},
                    {"algorithm", name_of(choice.method.algorithm)},
                    {"burst", choice.method.burst}};
      if (choice.method.variant != kNoVariant) {
        entry["variant"] = choice.method.variant;
      }
      if (choice.method.kernel) {  // A release without the kernel plays the algorithm.
        entry["kernel"] = true;
      }
      collectives[std::string(name_of(choice.collective))].push_back(entry);
    }
  }
  return {{"version", kVersion}, {"topologies", topologies}};
}

/// Runs `step`, which uses the file system, and words its failure.
void saving(const fs::path& path, const std::function<void()>& step) {
  const auto refuse = [&](std::string_view reason) {
    fail<UsageError>("tuning", "Cannot save the table ", path.string(), ". ", reason,
                     " Set PLAIT_TUNING to a file that can be written, or to off.");
  };
  try {
    step();
  } catch (const fs::filesystem_error& error) {
    refuse(error.code().message() + '.');
  } catch (const Error& error) {
    refuse(error.message());
  }
}

/// The next contents of the table. While one exists, other writers wait.
class Revision {
 public:
  explicit Revision(const fs::path& path) : path_(path) {
    saving(path, [&] {
      const fs::path target = fs::weakly_canonical(fs::absolute(path));  // A link stays a link.
      fs::create_directories(target.parent_path());
      require(folder_.emplace(target.parent_path(), File::Mode::kRead).lock(kLockPatience),
              "tuning", "Another process keeps its folder locked.");
      draft_.emplace(target);
    });
  }

  void publish(const Table& table) const {
    saving(path_, [&] {
      draft_->write(json_of(table).dump(1) + '\n');
      draft_->sync();
      draft_->publish();
    });
  }

 private:
  fs::path path_;
  std::optional<File> folder_;
  std::optional<Draft> draft_;
};

}  // namespace

Choices revised(Choices choices, const std::vector<Verdict>& verdicts) {
  for (const auto& [collective, size_class, method] : verdicts) {
    const std::pair key(collective, size_class);
    std::erase_if(choices, [&](const Choice& choice) { return key_of(choice) == key; });
    if (method) {
      choices.push_back({collective, size_class, *method});
    }
  }
  std::ranges::sort(choices, {}, key_of);
  return choices;
}

std::optional<fs::path> table_path() {
  if (const auto chosen = text_setting("PLAIT_TUNING")) {
    return *chosen == "off" ? std::nullopt : std::optional<fs::path>(*chosen);
  }
  // The XDG specification has a relative folder ignored.
  if (const auto cache = text_setting("XDG_CACHE_HOME"); cache && cache->starts_with('/')) {
    return fs::path(*cache) / "plait/tuning.json";
  }
  if (const auto home = text_setting("HOME")) {
    return fs::path(*home) / ".cache/plait/tuning.json";
  }
  return std::nullopt;
}

Table read_table(const fs::path& path) {
  std::error_code hidden;  // As in a container that runs one user with another's HOME.
  if (!fs::exists(path, hidden)) {
    return {};
  }
  const JsonFile file = table_file(path);
  const std::string text = file.contents(kLongestFile, "Make it a readable file.");
  if (text.size() > kLongestFile) {
    file.refuse(" has more than the limit of ", kLongestFile, " bytes. Shorten it.");
  }
  return parse_table(file, text);
}

Choices load_choices(const std::string& signature) {
  const std::string answer = adopted_or("collectives; " + signature, [&] {
    const auto path = table_path();
    const Table table = {{signature, path ? read_table(*path)[signature] : Choices()}};
    return json_of(table).dump();
  });
  return parse_table(table_file("in the checkpoint"), answer)[signature];
}

void check_can_save(const fs::path& path) {
  read_table(path);
  const Revision trial(path);
}

Choices save_verdicts(const fs::path& path, const std::string& signature,
                      const std::vector<Verdict>& verdicts) {
  const Revision revision(path);
  Table table = read_table(path);
  table[signature] = revised(table[signature], verdicts);
  revision.publish(table);
  return table[signature];
}

}  // namespace plait::comm
