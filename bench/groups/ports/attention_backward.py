"""The backward pass of causal attention in bf16. Each of its two kernels is timed alone, and the times are added."""

from functools import partial
from typing import Any

import torch
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

import mosaic

from .. import Results
from ..device import check, data_sets, normal, race, rates
from .attention import scale
from .own import variants
from .twins import attention_backward as twins

# Heads of the whole batch, the length and head_dim.
SHAPES = [(64, 4096, 128), (32, 8192, 128), (96, 3000, 64)]
# For each kernel: its arguments, and M, N, warps and stages of its twins.
KERNELS = {
    "of_queries": (
        "q k v out d_out lse delta d_q",
        [(128, 128, 8, 2), (128, 64, 8, 3), (128, 32, 4, 5), (64, 64, 4, 3)],
    ),
    "of_keys": ("q k v d_out lse delta d_k d_v", [(128, 64, 8, 2), (128, 64, 8, 3), (128, 32, 8, 4), (64, 64, 4, 2)]),
}
# The tensors that each kernel's loop goes through.
STREAMED = {"of_queries": ["k", "v"], "of_keys": ["q", "d_out"]}


def ours(name: str, tile: dict[str, int], kernel: mosaic.Kernel, data: Any) -> Any:
    (heads, length, _), tensors = data["q"].shape, [data[it] for it in KERNELS[name][0].split()]
    kernel.launch(mosaic.Grid((cdiv(length, tile["m"]), heads), 2 * tile["m"]), *tensors, scale(data["q"]))
    return tensors[-1]


def twin(name: str, m: int, n: int, warps: int, stages: int, data: Any) -> Any:
    (heads, length, d), names = data["q"].shape, KERNELS[name][0].split()

    def argument(own: str) -> Any:
        box = [1, n if own in STREAMED[name] else m, d]
        return TensorDescriptor.from_tensor(data[own], box) if data[own].dim() == 3 else data[own]

    arguments = *map(argument, names), length, scale(data["q"]), m, n, d
    getattr(twins, name)[cdiv(length, m), heads](*arguments, num_warps=warps, num_stages=stages)
    return data[names[-1]]


def make(heads: int, length: int, d: int) -> Any:
    data = dict(zip(["q", "k", "v", "d_out", "d_q", "d_k", "d_v"], normal(7, heads, length, d), strict=True))
    out, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(*(data[it][None] for it in "qkv"), is_causal=True)
    delta = (out[0].float() * data["d_out"].float()).sum(2)
    return data | {"out": out[0].contiguous(), "lse": lse[0] / torch.log(torch.tensor(2.0)), "delta": delta}


def gradients(data: Any) -> Any:
    inputs = [data[it][None].float().requires_grad_() for it in "qkv"]
    out = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    # The first query's gradient is zero, so whole heads are compared.
    return [it[0].flatten(1) for it in torch.autograd.grad(out, inputs, data["d_out"][None].float())]


def measure() -> Results:
    for heads, length, d in SHAPES:
        sets, seconds = (
            data_sets(partial(make, heads, length, d), 16 * heads * length * d),
            {"ours": 0.0, "triton": 0.0},
        )
        d_q, d_k, d_v = gradients(sets[0])
        for name, reference in zip(KERNELS, [d_q, d_v], strict=True):
            own = variants("attention_backward", name, d=d)
            contestants = {f"triton/{it}": partial(twin, name, *it) for it in KERNELS[name][1]}
            contestants |= {f"ours/{it[0]}": partial(ours, name, *it) for it in own}
            for side, time in race(contestants, sets, reference, 1e-2).items():
                seconds[side] += time
        check("d_k", sets[0]["d_k"], d_k, 1e-2)
        case = f"attention backward {heads}x{length}x{d} causal"
        yield rates("ports", case, "TFLOP/s", 5e-12 * heads * length * length * d, seconds), []
