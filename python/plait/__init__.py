"""Plait trains stock Hugging Face models across many devices from one recipe file."""

import sys
from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from plait._torch_version import check_installed as _check_torch
from plait.errors import DamagedFile, PeerLost, PlaitError, Timeout, UsageError

if TYPE_CHECKING:
    from plait.context import ContextParallel
    from plait.dfunction import DFunction
    from plait.dtensor import DTensor, distribute_tensor, implicit_replication
    from plait.experts import GroupedExperts, Routing, TokenChoiceTopKRouter
    from plait.memory import SwapManager, checkpoint_wrapper, swap_wrapper
    from plait.mesh import DeviceMesh, init_device_mesh
    from plait.optim.chained import ChainedOptimizer
    from plait.optim.optimizers import Adam, AdamW, Muon
    from plait.parallel.fully_shard import FSDPModule, MixedPrecisionPolicy, fully_shard
    from plait.parallel.parameters import init_empty_weights, to_empty
    from plait.parallel.pipeline import Pipeline, StageCost, Timetable
    from plait.parallel.styles import (
        ColwiseParallel,
        ParallelStyle,
        PrepareModuleInput,
        PrepareModuleOutput,
        RowwiseParallel,
        SequenceParallel,
        loss_parallel,
        parallelize_module,
    )
    from plait.placements import Partial, Placement, Replicate, Shard
    from plait.window import Window

if sys.argv[1:] != ["doctor"] and sys.argv[1:2] != ["nccl"]:  # One reports it, one needs no torch.
    _check_torch()

__version__ = version("plait")
__all__ = [
    "Adam",
    "AdamW",
    "ChainedOptimizer",
    "ColwiseParallel",
    "ContextParallel",
    "DFunction",
    "DTensor",
    "DamagedFile",
    "DeviceMesh",
    "FSDPModule",
    "GroupedExperts",
    "MixedPrecisionPolicy",
    "Muon",
    "ParallelStyle",
    "Partial",
    "PeerLost",
    "Pipeline",
    "Placement",
    "PlaitError",
    "PrepareModuleInput",
    "PrepareModuleOutput",
    "Replicate",
    "Routing",
    "RowwiseParallel",
    "SequenceParallel",
    "Shard",
    "StageCost",
    "SwapManager",
    "Timeout",
    "Timetable",
    "TokenChoiceTopKRouter",
    "UsageError",
    "Window",
    "checkpoint_wrapper",
    "distribute_tensor",
    "fully_shard",
    "implicit_replication",
    "init_device_mesh",
    "init_empty_weights",
    "loss_parallel",
    "parallelize_module",
    "swap_wrapper",
    "to_empty",
]
_HOMES = (
    "placements",
    "mesh",
    "dtensor",
    "dfunction",
    "parallel.parameters",
    "parallel.styles",
    "parallel.fully_shard",
    "parallel.pipeline",
    "context",
    "experts",
    "memory",
    "optim.optimizers",
    "optim.chained",
    "window",
)


def __getattr__(name: str) -> Any:
    """These need torch, which takes seconds to import, so they are imported on first use."""
    if name in ("checkpoint", "compiler", "schedules", "serving", "transfer"):
        return import_module(f"plait.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'plait' has no attribute {name!r}")
    for home in _HOMES:
        exported = vars(import_module(f"plait.{home}"))
        globals().update({each: exported[each] for each in __all__ if each in exported})
    return globals()[name]
