"""The gradients of the norms, SwiGLU, RoPE and cross-entropy in bf16, in GB/s of the matrices that they read and write."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from mosaic import kernels

from . import Results, Row, Target
from .device import against_copy, check, normal

FLOOR_AND_AIM = (0.85, 0.95)
EPSILON = 1e-5
Outcome = tuple[Row, list[Target]]


def gradients(function: Callable[..., Any], inputs: list[Any], cotangent: Any) -> Any:
    """By autograd, in float32."""
    wide = [tensor.float().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(function(*wide), wide, cotangent.float())


def race(
    case: str, contestants: Mapping[str, Any], make: Callable[[], Any], reference: Callable[[Any], Any], elements: int
) -> Outcome:
    """Each contestant gives its gradients in a tuple. All of ours are checked, and the first of a peer's."""
    data = make()
    for got, expected in zip(contestants["ours"](data), reference(data), strict=True):
        check(case, got, expected, 1e-2)
    firsts = {name: partial(lambda call, data: call(data)[0], call) for name, call in contestants.items()}
    return against_copy("rows-backward", case, firsts, make, lambda it: reference(it)[0], 2 * elements, FLOOR_AND_AIM)


def norm(name: str, rows: int, width: int) -> Outcome:
    """PyTorch's kernels get the statistics that its forward pass saves. Ours work them out."""
    weight, bias, aten = normal(width), normal(width), torch.ops.aten

    def make() -> Any:
        x = normal(rows, width)
        if name == "rms_norm":
            return x, normal(rows, width), aten._fused_rms_norm(x, [width], weight, EPSILON)[1]
        return x, normal(rows, width), *aten.native_layer_norm(x, [width], weight, bias, EPSILON)[1:]

    def pytorch(data: Any) -> Any:
        x, d_y, *saved = data
        if name == "rms_norm":
            return aten._fused_rms_norm_backward(d_y, x, [width], *saved, weight, [True] * 2)
        return aten.native_layer_norm_backward(d_y, x, [width], *saved, weight, bias, [True] * 3)

    def reference(data: Any) -> Any:
        vectors = [weight] if name == "rms_norm" else [weight, bias]
        forward = getattr(functional, name)
        return gradients(lambda x, *vectors: forward(x, [width], *vectors, EPSILON), [data[0], *vectors], data[1])

    ours = getattr(kernels, f"{name}_backward")
    contestants = {"ours": lambda data: ours(data[0], data[1], weight, epsilon=EPSILON), "torch": pytorch}
    return race(f"{name} {rows}x{width}", contestants, make, reference, 3 * rows * width)


def swiglu(rows: int, width: int) -> Outcome:
    return race(
        f"swiglu {rows}x{width}",
        {"ours": lambda data: kernels.swiglu_backward(*data)},
        lambda: [normal(rows, width) for _ in range(3)],
        lambda data: gradients(lambda gate, up: functional.silu(gate) * up, data[:2], data[2]),
        5 * rows * width,
    )


def rope(batch: int, heads: int, tokens: int, head_dim: int) -> Outcome:
    """The tokens come before the heads in memory, as a projection leaves them."""
    angles = normal(tokens, head_dim // 2, dtype=torch.float32)
    cos, sin = angles.cos(), angles.sin()

    def rotated(x: Any) -> Any:
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    return race(
        f"rope {batch}x{heads}x{tokens}x{head_dim}",
        {"ours": lambda d_y: [kernels.rope_backward(d_y, cos, sin)]},
        lambda: normal(batch, tokens, heads, head_dim).transpose(1, 2),
        lambda d_y: gradients(rotated, [d_y], d_y),
        2 * batch * heads * tokens * head_dim,
    )


def cross_entropy(rows: int, classes: int) -> Outcome:
    labels, one = torch.randint(classes, (rows,), device="cuda"), torch.ones((), device="cuda")
    return race(
        f"cross-entropy {rows}x{classes}",
        {"ours": lambda logits: [kernels.cross_entropy_backward(logits, labels, one, reduction="mean")]},
        lambda: normal(rows, classes),
        lambda logits: gradients(lambda wide: functional.cross_entropy(wide, labels), [logits], one),
        2 * rows * classes,
    )


def measure() -> Results:
    for name in ("rms_norm", "layer_norm"):
        for shape in [(32768, 1024), (16384, 4096), (16384, 8192)]:
            yield norm(name, *shape)
    yield swiglu(16384, 8192)
    yield swiglu(4096, 11008)
    yield rope(8, 32, 2048, 64)
    yield rope(4, 32, 4096, 128)
    yield cross_entropy(8192, 32000)
    yield cross_entropy(4096, 50257)
    yield cross_entropy(2048, 128256)
