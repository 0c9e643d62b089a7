"""Puts the trainer's own checks to a model, to learn which layouts it would accept."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
from transformers import PreTrainedModel

from plait._native import core
from plait.errors import UsageError
from plait.models import fused
from plait.models.changes import Changes
from plait.models.context_plan import remedy_for_stock
from plait.models.delta_layers import delta_shapes
from plait.models.family import family_of
from plait.models.limits import check_sequence_length
from plait.models.mixture import blocks_to_run
from plait.models.sharding import blocks_of
from plait.models.shrinking import short_copy, with_few_heads
from plait.models.stock_attention import check_attention
from plait.models.stock_tensor import LoneTeam, rehearse_split
from plait.models.tensor_plan import TensorPlan
from plait.recipe import Recipe
from plait.stages.rehearsal import check_layers, layers_of, rehearse

_LARGEST_TEAM = 1024


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """On a busy host, threads would wait for each other far longer than such small work takes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_on_one_thread()
def limits_of(
    model: PreTrainedModel, recipe: Recipe, changes: Changes, pinned: Mapping[str, Any]
) -> Any:
    """If the user has pinned what the trainer refuses, this raises the trainer's error."""
    check_sequence_length(model, recipe)
    checks, settings = _Checks(model, recipe, changes), recipe.parallel

    def allows(check: Callable[[], object], is_wanted: bool, is_ruled_out: bool) -> bool:
        try:
            if is_wanted or not is_ruled_out:
                check()
                return True
        except UsageError:
            if is_wanted:
                raise
        return False

    has_no_overlap = "parallel.overlap" in pinned or not checks.experts
    allows(checks.tensor, settings.tensor > 1, "parallel.tensor" in pinned)
    return core.planner.Limits(
        tensor_degrees=checks.tensor_degrees,
        has_stages=allows(
            checks.stages, settings.has_stages, "parallel.pipeline" in pinned and has_no_overlap
        ),
        has_context=allows(checks.context, settings.context > 1, "parallel.context" in pinned),
        has_layers=bool(blocks_of(model)),
        has_micro_batches=allows(checks.micro_batches, is_wanted=False, is_ruled_out=False),
    )


class _Checks:
    """Each raises a UsageError, or passes. Their rehearsals share one short copy of the model."""

    def __init__(self, model: PreTrainedModel, recipe: Recipe, changes: Changes) -> None:
        self._model, self._recipe, self._replaced = model, recipe, changes.modules
        self._obstacle = fused.obstacle(model, recipe)
        self.experts = [each.experts for each in blocks_to_run(recipe, model, changes.modules)]
        self.tensor_degrees = [1]

    def tensor(self) -> None:
        """Leaves out the degrees at which a fused model would go back to its stock modules."""
        wanted, is_fused = self._recipe.parallel.tensor, not self._obstacle
        team = LoneTeam(max(2, wanted))
        plan = TensorPlan(self._model, team, self._replaced, self.experts, is_fused)
        if not is_fused and plan.regions:
            rehearse_split(self._model.config, self._copy)
        shapes = delta_shapes(self._model)[:1] * is_fused
        degrees = [wanted] if wanted > 1 else range(2, min(plan.most_ranks, _LARGEST_TEAM) + 1)
        self.tensor_degrees += [n for n in degrees if all(x.is_shared_by(n) for x in shapes)]

    def stages(self) -> None:
        check_layers(self._model)
        if not family_of(self._model):  # The layers of those pass on only the hidden state.
            rehearse(self._model, [*range(len(layers_of(self._model)))], self._copy)

    def context(self) -> None:
        recipe = self._recipe.changed(parallel={"context": max(2, self._recipe.parallel.context)})
        check_sequence_length(self._model, recipe)
        if self._obstacle:
            remedy = remedy_for_stock(recipe, self._model, self._obstacle)
            check_attention(self._model, remedy, self._copy)

    def micro_batches(self) -> None:
        check_sequence_length(self._model, self._recipe.changed(train={"micro_batch": 2}))

    def _copy(self, _config: Any) -> PreTrainedModel:
        if isinstance(self._small, UsageError):
            raise self._small
        return deepcopy(self._small)

    @cached_property
    def _small(self) -> PreTrainedModel | UsageError:
        with suppress(Exception):  # Its other sizes may not suit fewer heads.
            if (fewer := with_few_heads(self._model.config)) != self._model.config:
                return short_copy(fewer)
        try:
            return short_copy(self._model.config)
        except UsageError as error:
            return error
