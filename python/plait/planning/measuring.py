"""The program that calibrates this machine. Its ranks work at once, as they would in training."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn

from plait._native import core
from plait.caches import cache_folder
from plait.errors import PlaitError
from plait.job import Job
from plait.launch import Program, run_job
from plait.local_ranks import Limits
from plait.mesh import native_mesh
from plait.models.flops import gemm_flops
from plait.models.source import open_source
from plait.optim.optimizers import AdamW
from plait.planning.description import describe
from plait.planning.forecast import present_bytes
from plait.planning.probes import Probe, Probes
from plait.precision import DTYPES
from plait.recipe import Recipe
from plait.steps import peak_memory
from plait.trainer import train

_MOST_ROUNDS, _TIMEOUT = 30, 240
_COLLECTIVE_BYTES = (2**10, 2**17, 2**20, 2**22, 2**24)
_UPDATES = ((8, 2**6), (8, 2**20))  # Tensors, and the elements of each.
_TINY_STEPS = ((1, 1), (1, 6), (6, 1), (6, 6))  # Layers, and micro-batches.
_TINY_TOKENS = 8
# Past any GPU's cache, and within a small one's memory: the larger update then takes 1 GiB.
_MOST_SCALE_OF_BYTES = 8
_SHORT_SECONDS = 1e-3
# Other work only ever slows a trial, and a calibration outlives it.
_QUANTILE = 0.3
# Of each thread's packed operands; and the share that the arena's gaps add to the tensors.
_WORKSPACE_BYTES, _WASTE = 6 * 2**20, 0.04
# Assumed where it cannot be measured: on one host, with one rank, or without a disk.
_ASSUMED = {
    "swap_bandwidth": 1e9,
    "swap_overlap": 0.6,
    "within_host": {"latency": 3e-7, "bandwidth": 2e10},
    "between_hosts": {"latency": 2e-5, "overhead": 3e-6, "bandwidth": 3e9, "overlap": 0.7},
}

# Returns the seconds of its forward and its backward.
Trial = Callable[[], tuple[float, float]]


class Measurement:
    def __init__(self, job: Job, precision: str, folder: Path, seconds: float) -> None:
        self._seconds = seconds
        self._job, self._precision, self._folder = job, precision, folder
        self._is_cpu = job.device.type == "cpu"
        self._scale = min(torch.get_num_threads(), 8) if self._is_cpu else 64
        self._coldness: list[float] = []

    def device(self) -> Any:
        steps = [self._tiny_step(*each) for each in _TINY_STEPS]
        runtime_bytes = self._runtime_bytes()
        device = core.planner.with_overheads(self._fitted(), steps)
        with suppress(PlaitError, OSError):
            device.swap_bandwidth = self._swap_bandwidth()
        device.runtime_bytes = runtime_bytes
        return device

    def _tiny_step(self, layers: int, micro_batches: int) -> Any:
        folder = self._folder / f"{layers}-{micro_batches}"
        recipe = _tiny_recipe(folder, self._precision, self._job.device.type, self._job.ranks)
        recipe = recipe.changed(train={"global_batch": micro_batches * self._job.ranks})
        with self._job.phase("writing a model"):
            if self._job.rank == 0:
                _write_tiny_model(folder, layers)
        train(recipe, self._job, is_trial=True)
        lines = (recipe.output / "metrics.jsonl").read_text().splitlines()
        model = open_source(recipe.model).build(DTYPES[self._precision])
        return core.planner.StepTiming(
            model=describe(model, recipe).native,
            seq_len=_TINY_TOKENS,
            micro_batches=micro_batches,
            seconds=statistics.median(json.loads(each)["seconds"] for each in lines),
        )

    def _fitted(self) -> Any:
        probes = Probes(self._job.device, DTYPES[self._precision], self._scale)
        specs = [
            core.ParameterSpec(str(number), weight, shape, None, [], False)
            for number, (weight, shape) in enumerate(probes.weights.items())
        ]
        if specs:
            engine = core.FullySharded([specs], native_mesh(self._job.mesh))
            for shard in engine.shards()[0]:
                shard.assign(0.05 * probes.values(*shard.shape, dtype=torch.float32))
            engine.begin_forward()
        updates = [
            (count, size * min(self._scale, _MOST_SCALE_OF_BYTES)) for count, size in _UPDATES
        ]
        sizes = _COLLECTIVE_BYTES if self._job.ranks > 1 else ()
        trials: list[Trial] = [partial(self._run, each, probes) for each in probes.all]
        trials += [self._update(*each) for each in updates]
        seconds = self._rounds([*trials, *map(self._collectives, sizes)])
        times, device = (
            iter(seconds.flatten(0, 1).quantile(_QUANTILE, 0).tolist()),
            self._unfitted(),
        )
        device.cold_seconds = max(0.0, statistics.median(self._coldness or [0]))
        device.jitter = _jitter(seconds[:, :, : len(probes.all)].flatten(2))
        timing = core.planner.OperatorTiming
        return core.planner.fitted(
            device,
            [timing(x.what, x.tokens, x.length, x.is_fused, *next(times)) for x in probes.all],
            [core.planner.UpdateTiming(n * size, n, next(times)[0]) for n, size in updates],
            [core.planner.CollectiveTiming(size, next(times)[0]) for size in sizes],
        )

    def _rounds(self, trials: list[Trial]) -> torch.Tensor:
        """Seconds, as [ranks, rounds, trials, parts]. Taking turns leaves each trial cold caches,
        and spreads the host's changes of speed over all."""
        started = time.perf_counter()
        rounds: list[list[tuple[float, float]]] = []
        late = torch.zeros(1, device=self._job.device)
        while len(rounds) < 2 or (len(rounds) <= _MOST_ROUNDS and not late.item()):
            rounds.append([each() for each in trials])
            late.fill_(time.perf_counter() - started > self._seconds)
            distributed.all_reduce(late)
        # The first round chooses among GEMMs, and faults the pages in.
        own = torch.tensor(rounds[1:], device=self._job.device)
        everyones = [torch.empty_like(own) for _ in range(self._job.ranks)]
        distributed.all_gather(everyones, own)
        return torch.stack(everyones).cpu()

    def _timed(self, work: Callable[[], Any]) -> tuple[float, Any]:
        self._settle()
        started, result = time.perf_counter(), work()
        self._settle()
        return time.perf_counter() - started, result

    def _settle(self) -> None:
        if not self._is_cpu:
            torch.cuda.synchronize()

    def _run(self, probe: Probe, probes: Probes) -> tuple[float, float]:
        """A model of short operators keeps their code in the caches, so those get a second run."""
        if sum(cold := self._run_once(probe, probes)) > _SHORT_SECONDS:
            return cold
        warm = self._run_once(probe, probes)
        self._coldness.append(cold[0] - warm[0])
        return warm

    def _run_once(self, probe: Probe, probes: Probes) -> tuple[float, float]:
        forward, result = self._timed(probe.prepare())
        if not result.requires_grad:
            return forward, 0
        gradient = probes.values(*result.shape) if result.dim() else None
        return forward, self._timed(partial(result.backward, gradient))[0]

    def _update(self, tensors: int, size: int, **options: Any) -> Trial:
        weights = [nn.Parameter(torch.ones(size, device=self._job.device)) for _ in range(tensors)]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        optimizer = AdamW(weights, **options)
        return lambda: (self._timed(optimizer.step)[0], 0)

    def _collectives(self, size: int) -> Trial:
        share = torch.ones(size // 4 // self._job.ranks, device=self._job.device)
        whole = share.repeat(self._job.ranks)

        def both() -> None:
            distributed.all_gather_into_tensor(whole, share, async_op=True).wait()
            distributed.reduce_scatter_tensor(share, whole, async_op=True).wait()

        def trial() -> tuple[float, float]:
            share.fill_(1)
            distributed.all_reduce(share[:1])  # So that none waits for another's earlier work.
            return self._timed(both)[0], 0

        return trial

    def _swap_bandwidth(self) -> float:
        """An optimizer's state is read and written in each step."""
        tensors, size = 16, 2**20
        cache_folder().mkdir(parents=True, exist_ok=True)
        trial = self._update(tensors, size, swap=True, swap_folder=cache_folder())
        return 2 * 8 * tensors * size / statistics.median([trial()[0] for _ in range(4)][1:])

    def _runtime_bytes(self) -> float:
        """What a rank has after training next to nothing, and what large products will add."""
        if not self._is_cpu:
            torch.cuda.empty_cache()
            return present_bytes(self._job.device)
        return peak_memory(self._job) + _WORKSPACE_BYTES * torch.get_num_threads()

    def _unfitted(self) -> Any:
        job, whole = self._job, {"flops": 1, "bytes": 1}
        source = torch.ones(
            2**23 * (1 if self._is_cpu else _MOST_SCALE_OF_BYTES), device=job.device
        )
        copy = partial(torch.empty_like(source).copy_, source)
        memory = core.physical_host_memory() / job.ranks
        file = _ASSUMED | {
            "version": 1,
            "name": "this machine",
            "kind": "cpu" if self._is_cpu else "accelerator",
            "per_host": job.ranks,
            "peak_flops": {self._precision: self._peak_flops()},
            "memory_bytes": memory if self._is_cpu else torch.cuda.mem_get_info()[1],
            "memory_bandwidth": 2 * source.nbytes / min(self._timed(copy)[0] for _ in range(4)),
            "runtime_bytes": 0,
            "waste": _WASTE,
            "engines": dict.fromkeys(["gemm", "attention", "rows"], whole),
        }
        precision = getattr(core.planner.Precision, self._precision)
        return core.planner.Device.parse(json.dumps(file), precision, "the calibration")

    def _peak_flops(self) -> float:
        is_emulated = self._is_cpu and self._precision == "fp16"
        return gemm_flops(self._job.device, DTYPES[self._precision], 256 if is_emulated else None)


def _jitter(seconds: torch.Tensor) -> float:
    """Of [ranks, rounds, operators]: what waiting after each adds to waiting after them all."""
    ratios = seconds.amax(0).sum(1) / seconds.sum(2).amax(0)
    return min(1.0, max(0.0, ratios.median().item() - 1))


def _tiny_recipe(folder: Path, precision: str, device: str, ranks: int) -> Recipe:
    train = {"steps": 12, "global_batch": ranks, "precision": precision, "device": device}
    return Recipe.model_validate(
        {
            "model": {"path": str(folder), "init": "random"},
            "data": {"path": str(folder / "rows.jsonl"), "seq_len": _TINY_TOKENS},
            "train": train | {"timeout": _TIMEOUT},
            "parallel": {"replicate": ranks},
            "checkpoint": {"every": None},
            "report": {"curves": False},
            "output": folder / "run",
        }
    )


def _write_tiny_model(folder: Path, layers: int) -> None:
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32}
    config = {"model_type": "llama", "num_attention_heads": 1, "num_hidden_layers": layers}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | sizes))
    row = json.dumps({"input_ids": [*range(3, 3 + _TINY_TOKENS)]})
    (folder / "rows.jsonl").write_text(f"{row}\n" * 64)


def main(count: int, seconds: float, precision: str, device: str) -> int:
    """Prints the hardware file last."""

    def run(folder: Path, store: distributed.Store, rank: int, ranks: int) -> None:
        job = Job(recipe := _tiny_recipe(folder, precision, device, ranks), store, rank, ranks)
        job.lay_out(recipe)
        measured = Measurement(job, precision, folder, seconds).device()
        job.close()
        if rank == 0:
            print(measured.text(), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        program = Program(partial(run, Path(folder)), Limits(_TIMEOUT))
        return run_job(lambda _: program, count, count)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), float(sys.argv[2]), *sys.argv[3:5]))
