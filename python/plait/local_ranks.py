"""Forks ranks on this host, ends them together, and finds out which one failed first."""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NoReturn

from plait import failure, preemption
from plait.errors import PeerLost, PlaitError, UsageError

_PR_SET_PDEATHSIG = 1
_TICK_SECONDS = 0.25


@dataclass(frozen=True)
class Limits:
    """How long a stopped rank is waited for, and the user's names for what can be changed."""

    timeout: float
    timeout_name: str = ""
    memory_options: str = ""


def become(operation: str, command: list[str], environment: dict[str, str]) -> NoReturn:
    """Replaces this process, so the program gets its signals and gives its exit status."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "it has no name")
        raise UsageError(
            f"[{operation}] Cannot run {command[0]!r}: {reason}. "
            "Name a program on the PATH, or its file."
        ) from None


def exit_on_signals() -> None:
    """From now on a signal ends this process and its ranks, even inside an import, unless they
    can save first."""
    preemption.share_with_children()

    def leave(number: int, _frame: object) -> None:
        if preemption.request_stop(number):
            os.write(2, b"\n[launch] saving after this step; Ctrl-C now stops at once.\n")
            return
        _end_ranks()
        os.write(2, f"\n[launch] stopped by {signal.Signals(number).name}.\n".encode())
        os._exit(128 + number)

    for number in preemption.SIGNALS:
        signal.signal(number, leave)


def run_ranks(work: Callable[[int], None], ranks: int, limits: Limits) -> None:
    """Calls `work(rank)` in a child for each rank. Raises the root cause if any of them fails."""
    context = multiprocessing.get_context("fork")
    running: dict[Connection, tuple[int, BaseProcess]] = {}
    gc.freeze()  # A child's collector would otherwise touch, and so copy, the imported modules.
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, preemption.SIGNALS)
        for rank in range(ranks):
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_be_rank, args=(work, rank, writer, os.getpid()))
            process.start()
            writer.close()
            running[reader] = rank, process
        signal.pthread_sigmask(signal.SIG_UNBLOCK, preemption.SIGNALS)
        _watch(running, limits)
    finally:
        _end_ranks()


def die_with_parent(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(0)


def _be_rank(work: Callable[[int], None], rank: int, pipe: Connection, launcher: int) -> None:
    die_with_parent(launcher)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, preemption.SIGNALS)
    try:
        work(rank)
    except Exception as error:
        with suppress(OSError):
            sys.stdout.flush()
        pipe.send_bytes(failure.encode(error, rank).encode())
        # Staying until the launcher ends the job spares the other ranks failures of their own.
        while True:
            signal.pause()


def _watch(running: dict[Connection, tuple[int, BaseProcess]], limits: Limits) -> None:
    """Blames a rank that died, else one that is stopped, else the first error but PeerLost."""
    errors: list[PlaitError] = []
    deadline, stopped_seconds = float("inf"), 0.0
    while running and time.monotonic() < deadline:
        ready = wait(list(running), _TICK_SECONDS)
        for pipe in [pipe for pipe in running if pipe in ready]:
            try:
                errors.append(failure.decode(pipe.recv_bytes().decode()))
            except (EOFError, OSError):
                _check_exit(*running.pop(pipe), limits)
                continue
            if isinstance(errors[-1], UsageError):
                raise errors[-1]
            # Peers can notice a death before the launcher does.
            grace = 2 if isinstance(errors[-1], PeerLost) else _TICK_SECONDS
            deadline = min(deadline, time.monotonic() + grace)
        stopped = [rank for rank, process in running.values() if _is_stopped(process)]
        # Ticks rather than the clock, so that Ctrl-Z, which stops the launcher too, costs nothing.
        stopped_seconds = stopped_seconds + _TICK_SECONDS if stopped else 0
        if stopped and (errors or stopped_seconds > limits.timeout):
            raise PlaitError(
                f"[launch] rank {stopped[0]} was stopped by a signal and did not go on within "
                f"{limits.timeout_name}{limits.timeout:g} seconds."
            )
    if errors:
        raise min(errors, key=lambda error: isinstance(error, PeerLost))


def _check_exit(rank: int, process: BaseProcess, limits: Limits) -> None:
    process.join(60)
    if status := process.exitcode:
        names = {-number: number.name for number in signal.Signals}
        how = f"was killed by {names.get(status, -status)}"
        how = how if status < 0 else f"exited with status {status}"
        if status == -signal.SIGKILL and limits.memory_options:
            how += f". If memory ran out, try {limits.memory_options}"
        raise PlaitError(f"[launch] rank {rank} {how}.")


def _is_stopped(process: BaseProcess) -> bool:
    with suppress(ChildProcessError):
        return bool(os.waitid(os.P_PID, process.pid or 0, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
    return False


def _end_ranks() -> None:
    ranks = multiprocessing.active_children()
    for process in ranks:
        process.kill()
    for process in ranks:
        process.join(60)
