"""Grouped GEMM at the sizes of real mixtures of experts, in TFLOP/s, against the better of PyTorch's and DeepGEMM's.

DeepGEMM gets the better of its contiguous and masked layouts. Both pad each group, and neither the padding nor its removal is
timed.
"""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import accumulate
from random import Random
from typing import Any, NamedTuple

import torch

from mosaic import kernels

from . import Results
from .device import normal
from .drawn import Case, between, compile_peer, summed_up
from .fp8 import BLOCKS, by_columns, deep_gemm, restored

# DeepGEMM's groups start at multiples of so many rows.
ALIGNMENT = 128


class Model(NamedTuple):
    experts: int
    width: int
    hidden: int


# Mixtral 8x7B, DeepSeek-V2-Lite, Qwen3 30B-A3B, OLMoE, and one GPU's share of Qwen3 235B-A22B and of DeepSeek-V3.
MODELS = [
    Model(8, 4096, 14336),
    Model(64, 2048, 1408),
    Model(128, 2048, 768),
    Model(64, 2048, 1024),
    Model(16, 4096, 1536),
    Model(32, 7168, 2048),
]


def uneven(draw: Random, count: int, mean: int, multiple: int = 1) -> list[int]:
    """The sizes of groups with about `mean` rows each, of which a few are empty."""
    shares = [0.0 if at and draw.random() < 0.05 else draw.gammavariate(4, 0.25) for at in range(count)]
    return [multiple * -int(-mean * share // multiple) for share in shares]


def integers(values: list[int]) -> Any:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


class Groups:
    def __init__(self, listed: list[int]) -> None:
        self.listed, self.sizes, self.ends = listed, integers(listed), integers(list(accumulate(listed)))


class Padding:
    """One of DeepGEMM's layouts. The masked one has the same room for each group, and an axis for the groups."""

    def __init__(self, sizes: list[int], is_masked: bool) -> None:
        rooms = [size + -size % ALIGNMENT for size in sizes]
        self.rooms = [max(rooms)] * len(rooms) if is_masked else rooms
        self.shape = (len(rooms), max(rooms)) if is_masked else (sum(rooms),)
        pairs = enumerate(zip(sizes, self.rooms, strict=True))
        self.owners = integers([it for at, (size, room) in pairs for it in [at] * size + [-1] * (room - size)])
        self.places = (self.owners >= 0).nonzero()[:, 0]

    def padded(self, rows: Any) -> Any:
        as_bytes = rows.contiguous().view(torch.uint8)
        wider = as_bytes.new_zeros(len(self.owners), as_bytes.shape[1]).index_copy_(0, self.places, as_bytes)
        return wider.view(rows.dtype).unflatten(0, self.shape)

    def unpadded(self, rows: Any) -> Any:
        """Only calls that are not captured, and so are not timed, take the padding out."""
        return rows if torch.cuda.is_current_stream_capturing() else rows.flatten(0, -2)[self.places]


class Forward(Groups):
    """`kind` is bf16, or that of fp8's scales. Then `x` and `weight` are each the values and the scales."""

    def __init__(self, kind: str, sizes: list[int], n: int, k: int) -> None:
        super().__init__(sizes)
        self.is_fp8, self.n = kind != "bf16", n
        self.x, self.weight = normal(sum(sizes), k), normal(len(sizes), n, k)
        if self.is_fp8:
            self.x, self.weight = map(kernels.quantize_fp8, [self.x, self.weight], BLOCKS[kind])

    def reference(self) -> Any:
        x = restored(*self.x) if self.is_fp8 else self.x.float()
        weights = map(restored, *self.weight) if self.is_fp8 else (own.float() for own in self.weight)
        return torch.cat([rows @ own.T for rows, own in zip(x.split(self.listed), weights, strict=True)])

    def through_mosaic(self) -> Any:
        if self.is_fp8:
            return kernels.grouped_linear_fp8(*self.x, *self.weight, self.sizes)
        return kernels.grouped_linear(self.x, self.weight, self.sizes)

    def through_pytorch(self) -> Any:
        if not self.is_fp8:
            return torch._grouped_mm(self.x, self.weight.mT, self.ends)
        (x, x_scales), (weight, weight_scales) = self.x, self.weight
        scales = x_scales[:, 0], weight_scales[..., 0]
        return torch._scaled_grouped_mm(x, weight.mT, *scales, self.ends, out_dtype=torch.bfloat16)

    def laid_out(self, is_masked: bool) -> tuple[Padding, Any, Any]:
        """The layout, `x` in it, and room for the result."""
        padding = Padding(self.listed, is_masked)
        pad = padding.padded
        x = (pad(self.x[0]), by_columns(pad(self.x[1]))) if self.is_fp8 else pad(self.x)
        return padding, x, normal(*padding.shape, self.n)

    @cached_property
    def contiguous(self) -> tuple[Padding, Any, Any]:
        return self.laid_out(is_masked=False)

    @cached_property
    def masked(self) -> tuple[Padding, Any, Any]:
        return self.laid_out(is_masked=True)

    def through_contiguous(self) -> Any:
        (padding, x, y), peer = self.contiguous, deep_gemm()
        multiply = peer.m_grouped_fp8_gemm_nt_contiguous if self.is_fp8 else peer.m_grouped_bf16_gemm_nt_contiguous
        multiply(x, self.weight, y, padding.owners)
        return padding.unpadded(y)

    def through_masked(self) -> Any:
        (padding, x, y), peer = self.masked, deep_gemm()
        multiply = peer.fp8_m_grouped_gemm_nt_masked if self.is_fp8 else peer.m_grouped_bf16_gemm_nt_masked
        multiply(x, self.weight, y, self.sizes, -(-sum(self.listed) // len(self.listed)))
        return padding.unpadded(y)


def forward(kind: str, sizes: list[int], n: int, k: int) -> Case:
    """PyTorch takes only scales for rows, and DeepGEMM only those for blocks."""
    count, m = len(sizes), sum(sizes)
    contestants = {"ours": Forward.through_mosaic}
    if kind != "block":
        contestants["torch"] = Forward.through_pytorch
    if kind != "row":
        contestants |= {"deepgemm/contiguous": Forward.through_contiguous, "deepgemm/masked": Forward.through_masked}
    name = f"{count} groups, {m}x{n}x{k}, {kind if kind == 'bf16' else f'fp8 with {kind} scales'}"
    make, moved = partial(Forward, kind, sizes, n, k), count * n * k + m * (n + k)
    return Case(name, "TFLOP/s", 2e-12 * m * n * k, make, moved, contestants, Forward.reference)


class Gradient(Groups):
    def __init__(self, sizes: list[int], n: int, k: int) -> None:
        super().__init__(sizes)
        self.x, self.d_y, self.weight = normal(sum(sizes), k), normal(sum(sizes), n), normal(len(sizes), n, k)

    def reference(self) -> Any:
        parts = zip(self.x.split(self.listed), self.d_y.split(self.listed), strict=True)
        return torch.stack([d_y.float().T @ x.float() for x, d_y in parts])

    def through_mosaic(self) -> Any:
        return kernels.grouped_linear_backward(self.x, self.weight, self.sizes, self.d_y, needs_x=False)

    def through_pytorch(self) -> Any:
        return torch._grouped_mm(self.d_y.T, self.x, self.ends)

    @cached_property
    def laid_out(self) -> tuple[Any, ...]:
        padding, sums = Padding(self.listed, is_masked=False), torch.zeros_like(self.weight, dtype=torch.float32)
        return padding.padded(self.d_y), padding.padded(self.x), sums, padding.rooms, integers(padding.rooms)

    def through_deep_gemm(self) -> Any:
        """It can only add to a gradient in `f32`, which is zero at the first call."""
        sums = self.laid_out[2]
        deep_gemm().k_grouped_bf16_gemm_tn_contiguous(*self.laid_out, c=sums)
        return sums


def weight_gradient(sizes: list[int], n: int, k: int) -> Case:
    count, m = len(sizes), sum(sizes)
    contestants = {
        "ours": Gradient.through_mosaic,
        "torch": Gradient.through_pytorch,
        "deepgemm": Gradient.through_deep_gemm,
    }
    name, make = f"{count} groups, weight gradient {n}x{k}x{m}", partial(Gradient, sizes, n, k)
    moved = 2 * (count * n * k + m * (n + k))
    return Case(name, "TFLOP/s", 2e-12 * m * n * k, make, moved, contestants, Gradient.reference)


def products(draw: Random) -> Iterator[Case]:
    for count, width, hidden in MODELS:
        layers = [(2 * hidden, width), (width, hidden)]
        for kind in ("bf16", draw.choice(["block", "block", "row"])):
            for least, most in [(1, 64), (64, 32768 // count)]:
                yield forward(kind, uneven(draw, count, between(draw, least, most)), *draw.choice(layers))
        # PyTorch takes groups along K only in multiples of 16 bytes.
        yield weight_gradient(uneven(draw, count, between(draw, 128, 65536 // count), 8), *draw.choice(layers))


def measure() -> Results:
    compile_peer("deepgemm", products)
    yield from summed_up("grouped", products, (1.0, 1.15), None)
