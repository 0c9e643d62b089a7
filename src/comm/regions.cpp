#include "comm/regions.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/mappings.h"

namespace plait::comm {
namespace {

const size_t kPageBytes = sysconf(_SC_PAGESIZE);

// The regions that hold pages of their callers. Never destroyed: one may outlive any static object.
struct Moved {
  static Moved& all() {
    static auto* const moved = new Moved();
    return *moved;
  }

  std::mutex mutex;
  std::set<Region*> regions;
};

std::atomic<bool>& is_offered(const Segment& segment) {
  return *reinterpret_cast<std::atomic<bool>*>(segment.data());
}

size_t within_page(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kPageBytes;
}

Segment create_segment(size_t lead, size_t bytes) {
  constexpr size_t kMost = size_t{1} << (Location::kOffsetBits - 1);
  require(bytes <= kMost, "share", "Asked for ", bytes,
          " bytes, but a shared buffer holds at most ", kMost, '.');
  const size_t size = kPageBytes + round_up(std::max<size_t>(1, lead + bytes), kPageBytes);
  Segment segment = Segment::create(size, size);
  is_offered(segment) = true;
  return segment;
}

}  // namespace

Region::Region(size_t bytes)
    : segment_(create_segment(0, bytes)),
      data_(segment_.data() + kPageBytes),
      bytes_(bytes),
      owner_(getpid()) {}

Region::Region(void* memory, size_t bytes)
    : segment_(create_segment(within_page(memory), bytes)),
      data_(static_cast<std::byte*>(memory)),
      bytes_(bytes),
      registered_(true),
      owner_(getpid()) {
  // Moving pages that a file or another process backs would cut that tie without a word.
  require(is_mapped_as(memory, bytes, "rw-p"), "share", "The ", bytes, " bytes at ", memory,
          " are not all private, writable memory. They may be registered or shared already.");
  const size_t head = std::min(bytes, (kPageBytes - within_page(memory)) % kPageBytes);
  moved_ = data_ + head;
  if (const size_t whole = (bytes - head) / kPageBytes * kPageBytes; whole > 0) {
    std::memcpy(mirror(moved_), moved_, whole);
    segment_.map_over(moved_, offset_of(moved_), whole);
    moved_bytes_ = whole;
    [[maybe_unused]] static const int watching = pthread_atfork(
        [] { Moved::all().mutex.lock(); }, [] { Moved::all().mutex.unlock(); }, make_all_private);
    const std::scoped_lock lock(Moved::all().mutex);
    Moved::all().regions.insert(this);
  }
}

Region::~Region() {
  const std::scoped_lock lock(Moved::all().mutex);
  Moved::all().regions.erase(this);
  if (!make_private()) {
    is_offered(segment_) = false;  // The caller keeps the segment's pages instead.
  } else if (getpid() == owner_) {
    // Frees the pages although peers map them, and so withdraws too.
    madvise(segment_.data(), segment_.size(), MADV_REMOVE);
  }
}

bool Region::make_private() {
  if (moved_bytes_ == 0) {
    return true;
  }
  void* copy =
      mmap(nullptr, moved_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy == MAP_FAILED) {
    return false;
  }
  std::memcpy(copy, mirror(moved_), moved_bytes_);
  if (mremap(copy, moved_bytes_, moved_bytes_, MREMAP_MAYMOVE | MREMAP_FIXED, moved_) ==
      MAP_FAILED) {
    munmap(copy, moved_bytes_);
    return false;
  }
  moved_bytes_ = 0;
  return true;
}

// In a forked child, whose heap must be its own.
void Region::make_all_private() {
  for (Region* region : std::exchange(Moved::all().regions, {})) {
    region->make_private();
  }
  Moved::all().mutex.unlock();
}

size_t Region::offset_of(const void* start) const {
  return kPageBytes + within_page(data_) + (static_cast<const std::byte*>(start) - data_);
}

template <class Copy>
void Region::for_each_edge(const void* start, size_t bytes, const Copy& copy) const {
  std::byte* begin = data_ + (static_cast<const std::byte*>(start) - data_);
  std::byte* end = begin + bytes;
  if (registered_ && begin < moved_) {
    copy(begin, std::min(end, moved_) - begin);
  }
  if (registered_ && end > moved_ + moved_bytes_) {
    begin = std::max(begin, moved_ + moved_bytes_);
    copy(begin, end - begin);
  }
}

void Region::export_edges(const void* start, size_t bytes) const {
  for_each_edge(start, bytes,
                [&](std::byte* edge, size_t size) { std::memcpy(mirror(edge), edge, size); });
}

void Region::import_edges(const void* start, size_t bytes) const {
  for_each_edge(start, bytes,
                [&](std::byte* edge, size_t size) { std::memcpy(edge, mirror(edge), size); });
}

void Regions::add(const std::shared_ptr<Region>& own, int rank,
                  const std::vector<std::string>& addresses, const std::vector<size_t>& sizes) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(sets_, [](const auto& entry) {
    return entry.second.own.expired() && std::ranges::none_of(entry.second.segments, is_offered);
  });
  std::erase_if(by_address_, [&](const auto& entry) {
    const auto set = sets_.find(entry.second);
    return set == sets_.end() || set->second.own.expired();
  });
  const uint32_t number = ++added_;
  require(number < 1U << (64 - Location::kOffsetBits), "share", "This communicator has shared ",
          number - 1, " buffers, which is its limit. Reuse buffers, or create a new one.");
  Set set{.own = own, .own_bytes = own->bytes(), .own_rank = rank, .segments = {}};
  for (size_t peer = 0; peer < addresses.size(); ++peer) {
    set.segments.push_back(Segment::open(addresses[peer], sizes[peer]));
    set.segments.back().close_file();
  }
  sets_.emplace(number, std::move(set));
  by_address_[own->data()] = number;
}

Regions::Found Regions::find(const void* start, size_t bytes) const {
  const std::scoped_lock lock(mutex_);
  const auto below = by_address_.lower_bound(static_cast<const std::byte*>(start));
  if (below == by_address_.end()) {
    return {};
  }
  const Set& set = sets_.at(below->second);
  const size_t offset =
      reinterpret_cast<uintptr_t>(start) - reinterpret_cast<uintptr_t>(below->first);
  auto region =
      offset <= set.own_bytes && bytes <= set.own_bytes - offset ? set.own.lock() : nullptr;
  if (!region) {
    return {};
  }
  const Location location{.offset = region->offset_of(start), .region = below->second};
  return {std::move(region), location};
}

std::byte* Regions::resolve(int rank, Location location, size_t bytes) const {
  const std::scoped_lock lock(mutex_);
  const auto set = sets_.find(location.region);
  if (set == sets_.end()) {
    return nullptr;
  }
  const Segment& segment = set->second.segments[rank];
  return is_offered(segment) && location.offset + bytes <= segment.size()
             ? segment.data() + location.offset
             : nullptr;
}

void Regions::withdraw() const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [number, set] : sets_) {
    is_offered(set.segments[set.own_rank]) = false;
  }
}

}  // namespace plait::comm
