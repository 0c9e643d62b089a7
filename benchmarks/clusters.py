"""Times all-reduce between two clusters of two ranks, joined by rate-limited links.

At best a link carries the buffer once each way; a flat ring sends half as much again. Use an
otherwise idle machine.
"""

import argparse
import sys
from functools import partial

import torch
from torch import distributed
from wired import LINKS, group_of, limit_link, race, run_wired


def measure(options: argparse.Namespace) -> list[str]:
    clusters = dict(net="auto", clusters="0,0,1,1")
    groups = {
        "Clusters": group_of("plait", **clusters),
        "Clusters on Gloo": group_of("plait", library="gloo", **clusters),
        "Clusters on Gloo, two links": group_of(
            "plait", ",".join(LINKS), library="gloo", **clusters
        ),
        "A flat ring": group_of("plait", algorithm="ring", **clusters),
        "Gloo alone": group_of("gloo"),
    }
    values = torch.zeros(options.mebibytes * 2**18)
    limit_link(rate := options.megabits * 1e6)
    calls = [partial(distributed.all_reduce, values, group=x) for x in groups.values()]
    *_, ring, gloo = times = race([*calls], options.rounds)
    return [
        f"{way}: {8 * values.nbytes / seconds / rate:.1%} of one link's rate, "
        f"{ring / seconds:.2f} times the ring, {gloo / seconds:.2f} times Gloo"
        for way, seconds in zip(groups, times, strict=True)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=float, default=400, help="a second, of each link")
    parser.add_argument("--mebibytes", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    sys.exit(run_wired(parser, measure, ranks=4))
