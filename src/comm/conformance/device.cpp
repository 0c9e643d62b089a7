#include "comm/conformance/device.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <future>
#include <span>
#include <thread>
#include <utility>

#include "comm/conformance/encoding.h"
#include "comm/net/descriptor.h"
#include "comm/net/segment.h"
#include "comm/numbering.h"
#include "comm/reduce.h"

namespace plait::comm {
namespace {

struct ReductionCase {
  int sources;
  size_t count;
  uint32_t wide;  ///< A bit for each source, and the one above them all for the target.
  bool is_in_place;
  double factor;
};

/// Does to a model in host memory what it asks of the device, and compares the two.
class DeviceTrial {
 public:
  DeviceTrial(const Device& device, Duration timeout) : device_(device), timeout_(timeout) {}

  // A failed check may leave work behind that still uses the memory.
  ~DeviceTrial() {
    guarded([&] { finish(stream_), finish(other_); });
  }
  DeviceTrial(const DeviceTrial&) = delete;
  DeviceTrial& operator=(const DeviceTrial&) = delete;

  void memory() {
    std::vector<std::pair<Device::Memory, size_t>> blocks;
    for (const size_t bytes : {1, 63, 4097, 65537}) {
      blocks.emplace_back(device_.allocate(bytes), bytes);
      const Device::Memory pinned = device_.allocate_pinned(bytes);
      for (const void* start : {blocks.back().first.get(), pinned.get()}) {
        expect(start != nullptr && reinterpret_cast<uintptr_t>(start) % 64 == 0, bytes,
               " bytes were allocated at ", start, ", which is no multiple of 64.");
      }
      std::memset(pinned.get(), 1, bytes);
    }
    std::ranges::sort(blocks);
    for (size_t i = 1; i < blocks.size(); ++i) {
      expect(blocks[i - 1].first.get() + blocks[i - 1].second <= blocks[i].first.get(),
             "two allocations overlap.");
    }
  }

  void copies() {
    for (const size_t bytes : {1, 3, 64, 4099, 70001}) {
      fill(kSmall);
      copy(stream_, 2 * bytes % 61, kSmall - bytes - 5, bytes, PLAIT_TO_DEVICE);
      copy(stream_, kSmall / 2 + bytes % 7, 1, bytes, PLAIT_WITHIN_DEVICE);
      compare(stream_, 0, kSmall, concat("after copies of ", bytes, " bytes"));
      compare(stream_, kSmall / 2 + 3, bytes, concat("in a copy of ", bytes, " bytes"));
    }
  }

  // Each copy reads what the one before wrote, and is shorter.
  void stream_order() {
    fill(kBytes);
    for (size_t from = 0, bytes = kBytes / 2; bytes >= 8; from += bytes, bytes /= 2) {
      copy(stream_, from + bytes, from, bytes / 2, PLAIT_WITHIN_DEVICE);
    }
    compare(stream_, 0, kBytes, "after a chain of copies");
  }

  // On another thread, which has selected no device. Null is the default stream.
  void events() {
    std::async(std::launch::async, [&] {
      for (const Device::Handle& stream : {stream_, other_, Device::Handle()}) {
        fill(kBytes);
        compare(stream, 0, kBytes, "when the event after a copy was done");
      }
    }).get();
  }

  void hold() {
    fill(kSmall);
    const Device::Handle before = device_.create_event();
    const Device::Handle after = device_.create_event();
    device_.record(before, other_.get());
    device_.record(after, other_.get());
    Device::Handle gate = device_.hold(other_.get());
    auto meanwhile = std::async(std::launch::async, [&] {
      device_.call(table().copy, other_.get(), at(kBytes - 64), at(0), 64, PLAIT_WITHIN_DEVICE);
      device_.record(after, other_.get());
      device_.wait(before, timeout_);
      device_.allocate(kSmall);
      device_.allocate_pinned(kSmall);
      if (claims(DataType::kFloat32, Reduction::kSum)) {
        reduce(DataType::kFloat32, Reduction::kSum, {2, 5, 0, false, 1});
      }
      fill(kSmall);
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      expect(!device_.is_done(after), "the stream went on although it was held.");
    });
    const bool went_on = meanwhile.wait_for(timeout_) == std::future_status::ready;
    gate.reset();
    expect(went_on, "while one stream was held, work on another, or freeing memory, had to wait.");
    meanwhile.get();
    device_.wait(after, timeout_);
    std::memcpy(&model_[kBytes - 64], model_.data(), 64);
    compare(stream_, kBytes - 64, 64, "after a copy that was held");
  }

  // The first stream has reached its gate by the time that the second is let go.
  void several_holds() {
    const Device::Handle event = device_.create_event();
    Device::Handle first = device_.hold(other_.get());
    Device::Handle second = device_.hold(other_.get());
    device_.record(event, other_.get());
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    device_.hold(stream_.get());
    finish(stream_);
    second.reset();
    finish(stream_);
    expect(!device_.is_done(event), "a stream passed two holds when one was released.");
    std::thread([&] { first.reset(); }).join();
    device_.wait(event, timeout_);
  }

  bool claims(DataType type, Reduction reduction) const {
    return table().can_reduce != nullptr &&
           table().can_reduce(device_.handle(), number_of(type), number_of(reduction)) != 0;
  }

  /// Returns how many the device claims, of those that exist.
  std::pair<int, int> reductions() {
    static constexpr std::array<ReductionCase, 4> kCases = {{{1, 301, 1, false, 3},
                                                             {2, 255, 0, true, -2.3},
                                                             {3, 257, 0x102, true, 0.7},
                                                             {8, 33, 0x141, false, 1e10}}};
    std::pair<int, int> tally;
    for (int i = 0; i < kDataTypes * kReductions; ++i) {
      const auto type = static_cast<DataType>(i / kReductions);
      const auto reduction = static_cast<Reduction>(i % kReductions);
      const bool exists = reducer_for(type, reduction).reduce != nullptr;
      tally.second += exists ? 1 : 0;
      if (!claims(type, reduction)) {
        continue;
      }
      expect(exists, "it claims the ", name_of(reduction), " of ", name_of(type),
             ", which has none.");
      ++tally.first;
      for (const ReductionCase& each : kCases) {
        reduce(type, reduction, each);
      }
      if (reduction == Reduction::kSum) {
        reduce(type, reduction, {2, 9001, 2, false, 1});
      }
    }
    return tally;
  }

  void dmabuf() {
    constexpr size_t kStart = 5003;
    constexpr size_t kLength = 70001;
    fill(kSmall);
    int number = -1;
    uint64_t offset = 0;
    device_.call(table().export_dmabuf, at(kStart), kLength, &number, &offset);
    const Descriptor file([&] { return number; });
    const size_t end = offset + kLength;
    const off_t size = lseek(file.number(), 0, SEEK_END);
    expect(std::cmp_greater_equal(size, end), "the descriptor has ", size, " bytes, not ", end,
           '.');
    // Not every driver lets the host map one.
    void* const mapped = mmap(nullptr, end, PROT_READ, MAP_SHARED, file.number(), 0);
    if (mapped != MAP_FAILED) {
      const int order = std::memcmp(static_cast<char*>(mapped) + offset, &model_[kStart], kLength);
      munmap(mapped, end);
      expect(order == 0, "the descriptor has other bytes at its offset, ", offset, '.');
    }
  }

  void buffers() {
    std::array<void*, 2> buffers = {};
    std::array<size_t, 2> offsets = {};
    for (size_t i = 0; i < 2; ++i) {
      device_.call(table().find_buffer, at(i * (kBytes - 1)), &buffers.at(i), &offsets.at(i));
    }
    expect(
        buffers[0] != nullptr && buffers[0] == buffers[1] && offsets[1] - offsets[0] == kBytes - 1,
        "the first and last bytes of an allocation are not that far apart in one buffer.");
  }

  // Shared memory. It can be mapped anew only if unmapping works.
  void mapped_memory() {
    constexpr size_t kCount = 1001;
    const auto segment = std::make_shared<Segment>(Segment::create(kSmall, kSmall));
    const Device::Memory host(segment, segment->data());
    Device::Memory mapped = device_.map_host(host, kSmall);
    fill(kSmall);
    device_.call(table().copy, stream_.get(), host.get(), at(0), kSmall, PLAIT_TO_HOST);
    finish(stream_);
    expect(std::memcmp(host.get(), model_.data(), kSmall) == 0, "a copy to it was wrong.");
    if (claims(DataType::kInt32, Reduction::kSum)) {
      plait_reduce_t work = {};
      work.sources[0] = mapped.get();
      work.target = mapped.get() + kSmall - 4 * kCount;
      work.count = kCount;
      work.source_count = work.divisor = 1;
      work.type = PLAIT_INT32;
      work.reduction = PLAIT_SUM;
      device_.call(table().reduce, stream_.get(), &work);
      finish(stream_);
      expect(std::memcmp(host.get() + kSmall - 4 * kCount, model_.data(), 4 * kCount) == 0,
             "a kernel found other memory at its address.");
    }
    mapped.reset();
    device_.map_host(host, kSmall);
  }

 private:
  static constexpr size_t kBytes = size_t{1} << 20;
  static constexpr size_t kSmall = kBytes / 4;

  template <class... Parts>
  static void expect(bool holds, const Parts&... parts) {
    if (!holds) {
      fail("conform", parts...);
    }
  }

  const DeviceAdaptor& table() const { return device_.table(); }
  std::byte* at(size_t offset) const { return memory_.get() + offset; }

  uint64_t random() {
    seed_ = seed_ * 6364136223846793005U + 1442695040888963407U;
    return seed_ ^ seed_ >> 32;
  }

  void finish(const Device::Handle& stream) {
    device_.record(event_, stream.get());
    device_.wait(event_, timeout_);
  }

  /// Within the device, or to it from `sent_`.
  void copy(const Device::Handle& stream, size_t to, size_t from, size_t bytes,
            plait_direction_t direction) {
    const bool is_within = direction == PLAIT_WITHIN_DEVICE;
    device_.call(table().copy, stream.get(), at(to), is_within ? at(from) : sent_.get() + from,
                 bytes, direction);
    std::memcpy(&model_[to], is_within ? &model_[from] : sent_.get() + from, bytes);
  }

  void scramble(size_t bytes) {
    for (uint64_t& word : std::span(reinterpret_cast<uint64_t*>(sent_.get()), bytes / 8)) {
      word = random();
    }
  }

  void fill(size_t bytes) {
    scramble(bytes);
    copy(stream_, 0, 0, bytes, PLAIT_TO_DEVICE);
    finish(stream_);
  }

  /// To the same place in `got_`, whose next byte must stay as it is.
  void fetch(const Device::Handle& stream, size_t start, size_t bytes) {
    std::memset(got_.get() + start, 0x5a, bytes + 1);
    device_.call(table().copy, stream.get(), got_.get() + start, at(start), bytes, PLAIT_TO_HOST);
    finish(stream);
    expect(got_.get()[start + bytes] == std::byte{0x5a}, "a copy of ", bytes, " bytes wrote more.");
  }

  void compare(const Device::Handle& stream, size_t start, size_t bytes, const std::string& when) {
    fetch(stream, start, bytes);
    const std::byte* const got = got_.get() + start;
    if (std::memcmp(got, &model_[start], bytes) != 0) {
      expect(false, when, ", byte ", std::mismatch(got, got + bytes, &model_[start]).first - got,
             " of ", bytes, " was wrong.");
    }
  }

  // Each buffer has a slot, and starts one element into it.
  void reduce(DataType type, Reduction reduction, const ReductionCase& shape) {
    const Reducer& reducer = reducer_for(type, reduction);
    const uint32_t wide = reducer.wide_bytes == size_of(type) ? 0 : shape.wide;
    const auto is_wide = [&](int buffer) { return (wide >> buffer & 1) != 0; };
    const auto encoding_of = [&](int buffer) {
      return Encoding(type, is_wide(buffer) ? reducer.wide_bytes : size_of(type));
    };
    const size_t slot = (shape.count + 2) * 8;
    const size_t end = slot * (shape.sources + 1);
    const bool is_scaled = reduction == Reduction::kScaledSum;
    plait_reduce_t work = {};
    work.count = shape.count;
    work.factor = shape.factor;
    work.wide_sources = wide & 0xff;
    work.scaled = is_scaled ? 0x5bU & ~wide & ((1U << shape.sources) - 1) : 0;
    work.source_count = shape.sources;
    work.is_target_wide = is_wide(PLAIT_MOST_SOURCES);
    work.divisor = reduction == Reduction::kAverage ? shape.sources + 4 : 1;
    work.type = number_of(type);
    work.reduction = number_of(reduction);

    scramble(end);
    std::vector<Source> sources;
    for (int s = 0; s < shape.sources; ++s) {
      const Encoding encoding = encoding_of(s);
      const size_t start = s * slot + encoding.bytes;
      for (size_t i = 0; i < shape.count; ++i) {
        const uint64_t bits = random();
        const uint64_t value =
            type == DataType::kBool ? bits & 1 : encoding.shape(bits, random(), i % 5);
        std::memcpy(sent_.get() + start + i * encoding.bytes, &value, encoding.bytes);
      }
      work.sources[s] = at(start);
      sources.push_back({&model_[start], is_wide(s), (work.scaled >> s & 1) != 0});
    }
    copy(stream_, 0, 0, end, PLAIT_TO_DEVICE);

    const Encoding result = encoding_of(PLAIT_MOST_SOURCES);
    const size_t first = (shape.is_in_place ? 1 : shape.sources) * slot;
    const Target target{&model_[first + result.bytes], work.is_target_wide != 0};
    work.target = at(first + result.bytes);
    device_.call(table().reduce, stream_.get(), &work);
    reducer.reduce({sources, std::span(&target, 1), work.count, work.factor, work.divisor});
    fetch(stream_, first, slot);
    for (size_t i = 0; i < shape.count + 2; ++i) {
      const uint64_t got = result.read(got_.get() + first + i * result.bytes);
      const uint64_t due = result.read(&model_[first + i * result.bytes]);
      if (got != due && !(result.is_nan(got) && result.is_nan(due))) {
        expect(false, "in the ", name_of(reduction), " of ", shape.sources, " sources of ",
               shape.count, " x ", name_of(type), ", element ", static_cast<int64_t>(i) - 1,
               " has the bits 0x", std::hex, got, ", not 0x", due, '.');
      }
    }
  }

  const Device& device_;
  const Duration timeout_;
  const Device::Memory memory_ = device_.allocate(kBytes);
  const Device::Memory sent_ = device_.allocate_pinned(kBytes);
  const Device::Memory got_ = device_.allocate_pinned(kBytes + 1);
  const Device::Handle stream_ = device_.create_stream();
  const Device::Handle other_ = device_.create_stream();
  const Device::Handle event_ = device_.create_event();
  std::vector<std::byte> model_ = std::vector<std::byte>(kBytes);
  uint64_t seed_ = 1;
};

}  // namespace

std::vector<std::string> check_device(const std::shared_ptr<Device>& device, Duration timeout) {
  std::vector<std::string> passed = {"memory"};
  try {
    DeviceTrial trial(*device, timeout);
    trial.memory();
    const auto check = [&](bool applies, const char* name, void (DeviceTrial::*body)()) {
      if (applies) {
        passed.emplace_back(name);
        (trial.*body)();
      }
    };
    const DeviceAdaptor& table = device->table();
    check(true, "copies", &DeviceTrial::copies);
    check(true, "stream order", &DeviceTrial::stream_order);
    check(true, "events", &DeviceTrial::events);
    passed.emplace_back("reductions");
    const auto [claimed, all] = trial.reductions();
    claimed > 0 ? void(passed.back() = concat(claimed, " of ", all, " reductions"))
                : passed.pop_back();
    check(device->can_hold(), "hold", &DeviceTrial::hold);
    check(device->can_hold(), "several holds", &DeviceTrial::several_holds);
    check(device->info().has_dmabuf != 0, "DMA-BUF", &DeviceTrial::dmabuf);
    check(table.find_buffer != nullptr, "buffers", &DeviceTrial::buffers);
    check(device->can_map_host(), "mapped memory", &DeviceTrial::mapped_memory);
  } catch (const Error& error) {
    fail("conform", device->name(), " fails the check \"", passed.back(), "\": ", error.message());
  }
  return passed;
}

}  // namespace plait::comm
