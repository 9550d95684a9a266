"""Other operations and shapes, which have no targets."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from mosaic import kernels

from . import Results, Row, Target, attention, decode, gemm, rows
from .device import against_copy, normal


def layer_norm(shape: tuple[int, int]) -> tuple[Row, list[Target]]:
    weight, bias = normal(2, shape[1])
    return rows.race_rows(
        "extra",
        "layernorm",
        shape,
        lambda x: kernels.layer_norm(x, weight, bias),
        lambda x: functional.layer_norm(x, shape[1:], weight.to(x.dtype), bias.to(x.dtype)),
    )


def cross_entropy(count: int, classes: int) -> tuple[Row, list[Target]]:
    labels = torch.randint(classes, (count,), device="cuda")
    contestants: dict[str, Callable[[Any], Any]] = {
        "ours": lambda logits: kernels.cross_entropy(logits, labels),
        "torch": lambda logits: functional.cross_entropy(logits, labels, reduction="none"),
    }
    return against_copy(
        "extra",
        f"cross-entropy {count}x{classes}",
        contestants,
        lambda: normal(count, classes),
        lambda logits: contestants["torch"](logits.double()),
        count * (2 * classes + 12),
    )


def measure() -> Results:
    yield gemm.scaled_fp8(4096, 4096, 4096), []
    yield gemm.with_bias_and_gelu(4096, 14336, 4096), []
    for sizes in [(4096, 4096, 4096), (16, 8192, 8192), (600, 5120, 5120)]:
        yield gemm.plain("extra", *sizes, is_b_transposed=True), []
    for sizes in [(1536, 1536, 1536), (256, 256, 16384), (4096, 4096, 128), (2047, 2049, 2051)]:
        yield gemm.plain("extra", *sizes), []
    yield attention.case("extra", (4, 8, 4096, 256), True), []
    yield attention.case("extra", (16, 16, 1000, 128), True), []
    for shape in [(131072, 256), (2048, 50257), (512, 262144)]:
        yield rows.softmax("extra", shape)
    yield rows.rms_norm("extra", (16384, 5120))
    yield layer_norm((16384, 8192))
    yield cross_entropy(2048, 128256)
    yield decode.gemv("extra", 4096, 14336)
    yield decode.gemv_int4("extra", 4096, 14336)
    yield decode.attention("extra", 1, 32, 8, 65536, 128)
