"""Attention's backward pass in bf16, in TFLOP/s, against cuDNN. It counts as five products, and a causal mask as half of those.

Every kernel of the pass is timed. Ours gives the same gradients in every run, and cuDNN's does not.
"""

from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from mosaic import kernels

from . import AtLeast, Results
from .device import check, data_sets, normal, race, rates

# The batch, the heads of queries and of keys, the length and head_dim, and whether the mask is causal.
CASES = [
    ((4, 16, 16, 4096, 128), False),
    ((4, 16, 16, 4096, 128), True),
    ((2, 32, 8, 8192, 128), True),
    ((4, 32, 32, 4096, 64), False),
    ((16, 12, 12, 1024, 64), True),
]
TOLERANCE = 2e-2


def make(shape: tuple[int, ...], is_causal: bool) -> dict[str, Any]:
    """The inputs, and what each side's forward pass has saved."""
    batch, heads, key_heads, length, head_dim = shape
    (q, d_out), (k, v) = (normal(2, batch, count, length, head_dim) for count in (heads, key_heads))
    normalizers = normal(batch, heads, 2, length, dtype=torch.float32)
    out = kernels.attention(q, k, v, causal=is_causal, normalizers=normalizers)
    saved = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, is_causal)
    return {"inputs": (q, k, v), "d_out": d_out, "ours": (out, normalizers), "cudnn": saved}


def ours(is_causal: bool, data: Any) -> Any:
    return kernels.attention_backward(*data["inputs"], *data["ours"], data["d_out"], causal=is_causal)


def cudnn(is_causal: bool, data: Any) -> Any:
    out, lse, *lengths, seed, offset, _ = data["cudnn"]
    backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward
    return backward(data["d_out"], *data["inputs"], out, lse, seed, offset, None, *lengths, 0.0, is_causal)


def reference(is_causal: bool, data: Any) -> list[Any]:
    """In float32, one head of keys at a time."""
    groups = data["inputs"][1].shape[:2].numel()
    parts = []
    for *inputs, d_out in zip(
        *(x.reshape(groups, -1, *x.shape[2:]) for x in (*data["inputs"], data["d_out"])), strict=True
    ):
        wide = [x.float().requires_grad_() for x in inputs]
        with sdpa_kernel(SDPBackend.MATH):
            out = scaled_dot_product_attention(*wide, is_causal=is_causal)
        parts.append(torch.autograd.grad(out, wide, d_out.float()))
    return [torch.stack(gradients) for gradients in zip(*parts, strict=True)]


def of_values(gradients: Any, data: Any) -> Any:
    return gradients(data)[2]


def measure() -> Results:
    ratios = []
    for shape, is_causal in CASES:
        batch, heads, key_heads, length, head_dim = shape
        sets = data_sets(partial(make, shape, is_causal), 8 * batch * (heads + key_heads) * length * head_dim)
        expected, sides = (
            reference(is_causal, sets[0]),
            {"ours": partial(ours, is_causal), "cudnn": partial(cudnn, is_causal)},
        )
        for name, side in sides.items():
            for got, wanted in zip(side(sets[0]), expected, strict=False):
                check(name, got, wanted.flatten(-2), TOLERANCE)
        pairs = zip(ours(is_causal, sets[0])[:3], ours(is_causal, sets[0]), strict=False)
        assert all(torch.equal(*pair) for pair in pairs), "two runs gave different gradients"
        seconds = race({name: partial(of_values, side) for name, side in sides.items()}, sets, expected[2], TOLERANCE)
        case = f"{batch}x{heads}/{key_heads}x{length}x{head_dim} {'causal' if is_causal else 'full'}"
        row = rates(
            "backward", case, "TFLOP/s", (5e-12 if is_causal else 1e-11) * batch * heads * length**2 * head_dim, seconds
        )
        ratios.append(row.ours / row.peers["cudnn"])
        mean = [AtLeast("geometric mean of ours / cudnn", geometric_mean(ratios), 1.0, 1.15)] * (
            len(ratios) == len(CASES)
        )
        yield row, [AtLeast("ours / cudnn", ratios[-1], 0.9, 1.15), *mean]
