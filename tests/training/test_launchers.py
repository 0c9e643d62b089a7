"""Real launchers start real training. Their traffic stays in the test's network namespaces."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from plait._native import core
from training.harness import Experiment, children_of, eventually

PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin:/usr/lib64/openmpi/bin"


class Hosts:
    """Two namespaces without names, joined by a veth pair."""

    def __init__(self, stack):
        self._stack, self._holders = stack, []
        for through in (["unshare", "--map-root-user"], None):
            command = [
                *(through or [*self._inside(0), "unshare"]),
                "--net",
                "sh",
                "-c",
                "echo; exec cat",
            ]
            self._holders.append(
                self._start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            if not self._holders[-1].stdout.readline():
                pytest.skip("needs network namespaces")
        self._ip(0, f"link add wire type veth peer name wire netns {self._holders[1].pid}")
        for host in (0, 1):
            for words in (
                f"address add 10.7.0.{host + 1}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                self._ip(host, words)

    def start(self, host, command, log):
        output = self._stack.enter_context(log.open("a"))
        return self._start([*self._inside(host), *command], stdout=output, stderr=output)

    def _start(self, command, **options):
        environment = os.environ | {"PATH": PATH, "OMP_NUM_THREADS": "1"}
        process = self._stack.enter_context(subprocess.Popen(command, env=environment, **options))
        self._stack.callback(end, process)
        return process

    def _inside(self, host):
        target = f"--target={self._holders[host].pid}"
        return ["nsenter", target, "--user", "--net", "--preserve-credentials"]

    def _ip(self, host, words):
        assert self._start([*self._inside(host), "ip", *words.split()]).wait(30) == 0


def end(process):
    if process.poll() is None:
        for child in children_of(process.pid):
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
        process.kill()


@pytest.fixture
def hosts():
    with ExitStack() as stack:
        yield Hosts(stack)


def test_torchrun_restarts_a_job_on_two_hosts_when_a_worker_is_killed(tmp_path, hosts):
    experiment, log = Experiment(tmp_path), tmp_path / "torchrun"
    recipe = ["train.steps=60", "checkpoint.every=5"]
    experiment.run(2, *recipe, f"output={tmp_path / 'unbroken'}")
    agents = []
    for host in (0, 1):
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=10.7.0.1:29400", "--rdzv-id=job"]
        command += [f"--rdzv-conf=is_host={1 - host}", f"--local-addr=10.7.0.{host + 1}"]
        command += ["-m", "plait", "train", tmp_path / "recipe.yaml", *recipe]
        agents.append(hosts.start(host, command, log))
    eventually((tmp_path / "run/checkpoints/step-10").exists, log.read_text)
    os.kill(*children_of(agents[1].pid), signal.SIGKILL)
    assert [agent.wait(240) for agent in agents] == [0, 0], log.read_text()
    assert "Resuming after step" in log.read_text()
    experiment.assert_identical_to(tmp_path / "unbroken")


@pytest.mark.skipif(not shutil.which("mpirun", path=PATH), reason="needs Open MPI")
def test_the_ranks_of_mpirun_need_no_address(tmp_path, hosts):
    experiment, log = Experiment(tmp_path), tmp_path / "mpirun"
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2"]
    command += [Path(sys.executable).with_name("plait"), "train", tmp_path / "recipe.yaml"]
    assert hosts.start(0, command, log).wait(240) == 0, log.read_text()
    assert "on 2 x cpu" in log.read_text()
    experiment.assert_matches()


@pytest.mark.skipif(not shutil.which("mpirun", path=PATH), reason="needs Open MPI")
def test_ernie_across_an_mpi_and_a_gloo_cluster_with_shares(tmp_path, hosts):
    if not Path(core.__file__).with_name("plait-adaptors").joinpath("gloo.so").exists():
        pytest.skip("needs Gloo")
    experiment, log = Experiment(tmp_path, "ernie4_5"), tmp_path / "mpirun"
    command = ["env", "PLAIT_CLUSTERS=0,0,1,1", "PLAIT_LIBRARY=mpi,gloo"]
    command += ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "4"]
    command += [Path(sys.executable).with_name("plait"), "train", tmp_path / "recipe.yaml"]
    status = hosts.start(0, [*command, "parallel.shares=[2,2,1,1]"], log).wait(240)
    assert status == 0, log.read_text()
    assert "shares: 2 + 2 + 1 + 1 sequences" in log.read_text()
    assert "over plait with clusters mpi 2, gloo 2" in log.read_text()
    experiment.assert_matches()
