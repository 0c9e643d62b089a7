#include "compiler/graph/groups.h"

#include <set>

#include "compiler/loops/axes.h"

namespace plait::compiler {
namespace {

// So that a tensor with a thousand readers does not give half a million links.
constexpr size_t kNearestUsers = 8;

/// Whether any of the types has a symbol that was not known, as it is afterwards.
bool introduces_symbol(mlir::TypeRange types, std::set<int>& known) {
  const size_t before = known.size();
  for (const mlir::Type type : types) {
    Sizes sizes;
    if (const auto tensor = dyn_cast<StridedType>(type)) {
      sizes = tensor.getLayout().sizes;
      llvm::append_range(sizes, tensor.getLayout().strides);
    } else if (const auto size = dyn_cast<SizeType>(type)) {
      sizes = {size.getSize()};
    }
    for (const Size& size : sizes) {
      if (const auto symbol = size.as_symbol()) {
        known.insert(*symbol);
      }
    }
  }
  return known.size() > before;
}

/// Moves the operation to the end of the graph, behind the views and scalars that it uses.
void place_last(mlir::Operation* op, llvm::DenseSet<mlir::Operation*>& placed) {
  if (op == nullptr || !placed.insert(op).second) {
    return;
  }
  for (const mlir::Value operand : op->getOperands()) {
    place_last(operand.getDefiningOp(), placed);
  }
  op->moveBefore(op->getBlock(), op->getBlock()->end());
}

}  // namespace

Groups::Groups(mlir::func::FuncOp graph) : graph_(graph) {
  std::set<int> symbols;
  introduces_symbol(graph.getArgumentTypes(), symbols);
  mlir::Operation* last_call = nullptr;
  mlir::Operation* last_symbol = nullptr;
  llvm::MapVector<mlir::Value, Members> users;
  for (mlir::Operation& op : graph.front()) {
    if (!is_fusible(&op) && !isa<CallOp>(op)) {
      continue;
    }
    const auto follow = [&](mlir::Operation* earlier) {
      if (node_of_.contains(earlier)) {
        nodes_[node_of_[earlier]].followers.insert(&op);
      }
    };
    follow(last_symbol);
    for (const mlir::Value operand : op.getOperands()) {
      const mlir::Value base = base_of(operand);
      follow(base.getDefiningOp());
      if (is_fusible(&op) && isa<StridedType>(base.getType())) {
        users[base].push_back(&op);
      }
    }
    if (is_fusible(&op)) {
      users[op.getResult(0)] = {&op};
    } else {
      follow(std::exchange(last_call, &op));
      last_symbol = introduces_symbol(op.getResultTypes(), symbols) ? &op : last_symbol;
    }
    node_of_[&op] = nodes_.size();
    order_.push_back(nodes_.size());
    nodes_.push_back({{&op}, {}, nodes_.size()});
  }
  link(users);
}

void Groups::link(const llvm::MapVector<mlir::Value, Members>& users) {
  for (const auto& [tensor, ops] : users) {
    const StridedType type = type_of(tensor);
    const int64_t bytes = likely(type.getLayout().elements(), hints_of(graph_)) *
                          stored_type(type.getContext(), type.getDtype()).getIntOrFloatBitWidth() /
                          8;
    for (size_t second = 1; second < ops.size(); ++second) {
      for (size_t first = 0; first < second; ++first) {
        const bool writes = ops[first] == tensor.getDefiningOp();
        if (writes || second - first <= kNearestUsers) {
          links_.push_back({ops[first], ops[second], writes ? 2 * bytes : bytes});
        }
      }
    }
  }
  std::ranges::stable_sort(links_, std::greater(), [](const Link& link) {
    const mlir::Attribute pattern = link.first->getAttr(kPattern);
    return std::pair(pattern && pattern == link.second->getAttr(kPattern), link.bytes);
  });
}

std::optional<llvm::DenseSet<size_t>> Groups::between(size_t first, size_t second) const {
  llvm::DenseSet<size_t> reached;
  for (std::vector<size_t> open{first}; !open.empty();) {
    const size_t node = open.back();
    open.pop_back();
    for (mlir::Operation* follower : nodes_[node].followers) {
      const size_t next = node_of_.at(follower);
      if (next == second && node != first) {
        return std::nullopt;
      }
      if (next != first && nodes_[next].place < nodes_[second].place &&
          reached.insert(next).second) {
        open.push_back(next);
      }
    }
  }
  return reached;
}

void Groups::join(size_t first, size_t second, const llvm::DenseSet<size_t>& later,
                  Members members) {
  const size_t begin = nodes_[first].place, end = nodes_[second].place + 1;
  std::stable_partition(order_.begin() + begin, order_.begin() + end,
                        [&](size_t node) { return !later.contains(node); });
  for (size_t place = begin; place < end; ++place) {
    nodes_[order_[place]].place = place;
  }
  for (mlir::Operation* op : std::exchange(nodes_[first].members, {})) {
    node_of_[op] = second;
  }
  nodes_[second].members = std::move(members);
  nodes_[second].followers.insert_range(nodes_[first].followers);
}

void Groups::merge(
    llvm::function_ref<bool(const Members&, const Members&, const Members&)> should) {
  // Groups only grow, so their numbers and sizes tell whether they changed.
  std::set<std::array<size_t, 4>> refused;
  for (bool has_merged = true; std::exchange(has_merged, false);) {
    for (const Link& link : links_) {
      size_t first = node_of_[link.first], second = node_of_[link.second];
      if (nodes_[first].place > nodes_[second].place) {
        std::swap(first, second);
      }
      const Members &one = nodes_[first].members, &other = nodes_[second].members;
      const auto later = first == second ? std::nullopt : between(first, second);
      if (!later || !refused.insert({first, second, one.size(), other.size()}).second) {
        continue;
      }
      Members both;
      std::ranges::merge(one, other, std::back_inserter(both), &mlir::Operation::isBeforeInBlock);
      if (should(one, other, both)) {
        join(first, second, *later, std::move(both));
        has_merged = true;
      }
    }
  }
}

void Groups::apply() {
  mlir::Operation* end = graph_.front().getTerminator();
  llvm::DenseSet<mlir::Operation*> placed;
  for (int64_t number = 0; const size_t node : order_) {
    const Members& members = nodes_[node].members;
    const bool is_group = !members.empty() && is_fusible(members[0]);
    for (mlir::Operation* op : members) {
      place_last(op, placed);
      if (is_group) {
        op->setAttr(kGroup, mlir::Builder(op).getI64IntegerAttr(number));
      }
    }
    number += is_group;
  }
  place_last(end, placed);
  for (mlir::Operation& op : llvm::make_early_inc_range(llvm::reverse(graph_.front()))) {
    if (!placed.contains(&op)) {
      op.erase();
    }
  }
}

}  // namespace plait::compiler
