"""Times forward and backward of memory-bound subgraphs: eager, on Inductor and on Plait's compiler.

The contenders take turns, and the median round counts. A cold compile is the first forward and
backward with empty caches, after another function has paid for each compiler's imports. Use an
otherwise idle machine.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import geometric_mean, median
from typing import Any

import torch
from subgraphs import SUBGRAPHS
from torch import Tensor

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
CALLS = 3  # In a round, after one that warms the caches.


def both_passes(f: Callable[..., Any], inputs: list[Tensor]) -> Callable[[], list[Tensor]]:
    """What it returns gives the outputs and the gradients."""
    trained = [each for each in inputs if each.requires_grad]
    upstream: list[Tensor] = []

    def run() -> list[Tensor]:
        outputs = f(*inputs)
        outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
        if not upstream:
            torch.manual_seed(0)
            upstream.extend(torch.empty_like(x).copy_(torch.randn(x.shape)) for x in outputs)
        return [*outputs, *torch.autograd.grad(outputs, trained, upstream)]

    return run


def seconds(run: Callable[[], object], calls: int = 1) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - began) / calls


def measure(
    name: str, dtype: torch.dtype, options: argparse.Namespace
) -> tuple[dict[str, float], dict[str, float]]:
    """Each contender's seconds for a call, and for its first."""
    f, inputs = SUBGRAPHS[name](dtype, False)
    torch.compiler.reset()
    runs = {"eager": both_passes(f, inputs)}
    for backend in ("inductor", "plait"):
        runs[backend] = both_passes(torch.compile(f, backend=backend, dynamic=False), inputs)
    cold = {contender: seconds(run) for contender, run in runs.items()}
    # In fp32, since eager mode sums some gradients of bf16 in bf16.
    wide = [x.detach().float().requires_grad_(x.requires_grad) for x in inputs]
    reference = both_passes(
        f, [y if x.is_floating_point() else x for x, y in zip(inputs, wide, strict=True)]
    )
    for ours, plain in zip(runs["plait"](), reference(), strict=True):
        tolerance = 1e-4 if dtype == torch.float32 else 3e-2
        if not (ours - plain).double().norm() <= tolerance * plain.double().norm():
            sys.exit(f"{name} gives other results than eager mode.")
    rounds = defaultdict(list)
    for _ in range(options.rounds):
        for contender, run in runs.items():
            run()
            rounds[contender].append(seconds(run, CALLS))
    return {contender: median(times) for contender, times in rounds.items()}, cold


def prepare(options: argparse.Namespace) -> None:
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    from plait._native import core

    if not (instructions := pick_vec_isa()):
        sys.exit("Inductor would not vectorise on this machine.")
    if options.reuse_memory:
        core.reuse_host_memory()
    torch.set_num_threads(options.threads)
    for backend in ("inductor", "plait"):
        warming = torch.compile(lambda x: (x * x).exp().sum(1), backend=backend)
        both_passes(warming, [torch.ones(64, 64, requires_grad=True)])()
    print(f"{options.threads} threads; Inductor uses {instructions}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(SUBGRAPHS)}; by default all")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--reuse-memory",
        action="store_true",
        help="give all contenders Plait's allocator, which leaves only the kernels to differ",
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(SUBGRAPHS):
        parser.error(f"there is no subgraph {min(unknown)}")
    os.environ["PLAIT_COMPILE_CACHE"] = "off"
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        prepare(options)
        print(f"{'':27}{'Plait ms':>9}{'/eager':>9}{'/Inductor':>11}{'cold s':>8}{'/Inductor':>11}")
        ratios = []
        for name in options.names or SUBGRAPHS:
            for dtype in options.dtypes:
                warm, cold = measure(name, DTYPES[dtype], options)
                gains = [warm[peer] / warm["plait"] for peer in ("eager", "inductor")]
                ratios.append([*gains, cold["inductor"] / cold["plait"]])
                print(
                    f"{name:22}{dtype:5}{warm['plait'] * 1e3:9.2f}{gains[0]:8.2f}x{gains[1]:10.2f}x"
                    f"{cold['plait']:8.2f}{ratios[-1][2]:10.1f}x",
                    flush=True,
                )
    for title, summary in (("geometric mean", geometric_mean), ("least", min)):
        eager, inductor, compiling = map(summary, zip(*ratios, strict=True))
        print(f"{title:36}{eager:8.2f}x{inductor:10.2f}x{compiling:18.1f}x")


if __name__ == "__main__":
    main()
