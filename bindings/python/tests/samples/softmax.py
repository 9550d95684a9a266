import torch

from . import Sample, normal


def softmax(x):
    return x.softmax(-1)


SAMPLES = {
    "softmax": [
        Sample({"x": normal(2, 3, 40)}, softmax),
        Sample({"x": normal(3, 2, 300, dtype=torch.bfloat16).transpose(0, 1)}, softmax),
        Sample({"x": normal(2, 4100)}, softmax),
    ]
}
