"""What `torch.compile` runs for backend="plait"."""

import itertools
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch import config as aot_config
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule

from plait._native import core
from plait.caches import cache_folder
from plait.compiler import history
from plait.compiler.translation import translate
from plait.errors import UsageError

_TARGETS = ("cpu", "cuda", "ascend")
_numbers = itertools.count(1)


def plait(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    target = _checked_target(mode, options or {})
    core.load_compiler()
    if any(isinstance(each, list | tuple | dict) for each in inputs):
        return flatten_graph_inputs(module, inputs, partial(plait, options=options))

    def compiler(role: str) -> Any:
        # Backward compiles on first use, perhaps inside another compiled function.
        return torch.compiler.disable(
            lambda graph, _: compile_graph(graph, target=target, role=role)
        )

    # The executor overwrites no saved tensor, so backward may run twice. torch's search for
    # common subexpressions would spend a second on importing Inductor.
    with aot_config.patch(donated_buffer=False, cse=False):
        return aot_module_simplified(
            module,
            inputs,
            fw_compiler=compiler("forward"),
            bw_compiler=compiler("backward"),
            inference_compiler=compiler("inference"),
            partition_fn=min_cut_rematerialization_partition,
        )


def compile_graph(
    module: GraphModule, _inputs: object = None, *, target: str | None = None, role: str = "graph"
) -> Any:
    """A compiler for `aot_function`. What it gives takes a list, and empties it.

    It also serves `make_fx`, unless that traces with real tensors, whose offsets it forgets.
    """
    name = f"{next(_numbers)}-{role}"
    translation = translate(module)
    options = core.CompilerOptions(
        *_machine(translation.devices, target),
        cache_folder=_kernel_cache(),
        dump_folder=os.environ.get("PLAIT_COMPILE_DUMP", ""),
    )
    executable = core.Executable(
        translation.text,
        options,
        translation.functions,
        translation.constants,
        translation.fixed_outputs,
    )
    executable._boxed_call = True
    history.graphs.append(
        history.Compiled(
            name, translation.text, executable.report, executable.calls, executable.kernels
        )
    )
    return executable


def _checked_target(mode: str | None, options: dict[str, Any]) -> str | None:
    if mode is not None:
        raise UsageError(f"[compile] Plait has no mode {mode!r}. Leave out `mode`.")
    if unknown := sorted(set(options) - {"target"}):
        raise UsageError(f"[compile] Plait has no option {unknown[0]!r}. Its only one is 'target'.")
    if (target := options.get("target")) not in (None, *_TARGETS):
        raise UsageError(f"[compile] There is no target {target!r}. Use {', '.join(_TARGETS)}.")
    return target


def _machine(devices: list[torch.device], target: str | None) -> tuple[str, str, str]:
    """The device whose operators are compiled, the target and the processor."""
    for device in devices:
        if device.type == "cuda" and not torch.version.hip and target in (None, "cuda"):
            return str(device), "cuda", "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        if device.type == "npu" and target in (None, "ascend"):
            return str(device), "ascend", torch.get_device_module(device).get_device_name(device)
    return "cpu", target or "cpu", "sm_90" if target == "cuda" else ""


def _kernel_cache() -> str:
    folder = os.environ.get("PLAIT_COMPILE_CACHE") or str(cache_folder() / "kernels")
    return "" if folder == "off" else folder
