"""Ranks in two network namespaces, joined by links whose rate can be set."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from statistics import median
from unittest.mock import patch

import torch
from torch import distributed

from plait._native import core

DEADLINE = timedelta(minutes=10)
LINKS = ("wire", "spare")  # The default group uses the first.
Work = Callable[[], object]


def tool(command: str) -> str:
    environment = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    return subprocess.check_output(command.split(), env=environment, text=True, timeout=30)


def connect(rank: int, ranks: int, path: str) -> None:
    """Rank 0 started the other host's first rank. The namespaces have no names, and vanish."""
    store = distributed.FileStore(path, ranks)
    store.set_timeout(DEADLINE)
    host, is_first = 2 * rank // ranks, 2 * rank % ranks == 0
    for subnet, link in enumerate(LINKS if is_first else [], start=7):
        if host == 1:
            tool(f"ip link add {link} type veth peer name {link} netns {os.getppid()}")
            store.set(link, "")
        store.wait([link])
        tool(f"ip address add 10.{subnet}.0.{host + 1}/24 dev {link}")
        tool(f"ip link set {link} up")
    tool("ip link set lo up")
    end = time.monotonic() + DEADLINE.seconds
    while tool("ip link show").count("state UP") < len(LINKS) and time.monotonic() < end:
        time.sleep(0.05)
    os.environ.update(PLAIT_NET="tcp", PLAIT_INTERFACE="wire", PLAIT_TUNING="off")
    distributed.init_process_group(
        "plait", store=store, rank=rank, world_size=ranks, timeout=DEADLINE
    )


def race(contenders: list[Work], rounds: int) -> list[float]:
    """The median seconds of each, on the slower rank."""
    seconds = torch.zeros(len(contenders), 1 + rounds)
    for turn in range(1 + rounds):
        for index, work in enumerate(contenders):
            distributed.barrier()
            began = time.perf_counter()
            work()
            seconds[index, turn] = time.perf_counter() - began
    distributed.all_reduce(seconds, distributed.ReduceOp.MAX)
    return [median(each[1:]) for each in seconds.tolist()]


def limit_link(bits_per_second: float) -> None:
    """Collective. The slower rank's rate counts."""
    distributed.all_reduce(rate := torch.tensor(bits_per_second), distributed.ReduceOp.MIN)
    for link in LINKS:
        tool(f"tc qdisc replace dev {link} root tbf rate {rate:.0f}bit burst 128kb latency 100ms")


def group_of(backend: str, links: str = LINKS[0], **settings: str) -> distributed.ProcessGroup:
    """Of all ranks, made with these PLAIT_ settings."""
    named = {f"PLAIT_{name.upper()}": value for name, value in settings.items()}
    with patch.dict(os.environ, named, PLAIT_INTERFACE=links, GLOO_SOCKET_IFNAME=links):
        return distributed.new_group(backend=backend, timeout=DEADLINE)


def run_wired(
    parser: argparse.ArgumentParser,
    measure: Callable[[argparse.Namespace], list[str]],
    ranks: int = 2,
) -> int:
    """Starts this script again as each rank, half on each host. Prints the first one's lines."""
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    options, command = parser.parse_args(), [sys.executable, *sys.argv]
    if (rank := options.rank) is None:
        with tempfile.TemporaryDirectory() as folder:
            command += ["--store", f"{folder}/store", "--rank", "0"]
            isolated = ["unshare", "--map-root-user", "--net", *command]
            return subprocess.run(isolated, timeout=3 * DEADLINE.seconds).returncode
    half = ranks // 2
    others = range(rank + 1, rank + half) if rank % half == 0 else []
    commands = [[*command, "--rank", str(other)] for other in others]
    commands += [["unshare", "--net", *command, "--rank", str(half)]] if rank == 0 else []
    with ExitStack() as stack:
        peers = [subprocess.Popen(each) for each in commands]
        for peer in peers:
            stack.callback(peer.kill)
        lines = _run_rank(options, measure, ranks)
        if rank == 0:
            print(*lines, sep="\n")
        return int(any(peer.wait(DEADLINE.seconds) for peer in peers))


def _run_rank(
    options: argparse.Namespace, measure: Callable[[argparse.Namespace], list[str]], ranks: int
) -> list[str]:
    warnings.simplefilter("ignore", FutureWarning)  # Older torches lack the collectives' new names.
    core.reuse_host_memory()
    torch.set_num_threads(1)
    connect(options.rank, ranks, options.store)
    lines = measure(options)
    distributed.destroy_process_group()
    return lines
