"""Gives each rank of a command one of its host's devices."""

import socket
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.distributed import Store


def open_device(adaptor: str | None, store: "Store", rank: int) -> Any:
    """Every rank calls it, also one with no `adaptor`. Ranks share devices that are too few."""
    from plait._native import core

    store.set(f"equipment/{rank}", own := f"{socket.gethostname()} {adaptor}")
    if not adaptor:
        return None
    before = sum(store.get(f"equipment/{other}").decode() == own for other in range(rank))
    return core.Device(adaptor, before % max(1, core.Device.count(adaptor)))
