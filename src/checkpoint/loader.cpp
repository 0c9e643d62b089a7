#include "checkpoint/loader.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/checksum.h"
#include "memory/tier.h"

namespace plait::checkpoint {
namespace {

constexpr size_t kMostOpenFiles = 128;

}  // namespace

Loader::Loader(storage::Path folder)
    : folder_(std::move(folder)), manifest_(storage::Manifest::read(folder_)) {
  std::vector<int64_t> room;
  for (const auto& [name, bytes, checksum] : manifest_.files) {
    const File file(folder_ / name, File::Mode::kRead);
    if (file.size() != bytes) {
      storage::damaged(file.path(), "it has ", file.size(), " bytes, not ", bytes);
    }
    room.push_back(bytes);
  }
  // So no tensor can ask for more memory than its files have bytes.
  for (const auto& [name, tensor] : manifest_.tensors) {
    for (const auto& [file, key, box] : tensor.chunks) {
      room[file] -= storage::count_bytes(tensor.type, layout::box_shape(box)).value_or(0);
      if (room[file] < 0) {
        storage::damaged(folder_ / manifest_.files[file].name, "it is too short to hold ", name);
      }
    }
  }
}

StoredTensors Loader::tensors() const {
  StoredTensors tensors;
  for (const auto& [name, tensor] : manifest_.tensors) {
    tensors[name] = {type_named(tensor.type), tensor.shape};
  }
  return tensors;
}

void Loader::load(const std::vector<Part>& parts) {
  struct Read {
    const storage::Manifest::Chunk* chunk;
    layout::Box box;
    at::Tensor target;
  };
  std::vector<Read> reads;
  for (const Part& part : parts) {
    const auto& stored = find(part.name);
    require(stored.shape == part.shape, "checkpoint", part.name, " has the shape ",
            at::IntArrayRef(stored.shape), " in ", folder_.string(), ", not ",
            at::IntArrayRef(part.shape), '.');
    for (const auto& [global, local] : part.pieces) {
      for (const auto& chunk : stored.chunks) {
        if (const auto common = layout::intersect(global, chunk.box)) {
          const layout::Box origin = layout::whole_box(layout::box_shape(chunk.box));
          reads.push_back(
              {&chunk, layout::translate(*common, chunk.box, origin),
               dtensor::box_view(part.local, layout::translate(*common, global, local))});
        }
      }
    }
  }
  std::ranges::sort(reads, {},
                    [](const Read& read) { return std::tie(read.chunk->file, read.chunk->key); });
  for (const auto& [chunk, box, target] : reads) {
    SafetensorsReader& reader = open(chunk->file);
    const auto entry = reader.header().entries.find(chunk->key);
    if (entry == reader.header().entries.end() || chunk->key == kChecksumsKey ||
        entry->second.shape != layout::box_shape(chunk->box)) {
      storage::damaged(folder_ / manifest_.files[chunk->file].name, "it lacks ", chunk->key);
    }
    const int64_t before = reader.bytes_read();
    reader.read_box(chunk->key, box, target);
    memory::release_if_swapped(target);
    bytes_read_ += reader.bytes_read() - before;
  }
}

at::Tensor Loader::read(const std::string& name) {
  const auto& stored = find(name);
  auto whole = at::empty(stored.shape, type_named(stored.type));
  load({Part::of(name, whole)});
  return whole;
}

const storage::Manifest::Tensor& Loader::find(const std::string& name) const {
  const auto alias = manifest_.aliases.find(name);
  const auto found =
      manifest_.tensors.find(alias == manifest_.aliases.end() ? name : alias->second);
  require(found != manifest_.tensors.end(), "checkpoint", folder_.string(), " has no tensor ", name,
          '.');
  return found->second;
}

SafetensorsReader& Loader::open(size_t file) {
  if (!open_.contains(file) && open_.size() == kMostOpenFiles) {
    open_.clear();
  }
  const storage::Path path = folder_ / manifest_.files[file].name;
  const auto [entry, is_new] = open_.try_emplace(file, path);
  try {
    if (is_new && in_hex(entry->second.use_checksums()) != manifest_.files[file].checksum) {
      storage::damaged(path, "its header or its checksums have changed");
    }
  } catch (...) {
    open_.erase(entry);
    throw;
  }
  return entry->second;
}

}  // namespace plait::checkpoint
