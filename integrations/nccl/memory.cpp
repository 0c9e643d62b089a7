// NCCL's allocations, registrations and windows, and the one-sided calls on those.
#include <sys/mman.h>

#include "nccl/group.h"

namespace plait::nccl {

/// ncclWaitSignalDesc_t.
struct Expectation {
  int count;
  int peer;
  int signal;
  int context;
};

namespace {

/// Its member frees it at the latest.
struct Window {
  std::weak_ptr<Member> member;
  char* memory;
  size_t bytes;
  plait_window_t window;
};

auto& allocations = *new Handles<void>("from ncclMemAlloc, or it was freed");
auto& registrations = *new Handles<void>("a registration, or it was deregistered");
auto& all_windows = *new Handles<Window>("a window, or it was deregistered");

std::shared_ptr<void> allocate(size_t bytes) {
  const KeptGpu kept;
  void* memory = nullptr;
  if (const int gpu = current_gpu(); gpu != kNoGpu) {
    plait_device_t device = open_gpu(gpu);
    check(plait_device_alloc(device, bytes, &memory));
    return {memory, [device](void* owned) { plait_device_free(device, owned); }};
  }
  // Whole private pages, which a window lets the other ranks map.
  memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    refuse(kSystemError, "Cannot allocate ", bytes, " bytes: ", system_error_text(), '.');
  }
  return {memory, [bytes](void* owned) { munmap(owned, bytes); }};
}

Window window_of(void* handle, const MemberPointer& member) {
  Window window = *all_windows.find(handle);
  if (window.member.lock() != member) {
    refuse(kInvalidArgument, "The window belongs to another communicator.");
  }
  return window;
}

/// The number that Plait has for a context's signal.
int signal_of(const Member& member, int peer, int signal, int context, unsigned flags) {
  const int each = member.config.signals > 0
                       ? std::min(member.config.signals, PLAIT_SIGNALS)
                       : std::max(PLAIT_SIGNALS / std::max(member.config.contexts, 1), 1);
  if (signal < 0 || signal >= each || context < 0 || context >= PLAIT_SIGNALS / each) {
    refuse(kInvalidArgument, "There is no signal ", signal, " in context ", context, ". Plait has ",
           PLAIT_SIGNALS, " in all, and ", each, " in each context.");
  }
  if (peer < 0 || peer >= member.ranks || flags != 0) {
    refuse(kInvalidArgument, "The peer is ", peer, " and the flags are ", flags,
           ". Use a rank from 0 to ", member.ranks - 1, ", and 0.");
  }
  if (member.signals == 0) {
    refuse(kInvalidUsage,
           "The communicator has no signals yet. Register a window, or set rmaEagerInit.");
  }
  return context * each + signal;
}

void give_signal(const MemberPointer& member, void* stream, int peer, int signal) {
  const auto start = [=, window = member->signals](const Operands&, plait_request_t* request) {
    return plait_signal(window, peer, signal, request);
  };
  submit({.member = member, .stream = stream, .start = start, .phase = Phase::kPut});
}

void* address_in(void* handle, size_t offset, const std::function<int(const Member&)>& peer) {
  const Window window = *all_windows.find(handle);
  const MemberPointer member = window.member.lock();
  if (!member || offset >= window.bytes) {
    refuse(kInvalidArgument, "Offset ", offset, " is not in a window of ", window.bytes,
           " bytes, or its communicator was destroyed.");
  }
  void* memory = nullptr;
  check(plait_window_peer(window.window, peer(*member), &memory));
  return memory != nullptr ? static_cast<char*>(memory) + offset : nullptr;
}

}  // namespace

NCCL_FUNCTION(Result, MemAlloc, void** memory, size_t bytes) {
  return answer(__func__, [&] {
    given(memory, "ptr") = nullptr;
    if (bytes > 0) {
      const auto owner = allocate(bytes);
      *memory = allocations.add(owner, owner.get());
    }
  });
}

NCCL_FUNCTION(Result, MemFree, void* memory) {
  return answer(__func__, [&] {
    if (const KeptGpu kept; memory != nullptr) {
      allocations.take(memory);
    }
  });
}

// A hint that one rank may give alone, whereas Plait shares memory only by a collective.
NCCL_FUNCTION(Result, CommRegister, void* comm, void* /*memory*/, size_t /*bytes*/, void** handle) {
  return answer(__func__, [&] {
    member_of(comm);
    void*& result = given(handle, "handle");
    result = registrations.add(nullptr);
  });
}

NCCL_FUNCTION(Result, CommDeregister, void* comm, void* handle) {
  return answer(__func__, [&] {
    member_of(comm);
    if (handle != nullptr) {
      registrations.take(handle);
    }
  });
}

NCCL_FUNCTION(Result, CommWindowRegister, void* comm, void* memory, size_t bytes, void** handle,
              int /*flags*/) {
  return answer_in_group(__func__, [&] {
    const MemberPointer member = active_member_of(comm);
    given(handle, "win") = nullptr;
    const bool fits = member->gpu == kNoGpu || is_on_gpu(memory);
    const auto open = [=] {
      member->open_signals();
      // A window of no bytes is refused on every rank, so that none waits for this one.
      Window window = {member, static_cast<char*>(memory), bytes, 0};
      const auto status =
          plait_window_register(member->comm, memory, fits ? bytes : 0, &window.window);
      if (!fits) {
        refuse(kInvalidArgument,
               "A rank with a GPU has its windows in that GPU's memory. Use ncclMemAlloc.");
      }
      check(status);
      member->windows.push_back(window.window);
      *handle = all_windows.add(std::make_shared<Window>(window));
    };
    return submit({.member = member, .run = open, .blocks = true});
  });
}

NCCL_FUNCTION(Result, CommWindowDeregister, void* comm, void* handle) {
  return answer(__func__, [&] {
    const MemberPointer member = member_of(comm);
    if (const KeptGpu kept; handle != nullptr) {
      const plait_window_t window = window_of(handle, member).window;
      all_windows.take(handle);
      std::erase(member->windows, window);
      // It waits for no collective: torch deregisters before it aborts one that hangs.
      check(plait_window_free(window));
    }
  });
}

NCCL_FUNCTION(Result, WinGetUserPtr, void* comm, void* window, void** memory) {
  return answer(__func__,
                [&] { given(memory, "outUserPtr") = window_of(window, member_of(comm)).memory; });
}

NCCL_FUNCTION(Result, GetPeerDevicePointer, void* window, size_t offset, int peer, void** memory) {
  return answer(__func__, [&] {
    given(memory, "outPtr") = address_in(window, offset, [&](const Member&) { return peer; });
  });
}

NCCL_FUNCTION(Result, GetLsaDevicePointer, void* window, size_t offset, int peer, void** memory) {
  return answer(__func__, [&] {
    if (peer != 0) {
      refuse(kInvalidArgument, "There is no rank ", peer, " in a load-store team of one.");
    }
    given(memory, "outPtr") = address_in(window, offset, &Member::rank);
  });
}

// Plait orders calls within a window, so the signal, which has its own, follows a flush.
NCCL_FUNCTION(Result, PutSignal, const void* input, size_t count, int type, int peer, void* handle,
              size_t offset, int signal, int context, unsigned flags, void* comm, void* stream) {
  return answer_in_group(__func__, [&] {
    const MemberPointer member = active_member_of(comm);
    const Window window = window_of(handle, member);
    const int number = signal_of(*member, peer, signal, context, flags);
    if (offset > window.bytes || count > (window.bytes - offset) / size_of(type)) {
      refuse(kInvalidArgument, count, " elements at offset ", offset, " do not fit a window of ",
             window.bytes, " bytes.");
    }
    if (const size_t bytes = count * size_of(type); bytes > 0) {
      Call call = {.member = member, .stream = stream, .start = {}, .phase = Phase::kPut};
      Call flush = call;
      call.operands.input = &given(static_cast<const char*>(input), "localbuff");
      call.input_bytes = bytes;
      call.start = [=](const Operands& operands, plait_request_t* request) {
        return plait_put(operands.input, bytes, window.window, peer, offset, request);
      };
      flush.start = [=](const Operands&, plait_request_t* request) {
        return plait_flush(window.window, peer, request);
      };
      submit(std::move(call));
      submit(std::move(flush));
    }
    give_signal(member, stream, peer, number);
  });
}

NCCL_FUNCTION(Result, Signal, int peer, int signal, int context, unsigned flags, void* comm,
              void* stream) {
  return answer_in_group(__func__, [&] {
    const MemberPointer member = active_member_of(comm);
    give_signal(member, stream, peer, signal_of(*member, peer, signal, context, flags));
  });
}

// NCCL waits for further signals, and Plait for a total.
NCCL_FUNCTION(Result, WaitSignal, int count, const Expectation* expectations, void* comm,
              void* stream) {
  return answer_in_group(__func__, [&] {
    const MemberPointer member = active_member_of(comm);
    if (count < 1) {
      refuse(kInvalidArgument, "`nDesc` is ", count, ". Describe at least one wait.");
    }
    std::vector<Call> waits;
    for (const Expectation& each : std::span(&given(expectations, "signalDescs"), count)) {
      const int signal = signal_of(*member, each.peer, each.signal, each.context, 0);
      if (each.count < 1) {
        refuse(kInvalidArgument, "`opCnt` is ", each.count, ". Wait for at least one signal.");
      }
      const auto start = [each, signal, &own = *member](const Operands&, plait_request_t* request) {
        const uint64_t total = own.awaited[{each.peer, signal}] += each.count;
        return plait_wait_signal(own.signals, each.peer, signal, total, request);
      };
      waits.push_back({.member = member, .stream = stream, .start = start, .phase = Phase::kWait});
    }
    for (Call& wait : waits) {
      submit(std::move(wait));
    }
  });
}

}  // namespace plait::nccl
