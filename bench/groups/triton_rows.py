# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Softmax and RMSNorm in Triton. A row that fits one program's registers is read once, and a longer one twice."""

from typing import Any

import torch
import triton
import triton.language as tl


def configs(length: int) -> list[tuple[int, int]]:
    """The columns of a step and the warps that are worth trying for rows of this length."""
    if length > 32768:
        return [(8192, 16), (16384, 32)]
    width = triton.next_power_of_2(length)
    return [(width, warps) for warps in sorted({min(max(width // each, 1), 32) for each in (256, 512, 1024, 2048)})]


@triton.jit
def _softmax(x, y, LENGTH: tl.constexpr, STEP: tl.constexpr):
    start, i = tl.program_id(0).to(tl.int64) * LENGTH, tl.arange(0, STEP)
    values = tl.load(x + start + i, mask=i < LENGTH, other=-float("inf")).to(tl.float32)
    greatest = tl.max(values)
    weights = tl.exp(values - greatest)
    total = tl.sum(weights)
    if STEP >= LENGTH:
        tl.store(y + start + i, weights * (1 / total), mask=i < LENGTH)
    else:
        for at in range(STEP, LENGTH, STEP):
            values = tl.load(x + start + at + i, mask=at + i < LENGTH, other=-float("inf")).to(tl.float32)
            raised = tl.maximum(greatest, tl.max(values))
            total = total * tl.exp(greatest - raised) + tl.sum(tl.exp(values - raised))
            greatest = raised
        for at in range(0, LENGTH, STEP):
            values = tl.load(x + start + at + i, mask=at + i < LENGTH).to(tl.float32)
            tl.store(y + start + at + i, tl.exp(values - greatest) * (1 / total), mask=at + i < LENGTH)


@triton.jit
def _rms_norm(x, weight, y, epsilon, LENGTH: tl.constexpr, STEP: tl.constexpr):
    start, i = tl.program_id(0).to(tl.int64) * LENGTH, tl.arange(0, STEP)
    values = tl.load(x + start + i, mask=i < LENGTH, other=0.0).to(tl.float32)
    squares = values * values
    for at in range(STEP, LENGTH, STEP):
        more = tl.load(x + start + at + i, mask=at + i < LENGTH, other=0.0).to(tl.float32)
        squares += more * more
    scale = tl.rsqrt(tl.sum(squares) / LENGTH + epsilon)
    tl.store(y + start + i, values * scale * tl.load(weight + i, mask=i < LENGTH), mask=i < LENGTH)
    for at in range(STEP, LENGTH, STEP):
        inside = at + i < LENGTH
        more = tl.load(x + start + at + i, mask=inside).to(tl.float32)
        tl.store(y + start + at + i, more * scale * tl.load(weight + at + i, mask=inside), mask=inside)


def softmax(config: tuple[int, int], x: Any) -> Any:
    y = torch.empty_like(x)
    _softmax[(len(x),)](x, y, x.shape[1], config[0], num_warps=config[1])
    return y


def rms_norm(config: tuple[int, int], x: Any, weight: Any, epsilon: float) -> Any:
    y = torch.empty_like(x)
    _rms_norm[(len(x),)](x, weight, y, epsilon, x.shape[1], config[0], num_warps=config[1])
    return y
