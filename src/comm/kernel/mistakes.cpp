#include "comm/kernel/mistakes.h"

#include <array>

#include "base/error.h"

namespace plait::comm {

void refuse_mistake(const kernel::layout::Mistake& mistake, const Group& group, size_t bytes) {
  using enum kernel::layout::Fault;
  constexpr std::array kCalls = {"put",        "get",         "put_value", "signal",
                                 "put_signal", "wait_signal", "flush",     "barrier",
                                 "send",       "recv",        "pointer",   "signal_count"};
  const auto [call, fault, peer, first, second] = mistake;
  const auto missing = [](const char* what, int64_t number, int count) {
    return concat("There is no ", what, ' ', number, ". Use one from 0 to ", count - 1, '.');
  };
  std::string text;
  switch (fault) {
    case kPeer:
      text = missing("peer", peer, group.ranks);
      break;
    case kSignal:
      text = missing("signal", first, kernel::kSignals);
      break;
    case kBarrier:
      text = missing("barrier", first, kernel::kBarriers);
      break;
    case kChannel:
      text = missing("channel", first, kernel::kChannels);
      break;
    case kBounds:
      text = concat(first, " bytes at offset ", second, " lie outside the window, which has ",
                    bytes, " bytes.");
      break;
    case kAlignment:
      text = concat("The offset is ", first, ". Use a multiple of 8.");
      break;
    case kNull:
      text = concat("The buffer of ", first, " bytes is null.");
      break;
    case kFreed:
      text = concat("The window was freed on ", group.name(peer),
                    ". Free a window only once the other ranks are done with it.");
      break;
    case kSizes:
      text = concat("The size is ", first, " bytes here but ", second, " on ", group.name(peer),
                    ". Give a send and its receive one size.");
      break;
  }
  throw UsageError(concat("kernel ", kCalls.at(static_cast<size_t>(call))), text);
}

}  // namespace plait::comm
