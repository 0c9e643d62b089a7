"""Judges a compiled graph's values and gradients by float64, relative to eager mode's own error."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._functorch.aot_autograd import aot_function
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx

from compiler.random_graphs import DECISIVE, FLOATS, OPERATIONS, Graph
from plait.compiler import history
from plait.compiler.backend import compile_graph

# A half type's is its last bit. That of float32 allows for polynomials, which are a few bits off,
# and that of float64 for long sums, since eager mode's own error cannot be measured there.
_PRECISIONS = {
    torch.bfloat16: 2**-7,
    torch.float16: 2**-10,
    torch.float32: 1e-6,
    torch.float64: 1e-12,
}


class _Valued(torch.autograd.Function):
    """The second operand's value, with the first one's gradient."""

    @staticmethod
    def forward(_: Any, precise: Tensor, eager: Tensor) -> Tensor:
        return eager.clone()

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.double(), None


def _widened(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


def _run_precisely(graph: Graph, inputs: list[Tensor], eager: dict[int, Tensor]) -> list[Tensor]:
    """In float64, but deciding by eager mode's values, so that a flip is no error of eager's."""
    values = dict(enumerate(inputs))
    for number, step in graph.live_steps():
        operands = [values[each] for each in step.operands]
        settings = {key: torch.float64 if key == "dtype" else x for key, x in step.settings.items()}
        if step.name in DECISIVE:
            # Broadcast first, so that gradients are summed in float64.
            seen = torch.broadcast_tensors(*(eager[each].detach() for each in step.operands))
            operands = [
                _Valued.apply(x.expand_as(y), y) for x, y in zip(operands, seen, strict=True)
            ]
        values[number] = _widened(OPERATIONS[step.name](*operands, **settings))
    return [values[each] for each in graph.outputs]


def _cotangents(outputs: list[Tensor], trial: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(trial)
    return [torch.randn(y.shape, generator=generator).to(y.dtype) for y in outputs]


def with_gradients(
    outputs: list[Tensor], inputs: list[Tensor], cotangents: list[Tensor]
) -> list[Tensor | None]:
    """The outputs, and then the gradient of each input that takes one."""
    pairs = [
        (y, g.to(y.dtype)) for y, g in zip(outputs, cotangents, strict=True) if y.requires_grad
    ]
    inputs = [x for x in inputs if x.requires_grad]
    if not pairs:
        return [*outputs, *[None] * len(inputs)]
    ys, gs = zip(*pairs, strict=True)
    return [*outputs, *torch.autograd.grad(ys, inputs, gs, allow_unused=True)]


def compile_joint(
    function: Callable[..., list[Tensor]],
    inputs: list[Tensor],
    cotangents: list[Tensor],
    target: str | None = None,
) -> Callable[[list[Tensor], list[Tensor]], list[Tensor | None]]:
    """Forward and backward as one graph, which takes a fraction of AOTAutograd's time to trace."""
    count = len(inputs)

    def joint(*both: Tensor) -> list[Tensor | None]:
        return with_gradients(function(*both[:count]), list(both[:count]), list(both[count:]))

    module = make_fx(joint)(*inputs, *cotangents)
    # Some of torch's formulas change a temporary of theirs in place.
    for node in module.graph.nodes:
        if isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
            _, name, overload = str(node.target).split(".")
            node.target = getattr(getattr(torch.ops.aten, name.removesuffix("_")), overload)
    module.graph.eliminate_dead_code()
    # What make_fx notes of real tensors lacks their offsets.
    replay = torch.fx.Interpreter(module, garbage_collect_values=False)
    with torch.no_grad():
        replay.run(*inputs, *cotangents)
    for node, value in replay.env.items():
        node.meta["val"] = value
    executable = compile_graph(module, target=target)
    return lambda inputs, cotangents: list(executable([x.detach() for x in (*inputs, *cotangents)]))


def _compiled_runs(graph: Graph, target: str | None) -> Iterator[tuple[Any, list[Tensor | None]]]:
    """Each set of sizes that one compilation serves, with the outputs and gradients."""
    inputs = graph.draw_inputs(graph.sizes[0])
    if graph.tracing == "joint":
        cotangents = _cotangents(graph.run(*inputs), 0)
        yield (
            graph.sizes[0],
            compile_joint(graph.run, inputs, cotangents, target)(inputs, cotangents),
        )
        return
    examples: list[Any] = []

    def compiler(module: Any, _: Any) -> Any:
        if not examples:
            examples.extend(node.meta["val"] for node in module.graph.find_nodes(op="placeholder"))
        return compile_graph(module, target=target)

    function = aot_function(
        graph.run,
        compiler,
        partition_fn=min_cut_rematerialization_partition,
        dynamic=graph.tracing == "dynamic",
    )
    for sizes in graph.sizes:
        inputs = graph.draw_inputs(sizes)
        # Dynamo would trace again if the guards failed.
        if not examples or examples[0].fake_mode.shape_env.evaluate_guards_for_args(
            examples, inputs
        ):
            outputs = function(*inputs)
            yield sizes, with_gradients(outputs, inputs, _cotangents(outputs, 0))


def _references(graph: Graph, sizes: tuple[int, ...], trial: int) -> tuple[Any, Any, float]:
    """Eager mode's results, those in float64, and the precision of the coarsest dtype in use."""
    inputs = graph.draw_inputs(sizes, trial)
    values = graph.values(inputs)
    outputs = [values[each] for each in graph.outputs]
    cotangents = _cotangents(outputs, trial)
    wide = [_widened(x.detach()).requires_grad_(x.requires_grad) for x in inputs]
    precise = with_gradients(_run_precisely(graph, wide, values), wide, cotangents)
    used = {each for number, step in graph.live_steps() for each in (number, *step.operands)}
    dtypes = {values[each].dtype for each in used} & set(FLOATS)
    precision = max((_PRECISIONS[each] for each in dtypes), default=0.0)
    return with_gradients(outputs, inputs, cotangents), precise, precision


def _distance(x: Tensor, y: Tensor) -> float:
    return float((x.detach().double() - y.detach().double()).abs().max())


def disagreement(graph: Graph, target: str | None = None) -> str | None:
    """How the compiled graph is worse than eager mode, if it is."""
    history.graphs.clear()
    for sizes, results in _compiled_runs(graph, target):
        for each in history.graphs:
            if "the whole graph runs eagerly" in each.report:
                return each.report
        eager, precise, precision = _references(graph, sizes, 0)
        for index, (got, expected, truth) in enumerate(zip(results, eager, precise, strict=True)):
            what = (
                f"output {index}"
                if index < len(graph.outputs)
                else f"gradient {index - len(graph.outputs)}"
            )
            if expected is None or got is None:
                # AOTAutograd may give zeros for none.
                if any(x is not None and x.any() for x in (got, expected)):
                    return f"{what} is missing on one side"
                continue
            if (got.shape, got.dtype) != (expected.shape, expected.dtype):
                return f"{what} is {got.dtype} {got.shape}, not {expected.dtype} {expected.shape}"
            if not expected.is_floating_point():
                if not torch.equal(got, expected):
                    return f"{what} differs in {int((got != expected).sum())} elements"
                continue
            error, own = _distance(got, truth), _distance(expected, truth)
            rounding = precision * max(1.0, float(truth.detach().abs().max()))
            # Where terms cancel, one draw can flatter eager mode.
            for trial in range(1, 9):
                if not error <= 4 * own + 2 * rounding:
                    again = _references(graph, sizes, trial)
                    own = max(own, _distance(again[0][index], again[1][index]))
            if not error <= 4 * own + 2 * rounding:
                return f"{what} is off by {error:.3g} at sizes {sizes}, and eager's by {own:.3g}"
    return None
