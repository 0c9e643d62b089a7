// Memory that the ranks of one host all map, so that a collective reads and writes it in place.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "comm/net/segment.h"

namespace plait::comm {

/// One rank's shared buffer. Its segment starts with a page that says whether peers may use it.
class Region {
 public:
  /// Fresh memory.
  explicit Region(size_t bytes);
  /// The caller's. Its whole pages move into the segment. Those that it shares with other data
  /// cannot, so the segment holds copies of these edges, which `export_edges` and `import_edges`
  /// bring up to date.
  Region(void* memory, size_t bytes);
  ~Region();
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  std::byte* data() const { return data_; }
  size_t bytes() const { return bytes_; }
  Segment& segment() { return segment_; }
  size_t offset_of(const void* start) const;
  /// Its pages then last, with their contents, for as long as any peer maps them.
  void leave_to_peers() { owner_ = 0; }

  void export_edges(const void* start, size_t bytes) const;
  void import_edges(const void* start, size_t bytes) const;

 private:
  static void make_all_private();
  bool make_private();
  template <class Copy>
  void for_each_edge(const void* start, size_t bytes, const Copy& copy) const;
  std::byte* mirror(const void* start) const { return segment_.data() + offset_of(start); }

  Segment segment_;
  std::byte* data_;
  size_t bytes_;
  std::byte* moved_ = nullptr;  // The caller's whole pages.
  size_t moved_bytes_ = 0;
  bool registered_ = false;
  int owner_;
};

/// A place in some rank's regions, as that rank names it to the others.
struct Location {
  static constexpr int kOffsetBits = 40;

  uint64_t offset : kOffsetBits = 0;
  uint64_t region : 64 - kOffsetBits = 0;  ///< Numbered from 1 as they were shared; 0 for none.
};

/// The regions of one communicator. Any thread may call any function.
class Regions {
 public:
  struct Found {
    std::shared_ptr<Region> region;
    Location location;
  };

  /// Whether any were ever added. Every rank adds its nth between the same two collectives.
  bool are_in_use() const { return in_use_; }
  /// Maps the segments at `addresses`, one for each rank and each of `sizes`. `own` is `rank`'s.
  void add(const std::shared_ptr<Region>& own, int rank, const std::vector<std::string>& addresses,
           const std::vector<size_t>& sizes);
  void start_using() { in_use_ = true; }
  /// The collectives that ran on them, counted by one thread at a time.
  uint64_t calls() const { return calls_; }
  void count_call() const { calls_.store(calls_ + 1, std::memory_order_relaxed); }

  /// Empty unless one of this rank's regions holds all of the bytes.
  Found find(const void* start, size_t bytes) const;
  /// Null if `rank` has withdrawn the region, or the bytes are not within it.
  std::byte* resolve(int rank, Location location, size_t bytes) const;
  /// After a failure the caller gets its buffers back, so a peer that comes late must leave them.
  void withdraw() const;

 private:
  struct Set {
    // Locked only for a call that uses it, or its last owner could become the wrong thread.
    std::weak_ptr<Region> own;
    size_t own_bytes;
    int own_rank;
    std::vector<Segment> segments;  // By rank.
  };

  mutable std::mutex mutex_;
  std::map<uint32_t, Set> sets_;
  std::map<const std::byte*, uint32_t, std::greater<>> by_address_;
  uint32_t added_ = 0;
  std::atomic<bool> in_use_ = false;
  mutable std::atomic<uint64_t> calls_ = 0;
};

}  // namespace plait::comm
