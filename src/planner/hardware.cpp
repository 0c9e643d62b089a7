#include "planner/hardware.h"

#include <algorithm>
#include <optional>

#include "base/json.h"

namespace plait::planner {
namespace {

constexpr int kHardwareVersion = 1;
constexpr int kMostPerHost = 65536;
constexpr std::array kPrecisionNames = {"fp32", "bf16", "fp16"};

struct EngineName {
  const char* name;
  /// Whose rate it has if a file gives none: an earlier one, or itself if it must be given.
  Engine like;
};

constexpr std::array<EngineName, kEngines> kEngineNames = {{
    {"gemm", Engine::kGemm},
    {"attention", Engine::kAttention},
    {"sparse_attention", Engine::kAttention},
    {"delta_rule", Engine::kAttention},
    {"channel_rule", Engine::kDeltaRule},
    {"experts", Engine::kGemm},
    {"rows", Engine::kRows},
    {"stock", Engine::kRows},
    {"optimizer", Engine::kRows},
    {"stock_gemm", Engine::kGemm},
    {"stock_attention", Engine::kAttention},
    {"loss", Engine::kGemm},
    {"indexer", Engine::kAttention},
}};

struct Bounds {
  double least, most;
};
constexpr Bounds kAmount = {1, 1e24};
constexpr Bounds kAmountOrNone = {0, 1e24};
constexpr Bounds kSeconds = {0, 1e3};
constexpr Bounds kFactor = {1e-9, 1e9};
constexpr Bounds kShare = {0, 1};

struct NumberKey {
  const char* name;
  double Device::* field;
  Bounds bounds;
  /// Otherwise its default is the field's.
  bool is_required = false;
};

constexpr std::array<NumberKey, 12> kNumberKeys = {{
    {"memory_bytes", &Device::memory_bytes, kAmount, true},
    {"memory_bandwidth", &Device::memory_bandwidth, kAmount, true},
    {"runtime_bytes", &Device::runtime_bytes, kAmountOrNone, true},
    {"waste", &Device::waste, kShare},
    {"jitter", &Device::jitter, kShare},
    {"swap_bandwidth", &Device::swap_bandwidth, kAmount, true},
    {"swap_bytes", &Device::swap_bytes, kAmountOrNone},
    {"swap_overlap", &Device::swap_overlap, kShare},
    {"step_seconds", &Device::step_seconds, kSeconds},
    {"pass_seconds", &Device::pass_seconds, kSeconds},
    {"cold_seconds", &Device::cold_seconds, kSeconds},
    {"collective_seconds", &Device::collective_seconds, kSeconds},
}};

/// Any object may have `sources` and `notes`, which only people read.
void expect_only(const JsonValue& object, std::vector<std::string> keys) {
  keys.insert(keys.end(), {"sources", "notes"});
  object.expect_keys(keys);
}

double number_at(const JsonValue& object, const char* key, Bounds bounds,
                 std::optional<double> usual = {}) {
  return usual && !object.has(key) ? *usual : object[key].number(bounds.least, bounds.most);
}

/// It may also have the `keys`.
void read_link(const JsonValue& object, comm::Costs::Link& link, double& overlap,
               std::vector<std::string> keys = {}) {
  keys.insert(keys.end(), {"latency", "overhead", "bandwidth", "overlap"});
  expect_only(object, std::move(keys));
  link = {.latency = number_at(object, "latency", kSeconds),
          .overhead = number_at(object, "overhead", kSeconds, 0),
          .bandwidth = number_at(object, "bandwidth", kAmount)};
  overlap = number_at(object, "overlap", kShare, 0);
}

double read_peak(const JsonValue& peaks, Precision precision) {
  expect_only(peaks, {kPrecisionNames.begin(), kPrecisionNames.end()});
  for (const char* name : kPrecisionNames) {
    number_at(peaks, name, kAmount, 0);
  }
  return number_at(peaks, kPrecisionNames.at(static_cast<size_t>(precision)), kAmount);
}

/// A file gives shares of the peak and of the memory's bandwidth. A part that it omits is free.
Rate read_rate(const JsonValue& object, const Device& device) {
  expect_only(object, {"call", "flops", "bytes", "backward"});
  const auto each = [&](const char* key, double best) {
    return object.has(key) ? 1 / (best * number_at(object, key, kFactor)) : 0;
  };
  return {number_at(object, "call", kSeconds, 0), each("flops", device.peak_flops),
          each("bytes", device.memory_bandwidth), number_at(object, "backward", kFactor, 1)};
}

void read_engines(const JsonValue& engines, Device& device) {
  std::vector<std::string> names(kEngines);
  std::ranges::transform(kEngineNames, names.begin(), &EngineName::name);
  expect_only(engines, std::move(names));
  for (size_t index = 0; index < kEngines; ++index) {
    const auto [name, like] = kEngineNames.at(index);
    device.rates.at(index) = engines.has(name) || static_cast<size_t>(like) == index
                                 ? read_rate(engines[name], device)
                                 : device.rate(like);
  }
  number_at(engines["gemm"], "flops", kFactor);  // Devices are compared by it.
}

}  // namespace

std::string_view name_of(Precision precision) {
  return kPrecisionNames.at(static_cast<size_t>(precision));
}

Device Device::parse(std::string_view json, Precision precision, std::string_view source) {
  const JsonFile file{.operation = "hardware", .name = std::string(source)};
  const nlohmann::json tree = file.parse(json);
  const JsonValue root{tree, file};
  root.expect(tree.is_object(), "Write an object, as docs/planner.md describes.");
  root.expect_version(kHardwareVersion);
  std::vector<std::string> keys = {"version",     "name",          "kind",
                                   "per_host",    "peak_flops",    "copy_bandwidth",
                                   "within_host", "between_hosts", "engines"};
  std::ranges::transform(kNumberKeys, std::back_inserter(keys), &NumberKey::name);
  expect_only(root, std::move(keys));

  Device device;
  device.name = root["name"].text();
  device.precision = precision;
  const std::string kind = root["kind"].text();
  root["kind"].expect(kind == "cpu" || kind == "accelerator", "Write cpu or accelerator.");
  device.is_cpu = kind == "cpu";
  device.per_host = root["per_host"].whole_number(1, kMostPerHost);
  device.peak_flops = read_peak(root["peak_flops"], precision);
  for (const auto& [key, field, bounds, is_required] : kNumberKeys) {
    device.*field =
        number_at(root, key, bounds, is_required ? std::nullopt : std::optional(device.*field));
  }
  device.links.memory_bandwidth =
      number_at(root, "copy_bandwidth", kAmount, device.memory_bandwidth);
  read_link(root["within_host"], device.links.within_host, device.overlap_within_host, {"links"});
  device.links_within_host = number_at(root["within_host"], "links", {1, kMostPerHost}, 1);
  read_link(root["between_hosts"], device.links.between_hosts, device.overlap_between_hosts);
  read_engines(root["engines"], device);
  return device;
}

std::string Device::text() const {
  using Json = nlohmann::ordered_json;
  const auto link = [](const comm::Costs::Link& each, double overlap) {
    return Json{{"latency", each.latency},
                {"overhead", each.overhead},
                {"bandwidth", each.bandwidth},
                {"overlap", overlap}};
  };
  Json within_host = link(links.within_host, overlap_within_host);
  within_host["links"] = links_within_host;
  Json engines;
  for (size_t index = 0; index < kEngines; ++index) {
    const Rate& each = rates.at(index);
    Json& entry = engines[kEngineNames.at(index).name];
    entry = {{"call", each.call}, {"backward", each.backward}};
    if (each.flop > 0) {
      entry["flops"] = std::min(kFactor.most, 1 / (each.flop * peak_flops));
    }
    if (each.byte > 0) {
      entry["bytes"] = std::min(kFactor.most, 1 / (each.byte * memory_bandwidth));
    }
  }
  Json file{{"version", kHardwareVersion},
            {"name", name},
            {"kind", is_cpu ? "cpu" : "accelerator"},
            {"per_host", per_host},
            {"peak_flops", {{name_of(precision), peak_flops}}}};
  for (const NumberKey& key : kNumberKeys) {
    file[key.name] = this->*key.field;
  }
  file["copy_bandwidth"] = links.memory_bandwidth;
  file["within_host"] = within_host;
  file["between_hosts"] = link(links.between_hosts, overlap_between_hosts);
  file["engines"] = engines;
  return file.dump(2);
}

Device Device::shared_by(double ranks) const {
  Device slower = *this;
  for (Rate& each : slower.rates) {
    each = {each.call * ranks, each.flop * ranks, each.byte * ranks, each.backward};
  }
  slower.peak_flops /= ranks;
  slower.memory_bandwidth /= ranks;
  slower.step_seconds *= ranks;
  slower.pass_seconds *= ranks;
  slower.cold_seconds *= ranks;
  slower.collective_seconds *= ranks;
  slower.links.ranks_per_core *= ranks;
  return slower;
}

int Cluster::ranks() const {
  int total = 0;
  for (const Part& part : parts) {
    total += part.count;
  }
  return total;
}

}  // namespace plait::planner
