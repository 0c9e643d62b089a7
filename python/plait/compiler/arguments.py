"""An operator's arguments as the attributes of a `graph.call`."""

import math
import struct
from typing import Any

import torch
from torch.fx import Node

from plait.compiler.sizes import Inexpressible

# A schema gives the defaults of these types as numbers.
_DEFAULTS = {
    ("ScalarType", 4): torch.int64,
    ("Layout", 0): torch.strided,
    ("MemoryFormat", 0): torch.contiguous_format,
    ("MemoryFormat", 1): torch.preserve_format,
}


def in_schema_order(node: Node) -> list[Any]:
    """Every argument of the node's operator, with the defaults filled in."""
    operator: Any = node.target
    values = []
    for index, formal in enumerate(operator._schema.arguments):
        kind = formal.real_type
        kind = kind.getElementType() if isinstance(kind, torch.OptionalType) else kind
        if index < len(node.args):
            value: Any = node.args[index]
        elif formal.name in node.kwargs:
            value = node.kwargs[formal.name]
        elif isinstance(value := formal.default_value, int):
            value = _DEFAULTS.get((str(kind), value), value)
        is_list = isinstance(value, list | tuple)
        if isinstance(kind, torch.ListType) and value is not None and not is_list:
            value = [value] * (formal.N or 1)
        elif is_list and not isinstance(kind, torch.ListType):
            raise Inexpressible(f"the argument {formal.name}")
        values.append(value)
    return values


def constant_text(value: object) -> str:
    if value is None:
        return "unit"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return str(int(value))
    if isinstance(value, float):
        if not math.isfinite(value):
            return f"0x{struct.pack('>d', value).hex().upper()} : f64"
        digits, e, exponent = repr(float(value)).partition("e")
        return (digits if "." in digits else digits + ".0") + e + exponent
    if isinstance(value, str | torch.device):
        return quoted(str(value))
    if isinstance(value, torch.dtype | torch.memory_format) or value is torch.strided:
        return quoted(str(value).removeprefix("torch."))
    raise Inexpressible(f"an argument of type {type(value).__name__}")


def quoted(text: str) -> str:
    escaped = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}"
        for byte in text.encode()
    )
    return f'"{"".join(escaped)}"'
