import subprocess
import sys

PROGRAM = """
import atexit, gc, sys, types
from plait.importing import quick_imports
atexit.register(lambda: print(gc.get_freeze_count()))
with quick_imports():
    sys.modules["triton"] = types.ModuleType("triton")
assert gc.isenabled() and gc.get_freeze_count() > 0
"""


def test_nothing_stays_frozen_for_triton_to_report_as_a_leak():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], timeout=60) == b"0\n"
