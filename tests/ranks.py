"""Runs a test's function on several ranks."""

import functools
import gc
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch._dynamo  # Optimizers would spend seconds importing it on each rank.
import torch.distributed as dist
import torch.distributed.tensor  # assert_close would spend a second importing it on each rank.

from plait import PeerLost, _native, init_device_mesh  # noqa: F401 (loaded once, for every forked rank)

# Settings for three ranks, by how they reach each other.
NETS = {"memory": {}, "tcp": {"PLAIT_NET": "tcp"}, "two-level": {"PLAIT_CLUSTERS": "0,0,1"}}


def process_context(fresh):
    """Fresh processes come from a server that has imported what they need, and used no GPU."""
    if not fresh:
        return multiprocessing.get_context("fork")
    context = multiprocessing.get_context("forkserver")
    slow = ["pytest", "torch.distributed.tensor", "plait.verification", "plait.planning.auto"]
    context.set_forkserver_preload(slow)
    if (root := str(Path(__file__).parents[1])) not in sys.path:
        sys.path.append(root)  # pytest names test modules from here.
    return context


def run_ranks(
    count,
    function,
    *args,
    backend="plait",
    deadline=120,
    casualties=(),
    fresh=None,
    settings=(),
    prepare=None,
):
    """Returns `function(*args)` of each rank, or raises the exception of the first that fails.

    Each rank has the default process group and one torch thread. `deadline` is in seconds. Ranks
    listed in `casualties` may die or freeze, and their result is None. `settings` are added to
    each rank's environment, and `prepare` runs on each before it joins the group.

    Ranks are forked from this process, unless `fresh`. That is the default where there is a GPU,
    since neither CUDA nor autograd's device threads survive a fork. Fresh ranks need `function`
    to be at the top level of its module, and see nothing that the test has patched.
    """
    fresh = torch.cuda.is_available() if fresh is None else fresh
    context = process_context(fresh)
    settings = {**os.environ, **dict(settings)} if fresh else settings
    processes, pipes = [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(count):
                ours, theirs = context.Pipe()
                job = (f"{folder}/store", rank, count, backend, deadline, settings, function, args)
                process = context.Process(target=_run_rank, args=(theirs, *job, prepare))
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            return _collect(processes, pipes, deadline, casualties)
        finally:
            for process in processes:
                process.kill()
            for process, pipe in zip(processes, pipes, strict=True):
                process.join()
                pipe.close()


def on_ranks(count):
    """Makes a test's body run on that many ranks."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            run_ranks(count, _run_body, test, arguments)

        return test

    return decorate


def _run_body(test, arguments):
    test.__wrapped__(**arguments)


def line_of_ranks(device="cpu"):
    return init_device_mesh(device, (dist.get_world_size(),))


def _run_rank(pipe, path, rank, count, backend, deadline, settings, function, args, prepare):
    gc.freeze()  # The collector would otherwise touch, and so copy, all that the rank inherited.
    try:
        torch.set_num_threads(1)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(settings, WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
        if prepare:
            prepare()
        store = dist.FileStore(path, count)
        timeout = timedelta(seconds=deadline)
        dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=timeout)
        report = pickle.dumps((function(*args), None))
    except BaseException as error:
        trace = f"On rank {rank} of {count}:\n{traceback.format_exc()}"
        try:
            report = pickle.dumps((error, trace))
            pickle.loads(report)
        except Exception:
            report = pickle.dumps((AssertionError(str(error)), trace))
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send_bytes(report)
    time.sleep(deadline)  # Until killed: a rank that left now could disturb those still at work.
    os._exit(0)


def _collect(processes, pipes, deadline, casualties):
    results = [None] * len(pipes)
    pending = {pipe: rank for rank, pipe in enumerate(pipes)}
    end, errors = time.monotonic() + deadline, []
    while late := sorted(set(pending.values()) - set(casualties)):
        ready = wait(list(pending), max(0, end - time.monotonic()))
        if not ready:
            errors.append(TimeoutError(f"Ranks {late} did not finish within {deadline} s."))
            break
        for pipe in ready:
            rank = pending.pop(pipe)
            try:
                results[rank], trace = pickle.loads(pipe.recv_bytes())
            except EOFError:
                processes[rank].join(deadline)
                if rank not in casualties:
                    status = processes[rank].exitcode
                    errors.append(ChildProcessError(f"Rank {rank} ended with status {status}."))
                continue
            if trace:
                results[rank].add_note(trace)
                errors.append(results[rank])
        # A rank can report a lost peer before that peer's own end shows, so wait for the cause.
        if causes := [error for error in errors if not isinstance(error, PeerLost)]:
            raise causes[0]
    if errors:
        raise errors[0]
    return results
