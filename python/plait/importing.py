"""Makes the import of torch and Transformers a quarter quicker."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """The collector would search their growing heap again and again, and find next to nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if "triton" in sys.modules:  # At exit, it reports each type still frozen as a leak.
            atexit.register(gc.unfreeze)
        if was_enabled:
            gc.enable()
