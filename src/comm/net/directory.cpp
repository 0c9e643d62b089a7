#include "comm/net/directory.h"

#include <iomanip>
#include <sstream>
#include <utility>

namespace plait::comm {

std::string Directory::notice_of(const Registration& own) {
  const std::scoped_lock lock(mutex_);
  const Shelf& shelf = own.shelf();
  require(shelf.bytes >> Location::kOffsetBits == 0 &&
              (added_ + 1) >> (64 - Location::kOffsetBits) == 0,
          "share", "A communicator registers fewer than 2^24 buffers, each below 1 TiB.");
  std::string notice = concat(shelf.address, ' ', shelf.bytes, ' ', shelf.keys.size());
  for (const std::string& key : shelf.keys) {
    notice += concat(' ', std::quoted(key));
  }
  std::erase_if(own_, [&](const auto& entry) {
    const bool is_gone = entry.second.registration.expired();
    notice += is_gone ? concat(' ', entry.second.number) : "";
    return is_gone;
  });
  return notice;
}

void Directory::add(const std::vector<std::string>& notices) {
  const std::scoped_lock lock(mutex_);
  ++added_;
  for (int rank = 0; std::cmp_less(rank, notices.size()); ++rank) {
    std::istringstream fields(notices[rank]);
    Shelf shelf;
    size_t keys = 0;
    fields >> shelf.address >> shelf.bytes >> keys;
    while (fields && shelf.keys.size() < keys) {
      fields >> std::quoted(shelf.keys.emplace_back());
    }
    shelves_[{rank, added_}] = std::make_shared<Shelf>(std::move(shelf));
    for (uint32_t gone = 0; fields >> gone;) {
      shelves_.erase({rank, gone});
    }
  }
}

void Directory::start_using(const std::shared_ptr<const Registration>& own) {
  const std::scoped_lock lock(mutex_);
  own_.emplace(own->shelf().address, Own{own, own->shelf().bytes, added_, own->is_on_device()});
  is_in_use_ = true;
}

// Buffers may overlap, so the nearest start below need not be the one.
Directory::Found Directory::find(const void* start, size_t bytes, bool on_device) const {
  const std::scoped_lock lock(mutex_);
  const auto address = reinterpret_cast<uintptr_t>(start);
  for (auto below = own_.lower_bound(address); below != own_.end(); ++below) {
    const Own& own = below->second;
    const uint64_t offset = address - below->first;
    if (own.is_on_device == on_device && offset <= own.bytes && bytes <= own.bytes - offset) {
      if (auto registration = own.registration.lock()) {
        return {std::move(registration), {.offset = offset, .region = own.number}};
      }
    }
  }
  return {};
}

std::shared_ptr<const Shelf> Directory::resolve(int rank, Location location, size_t bytes) const {
  const std::scoped_lock lock(mutex_);
  const auto entry = shelves_.find({rank, static_cast<uint32_t>(location.region)});
  return entry != shelves_.end() && location.offset + bytes <= entry->second->bytes ? entry->second
                                                                                    : nullptr;
}

}  // namespace plait::comm
