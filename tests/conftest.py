import ctypes
import gc
import os
from pathlib import Path

# Ranks are forked from this process, and no thread pool survives a fork.
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Nor does CUDA, which the usual check starts.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["PLAIT_TUNING"] = "off"  # The user's own table is neither read nor written.
os.environ["PLAIT_DATA_CACHE"] = "off"
os.environ["PLAIT_COMPILE_CACHE"] = "off"
os.environ["OMP_WAIT_POLICY"] = "passive"  # A thread that spins takes a core from another test.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))])
)

import pytest
import torch

HUGE_PAGE = 2**21
MADV_COLLAPSE = 25

torch.set_num_threads(1)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def pytest_collection_finish():
    from plait import DTensor  # noqa: F401 (it lets torch.load open the file)

    # The first distributed tensor registers a kernel for every operator: once, not on every rank.
    torch.load(Path(__file__).with_name("fixtures") / "dtensor_v1.pt")
    gc.collect()
    gc.freeze()  # Each full collection would spend half a second on the imported modules.


@pytest.fixture(autouse=True, scope="module")
def heap_in_huge_pages():
    """A fork then has few page tables to copy and free. Linux before 6.1 refuses, harmlessly."""
    madvise = ctypes.CDLL(None).madvise
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access, _, _, _, *name = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        if access == "rw-p" and name in ([], ["[heap]"]) and end - start < 2**30:
            for page in range(start + -start % HUGE_PAGE, end - HUGE_PAGE + 1, HUGE_PAGE):
                madvise(ctypes.c_void_p(page), ctypes.c_size_t(HUGE_PAGE), MADV_COLLAPSE)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
