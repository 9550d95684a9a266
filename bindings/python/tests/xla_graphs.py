"""Run by test_xla_graphs.py in a process of its own, since XLA reads its flags and takes a handler only once."""

import json
import sys

import jax
import numpy as np
from conftest import PROGRAM, covering_y

import mosaic
import mosaic.jax


def error_of(function, *args):
    try:
        function(*args).block_until_ready()
    except Exception as error:
        return str(error)
    return None


def jitted(grid):
    saxpy = mosaic.jax.function(PROGRAM.kernel("saxpy"), grid, platform=sys.argv[1])
    return jax.jit(lambda x, y: saxpy(2.0, x, y))


good, x = jitted(covering_y), np.arange(256, dtype=np.float32)
report = {"right": all(np.array_equal(good(x + step, x), 3 * x + 2 * step) for step in range(20))}
report["counts"] = mosaic.jax.launch_counts()._asdict()
report["refused"] = error_of(jitted(mosaic.Grid(1, 2048)), x, x)
report["right_after"] = np.array_equal(good(x, x), 3 * x)
report["checks"] = [error_of(good, x[:4], x) or error_of(good, x, x) for _ in range(4)]
report["right_at_last"] = np.array_equal(good(x, x), 3 * x)
print(json.dumps(report))
