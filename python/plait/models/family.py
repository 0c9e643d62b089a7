from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module

_FILES = (
    "llama",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_5",
    "kimi_linear",
    "deepseek_v3",
    "deepseek_v32",
)
_MLP_PLAN = {
    f"layers.*.{owner}.{name}_proj": "rowwise" if name == "down" else "colwise"
    for owner in ("mlp", "mlp.shared_experts")
    for name in ("gate", "up", "down")
}


def plan_with(*columns: str) -> dict[str, str]:
    """The tensor plan of layers whose attention has these projections to its heads."""
    attention = dict.fromkeys(columns, "colwise") | {"o_proj": "rowwise"}
    return {f"layers.*.self_attn.{name}": style for name, style in attention.items()} | _MLP_PLAN


@dataclass(frozen=True)
class Family:
    """A decoder that is Llama's, module for module, except as these fields say. Its MLPs may be
    mixtures of experts, and its attention latent."""

    model_class: str
    # RMSNorms over each query head and each key head, before RoPE.
    head_norms: tuple[str, str] | None = None
    # Each head of q_proj is a query, and then a sigmoid gate for the head's output.
    gates_heads: bool = False
    # Its RMSNorms scale by this plus their weight.
    norm_offset: float = 0
    # Whether RoPE turns the features of latent attention's keys that all heads share.
    rotates_latent: bool = True
    # Its layers may have sparse or linear attention, each kind under a mask of its own.
    # Their stock forwards are split by the configuration's tensor plan instead of this one.
    has_other_attention: bool = False
    # As a configuration's base_model_tp_plan.
    tensor_plan: Mapping[str, str] = field(
        default_factory=lambda: plan_with("q_proj", "k_proj", "v_proj")
    )


def family_of(model: object) -> Family | None:
    return _families().get(type(model).__name__)


@cache
def _families() -> dict[str, Family]:
    files = [import_module(f"plait.models.{name}") for name in _FILES]  # They import this module.
    return {
        each.model_class: each
        for file in files
        for each in vars(file).values()
        if isinstance(each, Family)
    }
