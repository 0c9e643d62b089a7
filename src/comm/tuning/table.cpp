#include "comm/tuning/table.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <memory>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/settings.h"
#include "comm/tuning/memo.h"

namespace plait::comm {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr uint64_t kVersion = 1;
constexpr uintmax_t kLongestFile = uintmax_t{16} << 20;
constexpr uint64_t kLargestBurst = uint64_t{1} << 30;
constexpr auto kLockPatience = std::chrono::seconds(10);

std::pair<Collective, int> key_of(const Choice& choice) {
  return {choice.collective, choice.size_class};
}

/// A name from the file, fit for a message.
std::string shown(const std::string& name) {
  return Json(name.substr(0, 120)).dump(-1, ' ', false, Json::error_handler_t::replace);
}

class Reader {
 public:
  explicit Reader(fs::path path) : path_(std::move(path)) {}

  Table read() { return read(parse()); }

  Table read(const Json& root) {
    const uint64_t version = number(root, "version");
    require(version <= kVersion, "tuning", "The table ", path_.string(), " has version ", version,
            ", and this release reads up to version ", kVersion,
            ". Upgrade Plait, or set PLAIT_TUNING to another file or to off.");
    expect(version > 0, "has the version 0");
    const Json& topologies = field(root, "topologies");
    expect(topologies.is_object(), "has \"topologies\" that are not an object");
    Table table;
    for (const auto& [signature, collectives] : topologies.items()) {
      table[signature] = read_topology(signature, collectives);
    }
    return table;
  }

 private:
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... flaw) const {
    fail<UsageError>("tuning", "The table ", path_.string(), ' ', flaw..., where_,
                     ". Correct or delete it, or set PLAIT_TUNING to another file or to off.");
  }

  template <class... Parts>
  void expect(bool holds, const Parts&... flaw) const {
    if (!holds) {
      refuse(flaw...);
    }
  }

  Json parse() const {
    std::error_code error;
    const uintmax_t bytes = fs::file_size(path_, error);
    expect(!error, "is not a readable file");
    expect(bytes <= kLongestFile, "has ", bytes, " bytes, more than the limit of ", kLongestFile);
    std::ifstream file(path_, std::ios::binary);
    expect(file.is_open(), "cannot be opened: ", system_error_text());
    try {
      return Json::parse(file);
    } catch (const Json::parse_error& flaw) {
      refuse("is not JSON in UTF-8 at byte ", flaw.byte);
    } catch (const Json::out_of_range&) {
      refuse("holds a number that is too large");
    } catch (const std::ios::failure&) {
      refuse("cannot be read");
    }
  }

  const Json& field(const Json& object, const char* name) const {
    expect(object.contains(name), "lacks \"", name, '"');
    return object[name];
  }

  uint64_t number(const Json& object, const char* name) const {
    const Json& value = field(object, name);
    expect(value.is_number_unsigned(), "has a \"", name, "\" that is not a bare whole number");
    return value.get<uint64_t>();
  }

  Choices read_topology(const std::string& signature, const Json& collectives) {
    where_ = concat(" under ", shown(signature));
    expect(collectives.is_object(), "has no object of collectives");
    Choices choices;
    for (const auto& [name, entries] : collectives.items()) {
      where_ = concat(" under ", shown(signature));
      const auto collective = std::ranges::find(kTunedCollectives, name,
                                                [](Collective known) { return name_of(known); });
      expect(collective != kTunedCollectives.end(), "has the unknown collective ", shown(name));
      where_ += concat(", ", name);
      expect(entries.is_array(), "has no list of choices");
      for (const Json& entry : entries) {
        choices.push_back(read_choice(*collective, entry));
      }
    }
    where_ = concat(" under ", shown(signature));
    std::ranges::sort(choices, {}, key_of);
    if (const auto twice = std::ranges::adjacent_find(choices, {}, key_of);
        twice != choices.end()) {
      refuse("has two choices for ", name_of(twice->collective), " of ",
             uint64_t{1} << twice->size_class, " bytes");
    }
    return choices;
  }

  Choice read_choice(Collective collective, const Json& entry) const {
    const uint64_t bytes = number(entry, "bytes");
    expect(std::has_single_bit(bytes), "has \"bytes\": ", bytes, ", which is no power of two,");
    const uint64_t burst = number(entry, "burst");
    expect(burst > 0 && burst <= kLargestBurst, "has \"burst\": ", burst,
           ", which is not from 1 to ", kLargestBurst, ',');
    const Json& name = field(entry, "algorithm");
    expect(name.is_string(), "has an \"algorithm\" that is not a name");
    const auto algorithm = find_algorithm(name.get<std::string>());
    expect(algorithm.has_value(), "has the unknown algorithm ", shown(name.get<std::string>()));
    Method method = {*algorithm, burst};
    if (entry.contains("variant")) {
      const uint64_t variant = number(entry, "variant");
      expect(variant <= kLastVariant, "has \"variant\": ", variant, ", which is above ",
             kLastVariant, ',');
      method.variant = static_cast<int>(variant);
    }
    if (entry.contains("kernel")) {
      expect(entry["kernel"].is_boolean(), "has a \"kernel\" that is neither true nor false");
      method.kernel = entry["kernel"].get<bool>();
      expect(!method.kernel || (collective == Collective::kAllReduce && kernel_has(*algorithm)),
             "names the kernel, which has only all_reduce by direct and two_shot,");
    }
    return {collective, size_class_of(bytes), method};
  }

  fs::path path_;
  std::string where_;
};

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

[[noreturn]] void cannot_save(const fs::path& path, const std::string& reason) {
  fail<UsageError>("tuning", "Cannot save the table ", path.string(), ": ", reason,
                   ". Set PLAIT_TUNING to a file that can be written, or to off.");
}

struct CloseFile {
  void operator()(FILE* file) const { std::fclose(file); }
};
using OpenFile = std::unique_ptr<FILE, CloseFile>;

/// The next contents of a file, kept beside it. While one exists, other writers wait.
class Draft {
 public:
  explicit Draft(const fs::path& path) : path_(path) {
    std::error_code error;
    target_ = fs::weakly_canonical(fs::absolute(path), error);  // A link stays a link.
    if (!error) {
      fs::create_directories(target_.parent_path(), error);
    }
    if (error) {
      cannot_save(path_, error.message());
    }
    lock_folder();
    name_ = concat(target_.string(), '.', getpid(), '.',
                   std::chrono::system_clock::now().time_since_epoch().count());
    file_.reset(std::fopen(name_.c_str(), "wxe"));
    if (!file_) {
      cannot_save(path_, system_error_text());
    }
  }
  ~Draft() { unlink(name_.c_str()); }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  void publish(const std::string& text) const {
    if (std::fputs(text.c_str(), file_.get()) < 0 || std::fflush(file_.get()) != 0 ||
        fsync(fileno(file_.get())) != 0 || std::rename(name_.c_str(), target_.c_str()) != 0) {
      cannot_save(path_, system_error_text());
    }
  }

 private:
  /// Goes on without the lock where the file system has none.
  void lock_folder() {
    folder_.reset(std::fopen(target_.parent_path().c_str(), "re"));
    const auto deadline = std::chrono::steady_clock::now() + kLockPatience;
    while (folder_ && flock(fileno(folder_.get()), LOCK_EX | LOCK_NB) != 0 &&
           errno == EWOULDBLOCK) {
      if (std::chrono::steady_clock::now() > deadline) {
        cannot_save(path_, "another process keeps its folder locked");
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }

  fs::path path_;
  fs::path target_;
  std::string name_;
  OpenFile folder_;
  OpenFile file_;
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
  return fs::exists(path, hidden) ? Reader(path).read() : Table();
}

Choices load_choices(const std::string& signature) {
  const std::string answer = adopted_or("collectives; " + signature, [&] {
    const auto path = table_path();
    const Table table = {{signature, path ? read_table(*path)[signature] : Choices()}};
    return json_of(table).dump();
  });
  return Reader("of the checkpoint").read(Json::parse(answer, nullptr, false))[signature];
}

void check_can_save(const fs::path& path) {
  read_table(path);
  const Draft draft(path);
}

Choices save_verdicts(const fs::path& path, const std::string& signature,
                      const std::vector<Verdict>& verdicts) {
  const Draft draft(path);
  Table table = read_table(path);
  table[signature] = revised(table[signature], verdicts);
  draft.publish(json_of(table).dump(1) + '\n');
  return table[signature];
}

}  // namespace plait::comm
