"""Finds out how a model can be cut, and proves it, on a shrunken copy in one process."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from plait.errors import UsageError, gist
from plait.models import vision
from plait.models.sharding import blocks_of, owners
from plait.models.shrinking import Copier, short_copy, shrunken
from plait.stages.gates import Gates

_IDS = range(3, 15)


@dataclass(frozen=True)
class Anatomy:
    embedding: str
    late: frozenset[str]  # The modules that run only after the last layer.
    width: int  # Of a layer's result, or 0 if that is no tuple.

    def stages_of(self, name: str, stage_of_layer: dict[str, int], stages: int) -> range:
        """Those that compute with a parameter. All do, unless it is known to be otherwise."""
        for owner in owners(name):
            if owner in stage_of_layer:
                return range(stage_of_layer[owner], stage_of_layer[owner] + 1)
            if owner in self.late:
                return range(stages - 1, stages)
        return range(1 if self.embedding in owners(name) else stages)


def layers_of(model: PreTrainedModel) -> list[str]:
    return [name for name in blocks_of(model) if vision.encoder_of(model) not in owners(name)]


def stage_of_each(layers: list[str], starts: list[int]) -> dict[str, int]:
    return {name: sum(start <= n for start in starts) - 1 for n, name in enumerate(layers)}


def _refusal(model: PreTrainedModel, reason: str) -> UsageError:
    return UsageError(
        f"[pipeline] this {type(model).__name__} cannot be cut into stages: {reason}. "
        "Use parallel.pipeline=1, without overlap."
    )


def check_layers(model: PreTrainedModel) -> None:
    if not layers_of(model):
        raise _refusal(model, "it lists no layers in _no_split_modules")
    if getattr(model.config, "layerdrop", 0):
        raise _refusal(model, "its layerdrop skips layers at random")


def _deep_copy(config: Any) -> PreTrainedModel:
    with suppress(UsageError), torch.random.fork_rng(devices=[]):
        return shrunken(config, keeps_layers=True).eval()
    return short_copy(config)


@torch.no_grad()
def rehearse(model: PreTrainedModel, starts: list[int], copy: Copier = _deep_copy) -> Anatomy:
    """If the copy does not have all the layers, each of its own becomes a stage."""
    try:
        small = copy(model.config)
    except UsageError:
        raise _refusal(model, "no small copy of it can be made to try that on") from None
    layers, ids = layers_of(small), torch.tensor([_IDS])
    starts = starts if len(layers) == len(layers_of(model)) else list(range(len(layers)))
    anatomy, wanted = _observe(small, layers, ids)
    gates, stage_of = Gates(small, layers, starts, anatomy.width), stage_of_each(layers, starts)
    named = list(small.named_parameters(remove_duplicate=False))
    values = {each: each.data for _, each in named}
    tensors: list[torch.Tensor] = []
    for stage in range(len(starts)):
        held = {x for name, x in named if stage in anatomy.stages_of(name, stage_of, len(starts))}
        for each, value in values.items():
            each.data = value if each in held else value.new_empty(0)
        try:
            tensors = gates.run(stage, tensors, lambda: small(ids, use_cache=False).logits)
        except Exception as error:  # Its code may miss nearly anything.
            reason = f"stage {stage} needs more than the hidden state ({gist(error)})"
            raise _refusal(model, reason) from None
    if tensors[0].shape != wanted.shape or not torch.allclose(tensors[0], wanted, atol=1e-5):
        raise _refusal(model, "its layers pass on more than the hidden state")
    return anatomy


def _observe(model: PreTrainedModel, layers: list[str], ids: torch.Tensor) -> tuple[Anatomy, Any]:
    """Also returns the logits."""
    calls: list[str] = []
    widths: set[int] = set()

    def note(name: str, *_: object) -> None:
        calls.append(name)

    def measure(_layer: object, _inputs: object, result: object) -> None:
        widths.add(len(result) if isinstance(result, tuple | list) else 0)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(note, name)))
            if name in layers:
                hooks.enter_context(module.register_forward_hook(measure))
        logits = model(ids, use_cache=False).logits
    if [name for name in calls if name in layers] != layers:
        raise _refusal(model, "its layers do not each run once, in order")
    early = set(calls[: calls.index(layers[-1]) + 1])
    late = {name for name in calls if name not in early and layers[-1] not in owners(name)}
    table = model.get_input_embeddings()
    embedding = next(name for name, module in model.named_modules() if module is table)
    return Anatomy(embedding, frozenset(late), max(widths)), logits
