#include "nccl/launch.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <set>

namespace plait::nccl {
namespace {

double value_of_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  const double size = exponent == 31  ? (fraction == 0 ? INFINITY : NAN)
                      : exponent == 0 ? std::ldexp(fraction, -24)
                                      : std::ldexp(1024 + fraction, exponent - 25);
  return bits >> 15 != 0 ? -size : size;
}

/// Integers wrap, so each may count as signed.
double factor_of(uint64_t bits, int type) {
  switch (type) {
    case PLAIT_FLOAT16:
      return value_of_half(bits);
    case PLAIT_BFLOAT16:
      return std::bit_cast<float>(static_cast<uint32_t>(bits << 16));
    case PLAIT_FLOAT32:
      return std::bit_cast<float>(static_cast<uint32_t>(bits));
    case PLAIT_FLOAT64:
      return std::bit_cast<double>(bits);
    default:
      const auto whole = static_cast<int64_t>(bits);
      if (constexpr int64_t kMost = int64_t{1} << 53; whole > kMost || whole < -kMost) {
        refuse(kInvalidArgument, "The scalar ", whole, " is beyond 2^53. Multiply by it first.");
      }
      return static_cast<double>(whole);
  }
}

class Launch {
 public:
  explicit Launch(std::span<Call> calls) : calls_(calls) {}

  void run() {
    for (Call& call : calls_) {
      prepare(call);
    }
    start(Phase::kPut);
    start(Phase::kTogether);
    start(Phase::kWait);
    for (const auto& [member, host, scratch, bytes] : results_) {
      check(plait_device_copy(member->device, host, scratch, bytes, PLAIT_TO_HOST));
    }
    for (const auto& [member, stream] : other_streams_) {
      wait_for_event(stream, member->mark(streams_[member]));
    }
  }

 private:
  void prepare(Call& call) {
    Member& member = *call.member;
    if (member.gpu == kNoGpu) {
      waits_ = true;
    } else {
      order(member, call.stream);
      if (call.launch_event != nullptr) {
        member.on_gpu(&plait_device_adaptor_t::record, call.launch_event, call.stream);
      }
      stage(call);
    }
    if (call.scale) {
      call.operands.reduction = plait_scaled_sum(factor_of(scalar_of(call), call.scale->type));
    }
  }

  /// Plait takes one stream for a member, so the first waits for the others, and they for it.
  void order(Member& member, void* stream) {
    const auto [first, is_new] = streams_.emplace(&member, stream);
    if (is_new) {
      check(plait_comm_set_stream(member.comm, stream));
    } else if (stream != first->second && other_streams_.emplace(&member, stream).second) {
      wait_for_event(first->second, member.mark(stream));
    }
  }

  /// A member with a GPU gives Plait only that GPU's memory, as its cluster's library needs.
  void stage(Call& call) {
    Member& member = *call.member;
    const auto stand_in_for = [&](const void* buffer, size_t bytes) -> void* {
      if (bytes == 0 || is_on_gpu(buffer)) {
        return nullptr;
      }
      waits_ = true;
      return member.scratch(slots_[&member]++, bytes);
    };
    auto& [input, output, reduction] = call.operands;
    if (void* const copy = stand_in_for(input, call.input_bytes)) {
      member.await(call.stream);
      check(plait_device_copy(member.device, copy, input, call.input_bytes, PLAIT_TO_DEVICE));
      input = copy;
    }
    if (void* const copy = stand_in_for(output, call.output_bytes)) {
      results_.push_back({&member, std::exchange(output, copy), copy, call.output_bytes});
    }
  }

  static uint64_t scalar_of(const Call& call) {
    auto [type, scalar, value] = *call.scale;
    if (scalar == nullptr) {
      return value;
    }
    Member& member = *call.member;
    if (member.gpu != kNoGpu) {
      member.await(call.stream);
    }
    if (member.gpu != kNoGpu && is_on_gpu(scalar)) {
      check(plait_device_copy(member.device, &value, scalar, size_of(type), PLAIT_TO_HOST));
    } else {
      std::memcpy(&value, scalar, size_of(type));
    }
    return value;
  }

  void start(Phase phase) {
    const auto is_due = [&](const Call& call) { return call.phase == phase; };
    const bool is_group = phase == Phase::kTogether && std::ranges::count_if(calls_, is_due) > 1;
    if (is_group) {
      check(plait_group_start());
    }
    for (const Call& call : calls_) {
      if (is_due(call) && is_group) {
        call.start(call.operands, nullptr);  // The group's end repeats a refusal.
      } else if (is_due(call)) {
        submit([&](plait_request_t* request) { return call.start(call.operands, request); });
      }
    }
    if (is_group) {
      submit(plait_group_end);
    }
  }

  template <class Start>
  void submit(const Start& start) {
    plait_request_t request = nullptr;
    const Verdict verdict = verdict_on(start(waits_ ? nullptr : &request));
    if (verdict.result != kSuccess) {
      if (verdict.result != kInvalidArgument) {
        std::ranges::for_each(calls_, &Member::note_failed_call, &Call::member);
      }
      throw Refusal(verdict);
    }
    if (request != nullptr) {
      const auto work = std::make_shared<Work>(request);
      for (const auto& [member, stream] : streams_) {
        member->track(work);
      }
    }
  }

  struct StagedResult {
    Member* member;
    void* host;
    const void* scratch;
    size_t bytes;
  };

  std::span<Call> calls_;
  bool waits_ = false;
  std::map<Member*, void*> streams_;
  std::set<std::pair<Member*, void*>> other_streams_;
  std::map<Member*, size_t> slots_;
  std::vector<StagedResult> results_;
};

}  // namespace

void launch(std::span<Call> calls) {
  const KeptGpu kept;
  Launch(calls).run();
}

size_t size_of(int type) {
  constexpr std::array<size_t, 12> kSizes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  if (type < 0 || type >= std::ssize(kSizes)) {
    refuse(kInvalidArgument, "There is no type ", type, ". Use a constant such as ncclFloat32.");
  }
  return kSizes.at(type);
}

}  // namespace plait::nccl
