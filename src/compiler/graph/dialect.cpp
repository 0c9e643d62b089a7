#include "compiler/graph/dialect.h"

#include <llvm/ADT/StringSwitch.h>
#include <llvm/ADT/TypeSwitch.h>
#include <mlir/IR/DialectImplementation.h>

#include <graph_dialect.cpp.inc>

#include "compiler/graph/functions.h"
#include "compiler/loops/nest.h"
#define GET_TYPEDEF_CLASSES
#include <graph_types.cpp.inc>
#define GET_ATTRDEF_CLASSES
#include <graph_attributes.cpp.inc>
#define GET_OP_CLASSES
#include <graph_ops.cpp.inc>

namespace plait::compiler {
namespace {

mlir::ParseResult parse_factor(mlir::AsmParser& parser, Size& factor) {
  int64_t number = 0;
  if (const auto parsed = parser.parseOptionalInteger(number); parsed.has_value()) {
    factor = number;
    return *parsed;
  }
  llvm::StringRef name;
  unsigned short symbol = 0;
  if (parser.parseOptionalKeyword(&name) || !name.consume_front("s") ||
      name.getAsInteger(10, symbol)) {
    return parser.emitError(parser.getCurrentLocation(), "expected a number or a symbol like s0");
  }
  factor = Size::symbol(symbol);
  return mlir::success();
}

mlir::ParseResult parse_size(mlir::AsmParser& parser, Size& size) {
  do {
    Size term = 1;
    do {
      Size factor;
      if (parse_factor(parser, factor)) {
        return mlir::failure();
      }
      term = term * factor;
    } while (succeeded(parser.parseOptionalStar()));
    size = size + term;
  } while (succeeded(parser.parseOptionalPlus()));
  return mlir::success();
}

mlir::ParseResult parse_sizes(mlir::AsmParser& parser, Sizes& sizes) {
  sizes.clear();
  return parser.parseCommaSeparatedList(mlir::AsmParser::Delimiter::Square,
                                        [&] { return parse_size(parser, sizes.emplace_back()); });
}

std::string in_brackets(const Sizes& sizes) {
  return "[" + llvm::join(llvm::map_range(sizes, [](const Size& x) { return x.text(); }), ", ") +
         "]";
}

bool broadcasts(const Sizes& from, const Sizes& to) {
  return from.size() <= to.size() &&
         std::equal(from.rbegin(), from.rend(), to.rbegin(),
                    [](const Size& one, const Size& other) { return one == 1 || one == other; });
}

}  // namespace

llvm::hash_code hash_value(const Size& size) { return llvm::hash_value(size.text()); }
llvm::hash_code hash_value(const Sizes& sizes) { return llvm::hash_value(in_brackets(sizes)); }
llvm::hash_code hash_value(const Layout& layout) { return hash_value(layout.sizes); }

void GraphDialect::initialize() {
  // What it lowers to.
  for (const char* name :
       {"affine", "arith", "func", "linalg", "math", "memref", "scf", "vector"}) {
    getContext()->getOrLoadDialect(name);
  }
  addTypes<StridedType, SizeType, OpaqueType>();
  addAttributes<SizesAttr>();
  addOperations<
#define GET_OP_LIST
#include <graph_ops.cpp.inc>  // NOLINT(readability-duplicate-include)
      >();
}

mlir::Type StridedType::parse(mlir::AsmParser& parser) {
  llvm::StringRef dtype;
  Sizes sizes;
  if (parser.parseLess() || parser.parseKeyword(&dtype) || parser.parseComma() ||
      parse_sizes(parser, sizes)) {
    return {};
  }
  Layout layout = Layout::contiguous(sizes);
  std::string device = "cpu";
  const auto has_more = [&] { return succeeded(parser.parseOptionalComma()); };
  if ((has_more() && parse_sizes(parser, layout.strides)) ||
      (has_more() && parse_size(parser, layout.offset)) ||
      (has_more() && parser.parseString(&device)) || parser.parseGreater()) {
    return {};
  }
  if (layout.strides.size() != sizes.size()) {
    parser.emitError(parser.getNameLoc(), "expected a stride for each size");
    return {};
  }
  return get(parser.getContext(), dtype, layout, device);
}

void StridedType::print(mlir::AsmPrinter& printer) const {
  const Layout layout = getLayout();
  printer << '<' << getDtype() << ", " << in_brackets(layout.sizes);
  const bool is_elsewhere = getDevice() != "cpu";
  if (is_elsewhere || layout != Layout::contiguous(layout.sizes)) {
    printer << ", " << in_brackets(layout.strides);
  }
  if (is_elsewhere || layout.offset != 0) {
    printer << ", " << layout.offset.text();
  }
  if (is_elsewhere) {
    printer << ", \"" << getDevice() << '"';
  }
  printer << '>';
}

mlir::Type SizeType::parse(mlir::AsmParser& parser) {
  Size size;
  return parser.parseLess() || parse_size(parser, size) || parser.parseGreater()
             ? mlir::Type()
             : get(parser.getContext(), size);
}

void SizeType::print(mlir::AsmPrinter& printer) const { printer << '<' << getSize().text() << '>'; }

mlir::Attribute SizesAttr::parse(mlir::AsmParser& parser, mlir::Type /*type*/) {
  Sizes sizes;
  return parser.parseLess() || parse_sizes(parser, sizes) || parser.parseGreater()
             ? mlir::Attribute()
             : get(parser.getContext(), sizes);
}

void SizesAttr::print(mlir::AsmPrinter& printer) const {
  printer << '<' << in_brackets(getSizes()) << '>';
}

mlir::LogicalResult MapOp::verify() {
  if (!has_function(getFunction(), getInputs().size(), getCompute())) {
    return emitOpError("has no such function of that many operands of ") << getCompute();
  }
  const Layout layout = getType().getLayout();
  for (const mlir::Value input : getInputs()) {
    const auto type = dyn_cast<StridedType>(input.getType());
    if (type && !broadcasts(type.getLayout().sizes, layout.sizes)) {
      return emitOpError("has an operand that does not broadcast to its result");
    }
  }
  return layout.is_dense() ? mlir::success() : emitOpError("has a result that is not dense");
}

mlir::LogicalResult ReduceOp::verify() {
  const Layout from = getInput().getType().getLayout(), to = getType().getLayout();
  if (combiner_named(getCombiner()) == Combiner::kNone) {
    return emitOpError("has an unknown combiner");
  }
  return to.is_dense() && to.sizes.size() == from.sizes.size() && broadcasts(to.sizes, from.sizes)
             ? mlir::success()
             : emitOpError("needs a dense result with the operand's sizes, or 1");
}

mlir::func::FuncOp graph_of(mlir::ModuleOp module) {
  return module.lookupSymbol<mlir::func::FuncOp>("graph");
}

llvm::ArrayRef<int64_t> hints_of(mlir::Operation* op) {
  while (op->getParentOp() != nullptr) {
    op = op->getParentOp();
  }
  const auto hints = op->getAttrOfType<mlir::DenseI64ArrayAttr>("graph.hints");
  return hints ? hints.asArrayRef() : llvm::ArrayRef<int64_t>();
}

llvm::StringRef device_of(mlir::ModuleOp module) {
  const auto device = module->getAttrOfType<mlir::StringAttr>("graph.device");
  return device ? device.getValue() : "cpu";
}

mlir::Value base_of(mlir::Value tensor) {
  while (auto view = tensor.getDefiningOp<ViewOp>()) {
    tensor = view.getInput();
  }
  return tensor;
}

mlir::Type stored_type(mlir::MLIRContext* context, llvm::StringRef dtype) {
  mlir::Builder builder(context);
  return llvm::StringSwitch<mlir::Type>(dtype)
      .Cases({"bool", "uint8", "int8"}, builder.getI8Type())
      .Case("int16", builder.getI16Type())
      .Case("int32", builder.getI32Type())
      .Case("int64", builder.getI64Type())
      .Case("float16", builder.getF16Type())
      .Case("bfloat16", builder.getBF16Type())
      .Case("float32", builder.getF32Type())
      .Case("float64", builder.getF64Type())
      .Default({});
}

}  // namespace plait::compiler
