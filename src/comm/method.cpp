#include "comm/method.h"

namespace plait::comm {

std::string_view name_of(const Method& method) {
  if (!method.kernel) {
    return name_of(method.algorithm);
  }
  return method.algorithm == Algorithm::kDirect ? "kernel_one_shot" : "kernel_two_shot";
}

std::vector<Method> named_methods() {
  std::vector<Method> methods(kAlgorithms);
  for (int index = 0; index < kAlgorithms; ++index) {
    methods[index].algorithm = static_cast<Algorithm>(index);
  }
  for (const Algorithm algorithm : {Algorithm::kDirect, Algorithm::kTwoShot}) {
    methods.push_back({.algorithm = algorithm, .kernel = true});
  }
  return methods;
}

std::optional<Method> find_method(std::string_view name) {
  for (const Method& method : named_methods()) {
    if (name_of(method) == name) {
      return method;
    }
  }
  return std::nullopt;
}

}  // namespace plait::comm
