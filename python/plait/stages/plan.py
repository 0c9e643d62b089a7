"""A recipe's pipeline: its timetable, where the model is cut, and which ranks hold each weight."""

from collections import defaultdict
from itertools import accumulate
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from plait._native import core
from plait.errors import UsageError
from plait.models import vision
from plait.models.sharding import blocks_of, owners
from plait.recipe import Recipe
from plait.stages.rehearsal import check_layers, layers_of, rehearse, stage_of_each
from plait.text_files import read_text

_MOST_CHARACTERS = 2**24


def read_timetable(path: str | Path) -> Any:
    text = read_text(Path(path), "timetable", _MOST_CHARACTERS)
    return core.Timetable.parse(*(x.encode(errors="backslashreplace") for x in (text, str(path))))


class StagePlan:
    """`holders` gives each parameter's ranks of the pipeline, and `blocks` each stage's first and
    last unit. `described` is the model as the planner has it."""

    def __init__(
        self, recipe: Recipe, model: PreTrainedModel, described: Any, readers: int
    ) -> None:
        settings, self._encoder = recipe.parallel, vision.encoder_of(model)
        self._spreads = settings.mpipe
        self._table, self.layers = usual_timetable(recipe, readers), layers_of(model)
        check_layers(model)
        self.stages = self._table.stages
        self.sizes = _sizes(recipe, described, self.stages)
        self.starts = [0, *accumulate(self.sizes[:-1])]
        self.anatomy = rehearse(model, self.starts)
        self.last_rank = self._table.rank_of(self.stages - 1)
        self.splits_backward = core.splits_backward(self._table)

        stage_of = stage_of_each(self.layers, self.starts)
        encoders = range(settings.pipeline) if self._spreads else [self._table.rank_of(0)]
        ranks: dict[Tensor, set[int]] = defaultdict(set)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            stages = self.anatomy.stages_of(name, stage_of, self.stages)
            is_encoder = self._encoder in owners(name)
            ranks[parameter].update(encoders if is_encoder else map(self._table.rank_of, stages))
        self.holders = {parameter: sorted(each) for parameter, each in ranks.items()}
        self.blocks: dict[int, tuple[int, int]] = {}
        for unit, name in enumerate(blocks_of(model), start=1):
            stage = stage_of.get(name, core.ENCODER)
            self.blocks[stage] = self.blocks.get(stage, (unit,))[0], unit
        name = settings.timetable or settings.schedule
        place = "every rank (Mpipe)" if self._spreads else "the first stage"
        self.summary = f"pipeline: {name}, with stages of {', '.join(map(str, self.sizes))} layers"
        self.summary += f", and the encoder on {place}" * bool(self._encoder)

    def fit(self, recipe: Recipe, micro_batches: int) -> None:
        """To the most that a step has, where shares are unequal. The stages stay as they are."""
        self._table = _timetable(recipe, micro_batches)

    def timetable(self, micro_batches: int, trains: bool) -> Any:
        table = core.first_micro_batches(self._table, micro_batches)
        table = table if trains else core.without_backward(table)
        return core.with_encoder(table, self._spreads) if self._encoder else table


def usual_timetable(recipe: Recipe, readers: int) -> Any:
    """Where all readers take equal shares."""
    count = recipe.train.global_batch // (readers * recipe.train.micro_batch)
    return _timetable(recipe, max(1, count))


def _timetable(recipe: Recipe, micro_batches: int) -> Any:
    settings = recipe.parallel
    if settings.timetable is None:
        chunks = settings.chunks or (2 if settings.schedule == "interleaved" else 1)
        return core.Timetable.generate(
            settings.schedule, settings.pipeline, micro_batches, chunks, settings.overlap
        )
    table = read_timetable(settings.timetable)
    cause = " with these parallel.shares" if settings.shares else ""
    problems = {
        f"has {table.ranks} ranks, but parallel.pipeline={settings.pipeline}": (
            table.ranks != settings.pipeline
        ),
        f"has {table.micro_batches} micro-batches, but a step has {micro_batches}{cause}": (
            table.micro_batches < micro_batches
        ),
        "has no backward": not core.has_backward(table),
        "has an encoder, which parallel.mpipe places": core.first_stage(table) < 0,
    }
    if problem := next(filter(problems.get, problems), None):
        raise UsageError(f"[timetable] {settings.timetable} {problem}.")
    return table


def _sizes(recipe: Recipe, described: Any, stages: int) -> list[int]:
    layers = described.layers
    if given := recipe.parallel.stage_layers:
        if (len(given), sum(given)) != (stages, len(layers)):
            raise UsageError(
                f"[pipeline] parallel.stage_layers={given} has {len(given)} stages of {sum(given)} "
                f"layers, but the timetable has {stages} stages and the model {len(layers)} layers."
            )
        return given

    def cost(block: Any) -> float:
        flops = core.planner.flops_of(block)
        return max(1, flops.per_token + flops.per_pair * recipe.data.seq_len / 2)

    return core.balanced_cut([*map(cost, layers)], cost(described.back), stages)
