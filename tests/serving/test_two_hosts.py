"""The example and the benchmark, each between two network namespaces."""

import io
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache

from ranks import run_ranks

ROOT = Path(__file__).parents[2]
ISOLATED = ["unshare", "--map-root-user", "--net"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = [str(ROOT / "examples/serve.py"), "--tokens=12"]

# Decodes on this host, and prefills on another. "$@" runs the example.
TWO_HOSTS = """
set -e
PATH=$PATH:/usr/sbin:/sbin
unshare --net sh -ec '
  ip link add wire type veth peer name wire netns $PPID
  ip address add 10.7.0.2/24 dev wire
  ip link set wire up
  ip link set lo up
  "$@" prefill
  grep wire /proc/net/dev > traffic' sh "$@" &
prefill=$!
timeout 60 sh -c 'until ip link set wire up 2> /dev/null; do sleep 0.05; done'
ip address add 10.7.0.1/24 dev wire
timeout 60 sh -c 'until ip link show wire | grep -q "state UP"; do sleep 0.05; done'
"$@" decode > decoded &
decode=$!
wait $prefill
wait $decode
"""


@pytest.fixture(autouse=True)
def namespaces():
    if subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("This needs network namespaces.")


def answer_alone():
    sys.argv = [*EXAMPLE, "alone"]
    with redirect_stdout(io.StringIO()) as out:
        runpy.run_path(EXAMPLE[0], run_name="__main__")
    return out.getvalue()


def test_a_pretrained_model_gives_the_tokens_of_one_process(tmp_path, monkeypatch):
    if not isinstance(try_to_load_from_cache(MODEL, "model.safetensors"), str):
        pytest.skip(f"This needs {MODEL}, which examples/serve.py downloads.")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # In a namespace of processes too, none outlasts the script.
    command = [*ISOLATED, "--pid", "--kill-child", "sh", "-c", TWO_HOSTS, "sh", sys.executable]
    subprocess.run([*command, *EXAMPLE], cwd=tmp_path, check=True, timeout=600)
    assert int((tmp_path / "traffic").read_text().split()[9]) > 10**6  # Bytes that prefill sent.
    assert "The capital of France is Paris" in (decoded := (tmp_path / "decoded").read_text())
    assert decoded == run_ranks(1, answer_alone)[0]


def test_the_benchmark_measures():
    command = [sys.executable, ROOT / "benchmarks/serving.py", "--mebibytes=2", "--rounds=1"]
    output = subprocess.check_output(command, text=True, timeout=300)
    assert "cache of 2 MiB" in output and output.count("of the link's rate") == 2
