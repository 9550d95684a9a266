"""Linear layers in fp8 with a result in bf16, in TFLOP/s, against the better of cuBLAS and DeepGEMM.

Everyone keeps `f32` totals, and gets its scales in the order that it takes best.
"""

from collections.abc import Iterator
from functools import cache, cached_property, partial
from random import Random
from typing import Any

import torch

from mosaic import kernels

from . import Results
from .device import normal
from .drawn import Case, between, compile_peer, summed_up
from .untuned import MODELS

# What a scale serves, of `x` and of the weights.
BLOCKS = {"block": ("1x128", "128x128"), "row": ("row", "row"), "tensor": ("tensor", "tensor")}


@cache
def deep_gemm() -> Any:
    """That library, with its launches programmatic as Mosaic's are."""
    import deep_gemm as library

    library.set_pdl(True)
    return library


def restored(values: Any, scales: Any) -> Any:
    for axis in (-2, -1):
        if scales.shape[axis] not in (1, values.shape[axis]):
            scales = scales.repeat_interleave(128, axis).narrow(axis, 0, values.shape[axis])
    return values.float() * scales


def in_fours(rows: Any) -> Any:
    """With zeros up to a multiple of four rows."""
    return torch.cat([rows, rows.new_zeros(-len(rows) % 4, rows.shape[1])])


def by_columns(scales: Any) -> Any:
    return scales.mT.contiguous().mT


class Layer:
    def __init__(self, kind: str, m: int, n: int, k: int) -> None:
        self.x, self.weight = map(kernels.quantize_fp8, [normal(m, k), normal(n, k)], BLOCKS[kind])
        self.whole_y = normal(m + -m % 4, n)
        self.y = self.whole_y[:m]

    def reference(self) -> Any:
        return restored(*self.x) @ restored(*self.weight).T

    @cached_property
    def whole_x(self) -> Any:
        return in_fours(self.x[0].view(torch.uint8)).view(self.x[0].dtype)

    @cached_property
    def block_scales(self) -> tuple[Any, Any]:
        """Those of `whole_x` by columns, and the weights' by rows. A tensor's one scale is repeated for each block."""
        (m, k), n = self.x[0].shape, len(self.weight[0])
        x_scales, weight_scales = self.x[1].expand(m, k // 128), self.weight[1].expand(n // 128, k // 128)
        return by_columns(in_fours(x_scales)), weight_scales.contiguous()


def through_deep_gemm(compiled_dims: str, data: Layer) -> Any:
    x_scales, weight_scales = data.block_scales
    x, weight = (data.x[0], x_scales[: len(data.y)]), (data.weight[0], weight_scales)
    deep_gemm().fp8_gemm_nt(x, weight, data.y, compiled_dims=compiled_dims)
    return data.y


def through_cublas(data: Layer) -> Any:
    (x, x_scales), (weight, weight_scales) = data.x, data.weight
    return torch._scaled_mm(x, weight.T, x_scales, weight_scales.T, out_dtype=data.y.dtype, out=data.y)


def through_cublas_in_blocks(data: Layer) -> Any:
    """It takes block scales only in whole pieces of 16 bytes, so it gets up to three rows more."""
    (x_scales, weight_scales), y = data.block_scales, data.whole_y
    torch._scaled_mm(data.whole_x, data.weight[0].T, x_scales, weight_scales.T, out_dtype=y.dtype, out=y)
    return data.y


def through_gemm(data: Layer) -> Any:
    (x, x_scales), (weight, weight_scales) = data.x, data.weight
    return kernels.gemm(x, weight.T, a_scale=x_scales, b_scale=weight_scales.T, out=data.y)


def layer(kind: str, m: int, n: int, k: int) -> Case:
    contestants: dict[str, Any] = {
        "ours/linear_fp8": lambda data: kernels.linear_fp8(*data.x, *data.weight, out=data.y)
    }
    if kind != "block":
        contestants |= {"ours/gemm": through_gemm, "cublas": through_cublas}
    elif k % 512 == 0:
        # PyTorch cannot pad the rows of the weights' scales to 16 bytes.
        contestants["cublas"] = through_cublas_in_blocks
    if kind != "row":
        contestants |= {f"deepgemm/{dims}": partial(through_deep_gemm, dims) for dims in ("", "nk")}
    name, make = f"{m}x{n}x{k}, {kind} scales", partial(Layer, kind, m, n, k)
    return Case(name, "TFLOP/s", 2e-12 * m * n * k, make, m * k + n * k + 2 * m * n, contestants, Layer.reference)


def square(_: Random) -> Iterator[Case]:
    return (layer(kind, 4096, 4096, 4096) for kind in BLOCKS)


def layers(draw: Random) -> Iterator[Case]:
    for model in MODELS:
        for kind, least, most in [("block", 1, 256), ("block", 256, 8192), (draw.choice(["row", "tensor"]), 1, 8192)]:
            yield layer(kind, between(draw, least, most), *draw.choice(model.layers()))


def measure() -> Results:
    compile_peer("deepgemm", square, layers)
    for family in (square, layers):
        yield from summed_up("fp8", family, (0.98, 1.05), (0.9, 0.9))
