"""Turns a user's state dict into plain containers to save, or to load into and hand back."""

from collections import defaultdict
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from plait.checkpoint.nesting import decode, key_of, name_of, routes_in
from plait.errors import UsageError
from plait.trees import tensors_in


def with_states(item: Any) -> Any:
    item = item.state_dict() if _is_stateful(item) else item
    if isinstance(item, Mapping):
        return {key: with_states(child) for key, child in item.items()}
    return type(item)(map(with_states, item)) if type(item) in (list, tuple) else item


class StoredTree:
    """A list grows between saves, and a new optimizer has no state, so the checkpoint gives the
    form. Only tensors that a dict with other keys does not ask for are left out."""

    def __init__(self, loader: Any, folder: str) -> None:
        self._folder, self._tensors, self._values = folder, loader.tensors(), loader.values()
        self._steps: dict[str, dict[str | int, None]] = defaultdict(dict)
        self._holds_tensors = set(self._tensors)
        for name, route in routes_in(self._values).items():
            for depth in range(1, len(route)):
                self._steps[outer := name_of(route[:depth])][route[depth]] = None
                if name in self._tensors:
                    self._holds_tensors.add(outer)

    def target(self, item: Any, name: str) -> Any:
        """The stored values, around `item`'s tensors and room for those that it lacks."""
        if _is_stateful(item):
            state = item.state_dict()
            if isinstance(item, torch.optim.Optimizer):
                state["state"] = self._moments(item, f"{name}.state")
            item = state
        steps = self._steps.get(name, {})
        if isinstance(item, Tensor):
            return item
        if name in self._values and (not isinstance(item, Mapping) or not tensors_in(dict(item))):
            return decode(name, self._values[name])
        if steps and steps.keys() == set(range(len(steps))):
            given = dict(enumerate(item)) if isinstance(item, list | tuple) else {}
            items = [self.target(given.get(n), f"{name}.{n}") for n in range(len(steps))]
            return tuple(items) if isinstance(item, tuple) else items
        given = dict(item) if isinstance(item, Mapping) else {}
        if steps or given:
            keys = [*map(key_of, steps)]
            keys = [k for k in keys if not given or f"{name}.{k}" not in self._holds_tensors]
            return {k: self.target(given.get(k), f"{name}.{k}") for k in [*given, *keys]}
        if name not in self._tensors:
            raise UsageError(f"[checkpoint] {self._folder} has no value {name}.")
        return torch.empty(self._tensors[name].shape, dtype=self._tensors[name].dtype)

    def _moments(self, optimizer: Any, prefix: str) -> dict[int, dict[Any, Tensor | None]]:
        """A tensor of its parameter's shape is laid out like it."""
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        state: dict[int, dict[Any, Tensor | None]] = defaultdict(dict)
        for number, parameter in enumerate(parameters):
            for key in map(key_of, self._steps.get(f"{prefix}.{number}", ())):
                stored = self._tensors.get(f"{prefix}.{number}.{key}")
                is_like = stored and stored.shape == list(parameter.shape) and key != "step"
                state[number][key] = (
                    torch.empty_like(parameter.detach(), dtype=stored.dtype) if is_like else None
                )
        return state


def handed_back(item: Any, loaded: Any) -> Any:
    """Dicts, lists and owners of a state change in place."""
    if _is_stateful(item):
        item.load_state_dict(loaded)
    elif isinstance(item, MutableMapping) and isinstance(loaded, dict):
        children = {key: handed_back(item.get(key), child) for key, child in loaded.items()}
        for key in [key for key in item if key not in loaded]:
            del item[key]
        for key, child in children.items():
            item[key] = child
    elif isinstance(item, list | tuple) and isinstance(loaded, list | tuple):
        items = [*map(handed_back, item, loaded), *loaded[len(item) :]]
        if isinstance(item, tuple):
            return type(loaded)(items)
        item[:] = items
    else:
        return loaded
    return item


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
