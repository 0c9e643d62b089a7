"""Connects a model on the meta device to the FSDP engine."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from plait._native import core
from plait.mesh import DeviceMesh, native_mesh
from plait.trees import tensors_in


def set_tensor(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


class ShardedModel:
    """The model's parameters stay on the meta device until `attach`; its shards start as zeros.

    `units` lists each unit's shards. A shard has the first of its parameter's names, and `names`
    gives them all. Unit 0 holds what lies outside the blocks or is shared between them.
    On a rank of a pipeline that is none of its `holders`, a parameter is empty. Of the `stacks` of
    experts, a rank computes with its share on the mesh `experts`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        mesh: DeviceMesh,
        device: torch.device,
        cuts: Mapping[torch.Tensor, Any] | None = None,
        holders: Mapping[torch.Tensor, list[int]] | None = None,
        stacks: Set[torch.Tensor] = frozenset(),
        **options: Any,
    ) -> None:
        self.model, self.device = model, device
        self.blocks = blocks_of(model)
        unit_of = {name: unit for unit, name in enumerate(self.blocks, start=1)}
        aliases = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            aliases[parameter].append(name)

        self.names = {names[0]: names for names in aliases.values()}
        self.frozen = {names[0] for meta, names in aliases.items() if not meta.requires_grad}
        self._parameters = {}
        specs: list[list[Any]] = [[] for _ in range(len(self.blocks) + 1)]
        for meta, names in aliases.items():
            homes = {max(unit_of.get(owner, 0) for owner in owners(name)) for name in names}
            empty = torch.empty(0, dtype=meta.dtype, device=device)
            parameter = self._parameters[names[0]] = nn.Parameter(empty, meta.requires_grad)
            cut, stages = (cuts or {}).get(meta), (holders or {}).get(meta, [])
            spec = core.ParameterSpec(names[0], parameter, meta.shape, cut, stages, meta in stacks)
            specs[homes.pop() if len(homes) == 1 else 0].append(spec)
        self.engine = core.FullySharded(specs, native_mesh(mesh), **options)
        self.units: list[list[Any]] = self.engine.shards()
        self.shards = {shard.name: shard for unit in self.units for shard in unit}

    def attach(self) -> None:
        """Gives the model the engine's parameters. Passes begin with `engine.begin_forward()`."""
        for first, names in self.names.items():
            for name in names:
                set_tensor(self.model, name, self._parameters[first])
        for unit, name in enumerate(self.blocks, start=1):
            block = self.model.get_submodule(name)
            block.register_forward_pre_hook(partial(_enter, self.engine, unit))
            block.register_forward_hook(partial(_leave, self.engine, unit))


def owners(name: str) -> list[str]:
    """The modules that hold `name`, innermost first: a.b.c gives a.b, a and the model itself."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in reversed(range(len(parts)))]


def blocks_of(model: PreTrainedModel) -> list[str]:
    return list(_find_blocks(model, set(model._no_split_modules or ())))


def persistent_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    stored = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


def _find_blocks(module: nn.Module, classes: set[str], prefix: str = "") -> Iterator[str]:
    """The outermost modules of the classes that the model says must not be split, if in a list."""
    for name, child in module.named_children():
        if type(child).__name__ in classes and isinstance(module, nn.ModuleList):
            yield prefix + name
        else:
            yield from _find_blocks(child, classes, f"{prefix}{name}.")


def _enter(engine: Any, unit: int, *_: object) -> None:
    engine.enter(unit)


def _leave(engine: Any, unit: int, _block: nn.Module, _inputs: object, outputs: object) -> None:
    engine.leave(unit, tensors_in(outputs))
