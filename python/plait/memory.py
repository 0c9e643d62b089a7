"""Recomputation and swap for any module. Neither changes a result or a name in its state dict."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial, update_wrapper
from typing import Any, Literal, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from plait._native import core
from plait.errors import UsageError
from plait.trees import tensors_in

Fate = Literal["save", "recompute", "swap"]
Policy = Literal["full", "selective"] | Mapping[str, Fate] | Callable[[Any], Fate]
Module = TypeVar("Module", bound=nn.Module)


class Traffic(NamedTuple):
    bytes: int
    transfers: int


class SwapManager:
    """Moves saved tensors, group by group, to pinned memory or, from a CPU, to a file in `folder`.

    When backward first needs a group, the one that ended before it starts to come back.
    `expected_groups` only lets an error say how much room is needed.
    """

    def __init__(
        self, folder: str | os.PathLike[str] = ".", timeout: float = 600, expected_groups: int = 1
    ) -> None:
        self._native = core.SwapManager(swap_options(folder, timeout), expected_groups)

    @contextmanager
    def group(self, name: str, stays: bool = False) -> Iterator[None]:
        """Takes what autograd saves inside. One that `stays`, like the last, only prefetches."""
        group, has_succeeded = self._native.open(name, stays), False
        try:
            yield
            has_succeeded = True
        finally:
            group.end(has_succeeded)

    def offload(self, name: str) -> None:
        """Moves what nothing but autograd now holds, and waits until it has left."""
        self._native.offload(name)

    def prefetch(self, name: str) -> None:
        self._native.prefetch(name)

    def traffic(self, name: str | None = None) -> Traffic:
        """What has left so far."""
        return Traffic(*self._native.traffic(name))

    def __deepcopy__(self, _memo: object) -> Self:
        return self


def swap_options(folder: str | os.PathLike[str], timeout: float = 600) -> Any:
    return core.SwapOptions(os.path.abspath(folder), timedelta(seconds=timeout))


def swap_wrapper(
    module: Module, manager: SwapManager, name: str | None = None, stays: bool = False
) -> Module:
    """Changes the module so that each forward is a group of `manager`."""
    return _wrap(module, _swapped, manager, name or type(module).__name__, stays)


def checkpoint_wrapper(
    module: Module,
    policy: Policy = "full",
    *,
    name: str | None = None,
    swap_inputs: bool = False,
    manager: SwapManager | None = None,
) -> Module:
    """Changes the module so that its forward runs again in backward. Its hooks run only once.

    A `policy` gives each operator's results their fate: by patterns of names, or as a function of
    a call with `name`, `is_costly` and `bytes`. Swapping needs a `manager`.
    """
    return recomputing(module, Region(name or type(module).__name__, policy, swap_inputs, manager))


class Region:
    def __init__(
        self, name: str, policy: Any, swap_inputs: bool = False, manager: SwapManager | None = None
    ) -> None:
        if isinstance(policy, Mapping):
            policy = pattern_policy(policy, is_selective=False)
        elif callable(policy):
            policy = partial(_ask, policy)
        elif policy in ("full", "selective"):
            policy = pattern_policy({}, is_selective=True) if policy == "selective" else None
        elif not isinstance(policy, core.PatternPolicy):
            raise UsageError(
                f"[recompute] The policy {policy!r} is not full, selective, a dict or a function."
            )
        self.options = core.RecomputeOptions(name, policy, swap_inputs, manager and manager._native)

    def __deepcopy__(self, _memo: object) -> Self:
        return self


def recomputing(module: Module, region: Region) -> Module:
    return _wrap(module, _recomputed, region)


def pattern_policy(fates: Mapping[str, str], is_selective: bool) -> Any:
    return core.PatternPolicy([(key, _fate(each)) for key, each in fates.items()], is_selective)


def _fate(name: str) -> Any:
    if name not in ("save", "recompute", "swap"):
        raise UsageError(f"[recompute] A policy says {name!r}. Say save, recompute or swap.")
    return getattr(core.CheckpointPolicy, name)


def _ask(policy: Callable[[Any], str], call: Any) -> Any:
    return _fate(policy(call))


def _wrap(module: Module, around: Callable[..., Any], *settings: object) -> Module:
    if not isinstance(module, nn.Module) or isinstance(module, nn.ModuleList | nn.ModuleDict):
        raise UsageError(f"[memory] A {type(module).__name__} has no forward to wrap.")
    module.forward = update_wrapper(partial(around, module.forward, *settings), module.forward)
    return module


def _swapped(
    forward: Any, manager: SwapManager, name: str, stays: bool, /, *args: Any, **kwargs: Any
) -> Any:
    with manager.group(name, stays):
        return forward(*args, **kwargs)


def _recomputed(forward: Any, region: Region, /, *args: Any, **kwargs: Any) -> Any:
    """The first run gets the caller's own containers. The second gets them as they then were."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    leaves, structure = tree_flatten((args, kwargs))
    others = [None if isinstance(leaf, Tensor) else (leaf,) for leaf in leaves]
    first_call, results = [(args, kwargs)], []

    def run(inputs: list[Tensor]) -> list[Tensor]:
        if first_call:
            positional, named = first_call.pop()
            results.append(forward(*positional, **named))
            return tensors_in(results)
        tensors = iter(inputs)
        positional, named = tree_unflatten(
            [x[0] if x else next(tensors) for x in others], structure
        )
        return tensors_in(forward(*positional, **named))

    core.recompute(run, [leaf for leaf in leaves if isinstance(leaf, Tensor)], region.options)
    return results.pop()
