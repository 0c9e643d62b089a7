#include "executor/call.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "base/error.h"
#include "executor/buffers.h"
#include "executor/overrides.h"

namespace plait::executor {
namespace {

using compiler::Argument;

/// "aten.add.Tensor" is "aten::add" and "Tensor"; the overload "default" is "".
c10::OperatorName operator_name(const std::string& callee) {
  const size_t first = callee.find('.');
  const size_t last = callee.rfind('.');
  require(first < last, "compile", callee, " is not an operator's name, like aten.add.Tensor.");
  const std::string overload = callee.substr(last + 1);
  return {concat(callee.substr(0, first), "::", callee.substr(first + 1, last - first - 1)),
          overload == "default" ? "" : overload};
}

c10::IValue from_name(const std::string& name, c10::TypeKind kind) {
  static const std::map<std::string, c10::IValue> constants = {
      {"strided", at::kStrided},
      {"contiguous_format", at::MemoryFormat::Contiguous},
      {"preserve_format", at::MemoryFormat::Preserve},
      {"channels_last", at::MemoryFormat::ChannelsLast},
      {"channels_last_3d", at::MemoryFormat::ChannelsLast3d}};
  switch (kind) {
    case c10::TypeKind::ScalarTypeType:
      return dtype_named(name);
    case c10::TypeKind::DeviceObjType:
      return at::Device(name);
    case c10::TypeKind::LayoutType:
    case c10::TypeKind::MemoryFormatType:
      require(constants.contains(name), "compile", name, " is no layout or memory format.");
      return constants.at(name);
    default:
      return name;
  }
}

/// What Python's bindings of an operator do to a number.
c10::IValue coerced(c10::IValue value, c10::TypeKind kind) {
  if (!value.isScalar()) {
    return value;
  }
  switch (kind) {
    case c10::TypeKind::TensorType:
      return at::native::wrapped_scalar_tensor(value.toScalar());
    case c10::TypeKind::FloatType:
      return value.toScalar().toDouble();
    case c10::TypeKind::IntType:
    case c10::TypeKind::SymIntType:
      return value.toScalar().toLong();
    case c10::TypeKind::BoolType:
      return value.toScalar().toBool();
    default:
      return value;
  }
}

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto* const optional = type->castRaw<c10::OptionalType>();
  return optional != nullptr ? optional->getElementType() : type;
}

/// An argument, as far as it is known before a run.
class Prepared {
 public:
  /// `real` tells dtypes and the like from integers; `boxed` is the type on the stack.
  Prepared(const Argument& argument, const c10::TypePtr& real, const c10::TypePtr& boxed)
      : kind_(without_optional(real)->kind()) {
    const auto take = [&]<class Value>(const Value& value) {
      if constexpr (std::is_same_v<Value, Argument::Operand>) {
        operand_ = value.index;
      } else if constexpr (std::is_same_v<Value, Argument::List>) {
        take_list(value, without_optional(real), without_optional(boxed));
      } else if constexpr (std::is_same_v<Value, std::string>) {
        constant_ = from_name(value, kind_);
      } else if constexpr (!std::is_same_v<Value, std::monostate>) {
        constant_ = coerced(value, kind_);
      }
    };
    std::visit(take, argument.value);
  }

  c10::IValue with(const Values& operands) const {
    if (operand_) {
      return coerced(operands[*operand_], kind_);
    }
    if (!item_type_) {
      return constant_;
    }
    c10::impl::GenericList list(item_type_);
    list.reserve(items_.size());
    for (const Prepared& item : items_) {
      list.push_back(item.with(operands));
    }
    return list;
  }

 private:
  bool is_constant() const { return !operand_ && !item_type_; }

  void take_list(const Argument::List& items, const c10::TypePtr& real, const c10::TypePtr& boxed) {
    item_type_ = boxed->expectRef<c10::ListType>().getElementType();
    for (const Argument& item : items) {
      items_.emplace_back(item, real->expectRef<c10::ListType>().getElementType(), item_type_);
    }
    if (std::ranges::all_of(items_, &Prepared::is_constant)) {
      constant_ = with({});
      item_type_ = nullptr;
    }
  }

  c10::TypeKind kind_;
  c10::IValue constant_;
  std::optional<int> operand_;
  c10::TypePtr item_type_;  // Of a list that has operands.
  std::vector<Prepared> items_;
};

void flatten_into(Values& flat, c10::IValue value) {
  if (!value.isList()) {
    flat.push_back(std::move(value));
    return;
  }
  for (const c10::IValue& item : value.toListRef()) {
    flatten_into(flat, item);
  }
}

}  // namespace

Call operator_call(const compiler::Step& step) {
  const c10::OperatorName name = operator_name(step.name);
  const auto stock =
      c10::Dispatcher::singleton().findSchemaOrThrow(name.name.c_str(), name.overload_name.c_str());
  const std::vector<c10::Argument>& formal = stock.schema().arguments();
  require(formal.size() == step.arguments.size(), "compile", step.name, " takes ", formal.size(),
          " arguments, not ", step.arguments.size(), ".");
  std::vector<Prepared> arguments;
  arguments.reserve(formal.size());
  for (size_t index = 0; index < formal.size(); ++index) {
    arguments.emplace_back(step.arguments[index], formal[index].real_type(), formal[index].type());
  }
  return [handle = override_of(stock), arguments = std::move(arguments)](Values& values) {
    Values stack;
    stack.reserve(arguments.size());
    for (const Prepared& argument : arguments) {
      stack.push_back(argument.with(values));
    }
    values.clear();
    handle.callBoxed(stack);
    for (c10::IValue& result : stack) {
      flatten_into(values, std::move(result));
    }
  };
}

}  // namespace plait::executor
