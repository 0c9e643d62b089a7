// The transfer engine of the C API.
#include "plait/transfer.h"

#include <bit>

#include "comm/api/boundary.h"
#include "comm/transfer/engine.h"

struct plait_engine : plait::comm::transfer::Engine {
  using Engine::Engine;
};

struct plait_transfer {
  std::shared_ptr<plait::comm::transfer::Transfer> transfer;
};

using namespace plait::comm;
using namespace plait::comm::api;
using plait::require;

namespace {

static_assert(PLAIT_MOST_PIECES == transfer::kMostPieces &&
              PLAIT_LONGEST_NOTICE == transfer::kLongestNotice);

transfer::Memory memory_on(plait_device_t device, void* memory, size_t bytes) {
  return {memory, bytes, device != nullptr ? device->device : nullptr};
}

std::vector<transfer::Piece> pieces_at(const plait_piece_t* pieces, size_t count,
                                       std::string_view operation) {
  transfer::require_within_limits(operation, count, 0);
  std::vector<transfer::Piece> result;
  for (size_t index = 0; index < count; ++index) {
    const auto& [memory, bytes, device, key, offset] =
        (&pointee(pieces, operation, "pieces"))[index];
    result.push_back({memory_on(device, memory, bytes), std::bit_cast<Token>(key), offset});
  }
  return result;
}

std::string notice_at(const void* notice, size_t bytes, std::string_view operation) {
  transfer::require_within_limits(operation, 0, bytes);
  return bytes == 0
             ? ""
             : std::string(&pointee(static_cast<const char*>(notice), operation, "notice"), bytes);
}

template <class Start>
plait_status_t start_transfer(plait_engine_t engine, plait_transfer_t* transfer,
                              std::string_view operation, const Start& start) {
  return status_of([&] {
    plait_transfer_t& result = cleared(transfer, operation, "transfer");
    result = new plait_transfer{start(pointee(engine, operation, "engine"))};
  });
}

}  // namespace

plait_status_t plait_engine_create(plait_engine_t* engine, const char* name, plait_reach_t reach,
                                   int64_t timeout_ms) {
  return status_of([&] {
    plait_engine_t& result = cleared(engine, "engine", "engine");
    require(reach == PLAIT_REACH_THIS_HOST || reach == PLAIT_REACH_NETWORK, "engine",
            "There is no reach ", reach, ". Use PLAIT_REACH_THIS_HOST or PLAIT_REACH_NETWORK.");
    result = new plait_engine(name != nullptr ? std::optional<std::string>(name) : std::nullopt,
                              reach == PLAIT_REACH_NETWORK ? Reach::kNetwork : Reach::kThisHost,
                              Duration(timeout_ms));
  });
}

plait_status_t plait_engine_destroy(plait_engine_t engine) {
  return status_of([&] { delete engine; });
}

plait_status_t plait_engine_address(plait_engine_t engine, const char** address) {
  return status_of([&] {
    pointee(address, "address", "address") = pointee(engine, "address", "engine").address().c_str();
  });
}

plait_status_t plait_engine_register(plait_engine_t engine, void* memory, size_t bytes,
                                     plait_device_t device, plait_key_t* key) {
  return status_of([&] {
    plait_key_t& result = pointee(key, "register", "key");
    result = std::bit_cast<plait_key_t>(
        pointee(engine, "register", "engine").register_memory(memory_on(device, memory, bytes)));
  });
}

plait_status_t plait_engine_deregister(plait_engine_t engine, const plait_key_t* key) {
  return status_of([&] {
    pointee(engine, "deregister", "engine")
        .deregister(std::bit_cast<Token>(pointee(key, "deregister", "key")));
  });
}

plait_status_t plait_engine_connect(plait_engine_t engine, const char* address,
                                    plait_peer_t* peer) {
  return status_of([&] {
    plait_peer_t& result = pointee(peer, "connect", "peer") = 0;
    result = pointee(engine, "connect", "engine").connect(&pointee(address, "connect", "address"));
  });
}

plait_status_t plait_engine_disconnect(plait_engine_t engine, plait_peer_t peer) {
  return status_of([&] { pointee(engine, "disconnect", "engine").disconnect(peer); });
}

plait_status_t plait_engine_check(plait_engine_t engine, plait_peer_t peer) {
  return status_of([&] { pointee(engine, "check", "engine").check(peer); });
}

plait_status_t plait_engine_write(plait_engine_t engine, plait_peer_t peer,
                                  const plait_piece_t* pieces, size_t count, const void* notice,
                                  size_t notice_bytes, plait_transfer_t* transfer) {
  return start_transfer(engine, transfer, "write", [&](plait_engine& own) {
    return own.write(peer, pieces_at(pieces, count, "write"),
                     notice_at(notice, notice_bytes, "write"));
  });
}

plait_status_t plait_engine_read(plait_engine_t engine, plait_peer_t peer,
                                 const plait_piece_t* pieces, size_t count,
                                 plait_transfer_t* transfer) {
  return start_transfer(engine, transfer, "read", [&](plait_engine& own) {
    return own.read(peer, pieces_at(pieces, count, "read"));
  });
}

plait_status_t plait_engine_notify(plait_engine_t engine, plait_peer_t peer, const void* notice,
                                   size_t bytes, plait_transfer_t* transfer) {
  return start_transfer(engine, transfer, "notify", [&](plait_engine& own) {
    return own.notify(peer, notice_at(notice, bytes, "notify"));
  });
}

plait_status_t plait_engine_receive(plait_engine_t engine, int64_t timeout_ms, plait_peer_t* peer,
                                    const void** notice, size_t* bytes) {
  return status_of([&] {
    thread_local transfer::Notice last;
    pointee(peer, "receive", "peer") = 0;
    pointee(notice, "receive", "notice") = nullptr;
    pointee(bytes, "receive", "bytes") = 0;
    require(timeout_ms >= 0, "receive", "The timeout is ", timeout_ms, " ms. Make it 0 or more.");
    last = pointee(engine, "receive", "engine")
               .receive(Duration(timeout_ms))
               .value_or(transfer::Notice{});
    *peer = last.peer;
    *notice = last.text.data();
    *bytes = last.text.size();
  });
}

plait_status_t plait_transfer_test(plait_transfer_t transfer, int* done) {
  return status_of([&] {
    pointee(done, "transfer_test", "done") =
        pointee(transfer, "transfer_test", "transfer").transfer->is_done() ? 1 : 0;
  });
}

plait_status_t plait_transfer_wait(plait_transfer_t transfer) {
  return status_of([&] {
    const std::unique_ptr<plait_transfer> own(transfer);
    pointee(transfer, "transfer_wait", "transfer").transfer->wait();
  });
}
