import logging
from pathlib import Path

import pytest
import torch

from plait import UsageError
from plait._native import core
from plait.compiler import history

# pytest gives a handler to each logger that does not propagate, and torch then prints every graph.
logging.getLogger("torch.__trace").propagate = True
logging.getLogger("torch.__trace").handlers.clear()


@pytest.fixture(autouse=True, scope="session")
def needs_compiler():
    """One that was built must load."""
    try:
        core.load_compiler()
    except UsageError as error:
        if Path(core.__file__).with_name("libplait_compiler.so").exists():
            raise
        pytest.skip(str(error))


@pytest.fixture
def graphs():
    """What this test compiles, each with its `text`, `report`, `calls` and `kernels`."""
    torch.manual_seed(0)
    torch.compiler.reset()
    history.graphs.clear()
    return history.graphs
