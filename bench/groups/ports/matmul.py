"""A plain bf16 matmul, also against cuBLAS."""

from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

import mosaic

from .. import AtLeast, Results
from ..device import data_sets, normal, race, rates
from ..gemm import through
from .own import variants
from .twins.matmul import matmul

SHAPES = [(4096, 4096, 4096), (4096, 14336, 4096), (8192, 8192, 8192), (4000, 5000, 3000)]
# M, N, warps and stages.
TWINS = [(128, 256, 8, 3), (128, 256, 8, 4), (128, 128, 4, 3), (128, 128, 8, 3)]


def ours(tile: dict[str, int], kernel: mosaic.Kernel, data: Any) -> Any:
    a, b, c = data
    kernel.launch(mosaic.Grid(2 * cdiv(len(c), 2 * tile["m"]) * cdiv(c.shape[1], tile["n"]), 2 * tile["m"]), a, b, c)
    return c


def twin(m: int, n: int, warps: int, stages: int, data: Any) -> Any:
    _, b, c = data
    maps = map(TensorDescriptor.from_tensor, data, [[m, 64], [64, n], [m, n]])
    matmul[(cdiv(len(c), m) * cdiv(c.shape[1], n),)](*maps, *c.shape, len(b), m, n, num_warps=warps, num_stages=stages)
    return c


def make(m: int, n: int, k: int) -> Any:
    return normal(m, k), normal(k, n), normal(m, n)


def measure() -> Results:
    contestants: dict[str, Any] = {f"ours/{it[0]}": partial(ours, *it) for it in variants("matmul", "matmul")}
    contestants |= {f"triton/{it}": partial(twin, *it) for it in TWINS}
    contestants |= {
        f"cublas/{it}": through(it, lambda data: torch.mm(*data[:2], out=data[2])) for it in ("cublas", "cublaslt")
    }
    ratios = []
    for m, n, k in SHAPES:
        sets = data_sets(partial(make, m, n, k), 2 * (m * k + k * n + m * n))
        seconds = race(contestants, sets, sets[0][0].double() @ sets[0][1].double(), 4e-3)
        row = rates("ports", f"matmul {m}x{n}x{k}", "TFLOP/s", 2e-12 * m * n * k, seconds)
        ratios.append(row.ours / row.peers["cublas"])
        yield row, [AtLeast("matmul / cublas", geometric_mean(ratios), 0.92, 1.00)] * (len(ratios) == len(SHAPES))
