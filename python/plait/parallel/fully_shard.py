"""Connects a module's hooks to a sharded unit of the core."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from plait._native import core
from plait.dtensor import DTensor
from plait.errors import UsageError
from plait.mesh import DeviceMesh, init_device_mesh, native_mesh
from plait.parallel.parameters import Parallelised, mix_in, overwrite, places_of_parameters
from plait.trees import tensors_in


@dataclass(frozen=True)
class MixedPrecisionPolicy:
    """As PyTorch's, but gradients are summed in fp32 even if `reduce_dtype` is narrower."""

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = True


class FSDPModule:
    """What `fully_shard` adds to a module's class."""

    _plait_unit: "_State"

    def set_requires_gradient_sync(self, requires: bool, *, recurse: bool = True) -> None:
        """While it is off, gradients add up on each rank and nothing is reduced."""
        for state in self._states(recurse):
            state.unit.options.reduces_gradients = requires

    def set_reshard_after_forward(self, reshard: bool, recurse: bool = True) -> None:
        for state in self._states(recurse):
            state.unit.options.reshard_after_forward = reshard

    def set_gradient_scaling_factor(self, factor: float, *, recurse: bool = True) -> None:
        """Multiplies the average of the ranks' gradients by a constant."""
        for state in self._states(recurse):
            state.unit.options.gradient_scale = factor

    def set_gradient_divide_factor(self, factor: float) -> None:
        """Divides the sum of the ranks' gradients of this unit by `factor`, not by their number."""
        for state in self._states(recurse=False):
            state.unit.options.gradient_scale = state.ranks / factor

    def _states(self: Any, recurse: bool) -> Iterator["_State"]:
        modules = self.modules() if recurse else [self]
        return (module._plait_unit for module in modules if isinstance(module, FSDPModule))


def fully_shard(
    module: Any,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),
    ignored_params: Iterable[nn.Parameter] | None = None,
) -> Any:
    """Shards the parameters that no earlier call took, so call it on blocks before their model.

    Of a mesh with two axes, the first replicates. Each module of a list becomes a unit.
    """
    if mesh is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        mesh = init_device_mesh(device, (_ranks_of_job(),))
    if not isinstance(reshard_after_forward, bool | None):
        raise UsageError("[fully_shard] reshard_after_forward must be True, False or None.")
    ignored = set(ignored_params or ())
    for each in module if isinstance(module, Sequence) else [module]:
        if isinstance(each, FSDPModule | nn.ModuleList | nn.ModuleDict):
            problem = "is sharded already" if isinstance(each, FSDPModule) else "has no forward"
            raise UsageError(f"[fully_shard] This {type(each).__name__} {problem}.")
        state = _State(each, native_mesh(mesh), mp_policy, ignored)
        state.unit.options.reshard_after_forward = reshard_after_forward
        mix_in(each, Parallelised)
        mix_in(each, FSDPModule)
        each._plait_unit = state
        each.register_forward_pre_hook(state.enter, prepend=True, with_kwargs=True)
        each.register_forward_hook(state.leave, always_call=True)
    return module


def _ranks_of_job() -> int:
    if not distributed.is_initialized():
        raise UsageError("[fully_shard] Give a mesh, or call init_process_group first.")
    return distributed.get_world_size()


class _State:
    """Outside its forward and backward, a module shows its sharded parameters."""

    def __init__(self, module: nn.Module, mesh: Any, policy: Any, ignored: set[Any]) -> None:
        self._policy, self.ranks = policy, len(mesh.ranks)
        owners = dict.fromkeys(_unsharded_modules(module))
        places = places_of_parameters(list(owners))
        paths = {each: path for path, each in module.named_modules()}
        self._places = [each for parameter, each in places.items() if parameter not in ignored]
        names = [f"{paths[each[0][0]]}.{each[0][1]}".lstrip(".") for each in self._places]
        self.unit = core.ShardedUnit(mesh, names)
        self.unit.options.dtype = policy.param_dtype
        for name, parameter in zip(names, self._parameters(), strict=True):
            _shard(name, parameter, mesh)
        for owner in owners:
            for name, buffer in owner.named_buffers(recurse=False):
                if not buffer.is_meta and buffer.device.type != mesh.device:
                    setattr(owner, name, buffer.to(mesh.device))
        self._hidden: list[list[Any]] = []  # What each open forward or backward replaced.
        self._entered = 0

    def enter(self, _module: nn.Module, args: Any, kwargs: Any) -> Any:
        sharded = self._hidden[0] if self._hidden else self._parameters()
        self._entered += 1
        try:
            weights = self.unit.enter(sharded)
        except BaseException:
            self._show(sharded)  # `leave` follows even so.
            raise
        self._show(weights)
        dtype = self._policy.param_dtype if self._policy.cast_forward_inputs else None
        return _cast((args, kwargs), dtype)

    def leave(self, _module: nn.Module, _args: Any, output: Any) -> Any:
        if self._entered > 0:
            self._entered -= 1
            self._show([])
            listener = partial(_call_if_alive, weakref.WeakMethod(self._show))
            self.unit.leave(tensors_in(output) or tensors_in(_attributes(output)), listener)
        return _cast(output, self._policy.output_dtype)

    def __deepcopy__(self, _memo: object) -> None:
        raise UsageError("[fully_shard] A sharded module cannot be copied. Copy its state_dict().")

    def _parameters(self) -> list[Any]:
        return [owner._parameters[name] for (owner, name), *_ in self._places]

    def _show(self, weights: list[Any]) -> None:
        """With no weights, undoes the latest call."""
        if weights:
            self._hidden.append(self._parameters())
        elif self._places:
            weights = self._hidden.pop()
        for weight, places in zip(weights, self._places, strict=True):
            for owner, name in places:
                owner._parameters[name] = weight


def _shard(name: str, parameter: nn.Parameter, mesh: Any) -> None:
    """A parameter that is tied to one of another unit is gathered by both."""
    if isinstance(parameter, DTensor) and getattr(parameter, "_plait_sharded", False):
        return
    try:
        overwrite(parameter, core.shard_parameter(parameter, mesh))
    except UsageError as error:
        raise UsageError(f"{error} It is {name}.") from None
    parameter._plait_sharded = True  # type: ignore[attr-defined]


def _unsharded_modules(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from _unsharded_modules(child)


def _call_if_alive(method: Any, weights: list[Tensor]) -> None:
    """The autograd graph must not keep the module, which may keep the graph."""
    if alive := method():
        alive(weights)


def _attributes(output: Any) -> list[Any]:
    """Of a result whose class is the user's own."""
    return [getattr(leaf, "__dict__", {}) for leaf in tree_leaves(output)]


def _cast(values: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return values
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values)
