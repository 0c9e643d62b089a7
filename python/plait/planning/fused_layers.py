"""The operators of the fused forwards in plait.models, in the same order."""

from typing import Any

from torch import nn

from plait.models.attention import reach_of
from plait.models.delta_layers import DeltaShape, delta_shape
from plait.models.family import Family
from plait.models.sparse import is_sparse
from plait.planning.operators import Kind, Operators, Split, features_of, linear, operator


def front(model: Any) -> Operators:
    width = model.get_input_embeddings().embedding_dim
    yield operator(Kind.stock, width, width, calls=8)  # With the rotary tables.
    yield operator(Kind.scatter, width)


def back(model: Any, has_own_loss: bool) -> Operators:
    width, vocabulary = features_of(head := model.lm_head)
    yield from _norm(width, Split.tokens)
    yield operator(Kind.gather, width)
    if not has_own_loss:
        yield operator(
            Kind.loss, width, vocabulary, Split.outputs, trains=head.weight.requires_grad
        )
        return
    yield from linear(head, Split.outputs)
    yield operator(Kind.gather, vocabulary)
    yield operator(Kind.stock, 6 * vocabulary, 6 * vocabulary, calls=3)
    yield operator(Kind.keep, 2 * vocabulary)


def layer(block: Any, family: Family, has_experts: bool, length: int) -> Operators:
    width = len(block.input_layernorm.weight)
    yield from _norm(width, Split.tokens)
    yield operator(Kind.gather, width)
    module = getattr(block, "linear_attn", None) or block.self_attn
    if shape := delta_shape(module):
        yield from _delta(module, shape)
    elif is_sparse(module):
        yield from _sparse(module, length)
    elif hasattr(module, "kv_b_proj"):
        yield from _latent(module, family)
    else:
        yield from _grouped(module, family)
    yield operator(Kind.scatter, width)
    yield operator(Kind.rows, 2 * width, 2 * width, Split.tokens)
    yield operator(Kind.keep, width, 0, Split.tokens)
    if has_experts:
        # Its gather and scatter cost what one sum does, and the experts keep their own input.
        yield operator(Kind.sum, width)
        yield from experts(block.mlp)
    mlp = getattr(block.mlp, "shared_experts", None) if has_experts else block.mlp
    if mlp and mlp.up_proj.out_features:
        yield from _mlp(mlp)
    yield operator(Kind.rows, width * (1 + has_experts), width, Split.tokens)


def experts(block: Any) -> Operators:
    """Plait's router and routed experts, without the team's collectives."""
    count, width, inner = (stack := block.experts.down_proj).shape
    if hasattr(block, "latent_down_proj"):
        yield from linear(block.latent_down_proj, Split.nothing)
    yield operator(
        Kind.experts,
        width,
        inner,
        Split.outputs,
        heads=count,
        reach=block.gate.top_k,
        trains=stack.requires_grad,
    )
    if hasattr(block, "latent_up_proj"):
        yield from _norm(width, Split.tokens)
        yield from linear(block.latent_up_proj, Split.tokens)


def _norm(width: int, split: Any, heads: int = 1) -> Operators:
    yield operator(Kind.rows, width, width, split, heads=heads)
    yield operator(Kind.keep, width, 0, split, heads=heads)


def _gate(width: int, heads: int = 1, kept: int = 3) -> Operators:
    """It keeps both its operands, and the product that follows keeps its result."""
    yield operator(Kind.rows, 2 * width, width, Split.outputs, heads=heads)
    yield operator(Kind.keep, kept * width, 0, Split.outputs, heads=heads)


def _copy(width: int, heads: int = 1, calls: int = 1) -> Any:
    return operator(Kind.stock, width, width, Split.outputs, heads=heads, calls=calls)


def _mlp(mlp: Any) -> Operators:
    width, inner = features_of(mlp.up_proj)
    yield operator(Kind.gather, width)
    yield from linear(mlp.gate_proj, Split.outputs)
    yield from linear(mlp.up_proj, Split.outputs)
    yield from _gate(inner)
    yield from linear(mlp.down_proj, Split.inputs)
    yield operator(Kind.scatter, width)


def _grouped(module: Any, family: Family) -> Operators:
    config, width = module.config, module.head_dim
    heads, key_heads = config.num_attention_heads, config.num_key_value_heads
    for name, count in ("q_proj", heads), ("k_proj", key_heads), ("v_proj", key_heads):
        yield from linear(module.get_submodule(name), Split.outputs, count)
    is_partial = config.rope_parameters.get("partial_rotary_factor", 1) < 1
    for count in heads, key_heads:
        yield from _norm(count * width, Split.outputs, count) if family.head_norms else ()
        yield operator(Kind.rows, count * width, count * width, Split.outputs, heads=count)
        yield from [_copy(count * width, count, 3)] * is_partial
    reach = reach_of(module)
    yield operator(
        Kind.attention, width, width, Split.outputs, heads=heads, key_heads=key_heads, reach=reach
    )
    if family.gates_heads:
        yield _copy(2 * heads * width, heads, 3)
        yield from _gate(heads * width, heads, kept=2)
    yield from linear(module.o_proj, Split.inputs, heads)


def _low_rank(down: Any, up: Any, heads: int) -> Operators:
    rank = features_of(up)[0]
    yield from linear(down, Split.nothing)
    yield from _norm(rank, Split.nothing)
    yield operator(Kind.keep, rank)
    yield from linear(up, Split.outputs, heads)


def _latent(module: Any, family: Family) -> Operators:
    keys, values = module.qk_head_dim, module.v_head_dim
    heads = features_of(module.o_proj)[0] // values
    if module.q_lora_rank is None:
        yield from linear(module.q_proj, Split.outputs, heads)
    else:
        yield from _low_rank(module.q_a_proj, module.q_b_proj, heads)
    yield from _low_rank(module.kv_a_proj_with_mqa, module.kv_b_proj, heads)
    if family.rotates_latent:
        turned = module.qk_rope_head_dim
        for count, split in (heads, Split.outputs), (1, Split.nothing):
            width = count * turned
            yield operator(Kind.stock, width, width, split, heads=count)  # Into a row of their own.
            yield operator(Kind.rows, width, width, split, heads=count)
        yield _copy(heads * keys, heads, 2)
    yield _copy(heads * (keys + values), heads, 4)
    yield operator(Kind.attention, keys, values, Split.outputs, heads=heads, key_heads=heads)
    if hasattr(module, "g_proj"):
        yield from linear(module.g_proj, Split.outputs, heads)
        yield from _gate(heads * values, heads, kept=2)
    yield from linear(module.o_proj, Split.inputs, heads)


def _sparse(module: Any, length: int) -> Operators:
    heads, rank, indexer = module.num_heads, module.kv_lora_rank, module.indexer
    keys, trains = rank + module.qk_rope_head_dim, module.kv_b_proj.weight.requires_grad
    yield from linear(module.kv_a_proj_with_mqa, Split.nothing)
    yield from _norm(rank, Split.nothing)
    yield from _low_rank(module.q_a_proj, module.q_b_proj, heads)
    for each in indexer.wq_b, indexer.wk, indexer.weights_proj:
        yield operator(Kind.product, *features_of(each), trains=False, has_backward=False)
    yield operator(Kind.indexer, features_of(indexer.wk)[1], heads=indexer.n_heads)
    # Each head has a product into the latent, and one out of it.
    plain, values = module.qk_nope_head_dim, module.v_head_dim
    yield operator(Kind.product, plain, heads * rank, Split.outputs, heads=heads, trains=trains)
    yield _copy(heads * (keys + module.qk_head_dim), heads, 12)
    yield operator(Kind.keep, heads * (module.qk_head_dim + values), 0, Split.outputs, heads=heads)
    yield operator(
        Kind.sparse_attention,
        keys,
        rank,
        Split.outputs,
        heads=heads,
        reach=indexer.index_topk * (indexer.index_topk < length),
    )
    yield operator(Kind.product, rank, heads * values, Split.outputs, heads=heads, trains=trains)
    yield from linear(module.o_proj, Split.inputs, heads)


def _delta(module: Any, shape: DeltaShape) -> Operators:
    units, by_channel = shape.key_heads, hasattr(module, "forget_gate")
    for name in shape.columns:
        yield from linear(module.get_submodule(name), Split.outputs, units)
    if by_channel:
        for each in module.forget_gate.f_a_proj, module.g_a_proj:
            if not isinstance(each, nn.Identity):
                yield from linear(each, Split.nothing)
                yield operator(Kind.keep, features_of(each)[1])
        # The decay takes four operators in float32.
        widening = 4 // module.o_proj.weight.element_size()
        decays = widening * shape.heads * shape.key_width
        yield _copy(4 * decays, units, 8)
        yield operator(Kind.keep, 2 * decays, 0, Split.outputs, heads=units)
    else:
        yield _copy(sum(shape.segments()), units, 8)
    yield operator(
        Kind.channel_rule if by_channel else Kind.delta_rule,
        shape.key_width,
        shape.width,
        Split.outputs,
        heads=shape.heads,
        key_heads=units,
    )
    yield from _norm(shape.heads * shape.width, Split.outputs, units)
    yield from _gate(shape.heads * shape.width, units)
    yield from linear(module.get_submodule(shape.rows), Split.inputs, units)
