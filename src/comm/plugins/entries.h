// For the C++ on either side of an adaptor's table.
#pragma once

#include <exception>
#include <string>
#include <string_view>

#include "base/error.h"
#include "plait/adaptor.h"

namespace plait::comm {

/// The body of an entry: returns what `action` throws as its failure.
template <class Action>
plait_failure_t guarded(const Action& action) noexcept {
  static thread_local std::string text;
  try {
    action();
    return nullptr;
  } catch (const Error& error) {
    text = error.message();
  } catch (const std::exception& error) {
    text = error.what();
  }
  return text.c_str();
}

template <class Table>
constexpr plait_adaptor_t head_of(const char* name) {
  return {PLAIT_ADAPTOR_VERSION, sizeof(Table), name};
}

/// For the caller of an entry: throws its failure, with the adaptor's name as the operation.
template <class Kind = Error>
void succeed(const plait_adaptor_t& adaptor, plait_failure_t failure) {
  if (failure != nullptr) [[unlikely]] {
    fail<Kind>(adaptor.name, "In the ", adaptor.name, " adaptor: ", failure);
  }
}

}  // namespace plait::comm
