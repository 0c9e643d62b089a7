"""Gives the modules of known families fused forwards. Their parameters and names do not change."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from plait._native import core
from plait.models import delta
from plait.models.attention import Stream, grouped_attention, latent_attention
from plait.models.changes import SummedLoss
from plait.models.context_plan import ContextPlan, Slice
from plait.models.delta_layers import delta_shape, delta_shapes
from plait.models.family import family_of
from plait.models.lora import is_adapted
from plait.models.mixture import Mixture
from plait.models.operators import Operators
from plait.models.sparse import SparseLayers, is_sparse
from plait.models.tensor_plan import TensorPlan
from plait.recipe import Recipe

# From a layer's normalised input, the stream and the rotary tables to its update.
_Mixer = Callable[[Tensor, Stream, Any], Tensor]


def obstacle(model: PreTrainedModel, recipe: Recipe) -> str | None:
    """Why the model must keep its stock modules, if it must."""
    config, lora = model.config, recipe.model.lora
    if not recipe.model.fused:
        return "model.fused is false"
    if family_of(model) is None:
        return f"{type(model).__name__} has no fused path"
    absorbed = [each.kv_b_proj for each in model.modules() if is_sparse(each)]
    shapes, tensor = delta_shapes(model), recipe.parallel.tensor
    reasons = {
        f"hidden_act is {config.hidden_act}": config.hidden_act not in ("silu", "swish"),
        "attention has dropout": config.attention_dropout,
        "attention is not causal": not getattr(config, "is_causal", True),
        "kv_b_proj's adapter has dropout": lora and lora.dropout and any(map(is_adapted, absorbed)),
        f"parallel.tensor={tensor} does not divide linear attention's key heads": not all(
            shape.is_shared_by(tensor) for shape in shapes
        ),
        "the fused kernels take no fp16": recipe.train.precision == "fp16",
        "model.replace is set": recipe.model.replace,
    }
    return next(filter(reasons.get, reasons), None)


class FusedLoss:
    """Runs a micro-batch as one stream of tokens, padded only so that the ranks can share it.

    Each rank of the context has a slice of the stream. Outside attention and the MLP, each rank of
    a team has its own part of that.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        plan: TensorPlan,
        context: ContextPlan,
        mixture: Mixture,
        sparse: SparseLayers,
        summed: SummedLoss | None,
    ) -> None:
        self._model, self._plan, self._context, self._summed = model, plan, context, summed
        self._mixture, self._sparse = mixture, sparse
        family, decoder = family_of(model), model.model
        assert family is not None
        # Transformers passes these through as they are, instead of building its own.
        self._no_mask: Any = torch.empty(0, 0, 0, 0, device=context.device)
        if family.has_other_attention:
            self._no_mask = defaultdict(lambda: None)
        ops = Operators(family, plan, model.config, context.is_asynchronous)
        decoder.embed_tokens.forward = partial(_embed, decoder.embed_tokens, plan)
        norm = getattr(decoder.norm, "norm", decoder.norm)
        norm.forward = partial(ops.normalised, norm)
        for layer in decoder.layers:
            mixer, feed = _mixer_of(layer, ops, sparse), partial(_feed, layer.mlp, ops, mixture)
            layer.forward = partial(_decode, layer, ops, mixer, feed)

    def __call__(self, micro_batch: Any, scale: float) -> Tensor:
        team, head = self._plan.team, self._model.lm_head.weight
        own = self._context.slice_of(micro_batch, team.size)
        hidden, targets = self._decode(own), own.targets
        if self._summed is None:
            return team.gather_cross_entropy(hidden, head, self._plan.vocabulary, targets, scale)
        logits = self._logits(self._of_team(hidden))
        return self._summed(logits, core.upload(targets[0], logits.device)) * (scale / team.size)

    def last_logits(self, micro_batch: Any) -> Tensor:
        """Of each document."""
        hidden = self._decode(self._context.slice_of(micro_batch, self._plan.team.size))
        return self._logits(self._context.last_rows(self._of_team(hidden), micro_batch))

    def _decode(self, own: Slice) -> Tensor:
        """This rank's rows of the last hidden state."""
        self._mixture.begin_pass(own.whole)
        importance = self._sparse.importance(own.sequence.share(own.whole.sequences[0]) >= 0)
        return self._model.model(
            input_ids=core.upload(own.input_ids, self._context.device),
            position_ids=core.upload(own.positions, self._context.device),
            attention_mask=self._no_mask,
            use_cache=False,
            stream=Stream(own.sequence, importance),
        ).last_hidden_state

    def _of_team(self, share: Tensor) -> Tensor:
        return self._plan.team.all_gather(share[0], 0, [share.shape[1]] * self._plan.team.size)

    def _logits(self, rows: Tensor) -> Tensor:
        """Whole, on every rank of the team."""
        plan, team = self._plan, self._plan.team
        sizes = [plan.share_of(plan.vocabulary, rank).size for rank in range(team.size)]
        return team.all_gather(core.linear(rows, [self._model.lm_head.weight])[0], 1, sizes)


def _embed(table: Any, plan: TensorPlan, ids: Tensor) -> Tensor:
    return plan.team.embedding_scatter(ids, table.weight, plan.vocabulary, table.padding_idx)


def _mixer_of(layer: Any, ops: Operators, sparse: SparseLayers) -> _Mixer:
    module = getattr(layer, "linear_attn", None) or layer.self_attn
    if shape := delta_shape(module):
        is_kimi = hasattr(module, "forget_gate")
        forward = delta.kimi_delta_attention if is_kimi else delta.gated_delta_net
        return partial(forward, shape, ops, module)
    if is_sparse(module):
        return partial(sparse.attention, ops, module)
    dense = latent_attention if hasattr(module, "kv_b_proj") else grouped_attention
    return partial(dense, ops, module)


def _feed(mlp: Any, ops: Operators, mixture: Mixture, share: Tensor) -> Tensor:
    if mlp not in mixture.blocks:
        return ops.mlp(mlp, share)
    routed, shared = mixture.of_share(mlp, share), getattr(mlp, "shared_experts", None)
    return routed + ops.mlp(shared, share) if shared and shared.up_proj.out_features else routed


def _decode(
    layer: Any,
    ops: Operators,
    mixer: _Mixer,
    feed: Callable[[Tensor], Tensor],
    hidden: Tensor,
    *,
    stream: Stream,
    position_embeddings: Any = None,
    **_: object,
) -> Tensor:
    before, between = layer.input_layernorm, layer.post_attention_layernorm
    if hasattr(layer, "around"):  # It has residuals of its own kind.
        return layer.around(
            hidden,
            lambda mixed: mixer(ops.normalised(before, mixed), stream, position_embeddings),
            lambda mixed: feed(ops.normalised(between, mixed)),
        )
    normal, hidden = ops.norm(before, hidden)
    normal, hidden = ops.norm(between, mixer(normal, stream, position_embeddings), hidden)
    return hidden + feed(normal)
