#include "comm/seat.h"

#include <iomanip>
#include <sstream>
#include <utility>

#include "base/settings.h"
#include "base/text.h"
#include "comm/process.h"
#include "comm/topology/machine.h"
#include "comm/vendor/library.h"

namespace plait::comm {
namespace {

int cluster_of(const Group& group) {
  const auto setting = text_setting("PLAIT_CLUSTERS");
  if (!setting) {
    return 0;
  }
  std::vector<int> clusters;
  for (const std::string& field : split_at_commas(*setting)) {
    const auto cluster = parse_number<int>(field);
    require(cluster.has_value(), "settings", "PLAIT_CLUSTERS=", *setting, " holds \"", field,
            "\". Give a whole number for each rank, as in 0,0,1.");
    clusters.push_back(*cluster);
  }
  const int job_rank = group.job_rank(group.rank);
  require(std::cmp_less(job_rank, clusters.size()), "settings", "PLAIT_CLUSTERS=", *setting,
          " has no number for rank ", job_rank, ". Give one for each rank of the job.");
  return clusters[job_rank];
}

// MPI starts only once every process of its job has started it, whichever library each then uses.
void join_in_starting_mpi() {
  if (std::ranges::count(split_at_commas(text_setting("PLAIT_LIBRARY").value_or("")), "mpi") > 0) {
    try {
      load_library_adaptor("mpi");
    } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch): this rank does not need it.
    }
  }
}

}  // namespace

std::string library_choice(const Group& group, const Equipment& equipment) {
  const auto setting = text_setting("PLAIT_LIBRARY");
  if (equipment.library || !setting) {
    return equipment.library.value_or(kOwnLibrary);
  }
  const std::vector<std::string> choices = split_at_commas(*setting);
  const int cluster = choices.size() == 1 ? 0 : cluster_of(group);
  require(cluster >= 0 && cluster < std::ssize(choices), "settings", "PLAIT_LIBRARY=", *setting,
          " has no library for cluster ", cluster, ". Give one for all, or one for each from 0.");
  return choices[cluster];
}

Seat Seat::own(const Group& group, const Equipment& equipment) {
  const Device* const device = equipment.device.get();
  const bool wants_ipc = choice_setting("PLAIT_DEVICE_IPC", {"on", "off"}) != "off";
  Seat seat{.cluster = cluster_of(group),
            .device = device != nullptr ? device->table().head.name : "",
            .library = {},
            .has_ipc = wants_ipc && device != nullptr && device->info().has_ipc != 0,
            .processor = processor_name(),
            .cores = {}};
  if (!equipment.library) {
    join_in_starting_mpi();
  }
  if (const std::string choice = library_choice(group, equipment); choice != kOwnLibrary) {
    const LibraryAdaptor library = load_library_adaptor(choice);
    seat.library = library.head.name;
    if (library.device != nullptr) {
      require(seat.device == library.device, "connect", "The library ", seat.library, " takes ",
              library.device, " memory, but this rank has ",
              device != nullptr ? device->name() : "no device",
              ". Give it such a device, or choose another library.");
    }
  }
  const hardware::Cores allowed = hardware::cores_of(0);
  for (int core = 0; std::cmp_less(core, allowed.size()); ++core) {
    if (allowed[core]) {
      seat.cores.insert(core);
    }
  }
  return seat;
}

std::string Seat::text() const {
  std::string text = concat(cluster, ' ', std::quoted(device), ' ', std::quoted(library), ' ',
                            has_ipc, ' ', std::quoted(processor));
  for (const int core : cores) {
    text += concat(' ', core);
  }
  return text;
}

Seat Seat::parse(const std::string& text) {
  Seat seat;
  std::istringstream fields(text);
  fields >> seat.cluster >> std::quoted(seat.device) >> std::quoted(seat.library) >> seat.has_ipc >>
      std::quoted(seat.processor);
  for (int core = 0; fields >> core;) {
    seat.cores.insert(core);
  }
  return seat;
}

}  // namespace plait::comm
