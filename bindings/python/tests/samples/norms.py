import torch
from torch.nn import functional

from . import Sample, normal

BF16 = torch.bfloat16


def rms_norm(x, weight=None, epsilon=1e-5):
    return functional.rms_norm(x, x.shape[-1:], weight, epsilon)


def layer_norm(x, weight=None, bias=None, epsilon=1e-5):
    return functional.layer_norm(x, x.shape[-1:], weight, bias, epsilon)


def adding(norm):
    return lambda x, residual, **others: (norm(x + residual, **others), x + residual)


SAMPLES = {
    "rms_norm": [
        Sample({"x": normal(2, 3, 40), "weight": normal(40)}, rms_norm),
        Sample({"x": normal(5, 12, 64, dtype=BF16)[:, :8], "epsilon": 0.5}, rms_norm),
        Sample({"x": normal(40, 3).T, "weight": normal(40), "epsilon": 0.0}, rms_norm),
    ],
    "layer_norm": [
        Sample({"x": normal(2, 3, 40), "weight": normal(40), "bias": normal(40)}, layer_norm),
        Sample({"x": normal(3, 40) + 1e4, "bias": normal(40)}, layer_norm),
    ],
    "add_rms_norm": [
        Sample({"x": normal(2, 3, 40), "residual": normal(2, 3, 40), "weight": normal(40)}, adding(rms_norm)),
    ],
    "add_layer_norm": [
        Sample(
            {"x": normal(2, 3, 40), "residual": normal(2, 3, 40), "weight": normal(40), "bias": normal(40)},
            adding(layer_norm),
        ),
    ],
}
