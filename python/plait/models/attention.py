"""The fused forwards of dense attention: with grouped queries, and latent."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plait._native import core
from plait.context import SplitSequence
from plait.models.operators import SIGMOID, Operators, rotated, rotated_in_pairs


@dataclass(frozen=True)
class Stream:
    """What the layers know of a pass, besides the hidden state."""

    sequence: SplitSequence
    # Of each of this rank's tokens, what the indexers' loss counts for. None for no such loss.
    importance: Tensor | None = None


def reach_of(module: Any) -> int:
    """Grouped attention's window, or 0. Only a key of the configuration's own class counts."""
    window = hasattr(type(module.config), "sliding_window") and module.config.sliding_window
    return getattr(module, "sliding_window", window) or 0


def grouped_attention(
    ops: Operators, module: Any, share: Tensor, stream: Stream, tables: Any
) -> Tensor:
    family, region, config = ops.family, ops.plan.regions.get(module), module.config
    heads, key_heads = config.num_attention_heads, config.num_key_value_heads
    if region:
        heads = region.heads.queries.size
        key_heads = len(region.heads.key_of_query) or region.heads.keys.size
    call = stream.sequence.begin_attention(heads, key_heads, reach_of(module))
    projected = ops.each_column(module, share, "q_proj", "k_proj", "v_proj")

    def positioned(each: Tensor, number: int) -> Tensor:
        if family.head_norms:
            each = ops.normalised(getattr(module, family.head_norms[number]), each)
        return rotated(each, tables)

    query = next(projected).unflatten(-1, (heads, -1))
    query, gate = query.chunk(2, -1) if family.gates_heads else (query, None)
    call.query(positioned(query, 0))
    paired = region.pair_with_queries if region else lambda keys: keys
    call.key(paired(positioned(next(projected).unflatten(-1, (-1, module.head_dim)), 1)))
    call.value(paired(next(projected).unflatten(-1, (-1, module.head_dim))))
    mixed = call.finish(module.scaling)
    if gate is not None:
        mixed = core.gated(gate, mixed, SIGMOID)
    return ops.rows(module.o_proj, mixed.flatten(-2))


def latent_attention(
    ops: Operators, module: Any, share: Tensor, stream: Stream, tables: Any
) -> Tensor:
    """A key's last features are the same for all heads, and only those can have positions."""
    is_low_rank, gates = module.q_lora_rank is not None, ["g_proj"] * hasattr(module, "g_proj")
    first = "q_a_proj" if is_low_rank else "q_proj"
    projected = ops.each_column(module, share, first, "kv_a_proj_with_mqa", *gates)
    query = next(projected)
    if is_low_rank:
        query = ops.onward(module, ops.normalised(module.q_a_layernorm, query), "q_b_proj")
    heads = query.shape[-1] // module.qk_head_dim
    call = stream.sequence.begin_attention(heads, heads)
    query = query.unflatten(-1, (heads, -1))
    if rotates := ops.family.rotates_latent:
        turn = rotated_in_pairs if module.config.rope_interleave else rotated
        plain, turned = query.split([module.qk_nope_head_dim, module.qk_rope_head_dim], -1)
        query = torch.cat([plain, turn(turned, tables)], -1)
    call.query(query)
    latent, shared = next(projected).split([module.kv_lora_rank, module.qk_rope_head_dim], -1)
    shared = turn(shared.unsqueeze(1), tables) if rotates else shared.unsqueeze(1)
    both = ops.onward(module, ops.normalised(module.kv_a_layernorm, latent), "kv_b_proj")
    key, value = both.unflatten(-1, (heads, -1)).split(
        [module.qk_nope_head_dim, module.v_head_dim], -1
    )
    call.key(torch.cat([key, shared.expand(-1, heads, -1)], -1))
    call.value(value.contiguous())
    gate = next(projected, None)
    mixed = call.finish(module.scaling).flatten(-2)
    return ops.rows(module.o_proj, mixed if gate is None else core.gated(gate, mixed, SIGMOID))
