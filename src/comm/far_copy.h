#pragma once

#include <span>
#include <vector>

#include "comm/fetch.h"
#include "comm/zero_copy.h"

namespace plait::comm {

/// The leaf for buffers that are registered with the network. It needs all ranks to have offered
/// beforehand, and goes in rounds. In each, a rank reads from the ranks of other hosts, and then
/// all play an all_to_allv, which moves what stays within a host and is also their barrier. That
/// says that all have read, but not that what it moves has landed.
///
/// What several ranks of a host need crosses the network once: each fills a slice of its output,
/// and they swap those. Of a reduction, each rank reads its share of every input, and combines
/// them in rank order.
class FarCopy {
 public:
  explicit FarCopy(const Fabric& fabric);

  /// The same on every rank that makes the same call.
  bool may_serve(const Task& task) const { return memory_ != nullptr && suits(task); }
  /// Fills in the locations of the offers, or none if a buffer is not registered.
  void offer(const Task& task, std::span<Offer> offers);
  /// Given each rank's offer to this one, which must last. Says whether it serves the call.
  bool begin(const Task& task, std::span<const Offer> offers);

  /// Says whether anything happened.
  bool advance() { return fetch_.advance(name_of(task_->call.collective)); }
  bool has_read() const { return fetch_.is_done(); }
  std::optional<int> awaited() const { return fetch_.awaited(); }
  /// Once it has read: what to play.
  const Task& end_reading();
  /// Once that is played. False if the call is done.
  bool begin_next_round();
  void abandon();

 private:
  // All in bytes.
  struct Stage {
    std::vector<Portion> takes;   // By peer: where in the output its data belongs,
    std::vector<size_t> sources;  // and where that lies in the buffer that it offered.
    std::vector<Portion> gives;   // By peer of this host, within this rank's own buffer.
    size_t longest;               // The same on every rank, as is the next.
    size_t piece;                 // What a round takes of each portion.
    bool is_from_outputs = false;
    bool reduces = false;
  };

  bool suits(const Task& task) const;
  bool is_near(int peer) const { return hosts_[peer] == hosts_[rank_]; }
  size_t largest_offered() const;

  void plan();
  Stage& add_stage(size_t longest);
  void plan_exchange();
  void plan_reduction(Portion share, size_t longest, size_t source);
  void plan_spread(const std::vector<Portion>& blocks, bool is_from_outputs);

  Portion in_round(const Portion& whole) const;
  void begin_round();
  std::byte* slot_of(int peer) const;
  void combine();
  void release();

  const Fabric& fabric_;
  RemoteMemory* const memory_;
  const int rank_;
  const int ranks_;
  const std::vector<int>& hosts_;
  const int host_count_;
  std::vector<int> near_;

  const Task* task_ = nullptr;
  std::span<const Offer> offers_;
  Directory::Found input_;
  Directory::Found output_;
  std::vector<Stage> stages_;
  size_t stage_ = 0;
  size_t done_ = 0;  // Of each portion of that stage.
  Fetch fetch_;
  Task exchange_;
};

}  // namespace plait::comm
