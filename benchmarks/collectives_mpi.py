"""Builds collectives.cpp against an Open MPI, and runs it at each of that MPI's good settings."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from plait._native import core

ROOT = Path(__file__).resolve().parents[1]
DEADLINE_SECONDS = 600
OWN_FAILURE = 3  # The program's exit status for a wrong result or an error of Plait's.
EVERY_RUN = {
    # malloc keeps the memory of MPI's temporary buffers instead of faulting it in at every call.
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "UCX_NET_DEVICES": "lo",
    "OMPI_MCA_osc": "^ucx",
}


@dataclass(frozen=True)
class Timing:
    """Plait's seconds beside those of the peer that it took turns with."""

    ours: float
    theirs: float
    peer: str

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


Timings = dict[int, Timing]  # By size.


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True, timeout=DEADLINE_SECONDS)


def find_mpirun(name: str) -> Path | None:
    """Fedora keeps it off the PATH."""
    found = shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/lib64/openmpi/bin")
    return Path(found).absolute() if found else None


class OpenMpi:
    def __init__(self, mpirun: Path) -> None:
        self.mpirun = mpirun
        if not all(mpirun.with_name(tool).exists() for tool in ("ompi_info", "mpicxx")):
            sys.exit(f"[bench] {mpirun} has no ompi_info and mpicxx beside it. Use Open MPI's.")
        facts = output_of(mpirun.with_name("ompi_info"), "--parsable")
        self.version = re.findall(r"^ompi:version:full:(.+)", facts, re.MULTILINE)[0]
        self.components = set(re.findall(r"^mca:(\w+:\w+):", facts, re.MULTILINE))
        self.program = ROOT / "build" / "benchmarks" / f"collectives-{self.version}"

    def build(self) -> None:
        library = min(Path(core.__file__).parent.glob("libplait_comm.so*"))
        self.program.parent.mkdir(parents=True, exist_ok=True)
        output_of(
            os.environ.get("CXX", "g++"),
            *("-std=c++20", "-O2", "-DOMPI_SKIP_MPICXX", f"-I{ROOT}/include", f"-I{ROOT}/src"),
            *(ROOT / "benchmarks" / "collectives.cpp", "-o", self.program),
            *(library, f"-Wl,-rpath,{library.parent}"),
            *shlex.split(output_of(self.mpirun.with_name("mpicxx"), "--showme"))[1:],
        )

    def settings(self, over_tcp: bool) -> dict[str, dict[str, str]]:
        """Those named "copy" stage through shared memory, where the others let the kernel copy."""
        near = "vader" if "btl:vader" in self.components else "sm"
        ob1 = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": f"self,{'tcp' if over_tcp else near}"}
        ucx = {"OMPI_MCA_pml": "ucx", "OMPI_MCA_btl": "self"}
        ucx |= {"OMPI_MCA_pml_ucx_tls": "any", "OMPI_MCA_pml_ucx_devices": "any"}
        ucx |= {"UCX_TLS": "self,tcp" if over_tcp else "self,sm"}
        ucc = ucx | {"OMPI_MCA_coll_ucc_enable": "1", "OMPI_MCA_coll_ucc_priority": "100"}
        staged = {
            "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
            "OMPI_MCA_smsc": "^cma,knem,xpmem",
            "UCX_TLS": "self,posix,sysv",
        }
        settings = {}
        for name, variables, needs in [
            ("ob1", ob1, {"pml:ob1"}),
            ("ucx", ucx, {"pml:ucx"}),
            ("ucc", ucc, {"pml:ucx", "coll:ucc"}),
        ]:
            if needs <= self.components:
                settings[name] = variables | {"PLAIT_NET": "tcp" if over_tcp else "shm"}
                if not over_tcp:
                    settings[f"{name}-copy"] = settings[name] | staged
        return settings

    def one_sided_settings(self, over_tcp: bool) -> dict[str, dict[str, str]]:
        """One for each way in which it has windows."""
        settings = self.settings(over_tcp)
        kinds = [("ob1", "ob1", "pt2pt" if over_tcp else "sm"), ("rdma", "ob1", "rdma")]
        return {
            name: settings[base] | {"OMPI_MCA_osc": kind}
            for name, base, kind in [*kinds, ("ucx", "ucx", "ucx")]
            if f"osc:{kind}" in self.components and base in settings
        }

    def command(self, setting: dict[str, str], ranks: int, arguments: list[str]) -> list[str]:
        """Two ranks get a core each. More share two cores, and yield them while they wait."""
        variables = EVERY_RUN | setting | {"OMPI_MCA_mpi_yield_when_idle": str(int(ranks > 2))}
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
        return [
            *("env", *(f"{name}={value}" for name, value in variables.items())),
            *(str(self.mpirun), "--allow-run-as-root", "--host", f"localhost:{ranks}"),
            *("-n", str(ranks), "--bind-to", "none" if ranks > 2 else "core:overload-allowed"),
            *(["taskset", "-c", cores] if ranks > 2 else []),
            *(str(self.program), *arguments),
        ]


def run_setting(name: str, command: list[str]) -> dict[str, Timings]:
    """Nothing, with a note, if this MPI cannot run that way here."""
    # `timeout` asks mpirun to end its ranks, where killing it would leave them behind.
    limited = ["timeout", "-k", "10", str(DEADLINE_SECONDS), *command]
    done = subprocess.run(limited, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode == OWN_FAILURE:
        sys.exit(f"[bench] under {name}:\n{done.stderr}")
    if done.returncode:
        print(f"Leaving out {name}, which ended with status {done.returncode}:\n{done.stderr}")
        return {}
    rows: dict[str, Timings] = {}
    pattern = r"^(\w+) +(\d+) +([\d.]+) +([\d.]+) +[\d.]+$"
    for row, size, ours, theirs in re.findall(pattern, done.stdout, re.MULTILINE):
        rows.setdefault(row, {})[int(size)] = Timing(float(ours) / 1e6, float(theirs) / 1e6, name)
    return rows


def keep_best(runs: list[dict[str, Timings]]) -> dict[str, Timings]:
    """At each size, the run in which MPI was fastest."""
    best: dict[str, Timings] = {}
    for run in runs:
        for row, timings in run.items():
            for size, timing in timings.items():
                held = best.setdefault(row, {}).get(size, timing)
                best[row][size] = min(held, timing, key=lambda each: each.theirs)
    return best
