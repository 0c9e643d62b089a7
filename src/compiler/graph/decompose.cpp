// Replaces each call that has a rule with primitives, and gives the others a reason.
#include "compiler/graph/decompose.h"

#include <llvm/ADT/StringMap.h>

#include "compiler/graph/functions.h"
#include "compiler/graph/simplify.h"
#include "compiler/passes.h"

namespace plait::compiler {
namespace {

constexpr const char* kUnreadableArgument = "an argument that is known only at run time";

/// Null for a view.
using RuleWriter = Term (*)(Decomposition&);

const llvm::StringMap<RuleWriter>& rules_by_callee() {
  static const auto rules = [] {
    llvm::StringMap<RuleWriter> rules;
    const auto add = [&](llvm::StringRef operators, RuleWriter write) {
      for (const llvm::StringRef name : llvm::split(operators, ' ')) {
        const std::string callee = (name.starts_with("prims.") ? "" : "aten.") + name.str();
        rules[callee + (llvm::count(callee, '.') == 1 ? ".default" : "")] = write;
      }
    };
    add(kViewOperators, nullptr);
    for (const auto table :
         {copying_rules, pointwise_rules, activation_rules, reduction_rules, composite_rules}) {
      for (const OperatorRule& rule : table()) {
        add(rule.operators, rule.write);
      }
    }
    return rules;
  }();
  return rules;
}

struct LibraryFamily {
  llvm::StringLiteral reason;
  /// Parts of the callee, apart by spaces.
  llvm::StringLiteral parts;
  bool only_reads;
};

constexpr LibraryFamily kLibraryFamilies[] = {
    {"a collective", "c10d", false},
    {"a matrix product",
     "aten.mm. aten.addmm. aten.bmm. aten.baddbmm. aten.mv. aten.addmv. "
     "aten.dot. aten._grouped_mm. aten._scaled_mm.",
     true},
    {"a convolution", "aten.convolution", true},
    {"attention", "aten._scaled_dot_product_ aten._flash_attention_ aten._efficient_attention_",
     true},
    {"random numbers", "aten.rand aten.bernoulli aten.normal aten.uniform aten.multinomial", false},
    {"indexing", "aten.index aten.gather. aten.scatter aten.embedding aten.nll_loss_forward.",
     false},
    {"arithmetic on sizes", "size.", false},
};

const LibraryFamily* family_of(llvm::StringRef callee) {
  for (const LibraryFamily& family : kLibraryFamilies) {
    for (const llvm::StringRef part : llvm::split(family.parts, ' ')) {
      if (callee.ltrim('_').starts_with(part)) {
        return &family;
      }
    }
  }
  return nullptr;
}

bool depends_on_data(const Size& size, llvm::ArrayRef<int64_t> hints) {
  return llvm::any_of(llvm::make_first_range(size.terms()), [&](const Size::Product& product) {
    return llvm::any_of(product, [&](int symbol) { return hints[symbol] < 0; });
  });
}

/// Throws unless a view may have this type.
void check_placeable(mlir::Type type, mlir::Operation* call) {
  const auto tensor = dyn_cast<StridedType>(type);
  if (!tensor) {
    throw Inexpressible("a value that is no strided tensor");
  }
  const llvm::ArrayRef<int64_t> hints = hints_of(call);
  const Layout layout = tensor.getLayout();
  const auto is_unknown = [&](const Size& size) { return depends_on_data(size, hints); };
  if (llvm::any_of(layout.sizes, is_unknown) || llvm::any_of(layout.strides, is_unknown)) {
    throw Inexpressible("a size that depends on data");
  }
  if (tensor.getDevice() != device_of(call->getParentOfType<mlir::ModuleOp>())) {
    throw Inexpressible("a tensor on " + tensor.getDevice().str());
  }
  if (layout.elements().at(hints) == 0) {
    throw Inexpressible("an empty tensor");
  }
  const bool lacks_unit = tensor.getDtype() == "float64" && tensor.getDevice().starts_with("npu");
  if (lacks_unit || !stored_type(type.getContext(), tensor.getDtype())) {
    throw Inexpressible("the dtype " + tensor.getDtype().str());
  }
}

void replace_with_views(CallOp call) {
  if (call.getInputs().empty()) {
    throw Inexpressible(kUnreadableArgument);
  }
  const mlir::Value input = call.getInputs()[0];
  check_placeable(input.getType(), call);
  for (const mlir::Type type : call.getResultTypes()) {
    check_placeable(type, call);
  }
  mlir::ImplicitLocOpBuilder builder(call.getLoc(), call);
  for (mlir::Value result : call.getResults()) {
    result.replaceAllUsesWith(ViewOp::create(builder, result.getType(), input));
  }
}

void replace_call(CallOp call) {
  const auto rule = rules_by_callee().find(call.getCallee());
  if (rule == rules_by_callee().end()) {
    const LibraryFamily* family = family_of(call.getCallee());
    throw Inexpressible(family != nullptr ? family->reason.str() : "an operator without a rule");
  }
  if (rule->second == nullptr) {
    replace_with_views(call);
    return;
  }
  Decomposition decomposition(call);
  try {
    decomposition.give(0, rule->second(decomposition));
    decomposition.replace();
  } catch (const Inexpressible&) {
    decomposition.abandon();
    throw;
  }
}

void decompose_graph(mlir::ModuleOp module) {
  mlir::func::FuncOp graph = graph_of(module);
  for (CallOp call : llvm::to_vector(graph.getOps<CallOp>())) {
    if (call.getReason()) {
      continue;  // Its results may be what tells the value of a symbol.
    }
    try {
      replace_call(call);
      call.erase();
    } catch (const Inexpressible& refusal) {
      call.setReason(refusal.what());
    }
  }
  simplify_graph(graph);
}

const RegisteredPass kDecomposePass("decompose", "Writes calls of torch's operators in primitives",
                                    decompose_graph);

}  // namespace

bool only_reads(CallOp call) {
  const LibraryFamily* family = family_of(call.getCallee());
  return family != nullptr && family->only_reads;
}

double largest_of(llvm::StringRef dtype) {
  using llvm::APFloat;
  return APFloat::getLargest(dtype == "float64"   ? APFloat::IEEEdouble()
                             : dtype == "float32" ? APFloat::IEEEsingle()
                             : dtype == "float16" ? APFloat::IEEEhalf()
                                                  : APFloat::BFloat())
      .convertToDouble();
}

Decomposition::Decomposition(CallOp call)
    : Formula(call, call.getCallee()), call_(call), given_(std::max(call.getNumResults(), 1U)) {
  for (const mlir::Type type : llvm::reverse(call.getResultTypes())) {
    if (!isa<OpaqueType>(type)) {
      check_placeable(type, call);
      result_ = cast<StridedType>(type);
      if (!result_.getLayout().is_dense()) {
        throw Inexpressible("a result that is not dense");
      }
    }
  }
  if (!result_) {
    throw Inexpressible("a value that is no strided tensor");
  }
  follow(result_);
  compute_in(widened(result_.getDtype()));
}

llvm::StringRef Decomposition::name() const {
  return call_.getCallee().split('.').second.split('.').first;
}

bool Decomposition::has(size_t argument) const {
  return argument < call_.getArguments().size() &&
         !isa<mlir::UnitAttr>(call_.getArguments()[argument]);
}

mlir::Attribute Decomposition::at(size_t argument) const {
  if (!has(argument)) {
    throw Inexpressible("an argument that is missing");
  }
  return call_.getArguments()[argument];
}

mlir::Value Decomposition::operand(mlir::Attribute attribute) const {
  const auto index = dyn_cast<mlir::IntegerAttr>(attribute);
  return index && index.getType().isIndex() ? call_.getInputs()[index.getInt()] : mlir::Value();
}

Term Decomposition::term(mlir::Attribute attribute) {
  if (const mlir::Value value = operand(attribute)) {
    if (isa<OpaqueType>(value.getType())) {
      throw Inexpressible(kUnreadableArgument);
    }
    if (!isa<SizeType>(value.getType())) {
      check_placeable(value.getType(), call_);
    }
    return {*this, value};
  }
  if (!isa<mlir::IntegerAttr, mlir::FloatAttr>(attribute)) {
    throw Inexpressible("an argument that is no real number");
  }
  return constant(cast<mlir::TypedAttr>(attribute));
}

Term Decomposition::operator[](size_t argument) { return term(at(argument)); }

Term Decomposition::tensor(size_t argument) {
  const Term tensor = (*this)[argument];
  if (!tensor.type()) {
    throw Inexpressible("a number in place of a tensor");
  }
  return tensor;
}

Term Decomposition::main(size_t argument) {
  const Term main = tensor(argument);
  follow(main.type());
  compute_in(widened(main.type().getDtype()));
  return main;
}

llvm::SmallVector<Term> Decomposition::tensors(size_t argument) {
  llvm::SmallVector<Term> tensors;
  const auto list = dyn_cast<mlir::ArrayAttr>(at(argument));
  for (const mlir::Attribute item : list ? list.getValue() : llvm::ArrayRef<mlir::Attribute>()) {
    const Term tensor(*this, operand(item));
    if (!tensor.type() || product_of(tensor.sizes()) != 0) {
      tensors.push_back(term(item));
    }
  }
  if (tensors.empty()) {
    throw Inexpressible(kUnreadableArgument);
  }
  return tensors;
}

double Decomposition::number(size_t argument) const {
  if (const auto real = dyn_cast<mlir::FloatAttr>(at(argument))) {
    return real.getValueAsDouble();
  }
  if (const auto whole = integer(argument).constant()) {
    return static_cast<double>(*whole);
  }
  throw Inexpressible(kUnreadableArgument);
}

llvm::StringRef Decomposition::text(size_t argument) const {
  if (const auto text = dyn_cast<mlir::StringAttr>(at(argument))) {
    return text.getValue();
  }
  throw Inexpressible(kUnreadableArgument);
}

Size Decomposition::integer(mlir::Attribute attribute) const {
  if (const mlir::Value value = operand(attribute)) {
    const auto type = dyn_cast<SizeType>(value.getType());
    if (type && !depends_on_data(type.getSize(), hints_of(call_))) {
      return type.getSize();
    }
  } else if (const auto whole = dyn_cast<mlir::IntegerAttr>(attribute)) {
    return static_cast<int64_t>(whole.getValue().getZExtValue());
  }
  throw Inexpressible(kUnreadableArgument);
}

Sizes Decomposition::integers(size_t argument) const {
  const auto list = dyn_cast<mlir::ArrayAttr>(at(argument));
  if (!list) {
    return {integer(argument)};
  }
  Sizes integers;
  for (const mlir::Attribute item : list) {
    integers.push_back(integer(item));
  }
  return integers;
}

size_t Decomposition::dim(size_t argument, size_t rank) const {
  return llvm::countr_zero(dims(argument, rank));
}

DimSet Decomposition::dims(size_t argument, size_t rank) const {
  DimSet dims = 0;
  for (const Size& item : has(argument) ? integers(argument) : Sizes()) {
    const auto dim = item.constant();
    if (!dim) {
      throw Inexpressible(kUnreadableArgument);
    }
    dims |= DimSet{1} << (*dim < 0 ? *dim + std::max<size_t>(rank, 1) : *dim);
  }
  return dims == 0 ? ~dims : dims;
}

bool Decomposition::needs(size_t result) const {
  return result < call_.getNumResults() && isa<StridedType>(call_.getResult(result).getType()) &&
         !call_.getResult(result).use_empty();
}

void Decomposition::replace() {
  llvm::SmallVector<std::pair<mlir::Value, mlir::Value>> replacements;
  for (const mlir::OpResult result : call_.getResults()) {
    const size_t index = result.getResultNumber();
    if (needs(index) && given_[index]) {
      replacements.emplace_back(result, finish(*given_[index], type_of(result)));
    } else if (!result.use_empty()) {
      throw Inexpressible("a use of its result " + std::to_string(index));
    }
  }
  for (auto [result, value] : replacements) {
    result.replaceAllUsesWith(value);
  }
}

}  // namespace plait::compiler
