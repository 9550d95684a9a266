"""Grouped GEMM at the sizes of real mixtures of experts, in TFLOP/s, against the better of PyTorch's and DeepGEMM's.

DeepGEMM gets its contiguous layout, in which each group is padded, and neither the padding nor its removal is timed. The
method and the seed are those of `untuned.py`. It needs the wheels of the group `fp8`.
"""

from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any, NamedTuple

import deep_gemm
import torch

from mosaic import kernels

from . import Results, Row
from .device import data_sets, normal
from .fp8 import BLOCKS, by_columns, restored
from .untuned import between, summed_up, worse_way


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


class Groups:
    """Uneven groups with about `mean` rows each, of which a few are empty."""

    def __init__(self, draw: Random, count: int, mean: int, multiple: int = 1) -> None:
        shares = [0.0 if at and draw.random() < 0.05 else draw.gammavariate(4, 0.25) for at in range(count)]
        self.listed = [multiple * -int(-mean * share // multiple) for share in shares]
        self.rows, self.sizes = sum(self.listed), torch.tensor(self.listed, dtype=torch.int32, device="cuda")
        self.ends = self.sizes.cumsum(0, dtype=torch.int32)
        alignment = deep_gemm.get_mk_alignment_for_contiguous_layout()
        owners = [it for at, size in enumerate(self.listed) for it in [at] * size + [-1] * (-size % alignment)]
        self.owners = torch.tensor(owners, dtype=torch.int32, device="cuda")
        self.places = (self.owners >= 0).nonzero()[:, 0]

    def padded(self, rows: Any) -> Any:
        wider = torch.zeros(len(self.owners), rows.shape[1], device="cuda")
        return wider.index_copy_(0, self.places, rows.float()).to(rows.dtype)

    def unpadded(self, rows: Any) -> Any:
        """Only the call that is checked, and is not captured, takes the padding out."""
        return rows if torch.cuda.is_current_stream_capturing() else rows[self.places]


def through_deep_gemm(groups: Groups, data: dict[str, Any]) -> Any:
    is_fp8 = isinstance(data["weight"], tuple)
    multiply = deep_gemm.m_grouped_fp8_gemm_nt_contiguous if is_fp8 else deep_gemm.m_grouped_bf16_gemm_nt_contiguous
    multiply(data["padded"], data["weight"], data["y"], groups.owners)
    return groups.unpadded(data["y"])


def through_pytorch(groups: Groups, data: dict[str, Any]) -> Any:
    if not isinstance(data["weight"], tuple):
        return torch._grouped_mm(data["x"], data["weight"].mT, groups.ends)
    (x, x_scales), (weight, weight_scales) = data["x"], data["weight"]
    scales = x_scales[:, 0], weight_scales[..., 0]
    return torch._scaled_grouped_mm(x, weight.mT, *scales, groups.ends, out_dtype=torch.bfloat16)


def through_mosaic(groups: Groups, data: dict[str, Any]) -> Any:
    if isinstance(data["weight"], tuple):
        return kernels.grouped_linear_fp8(*data["x"], *data["weight"], groups.sizes)
    return kernels.grouped_linear(data["x"], data["weight"], groups.sizes)


def forward(kind: str, groups: Groups, n: int, k: int) -> Row:
    """`kind` is bf16, or that of fp8's scales. PyTorch takes only those for rows, and DeepGEMM only those for blocks."""
    count, m = len(groups.listed), groups.rows

    def make() -> dict[str, Any]:
        x, weight, y = normal(m, k), normal(count, n, k), normal(len(groups.owners), n)
        if kind == "bf16":
            return {"x": x, "weight": weight, "padded": groups.padded(x), "y": y}
        x, weight = map(kernels.quantize_fp8, [x, weight], BLOCKS[kind])
        return {"x": x, "weight": weight, "padded": (groups.padded(x[0]), by_columns(groups.padded(x[1]))), "y": y}

    sets = data_sets(make, count * n * k + m * (n + k))
    x, weight = (sets[0][name].float() if kind == "bf16" else restored(*sets[0][name]) for name in ("x", "weight"))
    reference = torch.cat([rows @ own.T for rows, own in zip(x.split(groups.listed), weight, strict=True)])
    calls = {"ours": through_mosaic, "torch": through_pytorch, "deepgemm": through_deep_gemm}
    unable = {"block": "torch", "row": "deepgemm"}.get(kind)
    contestants = {name: partial(call, groups) for name, call in calls.items() if name != unable}
    case = f"{count} groups, {m}x{n}x{k}, {kind if kind == 'bf16' else f'fp8 with {kind} scales'}"
    return worse_way(case, "TFLOP/s", 2e-12 * m * n * k, contestants, sets, reference)


def weight_gradient(groups: Groups, n: int, k: int) -> Row:
    count, m = len(groups.listed), groups.rows
    sets, weight = data_sets(lambda: (normal(m, k), normal(m, n)), 2 * m * (n + k)), normal(count, n, k)
    contestants = {
        "ours": lambda data: kernels.grouped_linear_backward(data[0], weight, groups.sizes, data[1], needs_x=False),
        "torch": lambda data: torch._grouped_mm(data[1].T, data[0], groups.ends),
    }
    parts = zip(*(it.float().split(groups.listed) for it in sets[0]), strict=True)
    # It is compared as one row, since an empty group's have no norm.
    reference = torch.stack([d_y.T @ x for x, d_y in parts]).flatten()
    case = f"{count} groups, weight gradient {n}x{k}x{m}"
    return worse_way(case, "TFLOP/s", 2e-12 * m * n * k, contestants, sets, reference)


def products(draw: Random) -> Iterator[Row]:
    for count, width, hidden in MODELS:
        layers = [(2 * hidden, width), (width, hidden)]
        for kind in ("bf16", draw.choice(["block", "block", "row"])):
            for least, most in [(1, 64), (64, 32768 // count)]:
                yield forward(kind, Groups(draw, count, between(draw, least, most)), *draw.choice(layers))
        # PyTorch takes groups along K only in multiples of 16 bytes.
        yield weight_gradient(Groups(draw, count, between(draw, 128, 65536 // count), 8), *draw.choice(layers))


def measure() -> Results:
    yield from summed_up("grouped", products, (1.0, 1.15), None)
