// Finds adaptors by name or path, and checks their tables.
#pragma once

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "base/shared_object.h"
#include "plait/adaptor.h"

namespace plait::comm {

/// An adaptor that comes with Plait.
struct Shipped {
  plait_adaptor_kind_t kind;
  std::string_view name;
  std::string_view module = {};  ///< Its plugin; none if it is part of this library.
  std::string_view needs = {};   ///< What must be installed for that plugin to be built.
  const plait_adaptor_t* (*linked)() = nullptr;
};

std::span<const Shipped> shipped_adaptors();
/// "device"
std::string_view name_of_kind(plait_adaptor_kind_t kind);

/// One of the plugins beside this library. Throws a UsageError that says how to get it.
SharedObject load_module(std::string_view module, std::string_view needs);

/// `choice` is a name, or a path if it has a slash. Throws a UsageError unless that leads to a
/// table of a version that this release knows.
const plait_adaptor_t& find_adaptor(plait_adaptor_kind_t kind, const std::string& choice);

/// A copy of an adaptor's table, in which the entries that it is too old for are null.
template <class Table>
struct Adaptor : Table {
  Adaptor(plait_adaptor_kind_t kind, const std::string& choice)
      : Table(), self(&find_adaptor(kind, choice)), choice(choice) {
    std::memcpy(static_cast<Table*>(this), self, std::min<size_t>(self->bytes, sizeof(Table)));
    this->head.bytes = sizeof(Table);
  }

  const plait_adaptor_t* self;  ///< The original, for the entries that take it.
  std::string choice;
};

struct Entry {
  template <class Function>
  Entry(std::string_view name, Function* function) : name(name), is_set(function != nullptr) {}

  std::string_view name;
  bool is_set;
};
#define PLAIT_ENTRY(table, entry) ::plait::comm::Entry(#entry, (table).entry)

/// Throw a UsageError that names the adaptor and the first entry that it lacks.
void require_entries(const std::string& choice, std::initializer_list<Entry> entries);
void require_all_or_none(const std::string& choice, std::initializer_list<Entry> entries);

}  // namespace plait::comm
