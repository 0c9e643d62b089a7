#include "comm/communicator.h"

#include <unistd.h>

#include <algorithm>
#include <sstream>
#include <utility>

#include "comm/regroup.h"
#include "comm/unique_id.h"
#include "comm/window/opening.h"

namespace plait::comm {
namespace {

constexpr int kMostRanks = 1024;

std::unique_ptr<Communicator> meet(const Meeting& meeting, Duration timeout, const Fabric& parent) {
  const auto store = open_store(meeting.id, meeting.group, timeout);
  return std::make_unique<Communicator>(*store, meeting.group, timeout, parent.equipment());
}

// The place lasts as long as the hooks.
RequestOptions in_turn(RequestOptions options, Turns& turns) {
  const Turns::Place place = turns.join();
  options.is_ready = [&turns, place, is_ready = std::move(options.is_ready)] {
    return turns.is_first(place) && (!is_ready || is_ready());
  };
  options.after = [place, after = std::move(options.after)](const Request& request) {
    if (after) {
      after(request);
    }
  };
  return options;
}

void check_timeout(Duration timeout) {
  require(timeout > Duration(0), "timeout", "The timeout is ", in_seconds(timeout),
          ". Use a positive one.");
}

}  // namespace

struct Communicator::Parts {
  Parts(Rendezvous& rendezvous, Equipment equipment)
      : fabric(rendezvous, std::move(equipment)),
        catalogue(fabric, rendezvous),
        libraries(fabric),
        engine(fabric, catalogue, regions, libraries, rendezvous.timeout()),
        porter(std::make_shared<Porter>(fabric, engine)) {}
  ~Parts() { porter->close(); }
  Parts(const Parts&) = delete;
  Parts& operator=(const Parts&) = delete;

  void check_task(const Task& task) const {
    check(task, fabric.group().rank, fabric.group().ranks);
    if (task.on_device && fabric.staging() == nullptr) {
      fail<UsageError>(name_of(task.call.collective), "The communicator has no device.");
    }
    if (task.method) {
      catalogue.check(task.call, *task.method);
    }
  }

  Gather gather(std::string_view operation) {
    return gather_through(engine, fabric.group(), operation);
  }

  bool has_device_library() {
    const Library* const library = libraries.find(0);
    return library != nullptr && library->takes_device_memory();
  }

  bool takes_turn(const Task& task) {
    return task.on_device && !is_point_to_point(task.call.collective) && has_device_library();
  }

  // A forked child has none of the threads, and must not leave the group in its parent's name.
  bool is_inherited() const { return getpid() != fabric.process(fabric.group().rank).pid; }

  Fabric fabric;
  Catalogue catalogue;
  Regions regions;
  Libraries libraries;
  Engine engine;
  const std::shared_ptr<Porter> porter;
};

Communicator::Communicator(KeyValueStore& store, const Group& group, Duration timeout,
                           Equipment equipment) {
  require(group.ranks <= kMostRanks, "connect", "A communicator joins at most ", kMostRanks,
          " ranks, not ", group.ranks, '.');
  require(0 <= group.rank && group.rank < group.ranks, "connect", "There is no rank ", group.rank,
          " among ", group.ranks, " ranks. Number them from 0.");
  check_timeout(timeout);
  Rendezvous rendezvous(store, group, timeout);
  parts_ = std::make_unique<Parts>(rendezvous, std::move(equipment));
  run(Task::barrier());  // Keeps the store's host alive until every rank is done with it.
  for (const int variant : parts_->catalogue.variants()) {
    join_library(variant);
  }
  if (parts_->catalogue.wants_kernel()) {
    open_all_reduce_kernel();
  }
}

bool Communicator::open_all_reduce_kernel() {
  Catalogue& catalogue = parts_->catalogue;
  if (catalogue.kernel() == nullptr) {
    catalogue.offer_kernel(KernelLeaf::open(
        parts_->fabric, parts_->gather("connect"),
        [&](size_t bytes, bool on_device) { return open({bytes, on_device}, false); }));
  }
  return catalogue.kernel() != nullptr;
}

void Communicator::join_library(int variant) {
  parts_->libraries.join(variant, timeout(), parts_->gather("connect"));
}

std::vector<int> Communicator::join_variants() {
  std::vector<int> joined;
  uint64_t known = clusters().is_one_host() ? parts_->libraries.variants().size() : 0;
  if (has_libraries()) {
    run(Task::all_reduce(&known, &known, 1, DataType::kUInt64, Reduction::kMin));
  }
  for (int variant = 0; std::cmp_less(variant, known); ++variant) {
    try {
      join_library(variant);
      joined.push_back(variant);
    } catch (const UsageError& error) {
      if (rank() == 0) {
        notify("tuning", concat("Variant ", variant, " is left out. ", error.message()));
      }
    }
  }
  return joined;
}

Communicator::~Communicator() {
  if (parts_->is_inherited()) {
    std::ignore = parts_.release();
  }
}

const Group& Communicator::group() const { return parts_->fabric.group(); }
const Topology& Communicator::topology() const { return parts_->fabric.topology(); }
const Topology& Communicator::clusters() const { return parts_->fabric.clusters(); }

std::shared_ptr<Device> Communicator::device() const {
  const Staging* const staging = parts_->fabric.staging();
  return staging != nullptr ? staging->device() : nullptr;
}

void Communicator::adopt(const std::shared_ptr<Device>& device) {
  parts_->fabric.adopt(device, timeout());
}

uint64_t Communicator::staged_bytes() const {
  const Staging* const staging = parts_->fabric.staging();
  return staging != nullptr ? staging->staged_bytes() : 0;
}

const std::string& Communicator::libraries() const { return parts_->fabric.libraries(); }
bool Communicator::has_device_library() const { return parts_->has_device_library(); }
uint64_t Communicator::library_calls() const { return parts_->libraries.uses; }
Duration Communicator::timeout() const { return parts_->engine.timeout; }

void Communicator::set_timeout(Duration timeout) {
  check_timeout(timeout);
  parts_->engine.timeout = timeout;
  if (Staging* const staging = parts_->fabric.staging()) {
    staging->timeout = timeout;
  }
}

int Communicator::run(const Task& task, const std::optional<Duration>& timeout) {
  if (parts_->takes_turn(task)) {
    wait(*start({task}, {.timeout = timeout}));
    return task.call.root;
  }
  parts_->check_task(task);
  return parts_->engine.run(task, timeout);
}

std::shared_ptr<Request> Communicator::start(std::vector<Task> tasks, RequestOptions options) {
  for (const Task& task : tasks) {
    parts_->check_task(task);
  }
  if (std::ranges::any_of(tasks, [&](const Task& task) { return parts_->takes_turn(task); })) {
    options = in_turn(std::move(options), device()->library_turns());
  }
  return parts_->engine.start(std::move(tasks), std::move(options));
}

bool Communicator::wait(const Request& request, std::optional<Duration> limit) {
  require(request.is_done() || !parts_->is_inherited(), "wait",
          "A forked child cannot wait for its parent's work. Wait before forking.");
  return request.is_one_sided() ? parts_->porter->wait(request, limit)
                                : parts_->engine.wait(request, limit);
}

void Communicator::drain() {
  if (!parts_->is_inherited()) {
    parts_->engine.drain();
    parts_->porter->drain();
  }
}

std::shared_ptr<void> Communicator::allocate(size_t bytes) {
  const auto memory = share("allocate", [&] { return std::make_shared<Region>(bytes); });
  return expose("allocate", memory, bytes, false);
}

std::shared_ptr<void> Communicator::register_memory(void* memory, size_t bytes) {
  const bool on_device = parts_->fabric.equipment().device != nullptr;
  const auto region = share(
      "register", [&] { return on_device ? nullptr : std::make_shared<Region>(memory, bytes); });
  return expose("register", {region, memory}, bytes, on_device);
}

std::shared_ptr<Window> Communicator::open_window(size_t bytes, bool on_device) {
  return open({bytes, on_device});
}

std::shared_ptr<Window> Communicator::register_window(void* memory, size_t bytes, bool on_device) {
  return open({bytes, on_device, memory});
}

std::shared_ptr<Window> Communicator::open(const WindowWish& wish, bool is_for_user) {
  const auto link = [&] {
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only a negative colour has no meeting.
    const Meeting meeting = *agree_on_split(parts_->engine, parts_->fabric, 0, rank());
    const auto store = open_store(meeting.id, meeting.group, timeout());
    Rendezvous rendezvous(*store, meeting.group, timeout());
    auto fabric = std::make_unique<Fabric>(
        rendezvous, Equipment{parts_->fabric.equipment().device, kOwnLibrary});
    run(Task::barrier());
    return fabric;
  };
  WindowWish whole = wish;
  if (is_for_user && has_libraries()) {
    const bool is_fresh = wish.on_device && !wish.memory && wish.bytes > 0;
    whole.made = parts_->libraries.windows.open(parts_->libraries.find(0),
                                                is_fresh ? std::optional(wish.bytes) : std::nullopt,
                                                parts_->engine);
  }
  const OpenWindow opened =
      comm::open_window(whole, parts_->fabric, parts_->engine, parts_->porter, link);
  if (is_for_user) {  // So that collectives need no staging either. All large ones then ask.
    share("window", [&] { return opened.region; });
  } else if (opened.region) {
    opened.region->segment().close_file();
    opened.region->leave_to_peers();  // A rank may leave while others still read its last piece.
  }
  return opened.window;
}

std::shared_ptr<void> Communicator::share(std::string_view operation,
                                          const std::function<std::shared_ptr<Region>()>& create) {
  std::shared_ptr<Region> region;
  const Gather gather = parts_->gather(operation);
  const auto answers = gather([&] {
    region = create();
    return region ? concat(region->segment().address(), ' ', region->segment().size()) : "";
  });
  if (!region) {
    return nullptr;
  }
  if (ranks() > 1 && topology().is_one_host() && std::ranges::count(answers, "") == 0) {
    std::vector<std::string> addresses(ranks());
    std::vector<size_t> sizes(ranks());
    for (int peer = 0; peer < ranks(); ++peer) {
      std::istringstream(answers[peer]) >> addresses[peer] >> sizes[peer];
    }
    gather([&] {
      parts_->regions.add(region, rank(), addresses, sizes);
      return "";
    });
    parts_->regions.start_using();
  }
  region->segment().close_file();
  return {region, region->data()};
}

std::shared_ptr<void> Communicator::expose(std::string_view operation,
                                           const std::shared_ptr<void>& memory, size_t bytes,
                                           bool on_device) {
  RemoteMemory* const remote = remote_memory_of(parts_->fabric);
  return remote == nullptr ? memory
                           : remote->share(memory, bytes, on_device, parts_->gather(operation));
}

std::unique_ptr<Communicator> Communicator::split(int colour, int key) {
  auto meeting = agree_on_split(parts_->engine, parts_->fabric, colour, key);
  return meeting ? meet(*meeting, timeout(), parts_->fabric) : nullptr;
}

std::unique_ptr<Communicator> Communicator::shrink(const std::vector<int>& excluded) {
  for (const int member : excluded) {
    require(0 <= member && member < ranks() && member != rank(), "shrink", "Cannot exclude ",
            member, ". Exclude ranks from 0 to ", ranks() - 1, ", other than the caller's own.");
  }
  parts_->engine.abort("The communicator was shrunk. Use the new one.");
  return meet(agree_on_survivors(parts_->fabric, excluded, timeout()), timeout(), parts_->fabric);
}

void Communicator::abort() { parts_->engine.abort("The communicator was aborted."); }

std::exception_ptr Communicator::error() {
  if (auto failure = parts_->engine.failure()) {
    return failure;
  }
  const auto casualty = find_casualty(parts_->fabric);
  return casualty ? exception_of("communicator", *casualty) : nullptr;
}

std::string Communicator::record() { return record_of_calls(parts_->fabric); }
const std::string& Communicator::signature() const { return parts_->fabric.signature(); }
Method Communicator::method_for(const Call& call) { return parts_->catalogue.method_for(call); }

Schedule Communicator::schedule(Collective collective, Algorithm algorithm) const {
  return parts_->catalogue.schedule(collective, algorithm, 0);
}

Method Communicator::modelled_method(const Call& call) {
  return parts_->catalogue.modelled_method(call);
}

const Costs& Communicator::costs() const { return parts_->catalogue.costs(); }
uint64_t Communicator::zero_copy_calls() const {
  const RemoteMemory* const remote = remote_memory_of(parts_->fabric);
  return remote != nullptr ? remote->calls.load() : parts_->regions.calls();
}

void Communicator::set_choices(const Choices& choices) { parts_->catalogue.set_choices(choices); }

}  // namespace plait::comm
