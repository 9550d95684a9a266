"""Softmax and RMSNorm in bf16, in GB/s of one read and one write of the matrix."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from mosaic import kernels

from . import Result, Results, Row, Target, isolated, triton_rows
from .device import against_copy, normal

SHAPES = [(32768, 1024), (16384, 8192), (4096, 32768), (1024, 131072)]
FLOOR_AND_AIM = (0.90, 0.97)
EPSILON = 1e-5


def race_rows(
    group: str,
    name: str,
    shape: tuple[int, int],
    ours: Callable[[Any], Any],
    pytorch: Callable[[Any], Any],
    triton: Callable[..., Any] | None = None,
) -> tuple[Row, list[Target]]:
    """`pytorch` is also the reference, in float64."""
    contestants = {"ours": ours, "torch": pytorch}
    if triton:
        contestants |= {f"triton/{config}": partial(triton, config) for config in triton_rows.configs(shape[1])}
    return against_copy(
        group,
        f"{name} {shape[0]}x{shape[1]}",
        contestants,
        lambda: normal(*shape),
        lambda x: pytorch(x.double()),
        4 * shape[0] * shape[1],
        FLOOR_AND_AIM if group == "rows" else None,
    )


def softmax(group: str, shape: tuple[int, int]) -> tuple[Row, list[Target]]:
    return race_rows(group, "softmax", shape, kernels.softmax, partial(torch.softmax, dim=-1), triton_rows.softmax)


def rms_norm(group: str, shape: tuple[int, int]) -> tuple[Row, list[Target]]:
    weight = normal(shape[1])
    return race_rows(
        group,
        "rmsnorm",
        shape,
        lambda x: kernels.rms_norm(x, weight, epsilon=EPSILON),
        lambda x: functional.rms_norm(x, shape[1:], weight.to(x.dtype), EPSILON),
        lambda config, x: triton_rows.rms_norm(config, x, weight, EPSILON),
    )


def tuned(operation: Callable[[str, tuple[int, int]], Result], shape: tuple[int, int]) -> list[Result]:
    return [operation("rows", shape)]


def measure() -> Results:
    operations = softmax, rms_norm
    return isolated.in_turn(
        {f"{it.__name__} {shape}": partial(tuned, it, shape) for it in operations for shape in SHAPES}
    )
