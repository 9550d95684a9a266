"""The steps of generating one token in bf16, in GB/s of the weights or the cache and the few other bytes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from mosaic import kernels

from . import Results, Row, Target, triton_decode
from .device import against_copy, normal

FLOOR_AND_AIM = {"decode": (0.75, 0.90)}
GROUP_SIZE = 128
PAGE = 16


def gemv(group: str, rows: int, length: int) -> tuple[Row, list[Target]]:
    x = normal(length)
    contestants: dict[str, Callable[[Any], Any]] = {
        "ours": lambda weights: kernels.gemv(weights, x),
        "torch/mv": lambda weights: torch.mv(weights, x),
        "torch/linear": lambda weights: functional.linear(x[None], weights),
        "triton/2": lambda weights: triton_decode.gemv(2, 2048, weights, x),
        "triton/8": lambda weights: triton_decode.gemv(8, 512, weights, x),
    }
    return against_copy(
        group,
        f"gemv bf16 {rows}x{length}",
        contestants,
        lambda: normal(rows, length),
        lambda weights: weights.double() @ x.double(),
        2 * (rows * length + length + rows),
        FLOOR_AND_AIM.get(group),
    )


def quantized(rows: int, length: int) -> dict[str, Any]:
    """Normal weights in 4 bits, in each contestant's own format."""
    packed, scales = kernels.quantize_int4(normal(rows, length), GROUP_SIZE)
    k = torch.arange(length, device="cuda", dtype=torch.int32)
    levels = (packed[:, k // 32 * 4 + k // 2 % 4] >> 16 * (k % 2) + 4 * (k // 8 % 4) & 15).to(torch.uint8)
    return {
        "levels": levels,
        "ours": (packed, scales),
        "triton": ((levels[:, ::2] | levels[:, 1::2] << 4).view(torch.int32), scales),
        "torch": (
            torch.ops.aten._convert_weight_to_int4pack(levels[:, ::2] << 4 | levels[:, 1::2], 8),
            GROUP_SIZE,
            torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous(),
        ),
    }


def gemv_int4(group: str, rows: int, length: int) -> tuple[Row, list[Target]]:
    x = normal(length)

    def in_triton(tile_rows: int, step: int) -> Callable[[Any], Any]:
        return lambda weights: triton_decode.gemv_int4(tile_rows, step, weights["triton"][0], weights["triton"][1], x)

    def reference(weights: dict[str, Any]) -> Any:
        return (weights["levels"].double() - 8) * weights["ours"][1].repeat_interleave(GROUP_SIZE, 1) @ x.double()

    contestants: dict[str, Callable[[Any], Any]] = {
        "ours": lambda weights: kernels.gemv_int4(weights["ours"][0], weights["ours"][1], x),
        "torch": lambda weights: torch.ops.aten._weight_int4pack_mm(x[None], *weights["torch"]),
        "triton/16": in_triton(16, 128),
        "triton/32": in_triton(32, 64),
    }
    case, moved = f"gemv int4 {rows}x{length}", rows * length // 2 + 2 * (rows * length // GROUP_SIZE + length + rows)
    return against_copy(
        group, case, contestants, lambda: quantized(rows, length), reference, moved, FLOOR_AND_AIM.get(group)
    )


def attention(group: str, batch: int, queries: int, heads: int, length: int, head_dim: int) -> tuple[Row, list[Target]]:
    q, attend = normal(batch, queries, head_dim), functional.scaled_dot_product_attention
    # The queries that share a head can also pass for positions of one sequence.
    grouped, parts = q.view(batch, heads, -1, head_dim), max(512 // (batch * heads), 1)
    contestants: dict[str, Callable[[Any], Any]] = {
        "ours": lambda cache: kernels.decode_attention(q, cache[0], cache[1]),
        "torch/heads": lambda cache: attend(q[:, :, None], *cache, enable_gqa=True),
        "torch/positions": lambda cache: attend(grouped, *cache),
        "triton/64": lambda cache: triton_decode.attention(2 * parts, 64, q, cache[0], cache[1]),
        "triton/128": lambda cache: triton_decode.attention(max(parts // 4, 1), 128, q, cache[0], cache[1]),
    }
    return against_copy(
        group,
        f"attention {batch}x{queries}/{heads}x{length}x{head_dim}",
        contestants,
        lambda: normal(2, batch, heads, length, head_dim),
        lambda cache: attend(grouped.double(), *cache.double()).view(q.shape),
        4 * batch * head_dim * (heads * length + queries),
        FLOOR_AND_AIM.get(group),
    )


def paged_attention(batch: int, queries: int, heads: int, length: int, head_dim: int) -> tuple[Row, list[Target]]:
    q, table = (
        normal(batch, queries, head_dim),
        torch.randperm(batch * length // PAGE, device="cuda").view(batch, -1).int(),
    )

    def reference(cache: Any) -> Any:
        k, v = cache[:, table].transpose(2, 3).flatten(3, 4).double()
        return functional.scaled_dot_product_attention(q.view(batch, heads, -1, head_dim).double(), k, v).view(q.shape)

    return against_copy(
        "decode",
        f"attention {batch}x{queries}/{heads}x{length}x{head_dim}, in pages of {PAGE}",
        {"ours": lambda cache: kernels.decode_attention(q, cache[0], cache[1], page_table=table)},
        lambda: normal(2, table.numel(), PAGE, heads, head_dim).transpose(2, 3),
        reference,
        4 * batch * head_dim * (heads * length + queries),
        FLOOR_AND_AIM["decode"],
    )


def measure() -> Results:
    yield gemv("decode", 28672, 8192)
    yield gemv_int4("decode", 28672, 8192)
    yield attention("decode", 16, 32, 8, 8192, 128)
    yield paged_attention(16, 32, 8, 8192, 128)
