#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "adaptors/device/accelerator.h"
#include "adaptors/device/launch.h"

namespace plait::comm {

/// What CUDA and HIP add: Plait's kernel, and streams that wait for a word of memory.
///
/// A runtime may run one host function at a time, so that one held stream would keep another from
/// going on. Waiting for a word has no such limit.
class Gpu : public Accelerator {
 public:
  using Accelerator::Accelerator;
  ~Gpu() override;

  void open(plait_device_info_t& info) override;
  void create_stream(void** stream) override;
  bool can_reduce(plait_type_t type, int reduction) const override;
  void reduce(void* stream, const plait_reduce_t* work) override;

 protected:
  virtual std::vector<std::string> compiler_options() = 0;
  /// Adds to `idle_words_`. The host and the device can both reach them.
  virtual void add_words() = 0;
  /// Makes `stream` wait until `word` is at least `value`.
  virtual void wait_for(void* stream, uint64_t* word, uint64_t value) = 0;

  std::vector<uint64_t*> idle_words_;
  std::vector<std::pair<std::string_view, void*>> word_memory_;  ///< With what frees it.

 private:
  void* close_gate(void* stream) override;
  void open_gate(void* gate) override;
  void load_kernel();
  std::string compile();
  void start(void* kernel, void* stream, Launch launch);

  std::optional<bool> has_words_;  ///< Known after the first hold, which `open` makes.
  void* module_ = nullptr;
  void* kernel_ = nullptr;
};

class Cuda final : public Gpu {
 public:
  using Gpu::Gpu;

  void open(plait_device_info_t& info) override;

 private:
  std::vector<std::string> compiler_options() override;
  void add_words() override;
  void wait_for(void* stream, uint64_t* word, uint64_t value) override;
};

class Hip final : public Gpu {
 public:
  using Gpu::Gpu;

 private:
  std::vector<std::string> compiler_options() override;
  void add_words() override;
  void wait_for(void* stream, uint64_t* word, uint64_t value) override;
};

}  // namespace plait::comm
