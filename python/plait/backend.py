"""The torch.distributed backend "plait".

`import torch` registers it, unless TORCH_DEVICE_BACKEND_AUTOLOAD=0; `register` does so by hand.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from _plait_entry import register
from plait.errors import UsageError

if TYPE_CHECKING:
    import torch

__all__ = ["counters", "empty", "register"]


def empty(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    group: torch.distributed.ProcessGroup | None = None,
) -> torch.Tensor:
    """Like `torch.empty`, in memory that the group's other ranks on this host map too.

    Collectives of that group on such tensors need no staging. Every rank of the group makes this
    call, in its order of collectives; the sizes may differ.
    """
    import torch

    from plait._native import core

    shape = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    return core.shared_empty(backend_of(group, "empty"), shape, dtype or torch.get_default_dtype())


def counters(group: torch.distributed.ProcessGroup | None = None) -> dict[str, int]:
    """This rank's bytes staged through the host, and its calls that a collective library served."""
    from plait._native import core

    staged, served, _ = core.backend_facts(backend_of(group, "counters"))
    return {"staged_bytes": staged, "library_calls": served}


def describe() -> str:
    """The default group's backend, such as "plait with clusters mpi 2, gloo 2"."""
    import torch

    from plait._native import core

    name = str(torch.distributed.get_backend())
    libraries = core.backend_facts(backend_of(None, "describe"))[2] if name == "plait" else ""
    return f"{name} with clusters {libraries}" if libraries else name


def backend_of(group: torch.distributed.ProcessGroup | None, operation: str) -> Any:
    import torch

    group = torch.distributed.group.WORLD if group is None else group
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise UsageError(
            f"[{operation}] This rank is not in the group. Call init_process_group first."
        )
    devices = sorted(group._device_types, key=lambda device: device.type != "cpu")
    backend = group._get_backend(devices[0])
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.


def create(group: Any) -> Any:
    """Joins the group that torch describes."""
    from plait._native import core

    return core.create_backend(
        group.store, group.group_rank, group.group_size, group.global_ranks_in_group, group.timeout
    )
