"""The trainer's optimizer: which shard gets which rule."""

from collections.abc import Container
from pathlib import Path
from typing import Any

import torch

from plait._native import core
from plait.errors import UsageError
from plait.memory import swap_options
from plait.models.matrices import hidden_matrices
from plait.models.patterns import abridged, partition
from plait.models.sharding import ShardedModel
from plait.optim.optimizers import update_rule
from plait.recipe import Recipe
from plait.recipe.schema import OptimizerGroup

Choice = tuple[str, OptimizerGroup]


def _choose(
    recipe: Recipe, matrices: Container[str], trained: dict[str, list[str]]
) -> dict[str, Choice]:
    """Each parameter's algorithm and settings. `trained` gives all the names of each."""
    settings = recipe.optimizer
    shared = settings.model_dump(include={"name", "lr", "weight_decay"})
    groups = [*settings.groups, OptimizerGroup(match=["*"])]
    parts = partition("optimizer.groups", [each.match for each in settings.groups], trained)
    choices = {}
    for group, names in zip(groups, parts, strict=True):
        full = OptimizerGroup.model_validate(shared | group.model_dump(exclude_none=True))
        for name in names:
            # Muon takes whatever a group gives it by name, and otherwise the hidden matrices.
            falls_back = full.name == "muon" and not group.name and name not in matrices
            choices[name] = "adamw" if falls_back else str(full.name), full
    if all(algorithm != "muon" for algorithm, _ in choices.values()) and shared["name"] == "muon":
        raise UsageError("[optimizer] No hidden matrix is left for Muon. Use optimizer.name=adamw.")
    return choices


def build(
    recipe: Recipe, sharded: ShardedModel, dtype: torch.dtype, swap_folder: Path
) -> tuple[Any, list[str]]:
    """Also says what has which rule, unless all have one."""
    settings, memory = recipe.optimizer, recipe.memory
    trained = {name: sharded.names[name] for name in sharded.shards if name not in sharded.frozen}
    choices = _choose(recipe, matrices := hidden_matrices(sharded.model), trained)
    keys = {name: (x, group.lr, group.weight_decay) for name, (x, group) in choices.items()}
    distinct = list(dict.fromkeys(keys.values()))
    muon = {
        "eps": 1e-7,
        "momentum": settings.momentum,
        "matches_adamw": True,
        "orthogonalise_in": torch.float32 if dtype == torch.float32 else torch.bfloat16,
    }
    adam = {"eps": settings.eps, "betas": settings.betas}
    rules = [
        update_rule(name, lr=lr, weight_decay=decay, **(muon if name == "muon" else adam))
        for name, lr, decay in distinct
    ]
    members = [
        core.OptimizedShard(
            sharded.shards[name],
            distinct.index(keys[name]),
            core.FusedMatrices(*matrices.get(name, ())),
        )
        for name in trained
    ]
    loss_scale = recipe.train.loss_scale if dtype == torch.float16 else None
    scaling = core.GradientScaling(settings.gradient_scale, recipe.train.max_grad_norm, loss_scale)
    swap = swap_options(swap_folder, recipe.train.timeout) if memory.swaps_state else None
    lines = [
        f"{key[0]} at lr {key[1]:g}, decay {key[2]:g}: "
        + abridged(name for name in trained if keys[name] == key)
        for key in distinct
    ]
    return core.ShardOptimizer(members, rules, scaling, swap), lines if distinct[1:] else []
