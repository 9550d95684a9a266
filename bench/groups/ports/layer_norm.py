"""Layer normalisation in bf16, forward and backward."""

from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from triton import cdiv, next_power_of_2

import mosaic

from .. import Results
from ..device import check, data_sets, normal, race, rates
from .own import SMS, variants
from .twins import layer_norm as twins

SHAPES = [(32768, 1024), (16384, 4096), (10001, 5120)]
# For each width: the forward pass's warps, and the backward pass's warps, blocks on each SM and stages.
FORWARD = {1024: [1, 2, 4], 4096: [2, 4, 8, 16], 5120: [4, 8, 16, 32]}
BACKWARD = {
    1024: [(4, 8, 1), (4, 6, 3), (2, 8, 3), (4, 4, 4)],
    4096: [(16, 2, 1), (8, 2, 1), (8, 2, 3), (16, 1, 4)],
    5120: [(16, 1, 1), (16, 1, 3), (32, 1, 3), (8, 1, 3)],
}
EPSILON = 1e-5


@cache
def blocks(resident: int) -> int:
    return resident * SMS


def our_forward(tile: dict[str, int], kernel: mosaic.Kernel, it: Any) -> Any:
    kernel.launch(mosaic.Grid(len(it.x), tile["threads"]), it.x, it.weight, it.bias, it.y, it.moments, EPSILON)
    return it.y


def twin_forward(warps: int, it: Any) -> Any:
    rows, width = it.x.shape
    arguments = it.x, it.weight, it.bias, it.y, it.moments, EPSILON, width, next_power_of_2(width)
    twins.forward[(rows,)](*arguments, num_warps=warps)
    return it.y


def our_backward(sum_columns: mosaic.Kernel, tile: dict[str, int], kernel: mosaic.Kernel, it: Any) -> Any:
    count = blocks(tile["resident"])
    parts = it.parts[: 2 * count]
    kernel.launch(mosaic.Grid(count, tile["threads"]), it.x, it.dy, it.weight, it.moments, it.dx, parts)
    sum_columns.launch(mosaic.Grid(cdiv(len(it.sums), 32), 256), parts.view(count, -1), it.sums)
    return it.dx


def twin_backward(warps: int, resident: int, stages: int, it: Any) -> Any:
    (rows, width), count = it.x.shape, blocks(resident)
    arguments = it.x, it.dy, it.weight, it.moments, it.dx, it.parts, rows, width, next_power_of_2(width), stages
    twins.backward[(count,)](*arguments, num_warps=warps)
    twins.sum_columns[(cdiv(2 * width, 32),)](it.parts, it.sums, count, 2 * width, num_warps=8)
    return it.dx


def moments_of(x: Any) -> Any:
    variance, mean = torch.var_mean(x.float(), 1, correction=0)
    return torch.stack([mean, torch.rsqrt(variance + EPSILON)], 1).flatten()


def make(rows: int, width: int) -> Any:
    it = SimpleNamespace(**{name: normal(rows, width) for name in ("x", "y", "dy", "dx")})
    it.weight, it.bias, it.moments = normal(width), normal(width), moments_of(it.x)
    it.parts, it.sums = normal(2 * blocks(8), width, dtype=torch.float32), normal(2 * width, dtype=torch.float32)
    return it


def reference(it: Any) -> tuple[Any, Any, Any]:
    """The result, the gradient of `x`, and those of the weight and the bias."""
    x, weight, bias = (tensor.float().requires_grad_() for tensor in (it.x, it.weight, it.bias))
    y = torch.nn.functional.layer_norm(x, weight.shape, weight, bias, EPSILON)
    dx, dw, db = torch.autograd.grad(y, (x, weight, bias), it.dy.float())
    return y.detach(), dx, torch.cat([dw, db])


def measure() -> Results:
    [(_, sum_columns)] = variants("layer_norm", "sum_columns")
    for rows, width in SHAPES:
        sets = data_sets(partial(make, rows, width), 4 * rows * width)
        first, (y, dx, sums) = sets[0], reference(sets[0])
        forward = {f"ours/{it[0]}": partial(our_forward, *it) for it in variants("layer_norm", "forward", n=width)}
        forward |= {f"triton/{it}": partial(twin_forward, it) for it in FORWARD[width]}
        own = variants("layer_norm", "backward", n=width)
        backward = {f"ours/{it[0]}": partial(our_backward, sum_columns, *it) for it in own}
        backward |= {f"triton/{it}": partial(twin_backward, *it) for it in BACKWARD[width]}
        for side, contestants, result, passes, second, wanted in [
            ("forward", forward, y, 2, first.moments, moments_of(first.x)),
            ("backward", backward, dx, 3, first.sums, sums),
        ]:
            for name, call in contestants.items():
                second.zero_()
                call(first)
                check(f"the second result of {name}", second, wanted, 1e-4)
            seconds = race(contestants, sets, result, 4e-3)
            yield rates("ports", f"layer norm {side} {rows}x{width}", "GB/s", 2e-9 * passes * rows * width, seconds), []
