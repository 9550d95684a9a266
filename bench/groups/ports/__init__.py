"""The kernels of `examples/ports`, against their twins in Triton.

Each port is a module whose `measure` yields its rows. Both sides get a few configurations, and the time of their best.
`MOSAIC_PORTS` may name some of the ports, with commas between them.
"""

import importlib
import os
from statistics import geometric_mean

from .. import AtLeast, AtMost, Results, Target
from . import compile_time, views
from .own import count_lines

PORTS = [
    "matmul",
    "persistent_matmul",
    "attention",
    "attention_backward",
    "layer_norm",
    "dropout",
    "cross_entropy",
    "experts",
    "paged_attention",
    "linear_attention",
    "top_k_sampling",
    "radix_sort",
]
# Triton has no shared memory or ballots to select and rank keys with, so these twins are far behind, and would carry the mean.
ONE_SIDED = ["top_k_sampling", "radix_sort"]


def measure() -> Results:
    names = os.environ["MOSAIC_PORTS"].split(",") if "MOSAIC_PORTS" in os.environ else PORTS
    speeds, lengths = [], []
    for name in names:
        results, lines = list(importlib.import_module(f"{__name__}.{name}").measure()), count_lines(name)
        speeds.append(geometric_mean(row.ours / row.peers["triton"] for row, _ in results))
        lengths.append(lines["ours"] / lines["triton"])
        overall: list[Target] = [AtLeast(f"{name} / triton", speeds[-1], 0.90, 1.00)]
        if name == names[-1]:
            overall.append(AtLeast("geometric mean of all ports / triton", geometric_mean(speeds), 1.00, 1.15))
            even = [speed for own, speed in zip(names, speeds, strict=True) if own not in ONE_SIDED] or speeds
            overall.append(AtLeast("the same without the sort and top-k", geometric_mean(even), 1.00, 1.15))
            overall.append(AtMost("geometric mean of their lines / triton", geometric_mean(lengths), 1.2))
        for row, targets in results:
            row.lines = lines
            yield row, [*targets, *(overall if row is results[-1][0] else [])]
    if "matmul" in names:
        yield from views.measure()
        yield from compile_time.measure()
