"""A linear layer with its bias and SiLU, in a persistent kernel."""

from functools import partial
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

import mosaic

from .. import Results
from ..device import data_sets, normal, race, rates
from .own import SMS, variants
from .twins.persistent_matmul import linear

SHAPES = [(4096, 14336, 4096), (8192, 3072, 768), (3000, 11008, 4096)]
# M, N, warps and stages.
TWINS = [(128, 256, 8, 3), (128, 128, 8, 4), (128, 128, 4, 5), (256, 128, 8, 3)]


def ours(tile: dict[str, int], kernel: mosaic.Kernel, data: Any) -> Any:
    kernel.launch(mosaic.Grid(SMS * 128 // tile["m"], 2 * tile["m"]), *data)
    return data[3]


def twin(m: int, n: int, warps: int, stages: int, data: Any) -> Any:
    x, w, y = map(TensorDescriptor.from_tensor, [*data[:2], data[3]], [[m, 64], [n, 64], [m, n]])
    linear[(SMS,)](x, w, data[2], y, *y.shape, x.shape[1], m, n, num_warps=warps, num_stages=stages)
    return data[3]


def make(m: int, n: int, k: int) -> Any:
    return normal(m, k), normal(n, k) * k**-0.5, normal(n), normal(m, n)


def measure() -> Results:
    contestants = {f"ours/{it[0]}": partial(ours, *it) for it in variants("persistent_matmul", "linear")}
    contestants |= {f"triton/{it}": partial(twin, *it) for it in TWINS}
    for m, n, k in SHAPES:
        sets = data_sets(partial(make, m, n, k), 2 * (m * k + k * n + m * n))
        x, w, bias, _ = (tensor.double() for tensor in sets[0])
        seconds = race(contestants, sets, torch.nn.functional.silu(x @ w.T + bias), 4e-3)
        yield rates("ports", f"persistent matmul {m}x{n}x{k}", "TFLOP/s", 2e-12 * m * n * k, seconds), []
