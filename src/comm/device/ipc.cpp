// A sender writes into its own pool of device memory, which its peers have opened, and posts only
// where. Each receiver counts in host memory how far it has read.
#include "comm/device/ipc.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <sstream>
#include <utility>

#include "base/arithmetic.h"
#include "comm/net/segment.h"

namespace plait::comm {
namespace {

// In a header's count, which is far smaller: the payload is a Parcel.
constexpr uint64_t kIsParcel = uint64_t{1} << 63;
// A payload never wraps, so a ring may waste as much as the longest.
constexpr size_t kCollectiveRing = kWindowBytes + kLongestPayload;
constexpr size_t kPeerRing = 2 * kLongestPayload;

// Positions in a ring only grow.
struct Parcel {
  uint64_t start = 0;
  uint64_t bytes = 0;

  uint64_t end() const { return start + round_up(bytes, uint64_t{64}); }
};

class DeviceIpc final : public Transport {
 public:
  DeviceIpc(const Group& group, const std::vector<int>& near, const Device& device)
      : group_(group), peers_(group.ranks), pool_bytes_(kCollectiveRing + near.size() * kPeerRing) {
    for (size_t place = 0; place < near.size(); ++place) {
      peers_[near[place]].ring_offset = kCollectiveRing + place * kPeerRing;
    }
    own().pool = device.allocate(pool_bytes_);
    own().counters.emplace(Segment::create(counter_bytes(), counter_bytes()));
  }

  std::string offer(const Device& device) {
    std::string text = own().counters->address();
    for (const char byte : device.export_memory(own().pool.get(), pool_bytes_)) {
      text += concat(' ', int{byte});
    }
    return text;
  }

  void accept(int peer, const std::string& offer, const Device& device) {
    std::istringstream words(offer);
    std::string address;
    std::string handle;
    words >> address;
    for (int byte = 0; words >> byte;) {
      handle += static_cast<char>(byte);
    }
    peers_[peer].counters.emplace(Segment::open(address, counter_bytes())).close_file();
    peers_[peer].pool = device.import_memory(handle, pool_bytes_);
  }

  void wrap(std::unique_ptr<Transport> inner) {
    inner_ = std::move(inner);
    own().counters->close_file();
  }

  bool reaches_devices() const override { return true; }

  std::byte* reserve_on_device(Lane lane, std::span<const int> peers, size_t bytes) override {
    Ring& ring = ring_to(lane, peers.front());
    const size_t size = size_of_ring(lane);
    while (!ring.unread.empty() && std::ranges::all_of(ring.unread.front().readers, [&](int peer) {
      return read_by(peer, lane) >= ring.unread.front().parcel.end();
    })) {
      ring.unread.pop_front();
    }
    parcel_ = {ring.head % size + bytes > size ? round_up(ring.head, size) : ring.head, bytes};
    const bool fits =
        ring.unread.empty() || parcel_.end() - ring.unread.front().parcel.start <= size;
    room_ = fits && inner_->reserve(lane, peers, sizeof parcel_) != nullptr
                ? address_of(group_.rank, peers.front(), lane, parcel_)
                : nullptr;
    return room_;
  }

  std::byte* reserve(Lane lane, std::span<const int> peers, size_t bytes) override {
    room_ = nullptr;
    return inner_->reserve(lane, peers, bytes);
  }

  void post(Lane lane, std::span<const int> peers, const Header& header,
            const std::byte* payload) override {
    if (std::exchange(room_, nullptr) == nullptr) {
      return inner_->post(lane, peers, header, payload);
    }
    Ring& ring = ring_to(lane, peers.front());
    ring.unread.push_back({parcel_, {peers.begin(), peers.end()}});
    ring.head = parcel_.end();
    for (const int peer : peers) {
      peers_[peer].sent[index_of(lane)] = ring.head;
    }
    Header outer = header;
    outer.call.count |= kIsParcel;
    outer.bytes = sizeof parcel_;
    inner_->post(lane, peers, outer, reinterpret_cast<const std::byte*>(&parcel_));
  }

  // Device memory may not outlive its owner, as shared memory does.
  bool is_flushed(Lane lane, int peer) const override {
    return read_by(peer, lane) >= peers_[peer].sent[index_of(lane)] &&
           inner_->is_flushed(lane, peer);
  }

  Message peek(Lane lane, int peer) override {
    const Message message = inner_->peek(lane, peer);
    if (!message || (message.header->call.count & kIsParcel) == 0) {
      return message;
    }
    auto& [header, parcel] = peers_[peer].opened[index_of(lane)].emplace();
    std::memcpy(&parcel, message.payload, std::min<size_t>(sizeof parcel, message.header->bytes));
    if (parcel.bytes == 0 ||
        parcel.bytes > size_of_ring(lane) - parcel.start % size_of_ring(lane)) {
      fail("receive", "What ", group_.name(peer), " sent lies outside its device memory. ",
           "Give every rank the same build of Plait.");
    }
    header = *message.header;
    header.call.count &= ~kIsParcel;
    header.bytes = parcel.bytes;
    return {&header, address_of(peer, group_.rank, lane, parcel), true};
  }

  void release(Lane lane, int peer) override {
    if (const auto opened = std::exchange(peers_[peer].opened[index_of(lane)], std::nullopt)) {
      counter(group_.rank, peer, lane).store(opened->parcel.end(), std::memory_order_release);
    }
    inner_->release(lane, peer);
  }

  bool prefers_streaming() const override { return inner_->prefers_streaming(); }
  bool flush() override { return inner_->flush(); }
  bool has_ended(Lane lane, int peer) override { return inner_->has_ended(lane, peer); }
  void arm(std::vector<pollfd>& descriptors) override { inner_->arm(descriptors); }
  void disarm() override { inner_->disarm(); }
  Status status(int peer) const override { return inner_->status(peer); }
  void ask(int peer) override { inner_->ask(peer); }
  void announce() override { inner_->announce(); }

 private:
  struct Ring {
    struct Sent {
      Parcel parcel;
      std::vector<int> readers;
    };
    uint64_t head = 0;
    std::deque<Sent> unread;
  };
  struct Opened {
    Header header;
    Parcel parcel;
  };
  struct Peer {
    Device::Memory pool;
    std::optional<Segment> counters;
    size_t ring_offset = 0;  // In every pool: of the sends to this peer.
    Ring ring;
    std::array<uint64_t, kLanes> sent = {};
    std::array<std::optional<Opened>, kLanes> opened;
  };

  static size_t index_of(Lane lane) { return static_cast<size_t>(lane); }
  static size_t size_of_ring(Lane lane) {
    return lane == Lane::kCollective ? kCollectiveRing : kPeerRing;
  }
  size_t counter_bytes() const { return peers_.size() * kLanes * sizeof(uint64_t); }
  Peer& own() { return peers_[group_.rank]; }
  Ring& ring_to(Lane lane, int peer) {
    return lane == Lane::kCollective ? collective_ : peers_[peer].ring;
  }
  std::byte* address_of(int from, int to, Lane lane, const Parcel& parcel) const {
    return peers_[from].pool.get() + (lane == Lane::kCollective ? 0 : peers_[to].ring_offset) +
           parcel.start % size_of_ring(lane);
  }
  std::atomic<uint64_t>& counter(int reader, int writer, Lane lane) const {
    auto* const all = reinterpret_cast<std::atomic<uint64_t>*>(peers_[reader].counters->data());
    return all[writer * kLanes + index_of(lane)];
  }
  uint64_t read_by(int peer, Lane lane) const {
    return counter(peer, group_.rank, lane).load(std::memory_order_acquire);
  }

  const Group group_;
  std::vector<Peer> peers_;
  const size_t pool_bytes_;
  std::unique_ptr<Transport> inner_;
  Ring collective_;
  Parcel parcel_;              // The last that was reserved,
  std::byte* room_ = nullptr;  // and its place, until it is posted.
};

}  // namespace

std::unique_ptr<Transport> add_device_ipc(std::unique_ptr<Transport> transport,
                                          Rendezvous& rendezvous, const std::vector<int>& near,
                                          const Device* device) {
  const Group& group = rendezvous.group();
  std::unique_ptr<DeviceIpc> ipc;
  const auto with_remedy = [&](const std::string& topic, const std::function<std::string()>& act) {
    return rendezvous.step(topic, [&] {
      try {
        return device != nullptr ? act() : "";
      } catch (const Error& error) {
        fail("connect", "Cannot share the memory of ", device->name(), ". ", error.message(),
             " Set PLAIT_DEVICE_IPC=off to go through the host.");
      }
    });
  };
  const auto offers = with_remedy("ipc-offer", [&] {
    ipc = std::make_unique<DeviceIpc>(group, near, *device);
    return ipc->offer(*device);
  });
  with_remedy("ipc-open", [&] {
    for (const int peer : near) {
      if (peer != group.rank) {
        ipc->accept(peer, offers[peer], *device);
      }
    }
    return "";
  });
  if (!ipc) {
    return transport;
  }
  ipc->wrap(std::move(transport));
  return ipc;
}

}  // namespace plait::comm
