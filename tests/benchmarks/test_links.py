import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["links", "clusters"])
def test_each_way_is_timed(name):
    if subprocess.run(["unshare", "--map-root-user", "--net", "true"]).returncode:
        pytest.skip("This needs network namespaces.")
    script = Path(__file__).parents[2] / f"benchmarks/{name}.py"
    options = ["--mebibytes=1", "--rounds=1"]
    output = subprocess.check_output([sys.executable, script, *options], text=True, timeout=300)
    assert output.count("of one link's rate") == 5
