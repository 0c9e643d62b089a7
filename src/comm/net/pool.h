#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>

namespace plait::comm {

inline constexpr size_t kLine = 64;  ///< Bytes in a cache line.

/// Finds whether memory that peers read is best written past the caches. Where reader and writer
/// share no cache, as on two chiplets, taking the reader's lines back is slower than going through
/// memory. Where they share one it is far faster. Threads and virtual processors move, so this is
/// timed now and then.
class Streaming {
 public:
  /// Up to this, the lines can be taken back ahead of time, and a stream's fence costs too much.
  static constexpr size_t kSmall = 2048;
  static constexpr size_t kProbeBytes = size_t{8} << 10;

  bool is_better_for(size_t bytes) const { return bytes > kSmall && votes_ > 0; }
  /// Of each payload that is written.
  void count(size_t bytes) { unprobed_ += bytes; }
  bool is_probe_due(size_t bytes) const {
    return bytes > kSmall && unprobed_ >= kBytesBetweenProbes;
  }
  /// Overwrites kProbeBytes of two free rooms, which peers read a lap ago.
  void probe(std::byte* one, std::byte* other);

 private:
  static constexpr size_t kBytesBetweenProbes = size_t{2} << 20;

  size_t unprobed_ = 0;
  int votes_ = 0;  // For streaming, less those against.
};

/// Hands out a sender's staging memory in a circle, and takes it back in the same order.
class Pool {
 public:
  Pool(std::byte* start, size_t capacity) : start_(start), capacity_(capacity) {}

  std::byte* start() const { return start_; }
  /// Aligned to a cache line; null if there is none now.
  std::byte* find_room(size_t bytes);
  /// Until the reader's count of `released` messages reaches `number`.
  void lend(const std::byte* room, size_t bytes, const std::atomic<uint64_t>& released,
            uint64_t number);

  /// Whether the room last found is best written past the caches.
  bool prefers_streaming() const { return streams_; }
  /// Starts to take back the lines that another small payload of `bytes` would get.
  void anticipate(size_t bytes) const;

 private:
  struct Loan {
    size_t offset;
    const std::atomic<uint64_t>* released;
    uint64_t number;
  };

  std::byte* fit(size_t bytes);
  bool take_back();

  std::byte* start_;
  size_t capacity_;
  size_t head_ = 0;
  std::deque<Loan> loans_;
  Streaming streaming_;
  bool streams_ = false;
};

/// Fetches a cache line in the state in which it can be written at once.
inline void prefetch_to_write(const void* line) {
#ifdef __x86_64__
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(line)));
#else
  __builtin_prefetch(line, 1);
#endif
}

}  // namespace plait::comm
