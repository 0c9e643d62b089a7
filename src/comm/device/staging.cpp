#include "comm/device/staging.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"
#include "comm/numbering.h"

namespace plait::comm {
namespace {

constexpr size_t kRoomUnit = 64;

size_t bytes_of_run(bool is_wide, const Call& call, size_t count, size_t wide) {
  return count * (is_wide ? wide : size_of(call.type));
}

bool changes_nothing(const Call& call, const Operands& operands) {
  const Source& source = operands.sources.front();
  return operands.sources.size() == 1 && source.wide == operands.targets.front().wide &&
         call.reduction != Reduction::kScaledSum &&
         (call.reduction != Reduction::kAverage || operands.divisor == 1);
}

}  // namespace

Staging::Staging(std::shared_ptr<Device> device, Duration timeout, size_t room)
    : timeout(timeout),
      device_(std::move(device)),
      room_(round_up(std::max(room, kRoomUnit), kRoomUnit)),
      pinned_(device_->allocate_pinned(room_)),
      spare_(device_->allocate(room_)),
      stream_(device_->create_stream()),
      event_(device_->create_event()) {}

void Staging::make_room(size_t bytes) {
  if (used_ + bytes > room_) {
    finish();
  }
}

size_t Staging::take_room(size_t bytes) {
  return std::exchange(used_, used_ + round_up(bytes, kRoomUnit));
}

void Staging::queue(std::byte* to, const std::byte* from, size_t bytes,
                    plait_direction_t direction) {
  is_busy_ = true;
  device_->call(device_->table().copy, stream_.get(), to, from, bytes, direction);
  staged_bytes_ += direction == PLAIT_WITHIN_DEVICE ? 0 : bytes;
}

void Staging::upload(const std::byte* from, std::byte* to, size_t bytes) {
  std::byte* const pinned = pinned_.get() + take_room(bytes);
  std::memcpy(pinned, from, bytes);
  queue(to, pinned, bytes, PLAIT_TO_DEVICE);
}

void Staging::copy(const Source& from, const Target& to, size_t bytes) {
  if (bytes == 0 || (from.data == to.data && from.on_device == to.on_device)) {
    return;
  }
  if (!from.on_device && !downloads_.empty()) {
    finish();
  }
  if (from.on_device == to.on_device) {
    from.on_device ? queue(to.data, from.data, bytes, PLAIT_WITHIN_DEVICE)
                   : copy_bytes(from.data, to, bytes);
    return;
  }
  for (size_t done = 0; done < bytes; done += room_) {
    const size_t piece = std::min(room_, bytes - done);
    make_room(piece);
    if (to.on_device) {
      upload(from.data + done, to.data + done, piece);
    } else {
      std::byte* const pinned = pinned_.get() + take_room(piece);
      queue(pinned, from.data + done, piece, PLAIT_TO_HOST);
      downloads_.push_back({pinned, to.data + done, piece});
    }
  }
}

void Staging::combine(const Call& call, const Operands& operands) {
  if (operands.targets.empty()) {
    return;
  }
  const size_t wide = reduces(call.collective) ? reducer_for(call.type, call.reduction).wide_bytes
                                               : size_of(call.type);
  const bool ends_wide = operands.targets.front().wide;
  if (!reduces(call.collective) || changes_nothing(call, operands)) {
    for (const Target& target : operands.targets) {
      copy(operands.sources.front(), target, bytes_of_run(ends_wide, call, operands.count, wide));
    }
    return;
  }
  const DeviceAdaptor& table = device_->table();
  const bool has_kernel =
      std::ranges::any_of(operands.sources, &Source::on_device) && table.reduce != nullptr &&
      table.can_reduce(device_->handle(), number_of(call.type), number_of(call.reduction)) != 0;
  // A pass has room for each source, the sum so far, the result, and that for each target, so that
  // nothing within it makes room.
  const size_t runs = operands.sources.size() + 2 + operands.targets.size();
  const size_t pass = room_ / runs / kRoomUnit * kRoomUnit / wide;
  for (size_t done = 0; done < operands.count; done += pass) {
    const size_t count = std::min(pass, operands.count - done);
    downloads_.empty() ? make_room(runs * round_up(count * wide, kRoomUnit)) : finish();
    sources_.assign(operands.sources.begin(), operands.sources.end());
    for (Source& source : sources_) {
      source.data += bytes_of_run(source.wide, call, done, wide);
    }
    const size_t offset = bytes_of_run(ends_wide, call, done, wide);
    Target first = operands.targets.front();
    first.data += offset;
    const Operands part = {sources_, {&first, 1}, count, operands.factor, operands.divisor};
    const Source result =
        has_kernel ? reduce_on_device(call, part, wide) : reduce_on_host(call, part, wide);
    for (Target target : operands.targets) {
      target.data += offset;
      copy(result, target, bytes_of_run(ends_wide, call, count, wide));
    }
  }
}

// A kernel takes only so many sources, so more are added to a wide sum in turns.
Source Staging::reduce_on_device(const Call& call, const Operands& operands, size_t wide) {
  const Target& target = operands.targets.front();
  const auto spare = [&] { return spare_.get() + take_room(operands.count * wide); };
  std::byte* const sum = operands.sources.size() > PLAIT_MOST_SOURCES ? spare() : nullptr;
  std::byte* const result = target.on_device ? target.data : spare();
  plait_reduce_t work = {};
  work.count = operands.count;
  work.factor = operands.factor;
  work.type = number_of(call.type);
  work.reduction = number_of(call.reduction);
  const auto launch = [&](std::byte* into, bool is_wide, int divisor) {
    work.target = into;
    work.is_target_wide = is_wide ? 1 : 0;
    work.divisor = divisor;
    is_busy_ = true;
    device_->call(device_->table().reduce, stream_.get(), &work);
  };
  for (const Source& source : operands.sources) {
    if (work.source_count == PLAIT_MOST_SOURCES) {
      launch(sum, true, 1);
      work.sources[0] = sum;
      work.source_count = work.wide_sources = 1;
      work.scaled = 0;
    }
    std::byte* const twin = source.on_device ? nullptr : spare_.get() + used_;
    if (twin != nullptr) {
      upload(source.data, twin, bytes_of_run(source.wide, call, operands.count, wide));
    }
    const bool is_scaled = source.scaled && call.reduction == Reduction::kScaledSum;
    work.wide_sources |= (source.wide ? 1U : 0U) << work.source_count;
    work.scaled |= (is_scaled ? 1U : 0U) << work.source_count;
    work.sources[work.source_count++] = twin != nullptr ? twin : source.data;
  }
  launch(result, target.wide, operands.divisor);
  return {.data = result, .on_device = true};
}

Source Staging::reduce_on_host(const Call& call, const Operands& operands, size_t wide) {
  for (Source& source : sources_) {
    if (std::exchange(source.on_device, false)) {
      const size_t bytes = bytes_of_run(source.wide, call, operands.count, wide);
      std::byte* const pinned = pinned_.get() + take_room(bytes);
      queue(pinned, std::exchange(source.data, pinned), bytes, PLAIT_TO_HOST);
    }
  }
  device_->record(event_, stream_.get());
  device_->wait(event_, timeout);
  result_.resize(std::max(result_.size(), operands.count * wide));
  const Target result = {result_.data(), operands.targets.front().wide};
  reducer_for(call.type, call.reduction)
      .reduce({sources_, {&result, 1}, operands.count, operands.factor, operands.divisor});
  return {result.data};
}

void Staging::finish() {
  if (is_busy_) {
    device_->record(event_, stream_.get());
    device_->wait(event_, timeout);
    is_busy_ = false;
  }
  for (const auto& [pinned, target, bytes] : downloads_) {
    std::memcpy(target, pinned, bytes);
  }
  downloads_.clear();
  used_ = 0;
}

void Staging::abandon() noexcept {
  downloads_.clear();
  try {
    if (std::exchange(is_busy_, false)) {
      device_->record(event_, stream_.get());
      device_->wait(event_, std::chrono::seconds(1));
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): an earlier failure stands.
  }
}

}  // namespace plait::comm
