// Tensors in and out of safetensors files. A checkpoint's files also hold a table of checksums: one
// for each block of each tensor, so that a part can be checked without reading the rest.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <span>
#include <string>
#include <vector>

#include "dtensor/sharded_tensor.h"
#include "storage/file.h"
#include "storage/header.h"

namespace plait::checkpoint {

inline constexpr const char* kChecksumsKey = "__checksums__";

struct StoredTensor {
  at::ScalarType dtype;
  layout::Shape shape;
};

using StoredTensors = std::map<std::string, StoredTensor>;

/// As the format writes it, such as "BF16". Throws for a type that it lacks.
std::string type_name(at::ScalarType dtype, const std::string& key);
at::ScalarType type_named(const std::string& name);

/// Where each tensor's blocks begin in the table, which takes the tensors in the order of their
/// keys.
struct Checksums {
  static constexpr int64_t kBlockBytes = int64_t{1} << 16;

  Checksums() = default;
  explicit Checksums(const storage::Header& header);

  std::map<std::string, int64_t> first;
  std::vector<uint64_t> table;
};

/// Reads parts of tensors without touching the rest of the file.
class SafetensorsReader {
 public:
  /// Checks the whole header against the file's size.
  explicit SafetensorsReader(const std::string& path);

  /// From now on checks all that it reads. Returns the checksum of the header and the table.
  uint64_t use_checksums();

  const storage::Header& header() const { return header_; }
  StoredTensors tensors() const;
  int64_t file_bytes() const { return file_.size(); }
  int64_t bytes_read() const { return bytes_read_; }
  /// Of each tensor's key and first bytes: enough to tell one model's weights from another's.
  uint64_t fingerprint() const;

  at::Tensor read(const std::string& key);
  /// `target` has the shape of `box`, and any type, strides and device.
  void read_box(const std::string& key, const layout::Box& box, const at::Tensor& target);

  /// Fills this rank's pieces of `shard` from `key`, which holds the box `place` of the whole
  /// tensor (the stored shape may leave out that box's leading dims of size 1).
  void read_into(const dtensor::ShardedTensor& shard, const std::string& key,
                 const layout::Box& place);

 private:
  const storage::Header::Entry& find(const std::string& key) const;
  /// `box` lies in the last dims of the tensor, in the slice that begins at its byte `start`.
  void read_slice(const std::string& key, int64_t start, std::span<const layout::Range> box,
                  const at::Tensor& target);
  void read_bytes(const std::string& key, layout::Range span, char* target);

  File file_;
  storage::Header header_;
  uint64_t header_checksum_ = 0;
  Checksums checksums_;
  int64_t bytes_read_ = 0;
};

/// Writes tensors one at a time, in any order, so that they need never be in memory together.
class SafetensorsWriter {
 public:
  /// With a `note`, it is a checkpoint's file, and gets checksums.
  SafetensorsWriter(const std::string& path, const StoredTensors& tensors,
                    const std::string& note = {});

  /// Converts to the declared dtype.
  void write(const std::string& key, const at::Tensor& tensor);

  /// Fails unless every tensor was written, and returns once the file is on the disk.
  void finish() const;

 private:
  File file_;
  storage::Header unwritten_;
  Checksums checksums_;
  int64_t table_offset_ = 0;
  int64_t unsynced_bytes_ = 0;
};

}  // namespace plait::checkpoint
