"""Describes a model on the meta device to the planner."""

from collections.abc import Iterable, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from plait._native import core
from plait.errors import UsageError
from plait.models import fused, vision
from plait.models.family import family_of
from plait.models.matrices import hidden_matrices
from plait.models.mixture import blocks_to_run
from plait.models.sharding import blocks_of
from plait.models.stock_tensor import LoneTeam
from plait.models.tensor_plan import TensorPlan
from plait.planning import fused_layers
from plait.planning.operators import Split, form_of
from plait.planning.stock_layers import StockLayers
from plait.recipe import Recipe


@dataclass(frozen=True)
class Description:
    native: Any
    assumptions: list[str]  # For the user: what could not be priced as it is.


def describe(
    model: PreTrainedModel, recipe: Recipe, traces: bool = True, is_cpu: bool = True
) -> Description:
    """Of a model that has the recipe's changes. Without `traces` it is quick, but rough on stock
    modules, and knows only the recipe's own tensor parallelism."""
    family = None if fused.obstacle(model, recipe) else family_of(model)
    mixtures = set(blocks_to_run(recipe, model, frozenset()))
    team = max(recipe.parallel.tensor, 2 if traces else 1)
    plan = _plan(model, mixtures, team, bool(family))
    weights = _Weights(model, recipe, _splits(plan), mixtures)
    stock = None if family else StockLayers(model, recipe, plan, weights.splits, mixtures)
    if stock and traces:
        stock.trace(is_cpu)
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    width = getattr(model.config.get_text_config(), "hidden_size", None) or table.embedding_dim
    known: dict[tuple[Any, ...], Any] = {}

    def block(name: str, tokens: float = 1, width: int = width) -> Any:
        module = model.get_submodule(name)
        if (form := (form_of(module), stock and stock.twin_of(name))) not in known:
            if stock:
                operators = stock.block(name)
            else:
                assert family is not None
                operators = fused_layers.layer(
                    module, family, module.mlp in mixtures, recipe.data.seq_len
                )
            known[form] = _block(weights.of(module.parameters()), operators, width, tokens)
        return known[form]

    names, encoder = blocks_of(model), vision.encoder_of(model)
    of_encoder = [name for name in names if name.startswith(f"{encoder}.")]
    inside = {each for name in names for each in model.get_submodule(name).parameters()}
    first, last = [table.weight], [*head.parameters()] if head else []
    placed = inside | {*first, *last}
    rest = [each for each in model.parameters() if each not in placed]
    front = stock.front() if stock else fused_layers.front(model)
    back = stock.back() if stock else fused_layers.back(model, bool(recipe.train.loss))
    native = core.planner.Model(
        front=_block(weights.of(first + rest), front, width),
        encoder=[
            block(name, stock.patches, model.config.vision_config.hidden_size)
            for name in of_encoder
            if stock
        ],
        layers=[block(name) for name in names if name not in of_encoder],
        back=_block(weights.of(last), back, width),
        is_tied=bool(last) and last[0] is table.weight,
        is_fused=stock is None,
        frozen_are_narrow=_is_stored_narrow(model, recipe),
    )
    return Description(native, stock.assumptions if stock else _assumptions(model, recipe))


class _Weights:
    def __init__(
        self, model: Any, recipe: Recipe, splits: dict[Tensor, Any], mixtures: Set[Any]
    ) -> None:
        self.splits = splits
        self._stacks = {each for block in mixtures for each in block.experts.parameters()}
        matrices = hidden_matrices(model) if recipe.optimizer.name == "muon" else {}
        self._matrices = {model.get_parameter(name) for name in matrices}

    def of(self, parameters: Iterable[Tensor]) -> list[Any]:
        return [self._one(each) for each in parameters if each.numel()]

    def _one(self, parameter: Tensor) -> Any:
        is_stack = parameter in self._stacks
        rows, *others = parameter.shape[is_stack:] or (1,)
        return core.planner.Weight(
            rows=rows,
            columns=torch.Size(others).numel(),
            experts=len(parameter) if is_stack else 0,
            split=self.splits.get(parameter, Split.nothing),
            trains=parameter.requires_grad,
            is_hidden_matrix=parameter in self._matrices,
        )


def _block(weights: list[Any], operators: Iterable[Any], width: int, tokens: float = 1) -> Any:
    return core.planner.Block(weights=weights, operators=[*operators], width=width, tokens=tokens)


def _plan(model: Any, mixtures: Set[Any], team: int, is_fused: bool) -> TensorPlan | None:
    with suppress(UsageError):  # Then no layout has such a team.
        experts = [each.experts for each in mixtures]
        return TensorPlan(model, LoneTeam(team), set(), experts, is_fused)
    return None


def _splits(plan: TensorPlan | None) -> dict[Tensor, Any]:
    return {
        weight: Split.inputs if cut.dim == weight.dim() - 1 > 0 else Split.outputs
        for weight, cut in (plan.cuts.items() if plan else ())
    }


def _is_stored_narrow(model: Any, recipe: Recipe) -> bool:
    """By config.json, since the weights may not be here."""
    return recipe.model.init == "pretrained" and getattr(model, "stored_dtype", None) == model.dtype


def _assumptions(model: Any, recipe: Recipe) -> list[str]:
    own = {type(each).__name__ for each in model.model.layers if hasattr(each, "around")}
    lines = [f"{name} is priced as if its residuals were plain sums" for name in own]
    return lines + ["the indexers' loss is taken to be free"] * bool(recipe.train.indexer_loss)
