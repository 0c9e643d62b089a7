#include "comm/plugins/registry.h"

#include <dlfcn.h>

#include <array>
#include <filesystem>
#include <vector>

#include "base/error.h"
#include "comm/plugins/shipped.h"

namespace plait::comm {
namespace {

// Found as this library is loaded, since its path may be relative to the working directory.
const std::filesystem::path kModules = [] {
  Dl_info own = {};
  dladdr(reinterpret_cast<void*>(&load_module), &own);
  std::error_code ignored;
  return std::filesystem::absolute(own.dli_fname, ignored).parent_path() / "plait-adaptors";
}();

const Shipped& find_shipped(plait_adaptor_kind_t kind, const std::string& name) {
  std::string names;
  for (const Shipped& adaptor : shipped_adaptors()) {
    if (adaptor.kind == kind && adaptor.name == name) {
      return adaptor;
    }
    names += adaptor.kind == kind ? concat(adaptor.name, ", ") : "";
  }
  fail<UsageError>("adaptor", "There is no ", name_of_kind(kind), " adaptor \"", name,
                   "\". Use one of ", names, "or the path of a plugin, with a slash.");
}

const plait_adaptor_t* ask(const SharedObject& plugin, plait_adaptor_kind_t kind,
                           const std::string& name) {
  decltype(&plait_adaptor_entry) entry = nullptr;
  plugin.bind_if_any(entry, "plait_adaptor_entry");
  require(entry != nullptr, "adaptor", plugin.file(),
          " is no plugin: it does not export plait_adaptor_entry. See plait/adaptor.h.");
  return entry(kind, name.c_str());
}

}  // namespace

std::span<const Shipped> shipped_adaptors() {
  static const auto all = [] {
    std::vector<Shipped> all;
    for (const auto kind : {shipped_devices(), shipped_libraries(), shipped_networks()}) {
      all.insert(all.end(), kind.begin(), kind.end());
    }
    return all;
  }();
  return all;
}

std::string_view name_of_kind(plait_adaptor_kind_t kind) {
  return std::array{"device", "library", "network"}.at(kind);
}

SharedObject load_module(std::string_view module, std::string_view needs) {
  const auto file = kModules / concat(module, ".so");
  const std::string remedy =
      needs.empty() ? "Rebuild Plait." : concat("Install ", needs, ", and rebuild Plait.");
  std::error_code ignored;
  require(std::filesystem::exists(file, ignored), "adaptor", "This build of Plait has no ", module,
          " plugin. ", remedy);
  return {{file}, remedy};
}

const plait_adaptor_t& find_adaptor(plait_adaptor_kind_t kind, const std::string& choice) {
  const plait_adaptor_t* table = nullptr;
  if (choice.find('/') != std::string::npos) {
    table = ask({{choice}, "Give the path of a plugin."}, kind, "");
  } else if (const Shipped& own = find_shipped(kind, choice); own.linked != nullptr) {
    table = own.linked();
  } else {
    table = ask(load_module(own.module, own.needs), kind, choice);
  }
  require(table != nullptr, "adaptor", choice, " has no ", name_of_kind(kind),
          " adaptor. Give a plugin of that kind.");
  require(table->version == PLAIT_ADAPTOR_VERSION, "adaptor", choice, " has a table of version ",
          table->version, ", but this Plait knows version ", PLAIT_ADAPTOR_VERSION,
          ". Build the plugin against this release's headers.");
  const std::string_view name =
      table->bytes >= sizeof *table && table->name != nullptr ? table->name : "";
  require(!name.empty() && name.find_first_of(" \t\n") == std::string_view::npos, "adaptor", choice,
          " has a table without its size or a name of one word. Fill in its head.");
  return *table;
}

void require_entries(const std::string& choice, std::initializer_list<Entry> entries) {
  for (const Entry& entry : entries) {
    require(entry.is_set, "adaptor", choice, " lacks the entry `", entry.name,
            "` in its table. Add it, and check the size in the table's head.");
  }
}

void require_all_or_none(const std::string& choice, std::initializer_list<Entry> entries) {
  if (std::ranges::any_of(entries, &Entry::is_set)) {
    require_entries(choice, entries);
  }
}

}  // namespace plait::comm
