"""Translates an FX graph of ATen's operators, with fake values, into the graph dialect."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import OperatorBase, OpOverload
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from plait.compiler.arguments import constant_text, in_schema_order, quoted
from plait.compiler.sizes import Expression, Inexpressible, Symbols

_OPAQUE = "!graph.opaque"
_BOXED = (torch.Tensor, int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_QUERIES = {"aten::sym_size", "aten::sym_stride", "aten::sym_numel", "aten::sym_storage_offset"}


@dataclass
class Translation:
    text: str = ""
    devices: list[torch.device] = field(default_factory=list)
    functions: list[Callable[..., list[Any]]] = field(default_factory=list)  # "python.N"
    constants: list[torch.Tensor] = field(default_factory=list)  # They follow the inputs.
    fixed_outputs: dict[int, object] = field(default_factory=dict)  # The text leaves these out.


@dataclass(frozen=True)
class _Value:
    name: str
    type: str


@dataclass(frozen=True)
class _Size:
    """An integer that becomes a value only where something uses it."""

    text: str


def translate(module: GraphModule) -> Translation:
    try:
        return _Translator(module).translate()
    except Inexpressible as error:
        return _Translator(module).as_one_call(f"the whole graph runs eagerly, for {error}")


class _Translator:
    def __init__(self, module: GraphModule) -> None:
        self._module = module
        self._result = Translation()
        self._symbols = Symbols(self._define)
        self._lines: list[str] = []
        self._count = 0
        self._sizes: dict[str, _Value] = {}
        # A _Value, a _Size, a constant, or lists of them.
        self._of: dict[Node, Any] = {}

    def translate(self) -> Translation:
        nodes = list(self._module.graph.nodes)
        examples = {node: node.meta.get("val") for node in nodes if node.op == "placeholder"}
        for node in (node for node in nodes if node.op == "get_attr"):
            self._of[node] = constant = operator.attrgetter(str(node.target))(self._module)
            if isinstance(constant, torch.Tensor):
                examples[node] = constant
                self._result.constants.append(constant)
        self._symbols.read(self._expressions(list(examples.values())))
        inputs = [self._new_value(self._type(example)) for example in examples.values()]
        for node, value in zip(examples, inputs, strict=True):
            self._of[node] = self._standing_for(examples[node], value)
        for node in nodes:
            if node.op == "call_function":
                self._of[node] = self._translated(node)
            elif node.op not in ("placeholder", "get_attr", "output"):
                raise Inexpressible(f"its {node.op} {node.target}")
        outputs = []
        for place, output in enumerate(nodes[-1].args[0]):
            output = self._of[output] if isinstance(output, Node) else output
            if isinstance(output, _Value | _Size):
                outputs.append(self._operand(output))
            elif isinstance(output, list | tuple):
                raise Inexpressible("an output that is a list")
            else:
                self._result.fixed_outputs[place] = output
        return self._finished(inputs, outputs)

    def as_one_call(self, reason: str) -> Translation:
        module = self._module
        nodes = list(module.graph.nodes)
        inputs = [self._new_value(_OPAQUE) for node in nodes if node.op == "placeholder"]
        callee = self._foreign(lambda *values: list(module(*values)))
        types = [_OPAQUE] * len(nodes[-1].args[0])
        return self._finished(inputs, self._call(callee, inputs, "[]", types, reason))

    def _translated(self, node: Node) -> Any:
        target: Any = node.target
        example = node.meta.get("val")
        if target is operator.getitem and isinstance(whole := self._known(node.args[0]), list):
            index: Any = node.args[1]
            return whole[index]
        schema: Any = target._schema if isinstance(target, OpOverload) else None
        if schema is not None and schema.is_mutable:
            raise Inexpressible(f"{target}, which changes its operand")
        is_arithmetic = schema.name in _QUERIES if schema else not isinstance(target, OperatorBase)
        try:
            if is_arithmetic and _is_size(example):
                return self._standing_for(example, None)
            if schema is None or not torch._C._dispatch_has_kernel(target.name()):
                return self._in_python(node, f"{_name(target)} runs in Python")
            if "val" not in node.meta and schema.returns:
                raise Inexpressible("results that tracing did not see")
            if not all(each is None or isinstance(each, _BOXED) for each in _leaves(example)):
                raise Inexpressible("a result that is neither a tensor nor a number")
            operands: list[_Value] = []
            arguments = self._argument(in_schema_order(node), operands)
        except Inexpressible as error:
            return self._in_python(node, f"{_name(target)} runs in Python, for {error}")
        return self._results(str(target), operands, arguments, example if schema.returns else [])

    def _known(self, argument: Any) -> Any:
        return self._of[argument] if isinstance(argument, Node) else argument

    def _argument(self, argument: Any, operands: list[_Value]) -> str:
        known = self._known(argument)
        if isinstance(known, list | tuple):
            return f"[{', '.join(self._argument(item, operands) for item in known)}]"
        if not isinstance(known, _Value | _Size):
            return constant_text(known)
        if isinstance(known, _Value) and known.type == _OPAQUE:
            example = argument.meta.get("val") if isinstance(argument, Node) else None
            if not isinstance(example, _BOXED):
                raise Inexpressible(f"an operand of type {type(example).__name__}")
        operands.append(self._operand(known))
        return f"{len(operands) - 1} : index"

    def _in_python(self, node: Node, reason: str) -> Any:
        operands: list[_Value] = []

        def marked(known: Any) -> Any:
            if isinstance(known, list):
                return [marked(item) for item in known]
            if not isinstance(known, _Value | _Size):
                return known
            operands.append(self._operand(known))
            return _Hole(len(operands) - 1)

        example = node.meta.get("val")
        args, kwargs = map_arg((node.args, node.kwargs), lambda each: marked(self._of[each]))
        callee = self._foreign(
            _closure(node.target, args, kwargs, isinstance(example, list | tuple))
        )
        return self._results(callee, operands, "[]", example, reason)

    def _foreign(self, function: Callable[..., list[Any]]) -> str:
        self._result.functions.append(torch.compiler.disable(function))
        return f"python.{len(self._result.functions) - 1}"

    def _results(
        self, callee: str, operands: list[_Value], arguments: str, example: Any, reason: str = ""
    ) -> Any:
        examples = list(_leaves(example))
        if self._symbols.read(self._expressions(examples)):
            reason = reason or "only its results tell their sizes"
        types = [self._type(each) for each in examples]
        values = iter(self._call(callee, operands, arguments, types, reason))

        def nested(part: Any) -> Any:
            if isinstance(part, list | tuple):
                return [nested(item) for item in part]
            return self._standing_for(part, next(values))

        return nested(example)

    def _standing_for(self, example: Any, value: _Value | None) -> Any:
        if not _is_size(example):
            return value
        size = self._symbols.expression(example)
        return size if isinstance(size, int) else _Size(self._symbols.text(size))

    def _operand(self, known: _Value | _Size) -> _Value:
        if isinstance(known, _Value):
            return known
        if known.text not in self._sizes:
            self._sizes[known.text] = value = self._new_value(f"!graph.size<{known.text}>")
            self._lines.append(f"{value.name} = graph.size : {value.type}")
        return self._sizes[known.text]

    def _define(self, function: str, left: str, right: str, symbol: str) -> None:
        operands = [self._operand(_Size(left)), self._operand(_Size(right))]
        self._call(
            f"size.{function}", operands, "[0 : index, 1 : index]", [f"!graph.size<{symbol}>"]
        )

    def _call(
        self,
        callee: str,
        operands: list[_Value],
        arguments: str,
        types: list[str],
        reason: str = "",
    ) -> list[_Value]:
        results = [self._new_value(each) for each in types]
        self._lines.append(
            (f"{_names(results)} = " if results else "")
            + f"graph.call {quoted(callee)}({_names(operands)}) {arguments}"
            + (f" {{reason = {quoted(reason)}}}" if reason else "")
            + f" : ({_types(operands)}) -> ({_types(results)})"
        )
        return results

    def _new_value(self, kind: str) -> _Value:
        self._count += 1
        return _Value(f"%v{self._count}", kind)

    def _expressions(self, examples: list[Any]) -> Iterator[Expression]:
        for example in examples:
            if _is_size(example):
                yield self._symbols.expression(example)
            elif _is_strided(example):
                yield from self._symbols.layout(example)

    def _type(self, example: Any) -> str:
        if _is_size(example):
            return f"!graph.size<{self._symbols.text(self._symbols.expression(example))}>"
        if not _is_strided(example):
            return _OPAQUE
        *parts, offset = map(self._symbols.text, self._symbols.layout(example))
        rank, device = len(parts) // 2, example.device
        if device not in self._result.devices:
            self._result.devices.append(device)
        return (
            f"!graph.tensor<{str(example.dtype).removeprefix('torch.')}, "
            f'[{", ".join(parts[:rank])}], [{", ".join(parts[rank:])}], {offset}, "{device}">'
        )

    def _finished(self, inputs: list[_Value], outputs: list[_Value]) -> Translation:
        hints = ", ".join(map(str, self._symbols.hints))
        signature = ", ".join(f"{value.name}: {value.type}" for value in inputs)
        ending = f"return {_names(outputs)} : {_types(outputs)}" if outputs else "return"
        self._result.text = "\n".join(
            [
                f"module attributes {{graph.hints = array<i64{': ' if hints else ''}{hints}>}} {{",
                f"  func.func @graph({signature}) -> ({_types(outputs)}) {{",
                *(f"    {line}" for line in [*self._lines, ending]),
                "  }\n}\n",
            ]
        )
        return self._result


@dataclass(frozen=True)
class _Hole:
    operand: int


def _closure(target: Any, args: Any, kwargs: Any, gives_many: bool) -> Callable[..., list[Any]]:
    def call(*operands: Any) -> list[Any]:
        positional, named = torch.fx.node.map_aggregate(
            (args, kwargs), lambda each: operands[each.operand] if isinstance(each, _Hole) else each
        )
        result = target(*positional, **named)
        return list(_leaves(result)) if gives_many else [result]

    return call


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _is_size(example: object) -> bool:
    return type(example) is int or isinstance(example, torch.SymInt)


def _is_strided(example: object) -> bool:
    return (
        isinstance(example, torch.Tensor)
        and example.layout is torch.strided
        and not (example.is_conj() or example.is_neg() or example._is_zerotensor())
        and not (example.is_quantized or example.is_nested or example.device.type == "meta")
    )


def _name(target: Any) -> str:
    return str(target) if isinstance(target, OpOverload) else getattr(target, "__name__", "a call")


def _names(values: list[_Value]) -> str:
    return ", ".join(value.name for value in values)


def _types(values: list[_Value]) -> str:
    return ", ".join(value.type for value in values)
