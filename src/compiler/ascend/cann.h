// Huawei's compiler and runtime, which are looked for on first use.
#pragma once

#include <cstdint>
#include <mutex>
#include <span>
#include <string>

namespace plait::compiler::ascend {

/// The current device's, such as "Ascend910B3".
std::string chip_name();
int64_t vector_cores();

/// Changes when another bishengir-compile is installed.
std::string compiler_stamp();
/// What bishengir-compile makes of a module with one function.
std::string binary_of(const std::string& hivm, const std::string& chip);

/// A function of a binary, which stays with the runtime for good from its first launch.
class DeviceFunction {
 public:
  DeviceFunction(std::string name, std::string binary)
      : name_(std::move(name)), binary_(std::move(binary)) {}

  void launch(int64_t cores, std::span<int64_t> words, void* stream) const;

 private:
  std::string name_, binary_;
  mutable std::once_flag registration_;
  mutable const void* stub_ = nullptr;
};

}  // namespace plait::compiler::ascend
