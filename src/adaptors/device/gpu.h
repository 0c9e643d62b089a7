#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "adaptors/device/accelerator.h"
#include "comm/device/launch.h"

namespace plait::comm {

/// What CUDA and HIP add: Plait's kernels, one of which holds a stream by polling a word of memory.
/// Without that one the stream itself waits for the word, if it can.
///
/// A runtime may run one host function at a time, so that one held stream would keep another from
/// going on. Waiting for a word has no such limit.
class Gpu : public Accelerator {
 public:
  using Accelerator::Accelerator;
  ~Gpu() override;

  void create_stream(void** stream) override;
  bool can_reduce(plait_type_t type, int reduction) const override;
  void reduce(void* stream, const plait_reduce_t* work) override;
  void load_kernel(const char* source, const char* name, void** kernel);
  void launch(void* stream, void* kernel, int blocks, int threads, void** arguments);

 protected:
  struct Word {
    uint64_t* on_host;
    uint64_t* on_device;
  };

  virtual std::vector<std::string> compiler_options() = 0;
  /// Whether the driver ends a kernel that runs for long.
  virtual bool has_watchdog() { return false; }
  /// Adds to `idle_words_` what `wait_for` or the kernel can wait for.
  virtual void add_words() = 0;
  void add_mapped_words(unsigned flags);
  /// Makes `stream` wait until `word` is at least `value`, without a kernel.
  virtual void wait_for(void* stream, uint64_t* word, uint64_t value) = 0;

  std::vector<Word> idle_words_;
  std::vector<std::pair<std::string_view, void*>> word_memory_;  ///< With what frees it.
  void* waiting_kernel_ = nullptr;

 private:
  void* close_gate(void* stream) override;
  void open_gate(void* gate) override;
  void load_kernels() override;
  void load_module();
  bool launch_blocks(void* stream);
  void* module_of(const std::string& text);
  std::string compile(const std::string& text);
  void start(void* kernel, void* stream, Launch launch);
  void start_waiting(void* stream, uint64_t* word, uint64_t value);

  std::optional<bool> has_words_;  ///< Known after the first hold, which `open` makes.
  std::mutex loading_;
  std::map<std::string, void*> modules_;  ///< By their text.
  void* kernel_ = nullptr;
};

class Cuda final : public Gpu {
 public:
  using Gpu::Gpu;

  void open(plait_device_info_t& info) override;

 private:
  std::vector<std::string> compiler_options() override;
  bool has_watchdog() override;
  void add_words() override { add_mapped_words(kMapped); }
  void wait_for(void* stream, uint64_t* word, uint64_t value) override;
};

class Hip final : public Gpu {
 public:
  using Gpu::Gpu;

  void allocate_coherent(size_t bytes, void** memory);

 private:
  std::vector<std::string> compiler_options() override;
  void add_words() override;
  void wait_for(void* stream, uint64_t* word, uint64_t value) override;
};

}  // namespace plait::comm
