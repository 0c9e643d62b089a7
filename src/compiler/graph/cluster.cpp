#include "compiler/graph/groups.h"
#include "compiler/passes.h"

namespace plait::compiler {
namespace {

void cluster(mlir::ModuleOp module) {
  Groups groups(graph_of(module));
  groups.merge([](const auto&, const auto&, const auto&) { return true; });
  groups.apply();
}

const RegisteredPass kCluster("cluster", "Groups all that shares tensors with no call in between",
                              cluster);

}  // namespace
}  // namespace plait::compiler
