import torch

from . import Sample, normal

BF16 = torch.bfloat16


def gemm(a, b, bias=0, activation=None, residual=0):
    return (getattr(torch.nn.functional, activation) if activation else torch.clone)(a @ b + bias) + residual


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
    ]
}
