"""A pipeline of the user's own modules, and what the trainer's shares with it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from plait._native import core
from plait.dtensor import DTensor
from plait.errors import UsageError
from plait.memory import swap_options
from plait.mesh import DeviceMesh, init_device_mesh, native_mesh

Timetable = core.Timetable
StageCost = core.StageCost


class Pipeline:
    """Every rank lists all the stages, with None for those of other ranks.

    `schedule` is a name, which puts stage s on rank s mod the ranks, or a Timetable. A stage takes
    what the one before it returns: a tensor, or a tuple of tensors and Nones.
    """

    def __init__(
        self,
        stages: Sequence[Callable[..., Any] | None],
        mesh: DeviceMesh | None = None,
        schedule: Any = "1f1b",
        *,
        overlap: bool = False,
        swap: bool = False,
        swap_folder: str | os.PathLike[str] = ".",
    ) -> None:
        if mesh is None:
            kind = "cuda" if torch.cuda.is_available() else "cpu"
            mesh = init_device_mesh(kind, (distributed.get_world_size(),))
        if mesh.ndim != 1:
            raise UsageError(f"[pipeline] The {mesh} has several axes. Select the pipeline's.")
        self._stages, self._schedule, self._ranks = list(stages), schedule, mesh.size()
        self._overlaps = overlap
        table = self._timetable(1)
        if table.stages != len(stages) or table.ranks != self._ranks or core.first_stage(table):
            raise UsageError(
                f"[pipeline] The schedule has stages {core.first_stage(table)} to "
                f"{table.stages - 1} on {table.ranks} ranks, but there are {len(stages)} stages "
                f"and {self._ranks} ranks."
            )
        for number, stage in enumerate(stages):
            if table.rank_of(number) == mesh.get_local_rank() and not callable(stage):
                raise UsageError(f"[pipeline] Stage {number} is this rank's, but is {stage!r}.")
        self._modules = [each for each in stages if isinstance(each, nn.Module)]
        parts = [part for each in self._modules for part in each.modules()]
        if any(isinstance(each, DistributedDataParallel) for each in parts):
            raise UsageError(
                "[pipeline] DistributedDataParallel needs each backward right after its forward. "
                "Use fully_shard."
            )
        if overlap and any(map(_is_sharded, parts)):
            raise UsageError("[pipeline] Sharded stages overlap only when a recipe shards them.")
        options = swap_options(swap_folder) if swap else None
        self._native = native_pipeline(mesh, options, None, shares_outcome=True, overlaps=overlap)
        self.swapped_bytes = 0

    def step(self, inputs: Sequence[Any], loss: Callable[[Any, int], Tensor]) -> float:
        """Adds the gradients of the sum of `loss(output, micro_batch)`, and returns that sum.

        `inputs` has an item for each micro-batch, which only the first stage's rank reads.
        """
        table = self._timetable(len(inputs))
        with postponable(self._modules if core.splits_backward(table) else ()):
            outcome = self._native.play(table, partial(self._compute, inputs, loss))
        self.swapped_bytes = outcome.swapped_bytes
        return outcome.loss

    def evaluate(self, inputs: Sequence[Any]) -> list[Any]:
        """The last stage's outputs, on its rank. It computes no gradient."""
        table = core.without_backward(self._timetable(len(inputs)))
        outcome = self._native.play(table, partial(self._compute, inputs, None))
        return [each[0] if len(each) == 1 else tuple(each) for each in outcome.results]

    def _timetable(self, count: int) -> Any:
        if isinstance(self._schedule, Timetable):
            return core.first_micro_batches(self._schedule, count)
        chunks = max(1, len(self._stages) // self._ranks)
        return Timetable.generate(self._schedule, self._ranks, count, chunks, self._overlaps)

    def _compute(
        self, inputs: Sequence[Any], loss: Any, stage: int, micro_batch: int, received: list[Tensor]
    ) -> Sequence[Tensor | None]:
        given = _listed(inputs[micro_batch]) if stage == 0 else received
        output = self._stages[stage](*given)  # type: ignore[misc]
        if loss and stage == len(self._stages) - 1:
            output = loss(output, micro_batch)
            output = output.full_tensor() if isinstance(output, DTensor) else output
        if not all(each is None or isinstance(each, Tensor) for each in _listed(output)):
            raise UsageError(f"[pipeline] Stage {stage} must give a tensor, or a tuple of them.")
        return _listed(output)


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple | list) else [value]


def native_pipeline(
    line: DeviceMesh, swap: Any, weights: Any, shares_outcome: bool, overlaps: bool
) -> Any:
    device, group, twin = torch.device(line.device_type), line.get_group(), None
    if device.type != "cpu":
        device = torch.device(device.type, torch.accelerator.current_device_index())
        backend, ranks = distributed.get_backend(group), native_mesh(line).ranks
        twin = distributed.new_group(ranks, backend=backend, use_local_synchronization=True)
    return core.Pipeline(group, twin, device, swap, weights, shares_outcome, overlaps)


@contextmanager
def postponable(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Lets stock Linear layers put off their weights' gradients, unless a hook awaits those."""
    layers = [layer for module in modules for layer in plain_linears(module)]
    for layer in layers:
        layer.forward = partial(postponing_forward, layer)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _is_sharded(module: nn.Module) -> bool:
    """By Plait or by torch, whose classes are slow to import."""
    return any(x.__name__ in ("FSDPModule", "FullyShardedDataParallel") for x in type(module).mro())


def plain_linears(module: nn.Module) -> Iterator[nn.Linear]:
    if _is_sharded(module):
        return
    if type(module) is nn.Linear and "forward" not in vars(module):
        weight = module.weight
        if not (weight._backward_hooks or weight._post_accumulate_grad_hooks):
            yield module
    for child in module.children():
        yield from plain_linears(child)


def postponing_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    weight = layer.weight
    if (
        torch.is_autocast_enabled(input.device.type)
        or not all(type(each) in (Tensor, nn.Parameter) for each in (input, weight))
        or not all(core.can_fuse(each) and not core.is_dtensor(each) for each in (input, weight))
    ):
        return nn.Linear.forward(layer, input)
    output = core.linear(input, [weight])[0]
    return output if layer.bias is None else output + layer.bias
