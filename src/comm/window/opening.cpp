#include "comm/window/opening.h"

#include <unistd.h>

#include <algorithm>
#include <sstream>
#include <utility>

#include "base/arithmetic.h"
#include "comm/regroup.h"
#include "comm/vendor/library.h"

namespace plait::comm {
namespace {

constexpr std::string_view kOpening = "window";

// What a rank tells the others of its buffer.
struct Exhibit {
  enum Kind : int { kUnmappable, kSegment, kDeviceHandle, kLibrarys };

  size_t bytes = 0;
  int kind = kUnmappable;
  std::string board = "-";
  size_t segment_bytes = 0;
  size_t offset = 0;
  std::string address = {};  // Any bytes. Of a library's, the first rank that this one reaches.

  std::string text() const {
    return concat(bytes, ' ', kind, ' ', board, ' ', segment_bytes, ' ', offset, ' ', address);
  }
  static Exhibit parse(const std::string& text) {
    Exhibit shown;
    std::istringstream in(text);
    in >> shown.bytes >> shown.kind >> shown.board >> shown.segment_bytes >> shown.offset;
    shown.address = text.substr(static_cast<size_t>(in.tellg()) + 1);
    return shown;
  }
};

template <class Item>
std::shared_ptr<Item> within(Segment segment, size_t offset) {
  const auto owner = std::make_shared<Segment>(std::move(segment));
  owner->close_file();
  return {owner, reinterpret_cast<Item*>(owner->data() + offset)};
}

std::shared_ptr<Region> region_of(void* memory, size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE);
  if (bytes == 0 || (reinterpret_cast<uintptr_t>(memory) | bytes) % page != 0) {
    return nullptr;
  }
  try {
    return std::make_shared<Region>(memory, bytes);
  } catch (const UsageError&) {  // It is a file's, or shared already. Messages still reach it.
    return nullptr;
  }
}

void clear(const std::shared_ptr<Device>& device, const Device::Memory& memory, size_t bytes,
           Duration timeout) {
  constexpr size_t kPiece = size_t{1} << 20;
  const std::vector<std::byte> zeros(std::min(bytes, kPiece));
  Staging staging(device, timeout, kPiece);
  for (size_t done = 0; done < bytes;) {  // After the first piece, it copies its own zeros.
    const size_t more = std::min(bytes - done, std::max(done, kPiece));
    carry({.data = done == 0 ? zeros.data() : memory.get(), .on_device = done > 0},
          {.data = memory.get() + done, .on_device = true}, more, &staging);
    done += more;
  }
}

class Opening {
 public:
  Opening(const WindowWish& wish, const Fabric& fabric, uint32_t number)
      : wish_(wish),
        fabric_(fabric),
        parts_{number, wish.bytes, fabric.group(), fabric.topology()} {
    parts_.mappings.resize(fabric.group().ranks);
  }

  std::string prepare(Duration timeout) {
    Exhibit own{.bytes = wish_.bytes};
    auto& [data, board] = parts_.mappings[parts_.group.rank];
    const size_t room = std::max<size_t>(wish_.bytes, 1);
    if (wish_.on_device) {
      require(fabric_.staging() != nullptr, kOpening, "The communicator has no device.");
      parts_.device = fabric_.staging()->device();
    }
    if (wish_.memory) {
      require(*wish_.memory != nullptr || wish_.bytes == 0, kOpening, "`memory` is null.");
      const std::vector<int>& hosts = parts_.topology.host_of;
      if (!wish_.on_device && std::ranges::count(hosts, hosts[parts_.group.rank]) > 1) {
        region_ = region_of(*wish_.memory, wish_.bytes);
      }
      data = {region_, static_cast<std::byte*>(*wish_.memory)};
    } else if (wish_.made) {
      parts_.made = wish_.made;
      data = {wish_.made, wish_.made->memory.get()};
      clear(parts_.device, data, room, timeout);
      const auto first =
          std::ranges::find_if(wish_.made->peers, [](void* at) { return at != nullptr; });
      if (first != wish_.made->peers.end()) {
        own.kind = Exhibit::kLibrarys;
        own.address = concat(fabric_.members()[first - wish_.made->peers.begin()]);
      }
    } else if (wish_.on_device) {
      data = parts_.device->allocate_coherent(room);
      clear(parts_.device, data, room, timeout);
      if (fabric_.has_ipc()) {
        own.kind = Exhibit::kDeviceHandle;
        own.address = parts_.device->export_memory(data.get(), room);
      }
    } else {
      region_ = std::make_shared<Region>(room);
      data = {region_, region_->data()};
    }
    if (region_) {
      own.kind = Exhibit::kSegment;
      own.segment_bytes = region_->segment().size();
      own.offset = region_->offset_of(data.get());
      own.address = region_->segment().address();
    }
    board_ = std::make_shared<Segment>(Segment::create(board_bytes(), board_bytes()));
    board = {board_, reinterpret_cast<Board*>(board_->data())};
    own.board = board_->address();
    return own.text();
  }

  /// Says whether every rank maps every other.
  bool hear(const std::vector<std::string>& answers) {
    const Group& group = parts_.group;
    bool all_map = true;
    for (int rank = 0; rank < group.ranks; ++rank) {
      shown_.push_back(Exhibit::parse(answers[rank]));
      require(shown_[rank].bytes == shown_[0].bytes, kOpening, "The window has ", shown_[0].bytes,
              " bytes on ", group.name(0), " but ", shown_[rank].bytes, " on ", group.name(rank),
              ". Give it one size on all ranks.");
      all_map &= rank == 0 || can_map(0, rank);
    }
    return all_map;
  }

  WindowParts map() {
    for (int peer = 0; peer < parts_.group.ranks; ++peer) {
      if (peer == parts_.group.rank || !can_map(parts_.group.rank, peer)) {
        continue;
      }
      parts_.mappings[peer] = {memory_of(peer),
                               within<Board>(Segment::open(shown_[peer].board, board_bytes()), 0)};
    }
    return parts_;
  }

  std::shared_ptr<Region> finish() {
    board_->close_file();
    return region_;
  }

 private:
  size_t board_bytes() const {
    return round_up(Board::bytes_for(parts_.group.ranks),
                    static_cast<size_t>(sysconf(_SC_PAGESIZE)));
  }

  std::shared_ptr<std::byte> memory_of(int peer) const {
    const Exhibit& shown = shown_[peer];
    if (shown.kind == Exhibit::kLibrarys) {
      return {wish_.made,
              static_cast<std::byte*>(wish_.made->peers[fabric_.rank_in_cluster(peer)])};
    }
    return shown.kind == Exhibit::kSegment
               ? within<std::byte>(Segment::open(shown.address, shown.segment_bytes), shown.offset)
               : parts_.device->import_memory(shown.address, std::max<size_t>(wish_.bytes, 1));
  }

  bool can_map(int one, int other) const {
    const std::vector<int>& hosts = parts_.topology.host_of;
    return hosts[one] == hosts[other] && shown_[one].kind == shown_[other].kind &&
           shown_[one].kind != Exhibit::kUnmappable &&
           (shown_[one].kind != Exhibit::kLibrarys || shown_[one].address == shown_[other].address);
  }

  const WindowWish& wish_;
  const Fabric& fabric_;
  WindowParts parts_;
  std::shared_ptr<Region> region_;
  std::shared_ptr<Segment> board_;
  std::vector<Exhibit> shown_;
};

}  // namespace

OpenWindow open_window(const WindowWish& wish, const Fabric& fabric, Engine& engine,
                       const std::shared_ptr<Porter>& porter,
                       const std::function<std::unique_ptr<Fabric>()>& link) {
  const Gather gather = gather_through(engine, fabric.group(), kOpening);
  Opening opening(wish, fabric, porter->next_number());
  const bool all_map = opening.hear(gather([&] { return opening.prepare(engine.timeout); }));
  if (!all_map && !porter->is_connected()) {
    porter->connect(link());
  }
  std::shared_ptr<Window> window;
  gather([&] {
    window = std::make_shared<Window>(opening.map(), porter);
    return "";
  });
  return {window, opening.finish()};
}

}  // namespace plait::comm
