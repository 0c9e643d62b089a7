// Hands NCCL's calls to Plait, in the order of their streams.
#pragma once

#include <functional>
#include <span>

#include "nccl/member.h"

namespace plait::nccl {

/// What a call's buffers and reduction have become by the time that it starts.
struct Operands {
  const void* input = nullptr;
  void* output = nullptr;
  plait_reduction_t reduction = PLAIT_SUM;
};

/// A group's calls start in this order, so that none holds up one that it needs.
enum class Phase { kPut, kTogether, kWait };

struct Call {
  MemberPointer member;
  void* stream;
  std::function<plait_status_t(const Operands&, plait_request_t*)> start;
  Operands operands = {};
  size_t input_bytes = 0;
  size_t output_bytes = 0;
  std::optional<Scale> scale = {};
  void* launch_event = nullptr;
  Phase phase = Phase::kTogether;
};

/// Returns once streams are held for the calls. It waits for them where a buffer is the host's, or
/// Plait cannot hold a stream.
void launch(std::span<Call> calls);

/// Of an ncclDataType_t.
size_t size_of(int type);

}  // namespace plait::nccl
