#pragma once

#include <cstddef>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/bootstrap.h"
#include "comm/request.h"
#include "comm/schedule/simulator.h"
#include "comm/seat.h"
#include "comm/task.h"

namespace plait::comm {

class Region;
class Window;
struct WindowWish;

/// Collectives, sends and receives on host or device memory. Any thread may call any function.
///
/// Every rank starts the same collectives in the same order, and they run in that order. Sends and
/// receives run beside them and beside each other. A blocking call runs on the caller's thread;
/// started work goes on in a thread of the communicator's until someone waits for it.
///
/// A call fails with PeerLost, Timeout, or an Error if the ranks disagree. Its output is then
/// undefined, and all other work, now and later, fails the same way. A UsageError is thrown before
/// anything starts, and leaves the communicator usable.
class Communicator {
 public:
  /// Returns once every rank has joined. `store` is not used afterwards.
  Communicator(KeyValueStore& store, const Group& group, Duration timeout,
               Equipment equipment = {});
  /// Leaves the group. Work that has not finished is aborted.
  ~Communicator();
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  int rank() const { return group().rank; }
  int ranks() const { return group().ranks; }
  const Group& group() const;
  /// Ranks of one host share memory; the others are reached over TCP.
  const Topology& topology() const;
  /// The two levels of its schedules.
  const Topology& clusters() const;

  /// That of the tasks `on_device`. Null if there is none.
  std::shared_ptr<Device> device() const;
  /// For a communicator that was made without one. Its data is all staged through the host.
  void adopt(const std::shared_ptr<Device>& device);
  /// Copied between the device and the host so far.
  uint64_t staged_bytes() const;
  /// As in Fabric.
  const std::string& libraries() const;
  bool has_libraries() const { return !libraries().empty(); }
  /// Whether this rank's takes device memory. Such collectives of all groups then run one at a
  /// time.
  bool has_device_library() const;
  /// How many collectives this rank's library has served.
  uint64_t library_calls() const;
  /// A collective, while no work is under way. In a group that is one cluster, joins each variant
  /// of its library that can be, and returns their numbers.
  std::vector<int> join_variants();
  /// Likewise makes the all-reduce kernel ready for methods that name it, if these ranks can run
  /// it.
  bool open_all_reduce_kernel();

  /// How long a call waits while nothing moves.
  Duration timeout() const;
  void set_timeout(Duration timeout);

  /// Returns the call's root or peer: for a receive from any rank, the one that sent.
  int run(const Task& task, const std::optional<Duration>& timeout = {});
  /// A group call: its sends and receives cannot block each other, whatever their order.
  std::shared_ptr<Request> start(std::vector<Task> tasks, RequestOptions options = {});
  /// Throws the request's failure. Returns false, and the work goes on, if `limit` passes first.
  bool wait(const Request& request, std::optional<Duration> limit = {});
  /// Waits until all started work has finished or failed.
  void drain();

  /// Zeroed host memory that the other ranks map or read too, so that calls on it need no
  /// staging. A collective, in which the sizes may differ. The memory lasts as long as the pointer,
  /// which may outlive the communicator.
  std::shared_ptr<void> allocate(size_t bytes);
  /// Likewise shares the caller's own private memory, which keeps its address and contents. Let go
  /// of the pointer before freeing the memory. No thread may write it at either moment. A
  /// communicator that was made with a device takes that device's memory instead.
  std::shared_ptr<void> register_memory(void* memory, size_t bytes);

  /// Zeroed memory on the host or the device, which the other ranks read and write. These two are
  /// collectives, with one size on all ranks.
  std::shared_ptr<Window> open_window(size_t bytes, bool on_device = false);
  /// The caller's own memory, under the rules of `register_memory`.
  std::shared_ptr<Window> register_window(void* memory, size_t bytes, bool on_device = false);

  /// A collective. Ranks with the same `colour` form a group, ordered by `key` and then by rank.
  /// Null for a negative colour.
  std::unique_ptr<Communicator> split(int colour, int key);
  /// A new group of the ranks that call this, in their order, also after a failure. It does not
  /// wait for `excluded` ranks or dead ones, and for others until the timeout. Ends this one's use.
  std::unique_ptr<Communicator> shrink(const std::vector<int>& excluded = {});

  /// Fails all work, now and later, and tells the other ranks.
  void abort();
  /// The failure so far or, even with no call under way, that of a peer that died or failed.
  std::exception_ptr error();
  /// Each rank's recent calls, as a timeout shows them. Takes up to 0.1 s between hosts.
  std::string record();

  /// Tells topologies apart whose best methods may differ. The same on every rank.
  const std::string& signature() const;
  /// What a call would use: PLAIT_ALGORITHM, else a custom schedule, else the tuned choice, else
  /// the cheapest by the model.
  Method method_for(const Call& call);
  /// With root 0.
  Schedule schedule(Collective collective, Algorithm algorithm) const;
  /// The cheapest by the cost model.
  Method modelled_method(const Call& call);
  /// What that model knows of these ranks' machines.
  const Costs& costs() const;
  /// How many calls so far ran on shared or registered buffers, where no method is played.
  uint64_t zero_copy_calls() const;
  /// Replaces the tuned choices. Every rank gives the same, while no work is under way.
  void set_choices(const Choices& choices);

 private:
  struct Parts;
  void join_library(int variant);
  std::shared_ptr<Window> open(const WindowWish& wish, bool is_for_user = true);
  std::shared_ptr<void> share(std::string_view operation,
                              const std::function<std::shared_ptr<Region>()>& create);
  std::shared_ptr<void> expose(std::string_view operation, const std::shared_ptr<void>& memory,
                               size_t bytes, bool on_device);

  std::unique_ptr<Parts> parts_;
};

}  // namespace plait::comm
