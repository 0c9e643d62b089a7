"""The CMake package inside the Python package. scripts/sanitize.sh tries the standalone one."""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
STRICT = "-Wall -Wextra -Wpedantic -Wshadow -Werror"


def run(*command, **variables):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return subprocess.run(
        command,
        env={**os.environ, "PATH": path, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )


def output_of(*command, **variables):
    result = run(*command, **variables)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.fixture(scope="module")
def prefix():
    """By the very line that the manual gives."""
    manual = (ROOT / "docs/c-api.md").read_text()
    (code,) = re.findall(r"python -c '(.*?)'", manual)
    return output_of(sys.executable, "-c", code).strip()


@pytest.fixture(scope="module")
def examples(prefix, tmp_path_factory):
    build = tmp_path_factory.mktemp("examples")
    configure = ["cmake", "-S", ROOT / "examples/comm", "-B", build, "-G", "Ninja"]
    # The compiler keeps quiet about a system header.
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON"]
    output_of(*configure, *options, CFLAGS=STRICT, CXXFLAGS=STRICT)
    output_of("cmake", "--build", build)
    return build


@pytest.mark.parametrize("ranks", [2, 5])
def test_the_c_example_runs(examples, ranks):
    assert f"All {ranks} ranks got the right" in output_of(examples / "basics", str(ranks))


def test_the_cpp_example_runs(examples):
    assert "Both ranks got the right" in output_of(examples / "overlap")


def test_the_kernel_example_runs(examples):
    assert "Both kernels got the right" in output_of(examples / "ring")


def test_the_libtorch_example_trains_without_python(prefix, tmp_path):
    source = ROOT / "examples/libtorch"
    output_of("cmake", "-S", source, "-B", tmp_path, "-G", "Ninja", CMAKE_PREFIX_PATH=prefix)
    output_of("cmake", "--build", tmp_path)
    assert "4 of 4 ranks learnt what one process does" in output_of(tmp_path / "two_axes")
    assert not re.search("libpython|libtorch_python", output_of("ldd", tmp_path / "two_axes"))


def test_a_program_loads_neither_torch_nor_python(examples, prefix):
    loaded = output_of("ldd", examples / "basics")
    assert f"{prefix}/libplait_comm.so.1" in loaded
    assert not re.search("libtorch|libc10|libpython", loaded)


@pytest.mark.parametrize(
    "wanted, found", [(f"{version('plait')} EXACT", True), ("0.0.1", True), ("99", False)]
)
def test_the_package_knows_its_version(prefix, tmp_path, wanted, found):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\n"
        "project(user LANGUAGES C)\n"
        f"find_package(plait {wanted} REQUIRED)\n"
    )
    result = run("cmake", "-S", tmp_path, "-B", tmp_path, "-G", "Ninja", CMAKE_PREFIX_PATH=prefix)
    assert (result.returncode == 0) == found, result.stdout
