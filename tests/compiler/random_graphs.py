"""Seeded random graphs, over tensors of random sizes, strides and dtypes."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
Operation = Callable[..., Tensor]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def _tanh_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.pow(3))))


def _along(dim: int, part: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * dim, part)


# _SETTINGS draws the parameters that it names, and the others are tensors.
# These give the same bits as eager mode, if their operands do.
REPRODUCIBLE: dict[str, Operation] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / (y * y + 1),
    "neg": lambda x: -x,
    "scale": lambda x, number: x * number,
    "shift": lambda x, number: number - x,
    "by_size": lambda x, dim: x / x.shape[dim],
    "to": lambda x, dtype: x.to(dtype),
    "clone": lambda x: x.clone(),
    "contiguous": lambda x: x.contiguous(),
    "transpose": lambda x, dim, other: x.transpose(dim, other),
    "unsqueeze": lambda x, dim: x.unsqueeze(dim),
    "expand": lambda x, y: x.expand_as(y),
    "flatten": lambda x, dim: x.flatten(dim, dim + 1),
    "reshape": lambda x, y: x.reshape(y.shape),
    "select": lambda x, dim, flag: x.select(dim, -flag),
    "slice": lambda x, dim, part: x[_along(dim, part)],
    "chunk": lambda x, dim, flag: x.chunk(2, dim)[flag],
    "cat": lambda x, y, dim: torch.cat([x, y], dim),
    "stack": lambda x, y, dim: torch.stack([x, y], dim),
    "pad": lambda x, number: F.pad(x, (2, 1), value=number),
    "rope": _rotated,
}
# So do these, which are discontinuous or have such a gradient, and take only reproducible operands.
DECISIVE: dict[str, Operation] = {
    "relu": lambda x: x.relu(),
    "abs": lambda x: x.abs(),
    "clamp": lambda x: x.clamp(-0.5, 0.75),
    "maximum": lambda x, y: torch.maximum(x, y),
    "greater": lambda x, y: x > y,
    "where": lambda x, y, z: torch.where(x < y, y, z),
    "masked_fill": lambda x, y, number: x.masked_fill(y > 0.3, number),
    "floor": lambda x: x + x.floor(),
    "whole": lambda x: x.to(torch.int32),
    "amax": lambda x, dims, flag: x.amax(dims, flag),
    "amin": lambda x, dims, flag: x.amin(dims, flag),
    "any": lambda x, dim, flag: (x > 1).any(dim, flag),
}
INEXACT: dict[str, Operation] = {
    "exp": lambda x: (-x * x).exp(),
    "log": lambda x: (x * x + 0.5).log(),
    "rsqrt": lambda x: (x * x + 0.5).rsqrt(),
    "cube": lambda x: x.pow(3),
    "tanh": lambda x: x.tanh(),
    "sigmoid": lambda x: x.sigmoid(),
    "sin": lambda x: x.sin(),
    "gelu": lambda x, flag: F.gelu(x, approximate="tanh" if flag else "none"),
    "tanh_gelu": _tanh_gelu,
    "swiglu": lambda x, y: F.silu(x) * y,
    "sum": lambda x, dims, flag: x.sum(dims, flag),
    "mean": lambda x, dims, flag: x.mean(dims, flag),
    "centre": lambda x, dims: x - x.mean(dims, True),
    "var": lambda x, dims, flag: x.var(dims, correction=0, keepdim=flag),
    "logsumexp": lambda x, dims, flag: x.logsumexp(dims, flag),
    "softmax": lambda x, dim: x.softmax(dim),
    "log_softmax": lambda x, dim: x.log_softmax(dim),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:], eps=0.1),
    "affine_norm": lambda x, y, z: F.layer_norm(x, x.shape[-1:], y, z, eps=0.1),
    "rms_norm": lambda x, y: y * (x * torch.rsqrt(x.pow(2).mean(-1, True) + 0.1)),
    "matmul": lambda x, y: x @ y.transpose(-1, -2) / 4,
}
OPERATIONS = REPRODUCIBLE | DECISIVE | INEXACT

_SETTINGS: dict[str, Callable[[random.Random, int], Any]] = {
    "dim": lambda draw, rank: draw.randrange(rank),
    "other": lambda draw, rank: draw.randrange(rank),
    "dims": lambda draw, rank: sorted(draw.sample(range(rank), draw.randint(1, rank))),
    "flag": lambda draw, _: draw.random() < 0.5,
    "number": lambda draw, _: draw.choice([2, -1, 0.3, -1.7]),
    "dtype": lambda draw, _: draw.choice(FLOATS[:3]),
    "part": lambda draw, _: draw.choice(
        [slice(1, None), slice(-1), slice(1, -1), slice(0, None, 2)]
    ),
}


@dataclass(frozen=True)
class Input:
    dtype: torch.dtype
    axes: tuple[int | None, ...]  # Among the graph's sizes. None is a dim of size 1.
    order: tuple[int, ...]  # Of its dims in memory.
    layout: str  # "dense", "padded", "stepped" or "expanded".

    def draw(self, sizes: tuple[int, ...], generator: torch.Generator) -> Tensor:
        shape = [1 if axis is None else sizes[axis] for axis in self.axes]
        stored = [shape[dim] for dim in self.order]
        part = slice(None)
        if stored and self.layout == "padded":
            stored[-1], part = stored[-1] + 2, slice(1, -1)
        elif stored and self.layout == "stepped":
            stored[-1], part = 2 * stored[-1], slice(0, None, 2)
        elif stored and self.layout == "expanded":
            stored[-1] = 1
        x = torch.randn(stored, generator=generator, dtype=torch.float64)
        x = x > 0 if self.dtype == torch.bool else x.to(self.dtype)
        x = x[..., part] if stored else x
        return x.permute([self.order.index(dim) for dim in range(len(shape))]).expand(shape)


@dataclass(frozen=True)
class Step:
    name: str
    operands: tuple[int, ...]
    settings: dict[str, Any]

    def __str__(self) -> str:
        settings = [f"{key}={value}" for key, value in self.settings.items()]
        return f"{self.name}({', '.join([*(f'v{each}' for each in self.operands), *settings])})"


@dataclass(frozen=True)
class Graph:
    """Its values are numbered: the inputs, and then the result of each step."""

    seed: int
    # "joint" has forward and backward in one graph. "split" and "dynamic" go through AOTAutograd.
    tracing: str
    sizes: tuple[tuple[int, ...], ...]  # A dynamic graph has a second set.
    inputs: tuple[Input, ...]
    steps: tuple[Step, ...] = ()
    outputs: tuple[int, ...] = ()

    def __str__(self) -> str:
        return "\n".join(
            [
                f"seed {self.seed}, {self.tracing}, sizes {self.sizes}",
                *(f"  v{number} = {each}" for number, each in enumerate(self.inputs)),
                *(f"  v{number} = {step}" for number, step in self.live_steps()),
                f"  return {', '.join(f'v{each}' for each in self.outputs)}",
            ]
        )

    def live_steps(self) -> list[tuple[int, Step]]:
        live, steps = set(self.outputs), []
        for number, step in reversed(list(enumerate(self.steps, len(self.inputs)))):
            if number in live:
                live.update(step.operands)
                steps.append((number, step))
        return steps[::-1]

    def draw_inputs(self, sizes: tuple[int, ...], trial: int = 0) -> list[Tensor]:
        generator = torch.Generator().manual_seed(self.seed * 16 + trial)
        inputs = [each.draw(sizes, generator) for each in self.inputs]
        return [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]

    def values(self, inputs: list[Tensor]) -> dict[int, Tensor]:
        values = dict(enumerate(inputs))
        for number, step in self.live_steps():
            operands = [values[each] for each in step.operands]
            values[number] = OPERATIONS[step.name](*operands, **step.settings)
        return values

    def run(self, *inputs: Tensor) -> list[Tensor]:
        values = self.values(list(inputs))
        return [values[each] for each in self.outputs]


def _draw_input(draw: random.Random, rank: int, dtype: torch.dtype, is_whole: bool) -> Input:
    axes: list[int | None] = list(range(rank))
    if not is_whole:
        axes = [None if draw.random() < 0.3 else axis for axis in axes[draw.randint(0, rank) :]]
    order = list(range(len(axes)))
    if draw.random() < 0.3:
        draw.shuffle(order)
    layout = draw.choice(["dense"] * 6 + ["padded", "stepped", "expanded"])
    return Input(dtype, tuple(axes), tuple(order), layout)


def _draw_frame(seed: int, draw: random.Random) -> Graph:
    tracing = "dynamic" if seed % 16 == 15 else "split" if seed % 4 == 1 else "joint"
    rank = draw.choice([1, 2, 2, 3, 3, 4])
    if tracing == "dynamic":
        pairs = draw.sample([(5, 6), (7, 9), (10, 14), (19, 35)], min(rank, 3))
        sizes = tuple(zip(*pairs, strict=True))
    else:
        choice = [draw.choice([1, 2, 3, 4, 5, 8, 17]) for _ in range(rank)]
        choice[draw.randrange(rank)] = draw.choice([2, 7, 16, 33, 70, 130, 1030 // rank**2])
        sizes = (tuple(choice),)
    usual = draw.choices(FLOATS, [8, 6, 2, 1])[0]
    inputs = [_draw_input(draw, len(sizes[0]), usual, is_whole=True)]
    for _ in range(draw.randint(1, 3)):
        dtype = usual if draw.random() < 0.7 else draw.choice([*FLOATS, torch.int64, torch.bool])
        inputs.append(_draw_input(draw, len(sizes[0]), dtype, is_whole=draw.random() < 0.4))
    return Graph(seed, tracing, sizes, tuple(inputs))


def _draw_step(draw: random.Random, values: list[Tensor], reproducible: list[bool]) -> Step:
    name = draw.choice(["add", "mul", "sub"] if draw.random() < 0.2 else list(OPERATIONS))
    code = OPERATIONS[name].__code__
    parameters = code.co_varnames[: code.co_argcount]
    allowed = [each for each in range(len(values)) if reproducible[each] or name not in DECISIVE]
    first = draw.choices(allowed, [2**each for each in allowed])[0]
    operands = [first, *(draw.choice(allowed) for each in parameters[1:] if each not in _SETTINGS)]
    rank = max(values[first].dim(), 1)
    settings = {each: _SETTINGS[each](draw, rank) for each in parameters if each in _SETTINGS}
    return Step(name, tuple(operands), settings)


def generate(seed: int) -> Graph:
    """Tries steps in eager mode, and keeps those that it accepts and that stay moderate."""
    draw = random.Random(seed)
    graph = _draw_frame(seed, draw)
    runs = [[x.detach() for x in graph.draw_inputs(sizes)] for sizes in graph.sizes]
    reproducible = [True] * len(graph.inputs)
    steps: list[Step] = []
    length = draw.randint(2, 5 if graph.tracing == "dynamic" else 9)
    while len(steps) < length:
        step = _draw_step(draw, runs[0], reproducible)
        try:
            results = [
                OPERATIONS[step.name](*(run[each] for each in step.operands), **step.settings)
                for run in runs
            ]
        except (RuntimeError, IndexError):
            continue
        operands = [runs[0][each] for each in step.operands]
        if not operands[0].is_floating_point() or not all(
            0 < x.numel() < 100_000 and x.dim() < 6 and x.float().abs().max() < 100 for x in results
        ):
            continue
        # Eager mode rounds a tensor without dims to its partner's dtype for some operators only.
        is_mixed = len({x.dtype for x in operands}) > 1 and any(x.dim() == 0 for x in operands)
        if is_mixed and step.name in DECISIVE:
            continue
        is_kept = all(reproducible[each] for each in step.operands)
        reproducible.append(is_kept and step.name not in INEXACT and not is_mixed)
        steps.append(step)
        for run, result in zip(runs, results, strict=True):
            run.append(result)
    used = {each for step in steps for each in step.operands}
    made = range(len(graph.inputs), len(reproducible))
    outputs = [each for each in made if each not in used or draw.random() < 0.15]
    # AOTAutograd remakes a view of an input by as_strided, whose gradient differs if it overlaps.
    inputs = runs[0][: len(graph.inputs)]
    overlapping = {x.untyped_storage().data_ptr() for x in inputs if 0 in x.stride()}
    for place, output in enumerate(outputs):
        if runs[0][output].untyped_storage().data_ptr() in overlapping:
            outputs[place] = len(inputs) + len(steps)
            steps.append(Step("clone", (output,), {}))
    return replace(graph, steps=tuple(steps), outputs=tuple(outputs))
