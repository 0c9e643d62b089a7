"""`plait conform`: checks adaptors, Plait's own or a vendor's."""

import os
from datetime import timedelta
from typing import TYPE_CHECKING

from plait.equipment import open_device
from plait.launch import Program, run_job
from plait.local_ranks import Limits

if TYPE_CHECKING:
    from torch.distributed import Store

_LIMITS = Limits(timeout=120)


def run_conformance(
    device: str | None, library: str | None, net: str | None, nproc: int | None
) -> int:
    def prepare(ranks: int) -> Program:
        from plait._native import core  # noqa: F401 (once, for every forked rank)

        named = {"PLAIT_LIBRARY": library, "PLAIT_NET": net}
        os.environ.update({name: x for name, x in named.items() if x}, PLAIT_TUNING="off")
        return Program(lambda *place: _run(device, *place), _LIMITS)

    return run_job(prepare, nproc, default_nproc=3)


def _run(adaptor: str | None, store: "Store", rank: int, ranks: int) -> None:
    from torch.distributed import PrefixStore

    from plait._native import core

    def report(title: str, lines: list[str]) -> None:
        if rank == 0:
            print(title, *(f"  passed: {line}" for line in lines), sep="\n", flush=True)

    timeout = timedelta(seconds=_LIMITS.timeout)
    if device := open_device(adaptor, store, rank):
        report(f"Device {device.name}, {device.model}", core.check_device(device, timeout))
    for turn, clusters in enumerate(_arrangements(ranks)):
        os.environ["PLAIT_CLUSTERS"] = clusters
        peers = core.Communicator(PrefixStore(str(turn), store), rank, ranks, timeout, device)
        report(f"Collectives on {peers.signature}", core.conform(peers))
        if rank == 0:
            print(
                f"  Rank 0 staged {peers.staged_bytes} bytes through the host, and its library "
                f"served {peers.library_calls} calls."
            )
        peers.barrier()
    report("All checks passed.", [])


def _arrangements(ranks: int) -> list[str]:
    """Unless the user chose clusters: all ranks together, and then the last one apart."""
    if chosen := os.environ.get("PLAIT_CLUSTERS"):
        return [chosen]
    can_part = ranks > 1 and os.environ.get("PLAIT_NET") != "shm"
    return ["", "0," * (ranks - 1) + "1"] if can_part else [""]
