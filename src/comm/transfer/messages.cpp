#include "comm/transfer/messages.h"

#include <algorithm>
#include <array>
#include <sstream>

#include "base/error.h"

namespace plait::comm::transfer {
namespace {

static_assert(sizeof(Head) == 24 && std::has_unique_object_representations_v<Head> &&
                  sizeof(Place) == 32 && std::has_unique_object_representations_v<Place>,
              "Change kFormat along with these.");

constexpr std::string_view kFormat = "transfer1";

bool is_sound(const Head& head) {
  if (head.kind == Kind::kReply) {
    return head.verdict <= Verdict::kTooManyNotices && head.body_bytes() == 0;
  }
  const bool is_request = head.kind == Kind::kWrite || head.kind == Kind::kRead;
  const size_t longest_text = head.kind == Kind::kName    ? kLongestName
                              : head.kind == Kind::kWrite ? kLongestNotice
                                                          : 0;
  return head.kind < Kind::kReply && head.verdict == Verdict::kDone && head.culprit == 0 &&
         head.places <= (is_request ? kMostPieces : 0) && head.text_bytes <= longest_text &&
         head.bytes <= kLongestTransfer;
}

}  // namespace

EngineAddress EngineAddress::parse(const std::string& text) {
  std::array<std::string, 5> fields;
  std::istringstream words(text);
  for (std::string& field : fields) {
    std::getline(words, field, '-');
  }
  const auto token = Token::parse(fields[1]);
  const auto endpoint = Endpoint::parse(fields[3], fields[2]);
  require(fields[0] == kFormat && token && endpoint && fields[4].empty(), "connect", "These ",
          text.size(), " characters are not an engine's address, which reads ", kFormat,
          "-TOKEN-PORT-ADDRESS. Pass it on unchanged, and run the same version of Plait.");
  return {*token, *endpoint};
}

std::string EngineAddress::text() const {
  return concat(kFormat, '-', token.text(), '-', endpoint.port, '-', endpoint.address);
}

bool is_name(std::string_view text) {
  return !text.empty() && text.size() <= kLongestName &&
         std::ranges::all_of(text, [](char letter) { return letter >= ' ' && letter <= '~'; });
}

void require_within_limits(std::string_view operation, size_t pieces, size_t notice_bytes) {
  require(pieces <= kMostPieces, operation, "A transfer has at most ", kMostPieces, " pieces, not ",
          pieces, ". Make several.");
  require(notice_bytes <= kLongestNotice, operation, "A notice has at most ", kLongestNotice,
          " bytes, not ", notice_bytes, ". Write them to a region.");
}

std::string encode(Head head, const Body& body) {
  head.places = body.places.size();
  head.text_bytes = body.text.size();
  std::string bytes(reinterpret_cast<const char*>(&head), sizeof head);
  bytes.reserve(sizeof head + head.body_bytes());
  for (const Place& place : body.places) {
    bytes.append(reinterpret_cast<const char*>(&place), sizeof place);
  }
  bytes += body.text;
  return bytes;
}

std::optional<Head> decode_head(std::string_view bytes) {
  Head head;
  bytes.copy(reinterpret_cast<char*>(&head), sizeof head);
  return bytes.size() == sizeof head && is_sound(head) ? std::optional(head) : std::nullopt;
}

std::optional<Body> decode_body(const Head& head, std::string_view bytes) {
  if (bytes.size() != head.body_bytes()) {
    return std::nullopt;
  }
  Body body{std::vector<Place>(head.places)};
  uint64_t left = head.bytes;
  for (Place& place : body.places) {
    bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&place), sizeof place));
    if (place.bytes > left) {
      return std::nullopt;
    }
    left -= place.bytes;
  }
  body.text = bytes;
  if ((head.kind < Kind::kData && left != 0) || (head.kind == Kind::kName && !is_name(bytes))) {
    return std::nullopt;
  }
  return body;
}

}  // namespace plait::comm::transfer
