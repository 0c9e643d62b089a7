"""One rank's view of the job: who it is, its device, and how it reaches the others."""

import json
import math
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from plait import backend, failure
from plait._native import core
from plait.errors import PeerLost, PlaitError, Timeout, UsageError
from plait.host import usable_memory
from plait.mesh import DeviceMesh, init_device_mesh
from plait.recipe import Recipe


class Job:
    """Every rank makes one, on a store that they share, and then calls `lay_out`. `group` is
    torch's default group."""

    def __init__(self, recipe: Recipe, store: distributed.Store, rank: int, ranks: int) -> None:
        timeout = timedelta(seconds=recipe.train.timeout)
        store.set_timeout(timeout)
        self.rank, self.ranks = rank, ranks
        self._phases = core.Phases(store, rank, ranks, timeout)
        self._store, self._begun = store, 0
        with self.phase("starting"):
            store.set(f"host/{rank}", socket.gethostname())
        hosts = [store.get(f"host/{other}") for other in range(ranks)]
        self.local_rank, self.local_ranks = (
            hosts[:rank].count(hosts[rank]),
            hosts.count(hosts[rank]),
        )
        cores = len(os.sched_getaffinity(0))
        threads = torch.get_num_threads()
        if not os.environ.get("OMP_NUM_THREADS") and cores == os.cpu_count():  # Nobody bound it.
            threads = max(1, min(threads, cores // self.local_ranks))
        torch.set_num_threads(threads)  # Even if unchanged: after a fork, this mends torch's pool.
        if self.local_ranks == ranks:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        with self.phase("choosing devices"):
            self.device = _choose_device(recipe, self.local_rank, self.local_ranks)
            name = _choose_backend(recipe.backend, self.device)
        distributed.init_process_group(
            name,
            store=distributed.PrefixStore("group", store),
            rank=rank,
            world_size=ranks,
            timeout=timeout,
        )
        assert distributed.group.WORLD is not None
        self.group: distributed.ProcessGroup = distributed.group.WORLD

    def lay_out(self, recipe: Recipe) -> None:
        self.degrees = recipe.parallel.degrees(self.ranks)
        # The weights are sharded over the context's ranks too.
        axes, context = dict(self.degrees), self.degrees.get("context", 1)
        axes["shard"] *= axes.pop("context", 1)
        self.mesh = init_device_mesh(self.device.type, [*axes.values()], mesh_dim_names=[*axes])
        self.expert_mesh = self._within_shard_axis("expert", recipe.parallel.expert)
        context_mesh = self._within_shard_axis("context", context)
        self.context_group = context_mesh.get_group("context") if context_mesh else None
        # Ranks with the same `reader` take the same rows.
        self.readers = self.degrees["replicate"] * self.degrees["shard"]
        self.reader = self.rank // (context * axes["tensor"]) % self.readers

    def memory_bytes(self) -> int:
        """This rank's."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory // self.gpu_sharers()
        return usable_memory() // self.local_ranks

    def gpu_sharers(self) -> int:
        """The ranks on this one's GPU, itself included; 1 on a CPU."""
        if self.device.type != "cuda":
            return 1
        return len(range(self.device.index, self.local_ranks, torch.cuda.device_count()))

    def bf16_speedup(self) -> float:
        """Collective. The slowest rank's, so that all agree."""
        speedup = torch.tensor([core.bf16_speedup(self.device)], device=self.device)
        distributed.all_reduce(speedup, distributed.ReduceOp.MIN)
        return speedup.item()

    def _within_shard_axis(self, name: str, size: int) -> DeviceMesh | None:
        """That axis as two, of which the inner has this name and size."""
        if size == 1:
            return None
        shape = [self.mesh["shard"].size() // size, size, self.degrees["tensor"]]
        return init_device_mesh(
            self.device.type,
            [self.ranks // math.prod(shape), *shape],
            mesh_dim_names=["outer", "shard", name, "tensor"],
        )["shard", name]

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Slow work that every rank enters, and leaves together however long a live one takes.

        A PlaitError raised inside on any rank is raised on all: the lowest failing rank's.
        """
        self._phases.begin(name)
        self._begun += 1
        cause = f"cause/{self._begun}"
        try:
            yield
        except (PeerLost, Timeout):
            # A rank that failed may be why a collective did not finish.
            with suppress(distributed.DistError):
                if self._store.check([cause]):
                    raise failure.decode(self._store.get(cause).decode()) from None
            raise
        except PlaitError as error:
            with suppress(PeerLost, Timeout, distributed.DistError):  # They would hide the cause.
                self._store.set(cause, text := failure.encode(error, self.rank))
                rank, text = self._phases.end(text)
                if rank != self.rank:
                    raise failure.decode(text) from None
            raise
        if failed := self._phases.end():
            raise failure.decode(failed[1])

    def first_ranks(self, value: Any) -> Any:
        """Rank 0's `value`, which JSON can hold."""
        key = f"shared/{self._begun}"
        with self.phase("sharing"):
            if self.rank == 0:
                self._store.set(key, json.dumps(value))
        return json.loads(self._store.get(key))

    def to_first_rank(self, text: str) -> list[str]:
        """Rank 0 gets every rank's text, and the others none."""
        key = f"gathered/{self._begun}"
        with self.phase("sharing"):
            self._store.set(f"{key}/{self.rank}", text)
        senders = range(self.ranks if self.rank == 0 else 0)
        return [self._store.get(f"{key}/{rank}").decode() for rank in senders]

    def close(self) -> None:
        with self.phase("finishing"):
            pass
        distributed.destroy_process_group()


def _choose_device(recipe: Recipe, local_rank: int, local_ranks: int) -> torch.device:
    gpus = 0 if recipe.train.device == "cpu" else torch.cuda.device_count()
    if gpus == 0 and recipe.train.device == "cuda":
        raise UsageError(
            f"[launch] train.device=cuda, but torch {torch.__version__} sees no GPU. "
            "Use train.device=cpu, or install a CUDA build of torch and rebuild Plait."
        )
    if gpus == 0:
        return torch.device("cpu")
    if local_ranks > gpus and recipe.backend not in ("gloo", "plait"):
        raise UsageError(
            f"[launch] {local_ranks} ranks on this host need a GPU each, but it shows {gpus}. "
            f"Use --nproc {gpus}, train.device=cpu, or backend=gloo to share GPUs."
        )
    torch.cuda.set_device(local_rank % gpus)
    return torch.device("cuda", local_rank % gpus)


def _choose_backend(name: str, device: torch.device) -> str:
    backend.register()
    usable = sorted(
        known
        for known, devices in distributed.Backend.backend_capability.items()
        if device.type in devices
        and distributed.is_backend_available(known)
        and known != "fake"  # It only pretends to communicate.
    )
    if name == "auto":
        name = "nccl" if device.type == "cuda" and not os.environ.get("PLAIT_LIBRARY") else "plait"
    if name not in usable:
        raise UsageError(
            f"[launch] backend={name} is not available for {device.type} ranks. "
            f"Choose from {', '.join(usable)}."
        )
    if name != "plait" and os.environ.get("PLAIT_SCHEDULES"):
        raise UsageError(
            f"[launch] PLAIT_SCHEDULES is set, but the backend {name} plays no schedules. Unset it."
        )
    if name != "plait" and os.environ.get("PLAIT_LIBRARY"):
        raise UsageError(
            f"[launch] PLAIT_LIBRARY is set, but the backend {name} has no clusters. Unset it."
        )
    if name == "plait" and device.type != "cpu" and not os.environ.get("PLAIT_DEVICE"):
        os.environ["PLAIT_DEVICE"] = "auto"
    return name
