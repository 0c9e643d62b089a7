"""`plait doctor`: what this machine and this build offer, and how to get what is missing."""

import os
import platform
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.table import Column, Table
from rich.text import Text

import plait
from plait.console import PlainConsole
from plait.errors import PlaitError, UsageError
from plait.host import container_memory, fact_in, usable_cores
from plait.launch import Program, fork_ranks, prepare_to_fork
from plait.local_ranks import Limits
from plait.nccl import drop_in
from plait.sizes import format_size

if TYPE_CHECKING:
    from torch.distributed import Store

_PATIENCE = timedelta(seconds=20)
_REBUILD = "Rebuild Plait in its source folder with `make setup`."


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    is_problem: bool = False


Findings = Iterable[Finding]
Check = Callable[[], Findings]


def examine() -> int:
    """Prints the report. The exit status is 1 if anything is broken; what is optional is not."""
    prepare_to_fork(ranks=2)
    core, verdict = _load_core()

    def native(*checks: Callable[[Any], Findings]) -> list[Check]:
        return [partial(check, core) for check in checks] if core else []

    # Whatever forks comes before the devices, since CUDA does not survive a fork.
    sections: dict[str, list[Check]] = {
        "Versions": [_versions, lambda: [verdict]],
        "Processors": [_processors, *native(_instruction_set)],
        "Transports": native(_transports, _interfaces),
        "Topology": native(_topology),
        "Adaptors": native(_adaptors, _optional_parts),
        "Compiler": native(_compiler),
        "Integrations": [_nccl],
        "Tuning": native(_tuning),
        "Settings": [_settings, *native(_try_settings)],
        "Devices": [_devices],
        "torch.distributed": [_backends],
        "PaddlePaddle": [_paddle],
    }
    console, problems = PlainConsole(), 0
    for title, checks in sections.items():
        findings = [finding for check in checks for finding in _run(check)]
        table = Table.grid(Column(width=20), Column(overflow="fold"), padding=(0, 1))
        for finding in findings or [Finding("not checked", "needs the native module")]:
            text = Text(f"PROBLEM: {finding.text}", "red") if finding.is_problem else finding.text
            table.add_row(f"  {finding.subject}", text)
            problems += finding.is_problem
        console.print(title, style="bold")
        console.print(table)
    console.print(f"\nProblems found: {problems or 'none'}")
    return 1 if problems else 0


def _run(check: Check) -> Findings:
    """Whatever goes wrong in one check is a finding, and the others still run."""
    try:
        yield from check()
    except Exception as error:
        yield Finding("", str(error), is_problem=True)


def _load_core() -> tuple[Any, Finding]:
    try:
        from plait._native import core
    except Exception as error:
        remedy = "" if "make setup" in str(error) else f". {_REBUILD}"
        return None, Finding("native module", f"cannot be imported: {error}{remedy}", True)
    return core, Finding("native module", core.__file__)


def _versions() -> Findings:
    yield Finding("Plait", plait.__version__)
    yield Finding("Python", f"{platform.python_version()} on {platform.platform()}")
    for package in ("torch", "transformers"):
        try:
            yield Finding(package, version(package))
        except PackageNotFoundError:
            yield Finding(package, f"is not installed. {_REBUILD}", is_problem=True)


def _processors() -> Findings:
    yield Finding("model", fact_in("/proc/cpuinfo", "model name") or platform.machine())
    yield Finding("cores", f"{usable_cores()} usable of {os.cpu_count()} logical")
    amounts = [
        f"{format_size(int(kilobytes.split()[0]) * 1024)} {meaning}"
        for name, meaning in [("MemTotal", "installed"), ("MemAvailable", "available")]
        if (kilobytes := fact_in("/proc/meminfo", name))
    ]
    if limit := container_memory():
        amounts.append(f"{format_size(limit)} allowed to this container")
    yield Finding("memory", ", ".join(amounts) or "unknown")


def _instruction_set(core: Any) -> Findings:
    yield Finding("kernels use", core.instruction_set())


def _devices() -> Findings:
    import torch

    toolkit = torch.version.cuda or torch.version.hip
    if not toolkit:
        yield Finding(
            "GPUs", "none: this torch is for CPUs. Install a CUDA build, and rebuild Plait."
        )
    elif not torch.cuda.is_available():
        yield Finding("GPUs", "none that torch sees. Check the driver and CUDA_VISIBLE_DEVICES.")
    else:
        yield Finding("CUDA" if torch.version.cuda else "ROCm", toolkit)
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            details = f"{format_size(gpu.total_memory)}, capability {gpu.major}.{gpu.minor}"
            yield Finding(f"cuda:{index}", f"{gpu.name}, {details}")


def _backends() -> Findings:
    from torch import distributed

    if not distributed.is_available():
        yield Finding("torch", "was built without it. Install a standard build.", is_problem=True)
        return
    for name, remedy in [
        ("plait", "Unset TORCH_DEVICE_BACKEND_AUTOLOAD, or call plait.backend.register()."),
        ("gloo", "It comes with torch's standard builds."),
        ("nccl", "It comes with torch's CUDA builds."),
        ("mpi", "It needs a torch built from source beside an MPI."),
    ]:
        there = distributed.is_backend_available(name)
        yield Finding(name, "registered" if there else f"not registered. {remedy}")


def _paddle() -> Findings:
    from plait.paddle.plugin import find_compiler, find_paddle

    try:
        paddle = find_paddle(sys.executable)
        text = f"`plait paddle` builds it for Paddle {paddle.version} with {find_compiler()[0]}"
    except UsageError as error:
        text = str(error).removeprefix("[paddle] ")
    yield Finding("plugin", text)


def _exchange(core: Any, net: str, shared: bool, store: "Store", rank: int, ranks: int) -> None:
    for name in [name for name in os.environ if name.startswith("PLAIT_")]:
        del os.environ[name]
    os.environ.update(PLAIT_NET=net, PLAIT_TUNING="off")
    sweep = core.Sweep(["all_reduce"], 8, 2**20, factor=2**17, shared=shared)
    bench = core.Bench(core.Communicator(store, rank, ranks, _PATIENCE), sweep)
    small, large = (bench.measure(call).out_of_place for call in bench.calls())
    if wrong := small.wrong + large.wrong:
        raise PlaitError(f"[doctor] {wrong} elements of an all-reduce were wrong. Report this.")
    store.set(
        "times", f"8 B in {small.seconds * 1e6:.2f} us, 1 MiB in {large.seconds * 1e6:.0f} us"
    )


def _transports(core: Any) -> Findings:
    for subject, net, shared in [
        ("shared memory", "shm", False),
        ("shared buffers", "shm", True),
        ("TCP on loopback", "tcp", False),
    ]:
        program = Program(partial(_exchange, core, net, shared), Limits(_PATIENCE.seconds))
        try:
            times = fork_ranks(program, ranks=2).get("times").decode()
            yield Finding(subject, f"works: two ranks reduce {times}")
        except PlaitError as error:
            yield Finding(subject, str(error), is_problem=True)


def _interfaces(core: Any) -> Findings:
    for interface in core.list_interfaces():
        yield Finding(interface.name, interface.address + ("" if interface.is_up else ", down"))
    try:
        best = core.choose_interfaces()[0]
        yield Finding("to other hosts", f"{best.name}, {best.address}")
    except UsageError as error:  # A machine may well be without a network.
        yield Finding("to other hosts", str(error), bool(os.environ.get("PLAIT_INTERFACE")))


def _translated(findings: Iterable[Any]) -> Findings:
    return [Finding(each.subject, each.text, each.is_problem) for each in findings]


def _topology(core: Any) -> Findings:
    return _translated(core.examine_topology(_PATIENCE))


def _adaptors(core: Any) -> Findings:
    return _translated(core.examine_adaptors(_PATIENCE))


def _compiler(core: Any) -> Findings:
    try:
        core.load_compiler()
        yield Finding("MLIR", 'loads, for torch.compile(backend="plait")')
        yield Finding("plait-opt", str(Path(core.__file__).with_name("plait-opt")))
    except UsageError as error:
        yield Finding("MLIR", str(error).removeprefix("[load] "))


def _nccl() -> Findings:
    yield Finding("drop-in NCCL", f"{drop_in()}, for `plait nccl PROGRAM`")


def _tuning(core: Any) -> Findings:
    if (path := core.table_path()) is None:
        yield Finding("table", "none, so the cost model chooses. Set PLAIT_TUNING to a file.")
        return
    yield Finding("table", str(path))
    topologies = core.read_table(path)
    for signature, choices in topologies.items():
        yield Finding("tuned for", f"{signature} (choices: {len(choices)})")
    if not topologies:
        yield Finding("tuned for", "nothing yet. Run `plait bench all --tune --nproc N`.")


def _settings() -> Findings:
    names = sorted(name for name in os.environ if name.startswith("PLAIT_") and os.environ[name])
    for name in names:
        yield Finding(name, os.environ[name])
    if not names:
        yield Finding("PLAIT_*", "none is set")


def _try_settings(core: Any) -> Findings:
    def connect(store: "Store", rank: int, ranks: int) -> None:
        os.environ.update(PLAIT_TUNING="off", PLAIT_TOPOLOGY="")  # Both have their own sections.
        core.Communicator(store, rank, ranks, _PATIENCE)

    fork_ranks(Program(connect, Limits(_PATIENCE.seconds)), ranks=1)
    yield Finding("communicator", "connects with these settings")


def _optional_parts(core: Any) -> Findings:
    missing = "not built, so GPUs use ATen's operators. Put nvcc on the PATH, and rebuild Plait."
    yield Finding("CUDA kernels", "built in" if core.has_cuda_kernels() else missing)
