#pragma once

#include <llvm/ADT/MapVector.h>

#include "compiler/graph/dialect.h"

namespace plait::compiler {

/// Merges a graph's fusible operations into groups, such that the groups and the calls can still
/// run one after another, the calls in their order.
class Groups {
 public:
  using Members = std::vector<mlir::Operation*>;

  /// Two operations, of which the second reads what the first writes or reads.
  struct Link {
    mlir::Operation* first;
    mlir::Operation* second;
    int64_t bytes;
  };

  explicit Groups(mlir::func::FuncOp graph);

  /// Those within a composite come first, and then those that share the most.
  const std::vector<Link>& links() const { return links_; }
  const Members& around(mlir::Operation* op) const { return nodes_[node_of_.at(op)].members; }
  /// Merges along links for as long as `should` agrees to one. It gets the two groups, and both
  /// together in order.
  void merge(llvm::function_ref<bool(const Members&, const Members&, const Members&)> should);
  /// Reorders the graph so that each group lies together, and numbers them in kGroup.
  void apply();

 private:
  struct Node {
    Members members;
    llvm::DenseSet<mlir::Operation*> followers;
    size_t place;  // In `order_`.
  };

  void link(const llvm::MapVector<mlir::Value, Members>& users);
  /// What follows from `first` and comes before `second`. Nothing if some of it leads there.
  std::optional<llvm::DenseSet<size_t>> between(size_t first, size_t second) const;
  void join(size_t first, size_t second, const llvm::DenseSet<size_t>& later, Members members);

  mlir::func::FuncOp graph_;
  std::vector<Node> nodes_;
  std::vector<size_t> order_;  // It keeps those that were merged away, which have no members.
  llvm::DenseMap<mlir::Operation*, size_t> node_of_;
  std::vector<Link> links_;
};

}  // namespace plait::compiler
