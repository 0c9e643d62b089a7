#pragma once

#include <string>
#include <vector>

namespace plait {

/// A shared library, loaded with local scope and for good.
class SharedObject {
 public:
  /// The first of `files` that loads. Else throws a UsageError that says why each did not, and
  /// ends with `remedy`.
  SharedObject(const std::vector<std::string>& files, const std::string& remedy);

  const std::string& file() const { return file_; }
  /// Null if there is no such symbol.
  void* find(const std::string& symbol) const;
  /// Throws a UsageError instead.
  void* get(const std::string& symbol) const;

  template <class Function>
  void bind(Function*& function, const std::string& symbol) const {
    function = reinterpret_cast<Function*>(get(symbol));
  }
  template <class Function>
  void bind_if_any(Function*& function, const std::string& symbol) const {
    function = reinterpret_cast<Function*>(find(symbol));
  }

 private:
  std::string file_;
  void* handle_ = nullptr;
};

}  // namespace plait
