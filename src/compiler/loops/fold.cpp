// Canonicalises the bodies of nests. Their combiners are taken off meanwhile, since `sum + 0` or
// `sum + x * -1` would become something that no longer reads as a reduction.
#include <mlir/Transforms/GreedyPatternRewriteDriver.h>

#include "compiler/loops/nest.h"
#include "compiler/passes.h"

namespace plait::compiler {
namespace {

void fold_bodies(mlir::ModuleOp module) {
  mlir::MLIRContext* context = module.getContext();
  mlir::RewritePatternSet rules(context);
  for (const mlir::RegisteredOperationName name :
       context->getRegisteredOperationsByDialect("arith")) {
    name.getCanonicalizationPatterns(rules, context);
  }
  const mlir::FrozenRewritePatternSet patterns(std::move(rules));
  for (const mlir::func::FuncOp kernel : each_kernel(module)) {
    std::vector<Combiner> combiners;
    std::vector<Nest> nests = take_nests(kernel);
    for (Nest& nest : nests) {
      for (Access& write : nest.writes) {
        combiners.push_back(std::exchange(write.combiner, Combiner::kNone));
      }
    }
    put_nests(kernel, nests);
    nests.clear();
    (void)mlir::applyPatternsGreedily(kernel, patterns);
    nests = take_nests(kernel);
    for (auto next = combiners.begin(); Nest& nest : nests) {
      for (Access& write : nest.writes) {
        write.combiner = *next++;
      }
    }
    put_nests(kernel, nests);
  }
}

const RegisteredPass kFoldBodies("fold", "Folds constants and conversions in the bodies of nests",
                                 fold_bodies);

}  // namespace
}  // namespace plait::compiler
