"""What each rank runs, in Paddle's environment: `cases.py FOLDER`. Importing Paddle takes seconds,
so one job runs every case, and each rank leaves its verdicts in FOLDER."""

import json
import re
import sys
import traceback
from pathlib import Path

import collectives
import in_place
import paddle.distributed as dist

import paddle
import training

dist.init_parallel_env()

verdicts = {}
for case in [*collectives.CASES, *training.CASES, *in_place.CASES, *collectives.FAULTS]:
    paddle.disable_static()
    paddle.set_device("plait:0")
    try:
        verdicts[case.__name__] = case()
    except Exception:
        verdicts[case.__name__] = traceback.format_exc()
    verdicts["libraries"] = [*{*re.findall(r"[^/\n]+\.so.*", Path("/proc/self/maps").read_text())}]
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(verdicts))
