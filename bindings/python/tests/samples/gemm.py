from functools import partial

import torch
from torch.nn import functional

from . import Sample, normal

BF16 = torch.bfloat16
ACTIVATIONS = {
    None: torch.clone,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def half(*shape):
    return normal(*shape, dtype=BF16) / 2


def gemm(a, b, bias=0, activation=None, residual=0, **_options):
    return ACTIVATIONS[activation](a @ b + bias) + residual


def linear(x, weight, **options):
    return gemm(x, weight.T, **options)


def gated_mlp(x, gate_weight, up_weight, down_weight, activation="silu", residual=0):
    return (linear(x, gate_weight, activation=activation) * linear(x, up_weight)) @ down_weight.T + residual


def mlp_weights(k, hidden, n):
    return {"gate_weight": half(hidden, k), "up_weight": half(hidden, k), "down_weight": half(n, hidden)}


SAMPLES = {
    "gemm": [
        Sample({"a": normal(2, 8, 16, dtype=BF16), "b": normal(16, 24, dtype=BF16)}, gemm),
        Sample(
            {
                "a": normal(9, 16, dtype=BF16),
                "b": normal(24, 16, dtype=BF16).T,
                "bias": normal(24, dtype=BF16),
                "activation": "silu",
                "residual": normal(9, 24, dtype=BF16),
            },
            gemm,
        ),
        # Each operand is repeated along an axis of the batch, so its gradient is a sum over that.
        Sample({"a": half(2, 1, 8, 16), "b": half(3, 16, 8), "activation": "relu", "out_dtype": torch.float32}, gemm),
        Sample({"a": half(8, 16), "b": half(2, 16, 8)}, gemm),
        Sample({"a": normal(9, 13), "b": normal(13, 7)}, gemm),
    ],
    "linear": [
        Sample({"x": half(2, 4, 16), "weight": half(24, 16), "bias": half(24), "activation": "gelu_tanh"}, linear),
        Sample({"x": half(3, 2, 13).transpose(0, 1), "weight": half(13, 7).T, "residual": half(2, 3, 7)}, linear),
        Sample({"x": normal(9, 16), "weight": normal(8, 16), "bias": normal(8), "activation": "silu"}, linear),
        Sample({"x": half(0, 16), "weight": half(24, 16), "bias": half(24)}, linear),
    ],
    "gated_mlp": [
        Sample({"x": half(2, 4, 16), **mlp_weights(16, 24, 16), "residual": half(2, 4, 16)}, gated_mlp),
        Sample({"x": half(5, 9), **mlp_weights(9, 21, 3), "activation": "gelu"}, gated_mlp, constants=["down_weight"]),
    ],
}
