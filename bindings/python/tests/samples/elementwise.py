import torch
from torch.nn import functional

from . import Sample, normal


def swiglu(gate, up):
    return functional.silu(gate) * up


def geglu(gate, up, approximate="none"):
    return functional.gelu(gate, approximate=approximate) * up


def halves(*shape, dtype=torch.float32):
    return dict(zip(["gate", "up"], (3 * normal(*shape, dtype=dtype)).chunk(2, -1), strict=True))


EXTREMES = {"gate": torch.tensor([-1e30, -200, -20, 0, 20, 200, 1e30]), "up": torch.tensor([1e-30, *[1] * 5, 1e-30])}

SAMPLES = {
    "swiglu": [
        Sample(halves(2, 3, 80), swiglu),
        Sample(halves(3, 4100, dtype=torch.bfloat16), swiglu),
        Sample(EXTREMES, swiglu, constants=["up"]),
    ],
    "geglu": [
        Sample(halves(2, 3, 80), geglu),
        Sample(halves(5, 66) | {"approximate": "tanh"}, geglu),
        Sample(EXTREMES | {"approximate": "tanh"}, geglu, constants=["up"]),
    ],
}
