// The built-in bootstrap: one process makes an id, and hands it to the ranks by any means.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "comm/bootstrap.h"

namespace plait::comm {

inline constexpr size_t kLongestUniqueId = 127;

enum class Reach : uint8_t { kThisHost, kNetwork };

class Doorway;
/// Listens on one address: loopback, or the host's first choice.
Doorway open_doorway(Reach reach);

/// One printable word that holds an address and a random token. A thread of this process serves
/// the store behind it until one whole group has come and gone, or `lifetime` is over.
std::string create_unique_id(Reach reach, Duration lifetime);

/// The store behind `id`, for one rank of the group that meets there.
std::unique_ptr<KeyValueStore> open_store(const std::string& id, const Group& group,
                                          Duration timeout);

}  // namespace plait::comm
