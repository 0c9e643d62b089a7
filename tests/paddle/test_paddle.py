"""`plait paddle` with the real PaddlePaddle, in the environment that `make setup-dev` gives it."""

import fcntl
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from plait import _built

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".venv" / "paddle" / "bin" / "python"
JOBS = {
    "one cluster": (2, {}),
    "two clusters": (3, {"PLAIT_CLUSTERS": "0,0,1", "PLAIT_LIBRARY": "gloo,plait"}),
}
COLLECTIVES = ["reductions", "types", "movements", "uneven_all_to_all", "sends", "objects"]
COLLECTIVES += ["groups", "static_collectives", "static_groups", "graph_on_the_cpu"]
COLLECTIVES += ["collectives_in_to_static", "receives_before_kernels"]


def plait_paddle(*arguments, through=(), **variables):
    command = [*through, sys.executable, "-m", "plait", "paddle", *map(str, arguments)]
    settings = {**os.environ, "PADDLE_PG_TIMEOUT": "120000", **variables}
    return subprocess.run(command, env=settings, capture_output=True, text=True, timeout=400)


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    """One folder for all of pytest's workers, so that the plugin is built and each job run once."""
    if not any(PYTHON.parents[1].glob("lib/*/site-packages/paddle")):
        pytest.skip("needs Paddle, which `make setup-dev` installs")
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder


@pytest.fixture(scope="module", params=JOBS)
def verdicts(request, common):
    """Each rank's, from cases.py."""
    ranks, settings = JOBS[request.param]
    if (
        settings
        and not Path(_built.__file__).with_name("plait-adaptors").joinpath("gloo.so").exists()
    ):
        pytest.skip("needs the Gloo plugin")
    folder = common / request.param
    folder.mkdir(exist_ok=True)
    with open(folder / "log", "a+") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        if not (folder / "log").read_text():
            program = ["--nproc", ranks, Path(__file__).with_name("cases.py"), folder]
            job = plait_paddle("--python", PYTHON, *program, XDG_CACHE_HOME=str(common), **settings)
            print(job.stderr, job.returncode, sep="\n", file=log, flush=True)
    assert (text := (folder / "log").read_text()).endswith("\n0\n"), text
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize("mode", ["dynamic", "fleet", "sharded", "to_static", "static"])
def test_training_matches_one_process(verdicts, mode):
    for rank in verdicts:
        assert rank[f"{mode}_training"] is None


@pytest.mark.parametrize("case", ["views", "methods_on_views", "static_state"])
def test_changes_in_place_are_kept(verdicts, case):
    for rank in verdicts:
        assert rank[case] is None


@pytest.mark.parametrize("case", COLLECTIVES)
def test_collectives_are_right(verdicts, case):
    for rank in verdicts:
        assert rank[case] is None


def test_ranks_load_their_own_clusters_library_and_no_torch(verdicts):
    libraries = [rank["libraries"] for rank in verdicts]
    assert all("libplait_comm.so.1" in each and "torch" not in str(each) for each in libraries)
    # Rank 2 is rank 1 of a sub-group, and must not take the cluster of the job's rank 1 there.
    assert ["gloo.so" in each for each in libraries] in ([False, False], [True, True, False])


def test_failures_reach_python_with_plaits_reason(verdicts):
    last = len(verdicts) - 1
    for rank in verdicts[-2:]:
        assert (
            f"[all_reduce] The ranks disagree: rank {last - 1} called all_reduce(3 x float32, sum) "
            f"but rank {last} called all_reduce(4 x float32, sum)."
        ) in rank["mismatch"]
    for rank in verdicts[:-1]:
        for case in ("death_in_receive", "death_in_graph"):
            assert f"Lost rank {last}" in rank[case]


def test_what_cannot_be_served_is_refused(verdicts):
    for rank in verdicts:
        assert "Complex numbers can be summed or averaged, but not" in rank["unordered_complex"]
        assert "[reduce] Paddle does not say which of several groups" in rank["unnamed_group"]
        assert "[all_gather] Its group has not connected through" in rank["unconnected_group"]


def test_example_learns_across_clusters_under_paddles_launcher(common, tmp_path):
    # The launcher looks up the host's name, so it gets a network of its own.
    alone = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "-"]
    path = f"{os.environ['PATH']}:/usr/sbin"
    if subprocess.run([*alone, "true"], env={"PATH": path}).returncode:
        pytest.skip("needs network namespaces")
    launcher = ["-m", "paddle.distributed.launch", "--nproc_per_node", 2, "--host", "127.0.0.1"]
    program = ["--", *launcher, "--log_dir", tmp_path, ROOT / "examples" / "paddle_training.py"]
    settings = {"PATH": path, "XDG_CACHE_HOME": str(common), "PLAIT_CLUSTERS": "0,1"}
    job = plait_paddle("--python", PYTHON, *program, through=alone, **settings, PLAIT_NET="tcp")
    assert job.returncode == 0, job.stdout + job.stderr
    losses = re.findall(r"on 2 ranks: loss (\S+)", (tmp_path / "workerlog.0").read_text())
    assert len(losses) == 4 and float(losses[-1]) < float(losses[0]) / 2


def test_a_failing_rank_ends_the_others(common):
    program = "import os, time; time.sleep(300 * int(os.environ['PADDLE_TRAINER_ID'])); exit(3)"
    arguments = ["--python", PYTHON, "--nproc", 2, "--", "-c", program]
    job = plait_paddle(*arguments, XDG_CACHE_HOME=str(common))
    assert job.returncode == 1
    assert job.stderr.endswith("[paddle] rank 0 exited with status 3.\n")


GOOD = "full_version = '3.3.1'"


@pytest.mark.parametrize(
    "notes, arguments, variables, message",
    [
        (None, [], {}, "has no Paddle. Run pip install paddlepaddle==3.3.1 there, or give"),
        (None, ["--python", "/absent"], {}, "Cannot run /absent: No such file or directory. Give"),
        ("full_version = '3.3.0'", [], {}, "has Paddle 3.3.0, but the plugin knows only 3.3.1."),
        (f"{GOOD}\ncuda_version = '12.6'", [], {}, "Run a CUDA build under `plait nccl`."),
        (GOOD, [], {"CXX": "absent++"}, "there is no compiler absent++. Install g++ 12"),
        (GOOD, [], {"CXX": "false"}, "false could not build the plugin for Paddle 3.3.1."),
        (GOOD, [], {"XDG_CACHE_HOME": "/dev/null"}, "Set XDG_CACHE_HOME to a folder that you"),
        (GOOD, [], {"RANK": "1", "WORLD_SIZE": "2"}, "set PADDLE_MASTER to rank 0's host"),
        (GOOD, ["--", "-m", "paddle.distributed.launch"], {}, "Give it --nproc_per_node"),
    ],
)
def test_command_says_what_is_missing(tmp_path, notes, arguments, variables, message):
    (tmp_path / "paddle" / "version").mkdir(parents=True)
    (tmp_path / "paddle" / "__init__.py").touch()
    (api := tmp_path / "paddle/include/paddle/phi/api/include").mkdir(parents=True)
    (api / "api.h").touch()
    if notes:
        (tmp_path / "paddle" / "version" / "__init__.py").write_text(notes)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "XDG_CACHE_HOME": str(tmp_path), **variables}
    job = plait_paddle(*arguments, "train.py", **variables)
    assert job.returncode == (1 if "could not build" in message else 2)
    assert message in job.stderr and "Traceback" not in job.stderr
