"""Translates between a recipe's keys and the planner's pins and layouts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from transformers import PreTrainedModel

from plait._native import core
from plait.models.activations import recomputation_of
from plait.models.context_plan import context_options
from plait.models.patterns import patterns_for
from plait.models.sharding import blocks_of
from plait.recipe import Memory, Recipe
from plait.recipe.pins import DEGREES, RECOMPUTATION, SWAPS, value_of
from plait.stages.plan import usual_timetable
from plait.stages.rehearsal import layers_of

planner = core.planner

_FIELDS = {"reshard_after_forward": "reshard", "linear_attention_mode": "linear_mode"}
_ENUMS = {
    "context_mode": core.ContextMode,
    "hybrid_mode": core.ContextMode,
    "linear_mode": core.LinearMode,
    "schedule": planner.Schedule,
}


@dataclass(frozen=True)
class Blocks:
    """The names of a model's layers, and of its encoder's blocks."""

    layers: list[str]
    encoder: list[str]

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        layers = layers_of(model)
        return cls(layers, [name for name in blocks_of(model) if name not in layers])

    def recomputation(self, memory: Memory) -> dict[str, Any]:
        """An encoder has one mode, so it counts as its least recomputed block."""
        names = recomputation_of(memory, self.encoder + self.layers)
        modes = {name: getattr(planner.Recompute, mode) for name, mode in names.items()}
        encoder = min((modes[x] for x in self.encoder), key=int, default=planner.Recompute.none)
        return {"recompute": [modes[name] for name in self.layers], "encoder_recompute": encoder}

    def keys(self, layout: Any) -> dict[str, Any]:
        modes = dict.fromkeys(self.encoder, layout.encoder_recompute.name)
        modes |= {
            name: each.name for name, each in zip(self.layers, layout.recompute, strict=False)
        }
        chosen = [name for name, mode in modes.items() if mode != "none"]
        full = [name for name in chosen if modes[name] == "full"]
        mode = "none" if not chosen else "full" if full == chosen else "selective"
        keys: dict[str, Any] = {"memory.recompute": mode}
        if 0 < len(chosen) < len(modes):
            keys["memory.recompute_layers"] = patterns_for(chosen, modes)
        if full and mode != "full":
            keys["memory.full_layers"] = patterns_for(full, modes)
        return keys


def workload_of(recipe: Recipe) -> Any:
    settings = recipe.optimizer
    return planner.Workload(
        seq_len=recipe.data.seq_len,
        global_batch=recipe.train.global_batch,
        uses_muon="muon" in (settings.name, *(each.name for each in settings.groups)),
    )


def implied_pins(recipe: Recipe) -> dict[str, Any]:
    """A list of shares suits one number of readers, and a timetable one pipeline and step."""
    keys = []
    if isinstance(recipe.parallel.shares, list) or recipe.parallel.timetable:
        keys += ["parallel.tensor", "parallel.context", "parallel.pipeline"]
    if recipe.parallel.timetable:
        keys += ["parallel.overlap", "train.micro_batch"]
    return {key: value_of(recipe, key) for key in keys}


def pins_of(recipe: Recipe, pinned: Mapping[str, Any], blocks: Blocks, ranks: int) -> Any:
    settings = recipe.parallel
    fields = {x: getattr(settings, x) for x in ("mc2", "mpipe", "context_balance", "context_async")}
    for key, value in pinned.items():
        name = _FIELDS.get(name := key.partition(".")[2], name)
        if key not in RECOMPUTATION:
            fields[name] = getattr(_ENUMS[name], value) if name in _ENUMS else value
    if settings.shares:
        fields["shares"] = True
    if pinned.keys() & RECOMPUTATION:
        fields |= blocks.recomputation(recipe.memory)
    if settings.timetable and settings.has_stages:
        fields |= _schedule_of(recipe, ranks)
    return planner.Pins(**fields)


def layout_of(recipe: Recipe, ranks: int, blocks: Blocks, stage_layers: Sequence[int]) -> Any:
    """Of a recipe that the trainer accepts. Unless that says otherwise, it frees gathered weights,
    as the trainer does with any that are large."""
    settings = recipe.parallel
    fields = {name: getattr(settings, name) for name in (*DEGREES, "overlap", "mc2", "mpipe")}
    fields |= {name: getattr(recipe.memory, name) for name in SWAPS}
    fields |= settings.degrees(ranks) | blocks.recomputation(recipe.memory)
    fields |= _schedule_of(recipe, ranks) if settings.has_stages else {}
    return planner.Layout(
        **fields,
        micro_batch=recipe.train.micro_batch,
        context_options=context_options(settings),
        linear_mode=getattr(core.LinearMode, settings.linear_attention_mode),
        reshard=not settings.overlap and settings.reshard_after_forward is not False,
        shares=bool(settings.shares),
        stage_layers=[*stage_layers],
    )


def choice_of(
    layout: Any, recipe: Recipe, pinned: Mapping[str, Any], blocks: Blocks
) -> dict[str, Any]:
    """The searched keys that have a meaning in this layout."""
    names = {name: getattr(layout, name) for name in DEGREES}
    names["reshard_after_forward"] = layout.reshard
    if layout.shares:
        names["shares"] = recipe.parallel.shares or "measure"
    if layout.expert > 1 or layout.overlap:
        names["overlap"] = layout.overlap
    if layout.pipeline > 1 or layout.overlap:
        names["stage_layers"] = layout.stage_layers
        if not recipe.parallel.timetable:
            names["schedule"] = layout.schedule.name
            names |= {"chunks": layout.chunks} if layout.schedule.name == "interleaved" else {}
    if layout.context > 1:
        options = layout.context_options
        names |= {
            "context_mode": options.mode.name,
            "linear_attention_mode": layout.linear_mode.name,
        }
        if options.mode == core.ContextMode.hybrid:
            names["ulysses_degree"] = options.ulysses_degree or None
            names["hybrid_mode"] = options.across.name
    keys = {f"parallel.{name}": value for name, value in names.items()}
    keys["train.micro_batch"] = layout.micro_batch
    if given := [key for key in RECOMPUTATION if key in pinned]:
        keys |= {key: value_of(recipe, key) for key in ("memory.recompute", *given)}
    else:
        keys |= blocks.keys(layout)
    return keys | {f"memory.{name}": getattr(layout, name) for name in SWAPS}


def _schedule_of(recipe: Recipe, ranks: int) -> dict[str, Any]:
    """A file counts as the built-in schedule that is most like it."""
    degrees, name = recipe.parallel.degrees(ranks), recipe.parallel.schedule
    table = usual_timetable(recipe, degrees["replicate"] * degrees["shard"])
    chunks = max(1, table.stages // table.ranks)
    if recipe.parallel.timetable:
        name = (
            "interleaved" if chunks > 1 else "zero_bubble" if core.splits_backward(table) else name
        )
    return {"schedule": getattr(planner.Schedule, name), "chunks": chunks}
