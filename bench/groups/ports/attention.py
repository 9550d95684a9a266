"""FlashAttention's forward pass in bf16, also against the kernel library's."""

import math
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

import mosaic

from .. import AtLeast, Results
from ..device import data_sets, normal, race, rates
from .own import variants
from .twins.attention import attention

# Heads of the whole batch, the length, head_dim, and whether it is causal.
SHAPES = [(64, 4096, 128, False), (32, 8192, 128, True), (96, 3000, 64, True)]
# M, N, warps and stages.
TWINS = [(128, 128, 8, 2), (128, 64, 8, 3), (128, 64, 4, 2), (64, 64, 4, 3)]


def scale(q: Any) -> float:
    return math.log2(math.e) / math.sqrt(q.shape[2])


def ours(tile: dict[str, int], kernel: mosaic.Kernel, data: Any) -> Any:
    heads, length, _ = data[0].shape
    kernel.launch(mosaic.Grid((2 * cdiv(length, 2 * tile["m"]), heads), 2 * tile["m"]), *data, scale(data[0]))
    return data[3]


def twin(is_causal: bool, m: int, n: int, warps: int, stages: int, data: Any) -> Any:
    heads, length, d = data[0].shape
    maps = map(TensorDescriptor.from_tensor, data, [[1, rows, d] for rows in (m, n, n, m)])
    arguments = *maps, data[4], length, scale(data[0]), m, n, d, is_causal
    attention[cdiv(length, m), heads](*arguments, num_warps=warps, num_stages=stages)
    return data[3]


def library(is_causal: bool, data: Any) -> Any:
    return mosaic.kernels.attention(*(tensor[None] for tensor in data[:3]), causal=is_causal)


def make(heads: int, length: int, d: int) -> Any:
    return *normal(4, heads, length, d), normal(heads, length, 1, dtype=torch.float32)


def reference(q: Any, k: Any, v: Any, is_causal: bool) -> Any:
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=is_causal)
    return torch.stack([attend(*(tensor.float() for tensor in head)) for head in zip(q, k, v, strict=True)])


def measure() -> Results:
    ratios = []
    for heads, length, d, is_causal in SHAPES:
        own = variants("attention", "attention", d=d, causal=is_causal)
        contestants = {f"ours/{it[0]}": partial(ours, *it) for it in own} | {"library": partial(library, is_causal)}
        contestants |= {f"triton/{it}": partial(twin, is_causal, *it) for it in TWINS}
        sets = data_sets(partial(make, heads, length, d), 8 * heads * length * d)
        q, k, v, *_ = sets[0]
        seconds = race(contestants, sets, reference(q, k, v, is_causal), 1e-2)
        case = f"attention {heads}x{length}x{d} {'causal' if is_causal else 'full'}"
        row = rates("ports", case, "TFLOP/s", (2e-12 if is_causal else 4e-12) * heads * length * length * d, seconds)
        ratios.append(row.ours / row.peers["library"])
        yield row, [AtLeast("attention / library", geometric_mean(ratios), 0.85, 0.95)] * (len(ratios) == len(SHAPES))
