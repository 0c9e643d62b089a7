// Transfers between processes that come and go. include/plait/transfer.h has the contracts.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "comm/transfer/connection.h"
#include "comm/unique_id.h"

namespace plait::comm::transfer {

struct Memory {
  void* data = nullptr;
  size_t bytes = 0;
  std::shared_ptr<Device> device = {};  ///< Null on the host.
};

struct Piece {
  Memory memory;
  Token key;
  uint64_t offset = 0;
};

/// For any thread. It has one of its own, which moves all the bytes.
class Engine {
 public:
  static constexpr size_t kMostConnections = 4096;

  Engine(const std::optional<std::string>& name, Reach reach, Duration timeout);
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Does what destroying it does. Later calls, and those that wait, throw a UsageError.
  void close();
  const std::string& name() const;
  const std::string& address() const { return address_; }

  Token register_memory(const Memory& memory, Owner owner = {});
  void deregister(const Token& key);

  Peer connect(const std::string& address);
  void disconnect(Peer peer);
  /// What errors call it. Throws the failure that ended the connection, if it has ended.
  std::string check(Peer peer);

  std::shared_ptr<Transfer> write(Peer peer, std::span<const Piece> pieces, std::string notice = {},
                                  Owner owner = {});
  std::shared_ptr<Transfer> read(Peer peer, std::span<const Piece> pieces, Owner owner = {});
  std::shared_ptr<Transfer> notify(Peer peer, std::string notice);
  std::optional<Notice> receive(Duration timeout);

 private:
  struct State;
  class Call;

  std::shared_ptr<Transfer> start(std::string_view operation, Kind kind, Peer peer,
                                  std::span<const Piece> pieces, std::string notice, Owner owner);

  std::unique_ptr<State> state_;
  std::string address_;
};

}  // namespace plait::comm::transfer
