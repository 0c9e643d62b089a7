import gc
import os

# Ranks are forked from this process, and no thread pool survives a fork.
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["PLAIT_TUNING"] = "off"  # The user's own table is neither read nor written.
os.environ["PLAIT_DATA_CACHE"] = "off"
os.environ["OMP_WAIT_POLICY"] = "passive"  # A thread that spins takes a core from another test.

import pytest
import torch

torch.set_num_threads(1)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Each full collection would spend half a second on the imported modules.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
