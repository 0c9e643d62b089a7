#include "checkpoint/safetensors.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/arithmetic.h"
#include "base/checksum.h"

namespace plait::checkpoint {
namespace {

using storage::kLengthBytes;

constexpr int64_t kBlock = Checksums::kBlockBytes;
// Moved at once, and so still in the cache for the checksum or the next copy.
constexpr int64_t kBurstBytes = 8 * kBlock;
constexpr int64_t kSyncEveryBytes = int64_t{8} << 20;

struct TypeName {
  std::string_view name;
  at::ScalarType dtype;
};

constexpr auto kTypeNames = std::to_array<TypeName>({{"F64", at::kDouble},
                                                     {"F32", at::kFloat},
                                                     {"F16", at::kHalf},
                                                     {"BF16", at::kBFloat16},
                                                     {"F8_E4M3", at::kFloat8_e4m3fn},
                                                     {"F8_E5M2", at::kFloat8_e5m2},
                                                     {"C64", at::kComplexFloat},
                                                     {"I64", at::kLong},
                                                     {"I32", at::kInt},
                                                     {"I16", at::kShort},
                                                     {"I8", at::kChar},
                                                     {"U64", at::kUInt64},
                                                     {"U32", at::kUInt32},
                                                     {"U16", at::kUInt16},
                                                     {"U8", at::kByte},
                                                     {"BOOL", at::kBool}});

bool is_plain_memory(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.is_cpu() && tensor.scalar_type() == dtype && tensor.is_contiguous() &&
         !tensor.is_conj() && !tensor.is_neg();
}

}  // namespace

std::string type_name(at::ScalarType dtype, const std::string& key) {
  const auto* const known = std::ranges::find(kTypeNames, dtype, &TypeName::dtype);
  require(known != kTypeNames.end(), "safetensors", "The format cannot hold ", key, " as ", dtype,
          ". Convert it first.");
  return std::string(known->name);
}

at::ScalarType type_named(const std::string& name) {
  return kTypeNames.at(std::ranges::find(kTypeNames, name, &TypeName::name) - kTypeNames.begin())
      .dtype;
}

Checksums::Checksums(const storage::Header& header) {
  int64_t blocks = 0;
  for (const auto& [key, entry] : header.entries) {
    if (key != kChecksumsKey) {
      first[key] = blocks;
      blocks += ceil_div(storage::count_bytes(entry.type, entry.shape).value_or(0), kBlock);
    }
  }
  table.resize(blocks);
}

SafetensorsReader::SafetensorsReader(const std::string& path) : file_(path, File::Mode::kRead) {
  int64_t length = -1;
  if (file_.size() >= kLengthBytes) {
    file_.read(0, &length, kLengthBytes);
  }
  if (length < 0 || length > std::min(storage::kLargestHeader, file_.size() - kLengthBytes)) {
    storage::damaged(path, "it has no whole header");
  }
  std::string text(length, ' ');
  file_.read(kLengthBytes, text.data(), length);
  header_ = storage::Header::parse(text, file_.size(), path);
  header_checksum_ = checksum(text);
}

uint64_t SafetensorsReader::use_checksums() {
  int64_t room = file_.size();
  for (const auto& [key, entry] : header_.entries) {
    room -= room < 0 ? 0 : entry.bytes;
  }
  const auto stored = header_.entries.find(kChecksumsKey);
  if (room >= 0) {
    checksums_ = Checksums(header_);
  }
  if (room < 0 || stored == header_.entries.end() ||
      stored->second.bytes != std::ssize(checksums_.table) * 8) {
    storage::damaged(file_.path(), "its checksums do not fit its tensors");
  }
  file_.read(stored->second.offset, checksums_.table.data(), stored->second.bytes);
  return checksum(checksums_.table, header_checksum_);
}

StoredTensors SafetensorsReader::tensors() const {
  StoredTensors tensors;
  for (const auto& [key, entry] : header_.entries) {
    tensors[key] = {type_named(entry.type), entry.shape};
  }
  return tensors;
}

uint64_t SafetensorsReader::fingerprint() const {
  uint64_t sum = 0;
  for (const auto& [key, entry] : header_.entries) {
    std::string start(std::min<int64_t>(entry.bytes, 4096), ' ');
    file_.read(entry.offset, start.data(), std::ssize(start));
    sum += checksum(start, checksum(key));
  }
  return sum;
}

at::Tensor SafetensorsReader::read(const std::string& key) {
  const auto& entry = find(key);
  auto whole = at::empty(entry.shape, type_named(entry.type));
  read_box(key, layout::whole_box(entry.shape), whole);
  return whole;
}

void SafetensorsReader::read_box(const std::string& key, const layout::Box& box,
                                 const at::Tensor& target) {
  if (box.empty()) {
    const auto scalar = at::empty({}, type_named(find(key).type));
    read_bytes(key, {0, scalar.element_size()}, static_cast<char*>(scalar.data_ptr()));
    target.copy_(scalar);
  } else if (target.numel() > 0) {
    read_slice(key, 0, box, target);
  }
}

void SafetensorsReader::read_into(const dtensor::ShardedTensor& shard, const std::string& key,
                                  const layout::Box& place) {
  const layout::Shape& stored = find(key).shape;
  const layout::Shape shape = layout::box_shape(place);
  const auto added = static_cast<int64_t>(shape.size() - std::min(shape.size(), stored.size()));
  layout::Shape padded = stored;
  padded.insert(padded.begin(), added, 1);
  require(padded == shape, "safetensors", key, " in ", file_.path(), " has the shape ",
          at::IntArrayRef(stored), ", but the model's config.json asks for ",
          at::IntArrayRef(shape), '.');
  for (const layout::Piece& piece : shard.layout.pieces(shard.group->getRank())) {
    if (const auto part = layout::intersect(piece.global, place)) {
      layout::Box box = layout::translate(*part, place, layout::whole_box(shape));
      box.erase(box.begin(), box.begin() + added);
      read_box(key, box,
               dtensor::box_view(shard.local, layout::translate(*part, piece.global, piece.local))
                   .view(layout::box_shape(box)));
    }
  }
}

const storage::Header::Entry& SafetensorsReader::find(const std::string& key) const {
  require(header_.entries.contains(key), "safetensors", file_.path(), " has no tensor ", key, '.');
  return header_.entries.at(key);
}

void SafetensorsReader::read_slice(const std::string& key, int64_t start,
                                   std::span<const layout::Range> box, const at::Tensor& target) {
  const auto& entry = find(key);
  const at::ScalarType dtype = type_named(entry.type);
  layout::Shape shape(entry.shape.end() - std::ssize(box), entry.shape.end());
  shape.front() = 1;
  const int64_t row_bytes = storage::count_bytes(entry.type, shape).value_or(0);
  const bool spans_rows = target.sizes().slice(1) == at::IntArrayRef(shape).slice(1);
  const auto [first, rows] = box.front();
  start += first * row_bytes;
  if (spans_rows && is_plain_memory(target, dtype)) {
    read_bytes(key, {start, rows * row_bytes}, static_cast<char*>(target.data_ptr()));
    return;
  }
  // Rows of less than a few blocks are read whole: their checksums need all of them anyway.
  if (!spans_rows && (checksums_.first.empty() || row_bytes > 2 * kBlock)) {
    for (int64_t row = 0; row < rows; ++row) {
      read_slice(key, start + row * row_bytes, box.subspan(1), target[row]);
    }
    return;
  }
  shape.front() = std::clamp<int64_t>(4 * kBurstBytes / row_bytes, 1, rows);
  const auto slab = at::empty(shape, dtype);
  layout::Box wanted(box.begin(), box.end());
  for (int64_t row = 0; row < rows; row += shape.front()) {
    wanted.front() = {0, std::min(shape.front(), rows - row)};
    read_bytes(key, {start + row * row_bytes, wanted.front().size * row_bytes},
               static_cast<char*>(slab.data_ptr()));
    target.narrow(0, row, wanted.front().size).copy_(dtensor::box_view(slab, wanted));
  }
}

void SafetensorsReader::read_bytes(const std::string& key, layout::Range span, char* target) {
  const auto& entry = find(key);
  const bool checks = !checksums_.first.empty();
  const auto fetch = [&](int64_t begin, int64_t end, char* memory) {
    file_.read(entry.offset + begin, memory, end - begin);
    bytes_read_ += end - begin;
    for (int64_t at = begin; checks && at < end; at += kBlock) {
      if (checksum(memory + (at - begin), std::min(kBlock, end - at)) !=
          checksums_.table.at(checksums_.first.at(key) + at / kBlock)) {
        storage::damaged(file_.path(), "the bytes of ", key, " do not match their checksum");
      }
    }
  };
  const int64_t aligned_end =
      !checks || span.end() == entry.bytes ? span.end() : span.end() / kBlock * kBlock;
  for (int64_t at = span.offset, end = 0; at < span.end(); at = end) {
    if ((!checks || at % kBlock == 0) && at < aligned_end) {
      end = std::min(at + kBurstBytes, aligned_end);
      fetch(at, end, target + (at - span.offset));
    } else {
      const int64_t begin = at / kBlock * kBlock;
      std::string block(std::min(kBlock, entry.bytes - begin), ' ');
      fetch(begin, begin + std::ssize(block), block.data());
      end = std::min(begin + kBlock, span.end());
      block.copy(target + (at - span.offset), end - at, at - begin);
    }
  }
}

SafetensorsWriter::SafetensorsWriter(const std::string& path, const StoredTensors& tensors,
                                     const std::string& note)
    : file_(path, File::Mode::kCreate), unwritten_{{}, note} {
  for (const auto& [key, tensor] : tensors) {
    unwritten_.entries[key] = {type_name(tensor.dtype, key), tensor.shape};
  }
  if (!note.empty()) {
    checksums_ = Checksums(unwritten_);
    unwritten_.entries[kChecksumsKey] = {"I64", {std::ssize(checksums_.table)}};
  }
  const std::string text = unwritten_.lay_out();
  const int64_t length = std::ssize(text);
  file_.write(0, &length, kLengthBytes);
  file_.write(kLengthBytes, text.data(), length);
  if (!note.empty()) {
    table_offset_ = unwritten_.entries.extract(kChecksumsKey).mapped().offset;
  }
}

void SafetensorsWriter::write(const std::string& key, const at::Tensor& tensor) {
  const auto found = unwritten_.entries.extract(key);
  require(found && tensor.sizes() == at::IntArrayRef(found.mapped().shape), "safetensors",
          file_.path(), " expects no tensor ", key, " of shape ", tensor.sizes(), '.');
  const auto& [type, shape, offset, bytes] = found.mapped();
  const auto dense = is_plain_memory(tensor, type_named(type))
                         ? tensor
                         : at::empty(shape, type_named(type)).copy_(tensor.detach());
  const char* const memory = static_cast<const char*>(dense.const_data_ptr());
  for (int64_t begin = 0; begin < bytes; begin += kBurstBytes) {
    const int64_t end = std::min(begin + kBurstBytes, bytes);
    for (int64_t at = begin; !checksums_.first.empty() && at < end; at += kBlock) {
      checksums_.table[checksums_.first.at(key) + at / kBlock] =
          checksum(memory + at, std::min(kBlock, end - at));
    }
    file_.write(offset + begin, memory + begin, end - begin);
    if (unsynced_bytes_ += end - begin; unsynced_bytes_ >= kSyncEveryBytes) {
      file_.start_sync();
      unsynced_bytes_ = 0;
    }
  }
}

void SafetensorsWriter::finish() const {
  if (!unwritten_.entries.empty()) {
    fail("safetensors", unwritten_.entries.begin()->first, " was never written to ", file_.path(),
         '.');
  }
  file_.write(table_offset_, checksums_.table.data(), std::ssize(checksums_.table) * 8);
  file_.sync();
}

}  // namespace plait::checkpoint
