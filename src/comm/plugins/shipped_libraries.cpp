#include <dlfcn.h>

#include <array>

#include "comm/plugins/shipped.h"

namespace plait::comm {
namespace {

constexpr std::string_view kGlooPackage = "Gloo (libgloo-dev)";

/// libtorch exports another release of Gloo under the same names. In a program that links to it,
/// the plugin and its Gloo must look among their own symbols first.
const plait_adaptor_t* gloo_adaptor() {
  if (dlsym(RTLD_DEFAULT, "_ZN4gloo7ContextD2Ev") != nullptr) {
    dlopen("$ORIGIN/plait-adaptors/gloo.so", RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
  }
  decltype(&plait_adaptor_entry) entry = nullptr;
  load_module("gloo", kGlooPackage).bind(entry, "plait_adaptor_entry");
  return entry(PLAIT_LIBRARY_ADAPTOR, "gloo");
}

}  // namespace

std::span<const Shipped> shipped_libraries() {
  static constexpr auto kAll = std::to_array<Shipped>({
      {PLAIT_LIBRARY_ADAPTOR, "mpi", "mpi", "MPI (libopenmpi-dev)"},
      {PLAIT_LIBRARY_ADAPTOR, "gloo", "gloo", kGlooPackage, gloo_adaptor},
      {PLAIT_LIBRARY_ADAPTOR, "nccl", "vendor-libraries"},
      {PLAIT_LIBRARY_ADAPTOR, "rccl", "vendor-libraries"},
      {PLAIT_LIBRARY_ADAPTOR, "ixccl", "vendor-libraries"},
      {PLAIT_LIBRARY_ADAPTOR, "duccl", "vendor-libraries"},
      {PLAIT_LIBRARY_ADAPTOR, "mccl", "vendor-libraries"},
      {PLAIT_LIBRARY_ADAPTOR, "musaccl", "vendor-libraries"},
      {PLAIT_LIBRARY_ADAPTOR, "eccl", "vendor-libraries"},
      {PLAIT_LIBRARY_ADAPTOR, "tccl", "vendor-libraries"},
      {PLAIT_LIBRARY_ADAPTOR, "cncl", "vendor-libraries"},
      {PLAIT_LIBRARY_ADAPTOR, "hccl", "vendor-libraries"},
      {PLAIT_LIBRARY_ADAPTOR, "xccl", "vendor-libraries"},
  });
  return kAll;
}

}  // namespace plait::comm
