"""The host's time for one launch of saxpy from Python, on PyTorch tensors so small that the GPU keeps up."""

from collections.abc import Callable

import torch

import mosaic

from . import Results, Row, against, medians, timed
from .kernels import MLIR_SAXPY, triton_saxpy

ROUNDS = 41
LAUNCHES = 500
LENGTH = 1024


def microseconds_each(batch: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    return timed(batch) / LAUNCHES * 1e6


def measure() -> Results:
    x, y = torch.ones(LENGTH, device="cuda"), torch.zeros(LENGTH, device="cuda")
    saxpy, grid = mosaic.compile(MLIR_SAXPY, device="cuda").kernel("saxpy"), mosaic.Grid.covering(LENGTH, 256)
    blocks = (LENGTH // 256,)

    def ours() -> None:
        for _ in range(LAUNCHES):
            saxpy.launch(grid, 2.0, x, y)

    def triton() -> None:
        for _ in range(LAUNCHES):
            triton_saxpy[blocks](2.0, x, y, LENGTH, 256)

    times = medians(ROUNDS, {"ours": lambda: microseconds_each(ours), "triton": lambda: microseconds_each(triton)})
    assert torch.equal(y, x * 2 * 2 * LAUNCHES * (ROUNDS + 1)), "a launch was lost"
    row = Row("launch", "saxpy", "us", times.pop("ours"), times)
    yield row, against(row, 0.5, "triton")
