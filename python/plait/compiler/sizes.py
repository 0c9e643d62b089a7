"""Writes torch's symbolic integers as polynomials in a graph's symbols s0, s1 and so on."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch

Expression = Any  # Of sympy, or an int.

_FUNCTIONS = {
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "Max": "max",
    "Min": "min",
}


class Inexpressible(Exception):
    """The graph dialect has no words for something. The message says for what."""


class Symbols:
    """Numbers symbols in order of first use, so that equal graphs give equal text."""

    def __init__(self, define: Callable[[str, str, str, str], None]) -> None:
        """`define(function, left, right, symbol)` emits the call that gives a symbol its value."""
        self.hints: list[int] = []
        self._define = define
        self._texts: dict[Expression, list[list[str]]] = {}
        self._shape_env: Any = None

    def expression(self, size: int | torch.SymInt) -> Expression:
        if isinstance(size, int):
            return size
        self._shape_env = size.node.shape_env
        expression = size.node.expr
        return int(expression) if expression.is_Integer else expression

    def layout(self, tensor: torch.Tensor) -> list[Expression]:
        """Its sizes, then its strides, then its offset."""
        sizes = [self.expression(size) for size in tensor.shape]
        strides = [_without_floors(self.expression(each), sizes) for each in tensor.stride()]
        return [*sizes, *strides, self.expression(tensor.storage_offset())]

    def text(self, expression: Expression) -> str:
        if isinstance(expression, int):
            return str(expression)
        return " + ".join(sorted(" * ".join(sorted(term)) for term in self._terms(expression)))

    def read(self, expressions: Iterable[Expression]) -> bool:
        """Makes symbols of what only the values at hand can tell, and says if there was any."""
        unknown = [each for each in expressions if not isinstance(each, int)]
        before = len(self.hints)
        for expression in unknown:
            if expression.is_Symbol and expression not in self._texts:
                self._texts[expression] = [[self._new(expression)]]
        has_read = len(self.hints) > before
        for expression in unknown:
            try:
                self._terms(expression)
            except Inexpressible:
                self._texts[expression] = [[self._new(expression)]]
                has_read = True
        return has_read

    def _terms(self, expression: Expression) -> list[list[str]]:
        if expression not in self._texts:
            self._texts[expression] = self._expanded(expression)
        return self._texts[expression]

    def _expanded(self, expression: Expression) -> list[list[str]]:
        parts = expression.args
        if expression.is_Integer:
            return [[str(expression)]]
        if expression.is_Add:
            return [term for part in parts for term in self._terms(part)]
        if expression.is_Pow and parts[1].is_Integer and parts[1] > 0:
            parts = [parts[0]] * int(parts[1])
        elif function := _FUNCTIONS.get(type(expression).__name__):
            rest = parts[1] if len(parts) == 2 else expression.func(*parts[1:])
            left, right = self.text(parts[0]), self.text(rest)
            symbol = self._new(expression)
            self._define(function, left, right, symbol)
            return [[symbol]]
        elif not expression.is_Mul:
            raise Inexpressible(f"the size {expression}")
        factors = [self._terms(part) for part in parts]
        return [list(itertools.chain(*terms)) for terms in itertools.product(*factors)]

    def _new(self, expression: Expression) -> str:
        env = self._shape_env
        values = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
        hint = sympy.sympify(expression.xreplace(values))
        is_plural = hint.is_Integer and env.bound_sympy(expression).lower >= 2
        self.hints.append(int(hint) if is_plural else -1)
        return f"s{len(self.hints) - 1}"


def _without_floors(stride: Expression, sizes: list[Expression]) -> Expression:
    """torch's strides have max(1, size), which differs from the size only in an empty tensor."""
    if isinstance(stride, int) or stride.is_Symbol:
        return stride
    return stride.replace(
        lambda part: (
            type(part).__name__ == "Max"
            and len(part.args) == 2
            and part.args[0] == 1
            and part.args[1] in sizes
        ),
        lambda part: part.args[1],
    )
