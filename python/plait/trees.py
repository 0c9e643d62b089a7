"""Finds the tensors in a module's arguments or result."""

from dataclasses import fields, is_dataclass

from torch import Tensor
from torch.utils._pytree import tree_leaves


def tensors_in(tree: object) -> list[Tensor]:
    """At any depth of tuples, lists, dicts, dataclasses and whatever else torch can flatten."""
    found = []
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif is_dataclass(leaf):
            found += tensors_in([getattr(leaf, field.name, None) for field in fields(leaf)])
    return found
