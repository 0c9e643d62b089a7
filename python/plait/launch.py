"""Starts a job's ranks, or joins those that torchrun, srun or mpirun started."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from plait import failure, out_of_memory
from plait.errors import UsageError
from plait.host import usable_cores
from plait.importing import quick_imports
from plait.local_ranks import Limits, exit_on_signals, run_ranks
from plait.meeting import check_can_meet, meet, number_in
from plait.recipe import load_request

if TYPE_CHECKING:
    from torch.distributed import Store

# Where each launcher puts the rank, the number of ranks and the rank within the host.
LAUNCHERS = [
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
]
# A batch script sees these too, though it is one process. There --nproc says so.
_SLURM_JOB = ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID")
# Launchers end every rank when one exits, so a failing rank leaves time for the message.
_LINGER_SECONDS = 2


@dataclass(frozen=True)
class Program:
    """What each rank runs, given a store that they share, its rank and the number of ranks."""

    run: Callable[["Store", int, int], None]
    limits: Limits
    shared_folder: Path | None = None  # Where ranks without an address can find each other.


def launch(path: Path, overrides: Sequence[str], nproc: int | None, verifies: bool = False) -> int:
    """Trains or verifies, and returns the exit status."""

    def prepare(ranks: int) -> Program:
        request = load_request(path, overrides)
        recipe = request.recipe
        if not recipe.parallel.auto:
            recipe.check_ranks(ranks)

        from plait.checkpoint.run import adopt_choices
        from plait.job import Job
        from plait.planning.auto import planned
        from plait.trainer import train
        from plait.verification import verify

        def run(store: "Store", rank: int, ranks: int) -> None:
            adopt_choices(recipe, rank)
            job = Job(recipe, store, rank, ranks)
            settled = planned(request, job) if recipe.parallel.auto else recipe
            job.lay_out(settled)
            with out_of_memory.explained(settled, rank):
                (verify if verifies else train)(settled, job)
            job.close()

        limits = Limits(recipe.train.timeout, "train.timeout=", out_of_memory.remedies(recipe))
        return Program(run, limits, recipe.output)

    return run_job(prepare, nproc, default_nproc=1)


def run_job(prepare: Callable[[int], Program], nproc: int | None, default_nproc: int) -> int:
    """Prints the cause of a failure once for the whole job, and returns the exit status.

    `prepare(ranks)` runs before any rank is forked or met: it refuses mistakes and imports torch.
    """
    rank, ranks, speaks, prepare = 0, 1, True, quick_imports()(prepare)
    try:
        for names in LAUNCHERS if nproc else [*LAUNCHERS, _SLURM_JOB]:
            if names[0] in os.environ and number_in(names[1], 1) > 1:
                rank, ranks = number_in(names[0], 0), number_in(names[1], 1)
                speaks = number_in(names[2], rank) == 0  # Each host may see other files.
                _check_outer_job(names[1], rank, ranks, nproc)
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                return _join(prepare(ranks), rank, ranks)
        ranks = nproc or default_nproc
        prepare_to_fork(ranks)
        fork_ranks(prepare(ranks), ranks)
        return 0
    except Exception as error:
        return _conclude(error, rank, speaks, linger=not speaks)


def _check_outer_job(variable: str, rank: int, ranks: int, nproc: int | None) -> None:
    place = f"[launch] this process is rank {rank} of {variable}={ranks}"
    if rank >= ranks:
        raise UsageError(f"{place}, but ranks count from 0. Check the launcher's variables.")
    if nproc not in (None, ranks, number_in("LOCAL_WORLD_SIZE", ranks)):
        raise UsageError(f"{place}, so --nproc {nproc} cannot start others. Leave --nproc out.")
    check_can_meet(rank, ranks)


def _conclude(error: Exception, rank: int, speaks: bool, linger: bool) -> int:
    cause = failure.decode(failure.encode(error, rank))
    if speaks:
        failure.announce(cause)
    time.sleep(_LINGER_SECONDS if linger else 0)
    return failure.exit_status(cause)


def prepare_to_fork(ranks: int) -> None:
    """Comes before `import torch`."""
    exit_on_signals()
    if not os.environ.get("OMP_NUM_THREADS"):
        os.environ["OMP_NUM_THREADS"] = str(max(1, usable_cores() // ranks))
    # Otherwise merely asking whether CUDA is there initialises it, which a fork does not survive.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"


def fork_ranks(program: Program, ranks: int) -> "Store":
    """Runs the ranks on this host, and returns their store as they left it."""
    from torch.distributed import FileStore

    # The ranks meet in a file that has no name: it needs no port and cannot be left behind.
    meeting = f"/proc/self/fd/{os.memfd_create('plait-rendezvous')}"
    run_ranks(lambda rank: program.run(FileStore(meeting, -1), rank, ranks), ranks, program.limits)
    return FileStore(meeting, -1)


def _join(program: Program, rank: int, ranks: int) -> int:
    from torch import distributed

    store = meet(rank, ranks, program.limits.timeout, program.shared_folder)
    try:
        program.run(store, rank, ranks)
        return 0
    except Exception as error:
        first = True
        with suppress(distributed.DistError):  # The store may have died with rank 0.
            first = store.add("failures", 1) == 1
        return _conclude(error, rank, speaks=first, linger=True)
