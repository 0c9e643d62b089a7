"""Compiles random graphs, and compares their values and gradients with eager mode's.

python scripts/soak_compiler.py                          # 5,000 graphs
python scripts/soak_compiler.py --first 123 --graphs 1   # One that failed
python scripts/soak_compiler.py --target cuda            # That schedule, on the CPU
"""

import argparse
import importlib
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from plait.compiler import history

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
judge = importlib.import_module("compiler.judge")
random_graphs = importlib.import_module("compiler.random_graphs")


def problem_of(graph: Any, target: str) -> str | None:
    try:
        problem: str | None = judge.disagreement(graph, target)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    return problem


def shrink(graph: Any, target: str) -> Any:
    """The graph up to its first value that fails alone, or else without the outputs that pass."""
    for number, _ in graph.live_steps():
        if problem_of(smaller := replace(graph, outputs=(number,)), target):
            return smaller
    for output in graph.outputs:
        smaller = replace(graph, outputs=tuple(each for each in graph.outputs if each != output))
        if smaller.outputs and problem_of(smaller, target):
            graph = smaller
    return graph


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--graphs", type=int, default=5000)
    parser.add_argument("--target", choices=["cpu", "cuda", "ascend"], default="cpu")
    parser.add_argument("--threads", type=int, default=3)
    options = parser.parse_args()
    os.environ["PLAIT_COMPILE_CACHE"] = "off"
    torch.set_num_threads(options.threads)

    failures = kernels = 0
    start = time.monotonic()
    for seed in range(options.first, options.first + options.graphs):
        graph = random_graphs.generate(seed)
        problem = problem_of(graph, options.target)
        kernels += sum(len(each.kernels) for each in history.graphs)
        if problem:
            failures += 1
            graph = shrink(graph, options.target)
            print(f"{problem_of(graph, options.target) or problem}\n{graph}\n", flush=True)
        if (seed + 1) % 100 == 0:
            print(f"Up to seed {seed}, {failures} failed.", file=sys.stderr, flush=True)
    print(
        f"{options.graphs - failures} of {options.graphs} graphs agree on {options.target}, "
        f"with {kernels} kernels, in {time.monotonic() - start:.0f} s."
    )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
