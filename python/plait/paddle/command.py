"""Starts Paddle's processes with the plugin, and with the variables by which they meet."""

import os
import socket
import subprocess
from functools import partial

from plait.errors import PeerLost, UsageError
from plait.launch import LAUNCHERS, prepare_to_fork
from plait.local_ranks import Limits, become, die_with_parent, run_ranks
from plait.meeting import number_in
from plait.paddle.plugin import find_paddle, plugin_folder

_RANK_OPTIONS = ("--nproc_per_node", "--devices", "--gpus")


def run_paddle(python: str, arguments: list[str], nproc: int | None) -> None:
    """Without `nproc`, this process becomes Python."""
    if "paddle.distributed.launch" in arguments and (
        nproc or not any(word.startswith(_RANK_OPTIONS) for word in arguments)
    ):
        raise UsageError(
            "[paddle] paddle.distributed.launch starts the ranks itself, by default 64. Give it "
            "--nproc_per_node, and leave --nproc out."
        )
    place = _place_in_outer_job(nproc)
    os.environ.update(
        CUSTOM_DEVICE_ROOT=str(plugin_folder(find_paddle(python))),
        PADDLE_DISTRI_BACKEND="xccl",
        PADDLE_XCCL_BACKEND="plait",
    )
    command = [python, *arguments]
    if nproc is None or place:
        become("paddle", command, {**os.environ, **place})
    prepare_to_fork(nproc)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ["PADDLE_LOCAL_SIZE"] = str(nproc)

    def be_rank(rank: int) -> None:
        if status := subprocess.call(
            command,
            env={**os.environ, **_variables(rank, nproc, "127.0.0.1", port)},
            preexec_fn=partial(die_with_parent, os.getpid()),
        ):
            how = f"exited with status {status}" if status > 0 else f"got signal {-status}"
            # As a PeerLost, it leaves the others time to print their own errors.
            raise PeerLost(f"[paddle] rank {rank} {how}.")

    run_ranks(be_rank, nproc, Limits(number_in("PADDLE_PG_TIMEOUT", 1_800_000) / 1000))


def _place_in_outer_job(nproc: int | None) -> dict[str, str]:
    for rank_name, ranks_name, _ in LAUNCHERS:
        if rank_name in os.environ and (ranks := number_in(ranks_name, 1)) > 1:
            rank = number_in(rank_name, 0)
            host, _, port = os.environ.get("PADDLE_MASTER", "").rpartition(":")
            if nproc or not (host and port.isdecimal()):
                raise UsageError(
                    f"[paddle] This process is rank {rank} of {ranks_name}={ranks}. Leave --nproc "
                    "out, and set PADDLE_MASTER to rank 0's host and a free port, as in node0:6170."
                )
            return _variables(rank, ranks, host, int(port))
    return {}


def _variables(rank: int, ranks: int, host: str, port: int) -> dict[str, str]:
    # Paddle wants a distinct endpoint for each rank, though it uses only the master's.
    endpoints = [f"{host}:{port + each}" for each in range(ranks)]
    return {
        "PADDLE_TRAINER_ID": str(rank),
        "PADDLE_TRAINERS_NUM": str(ranks),
        "PADDLE_MASTER": endpoints[0],
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "FLAGS_selected_plaits": "0",
    }
