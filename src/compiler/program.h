// What the compiler takes and gives. This header needs neither MLIR nor torch, so that the executor
// can load the compiler on first use.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <variant>

#include "compiler/size.h"

namespace plait::compiler {

/// What a kernel needs of whoever runs it.
class Host {
 public:
  virtual ~Host() = default;

  virtual int threads() const = 0;
  /// Calls `work` with each of 0 to `shares` - 1, side by side, and waits for all.
  virtual void in_parallel(int64_t shares, const std::function<void(int64_t)>& work) = 0;
  /// Memory on the kernel's device, aligned to 64 bytes, that lasts until the kernel has ended.
  virtual void* workspace(size_t bytes) = 0;
  /// The vendor's handle of the current stream. The kernel's device is the current one.
  virtual void* stream() = 0;
};

class Kernel {
 public:
  virtual ~Kernel() = default;

  /// `buffers` has the address of the first element of each of the step's operands, and then of
  /// its results, which overlap nothing. Any number of threads may call it at once.
  virtual void run(std::span<void* const> buffers, std::span<const int64_t> symbols,
                   Host& host) const = 0;
};

/// A value of a graph. Kernels count on a tensor's sizes and strides, but for those of dims of
/// size 1. They never count on its offset.
struct Slot {
  enum class Kind { kTensor, kSize, kOpaque };

  Kind kind = Kind::kOpaque;
  std::string dtype;  ///< torch's name, such as "bfloat16".
  std::string device;
  Layout layout;
  Size size;  ///< Of a kSize.
};

/// An argument of a library call. Types, devices, layouts and memory formats are strings.
struct Argument {
  struct Operand {
    int index;  ///< Among the step's.
  };
  using List = std::vector<Argument>;

  std::variant<std::monostate, bool, int64_t, double, std::string, Operand, List> value;
};

struct Step {
  enum class Kind {
    kCall,    ///< Of the operator `name`. Results that are lists take a slot for each item.
    kSize,    ///< Its result is that slot's size.
    kView,    ///< Its result lies in its operand's storage, as far on as their offsets differ.
    kKernel,  ///< Its results are dense, and the executor allocates them.
  };

  Kind kind = Kind::kCall;
  std::string name;
  std::vector<int> operands, results;
  Argument::List arguments;
  std::shared_ptr<const Kernel> kernel;
};

/// A symbol takes its value from the first input or result of a call in which a size, a stride or
/// a kSize is that symbol alone.
struct Program {
  int symbols = 0;
  std::vector<Slot> slots;
  std::vector<int> inputs, outputs;
  std::vector<Step> steps;
  /// What was fused and what was not, and why.
  std::string report;
};

struct Options {
  /// Operators on other devices stay calls.
  std::string device = "cpu";
  /// "cpu", "cuda" or "ascend". With the device "cpu", the last two run their loops there.
  std::string target = "cpu";
  /// Such as "sm_90". The CPU's is this machine's.
  std::string processor;
  /// Each may be empty.
  std::string cache_folder, dump_folder;
};

/// `graph` is a module of the graph dialect with a function @graph.
using Compile = Program(const std::string& graph, const Options& options);
inline constexpr const char* kCompileSymbol = "plait_compiler_entry";  // Returns a Compile*.

}  // namespace plait::compiler
