"""Linear layers in fp8 with a result in bf16, in TFLOP/s, against the better of cuBLAS and DeepGEMM.

Everyone keeps `f32` totals, and gets its scales in the order that it takes best. The method and the seed are those of
`untuned.py`. It needs the wheels `sgl-deep-gemm` and `apache-tvm-ffi`.
"""

from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

import deep_gemm
import torch

from mosaic import kernels

from . import Results, Row
from .device import data_sets, normal
from .untuned import MODELS, between, summed_up, worse_way

# What a scale serves, of `x` and of the weights.
BLOCKS = {"block": ("1x128", "128x128"), "row": ("row", "row"), "tensor": ("tensor", "tensor")}


def restored(values: Any, scales: Any) -> Any:
    for axis in (-2, -1):
        if scales.shape[axis] not in (1, values.shape[axis]):
            scales = scales.repeat_interleave(128, axis).narrow(axis, 0, values.shape[axis])
    return values.float() * scales


def by_columns(scales: Any) -> Any:
    """Column-major, with columns that start at multiples of 16 bytes."""
    rows, columns = scales.shape
    return scales.new_zeros(columns, rows + -rows % 4).T[:rows].copy_(scales)


def through_deep_gemm(compiled_dims: str, data: Any) -> Any:
    x, _, weight, weight_scales, x_scales, y = data
    deep_gemm.fp8_gemm_nt((x, x_scales), (weight, weight_scales), y, compiled_dims=compiled_dims)
    return y


def through_cublas(kind: str, data: Any) -> Any:
    x, by_rows, weight, weight_scales, x_scales, y = data
    scales = x_scales if kind == "block" else by_rows, weight_scales.T
    return torch._scaled_mm(x, weight.T, *scales, out_dtype=y.dtype, out=y)


def through_gemm(data: Any) -> Any:
    x, x_scales, weight, weight_scales, _, y = data
    return kernels.gemm(x, weight.T, a_scale=x_scales, b_scale=weight_scales.T, out=y)


def layer(kind: str, m: int, n: int, k: int) -> Row:
    def make() -> list[Any]:
        x, weight = map(kernels.quantize_fp8, [normal(m, k), normal(n, k)], BLOCKS[kind])
        return [*x, *weight, by_columns(x[1]), normal(m, n)]

    sets = data_sets(make, m * k + n * k + 2 * m * n)
    contestants: dict[str, Any] = {"ours/linear_fp8": lambda data: kernels.linear_fp8(*data[:4], out=data[5])}
    if kind == "block":
        contestants |= {f"deepgemm/{dims}": partial(through_deep_gemm, dims) for dims in ("", "nk")}
    else:
        contestants["ours/gemm"] = through_gemm
    # cuBLAS takes block scales only in whole pieces of 16 bytes.
    if kind != "block" or (m % 4 == 0 and k % 512 == 0):
        contestants["cublas"] = partial(through_cublas, kind)
    reference = restored(*sets[0][:2]) @ restored(*sets[0][2:4]).T
    return worse_way(f"{m}x{n}x{k}, {kind} scales", "TFLOP/s", 2e-12 * m * n * k, contestants, sets, reference)


def square(_: Random) -> Iterator[Row]:
    return (layer(kind, 4096, 4096, 4096) for kind in BLOCKS)


def layers(draw: Random) -> Iterator[Row]:
    for model in MODELS:
        for kind, least, most in [("block", 1, 256), ("block", 256, 8192), (draw.choice(["row", "tensor"]), 1, 8192)]:
            yield layer(kind, between(draw, least, most), *draw.choice(model.layers()))


def measure() -> Results:
    for family in (square, layers):
        yield from summed_up("fp8", family, (0.98, 1.05), (0.9, 0.9))
