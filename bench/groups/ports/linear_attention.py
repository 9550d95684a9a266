"""Chunked linear attention with a decay for each head, in bf16."""

from functools import partial
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

import mosaic

from .. import Results
from ..device import MANY_ROUNDS, data_sets, normal, race, rates
from .own import cost_of_checks, variants
from .twins.linear_attention import retention

# Heads of the whole batch, the length and head_dim.
SHAPES = [(64, 8192, 128), (256, 2048, 128), (128, 3000, 64)]
# The chunk, the columns of a block, warps and stages.
TWINS = [(64, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 3), (128, 64, 8, 2)]


def ours(tile: dict[str, int], kernel: mosaic.Kernel, data: Any) -> Any:
    heads, _, d = data[0].shape
    kernel.launch(mosaic.Grid((d // tile["w"], heads), 2 * tile["n"]), *data)
    return data[4]


def twin(n: int, w: int, warps: int, stages: int, data: Any) -> Any:
    heads, length, d = data[0].shape
    q, k, v, out = map(TensorDescriptor.from_tensor, [*data[:3], data[4]], [[1, n, width] for width in (d, d, w, w)])
    retention[d // w, heads](q, k, v, data[3], out, length, n, d, w, num_warps=warps, num_stages=stages)
    return data[4]


def make(heads: int, length: int, d: int) -> Any:
    decays = -torch.logspace(-9, -3, heads, base=2, device="cuda")
    return *(normal(3, heads, length, d) * d**-0.25), decays, normal(heads, length, d)


def reference(q: Any, k: Any, v: Any, rate: Any) -> Any:
    steps = torch.arange(len(q), device="cuda")
    return ((q.float() @ k.float().T) * ((steps[:, None] - steps) * rate).exp2()).tril() @ v.float()


def measure() -> Results:
    for heads, length, d in SHAPES:
        contestants = {f"ours/{it[0]}": partial(ours, *it) for it in variants("linear_attention", "retention", d=d)}
        unchecked = variants("linear_attention", "retention", checks=False, n=64, d=d, w=64)
        contestants |= {f"unchecked/{it[0]}": partial(ours, *it) for it in unchecked}
        contestants |= {f"triton/{it}": partial(twin, *it) for it in TWINS}
        sets = data_sets(partial(make, heads, length, d), moved := 8 * heads * length * d)
        seconds = race(contestants, sets, torch.stack(list(map(reference, *sets[0][:4]))), 2e-2, rounds=MANY_ROUNDS)
        row = rates("ports", f"linear attention {heads}x{length}x{d}", "GB/s", moved / 1e9, seconds)
        yield row, cost_of_checks(row)
