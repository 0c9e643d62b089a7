"""The linear-attention modules that Plait can replace, by their classes."""

from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    key_width: int
    heads: int
    width: int
    # Its projections to the heads, each with its segments if it is fused; and the one from them.
    columns: dict[str, list[int]]
    rows: str

    def is_shared_by(self, ranks: int) -> bool:
        """By key heads. A fused weight's segments have unequal heads, so then only evenly."""
        return (
            self.key_heads % ranks == 0 if any(self.columns.values()) else ranks <= self.key_heads
        )

    def segments(self) -> list[int]:
        """The features of the query, the key and the value."""
        return [self.key_heads * self.key_width] * 2 + [self.heads * self.width]


def _of_qwen(module: Any) -> DeltaShape:
    columns: dict[str, list[int]] = {f"in_proj_{name}": [] for name in "zba"}
    columns["in_proj_qkv"] = [module.key_dim, module.key_dim, module.value_dim]
    keys, values = (module.num_k_heads, module.head_k_dim), (module.num_v_heads, module.head_v_dim)
    return DeltaShape(*keys, *values, columns, "out_proj")


def _of_kimi(module: Any) -> DeltaShape:
    names = "q_proj", "k_proj", "v_proj", "b_proj", "g_b_proj", "forget_gate.f_b_proj"
    heads = module.num_heads, module.head_dim
    return DeltaShape(*heads, *heads, {name: [] for name in names}, "o_proj")


_SHAPES = {
    "Qwen3_5GatedDeltaNet": _of_qwen,
    "KimiLinearDeltaAttention": _of_kimi,
    "KimiK3DeltaAttention": _of_kimi,
}


def delta_shape(module: nn.Module) -> DeltaShape | None:
    of = _SHAPES.get(type(module).__name__)
    return of(module) if of else None


def delta_shapes(model: nn.Module) -> list[DeltaShape]:
    return [*filter(None, map(delta_shape, model.modules()))]
