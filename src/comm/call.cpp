#include "comm/call.h"

namespace plait::comm {
namespace {

constexpr std::array<std::string_view, kMovedTypes> kTypeNames = {"int8",
                                                                  "uint8",
                                                                  "int32",
                                                                  "uint32",
                                                                  "int64",
                                                                  "uint64",
                                                                  "float16",
                                                                  "float32",
                                                                  "float64",
                                                                  "bfloat16",
                                                                  "int16",
                                                                  "bool",
                                                                  "uint16",
                                                                  "float8_e4m3fn",
                                                                  "float8_e5m2",
                                                                  "float8_e4m3fnuz",
                                                                  "float8_e5m2fnuz",
                                                                  "float8_e8m0fnu",
                                                                  "float4_e2m1fn_x2",
                                                                  "opaque bytes"};
constexpr std::array<std::string_view, kReductions> kReductionNames = {
    "sum", "product", "max", "min", "average", "scaled_sum", "and", "or", "xor"};
constexpr std::array<std::string_view, kCollectives> kCollectiveNames = {
    "barrier", "broadcast", "all_gather", "all_reduce",  "reduce_scatter", "reduce",
    "gather",  "scatter",   "all_to_all", "all_to_allv", "send",           "receive"};

}  // namespace

std::string_view name_of(DataType type) { return kTypeNames.at(static_cast<size_t>(type)); }

std::string_view name_of(Reduction reduction) {
  return kReductionNames.at(static_cast<size_t>(reduction));
}

std::string_view name_of(Collective collective) {
  return kCollectiveNames.at(static_cast<size_t>(collective));
}

std::ostream& operator<<(std::ostream& out, const Call& call) {
  out << name_of(call.collective) << '(';
  if (call.collective == Collective::kAllToAllV) {
    out << name_of(call.type);
  } else if (call.collective != Collective::kBarrier) {
    out << call.count << " x " << name_of(call.type);
  }
  if (reduces(call.collective)) {
    out << ", " << name_of(call.reduction);
  }
  if (has_root(call.collective)) {
    out << ", root " << call.root;
  }
  if (is_point_to_point(call.collective)) {
    out << (is_outgoing(call.collective) ? ", to " : ", from ");
    call.root == kAnyRank ? out << "any" : out << call.root;
  }
  return out << ')';
}

}  // namespace plait::comm
