// What transfer engines say to each other. Every decoder takes any bytes, and gives nothing if they
// make no sense.
//
// After the handshake each end sends its name. Then either sends requests, and the other answers
// them in order: a write with a reply, a read with its data, unless it is refused, and a reply.
#pragma once

#include <string>
#include <vector>

#include "comm/net/address.h"
#include "comm/net/wire.h"

namespace plait::comm::transfer {

inline constexpr size_t kLongestName = 64;
inline constexpr size_t kMostPieces = size_t{1} << 16;
inline constexpr size_t kLongestNotice = size_t{1} << 20;
inline constexpr uint64_t kLongestTransfer = uint64_t{1} << 48;
/// Requests that one end may have sent without an answer.
inline constexpr size_t kMostUnanswered = 64;

/// "transfer1-TOKEN-PORT-ADDRESS", where 1 changes with any format here.
struct EngineAddress {
  Token token;
  Endpoint endpoint;

  /// Throws a UsageError, which does not quote the text: it may hold a secret.
  static EngineAddress parse(const std::string& text);
  std::string text() const;
};

/// Bytes of a region.
struct Place {
  Token key;
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

enum class Kind : uint16_t { kName, kWrite, kRead, kData, kReply };
enum class Verdict : uint16_t { kDone, kWrongKey, kOutside, kDeregistered, kTooManyNotices };

/// A message is its head, its places, its text and, of a write or of data, its payload.
struct Head {
  Kind kind = Kind::kName;
  Verdict verdict = Verdict::kDone;
  uint32_t culprit = 0;  ///< The piece that a reply refuses.
  uint32_t places = 0;
  uint32_t text_bytes = 0;  ///< Of a name, or of a write's notice.
  uint64_t bytes = 0;       ///< Of all the pieces. In a reply, of the culprit's region.

  size_t body_bytes() const { return places * sizeof(Place) + text_bytes; }
};

struct Body {
  std::vector<Place> places = {};
  std::string text = {};
};

bool is_name(std::string_view text);
/// Throws a UsageError.
void require_within_limits(std::string_view operation, size_t pieces, size_t notice_bytes);

/// Counts the body into the head.
std::string encode(Head head, const Body& body = {});
std::optional<Head> decode_head(std::string_view bytes);
std::optional<Body> decode_body(const Head& head, std::string_view bytes);

}  // namespace plait::comm::transfer
