import torch
from torch.nn import functional

from . import Sample, normal
from .fp8 import E4M3, operands, restored

BF16 = torch.bfloat16
# Three mantissa bits in each operand, of two or three products in a row.
IN_FP8 = 0.15


def grouped_linear(x, weight, sizes, fp8=False):
    *groups, rest = x.split([*sizes.tolist(), len(x) - sizes.sum()])
    products = [rows @ own.T for rows, own in zip(groups, weight, strict=True)]
    return torch.cat([*products, x.new_zeros(len(rest), weight.shape[1])])


def grouped_linear_fp8(x, x_scales, weight, weight_scales, sizes):
    return grouped_linear(restored(x, x_scales), restored(weight, weight_scales), sizes)


def moe_route(logits, top_k, scores="softmax", normalize=True):
    experts = logits.topk(top_k).indices
    gates = (logits.softmax(-1) if scores == "softmax" else logits.sigmoid()).gather(-1, experts)
    return gates / gates.sum(-1, keepdim=True) if normalize else gates, experts


def moe(x, gates, experts, gate_weight, up_weight, down_weight, activation="silu", fp8=False):
    gate, up = (torch.einsum("...k,...thk->...th", x, it[experts]) for it in (gate_weight, up_weight))
    units = getattr(functional, activation)(gate) * up * (gates * (experts >= 0))[..., None]
    return torch.einsum("...th,...tnh->...n", units, down_weight[experts])


def moe_fp8(x, gates, experts, **scaled):
    return moe(x, gates, experts, *(restored(scaled[f"{it}_weight"], scaled[f"{it}_scales"]) for it in NAMES))


NAMES = "gate", "up", "down"


def layer(experts, k, hidden, n, dtype=BF16):
    shapes = (3, hidden, k), (3, hidden, k), (3, n, hidden)
    weights = {
        f"{name}_weight": (normal(*it) / it[-1] ** 0.5).to(dtype) for name, it in zip(NAMES, shapes, strict=True)
    }
    tokens = {"x": normal(*experts.shape[:-1], k, dtype=BF16), "gates": normal(*experts.shape), "experts": experts}
    return tokens | weights


def grouped(m, n, k, sizes):
    return {"x": normal(m, k, dtype=BF16), "weight": normal(len(sizes), n, k, dtype=BF16), "sizes": sizes}


_EXPERTS = torch.tensor([[2, 0], [0, -1], [2, 2], [0, 2]], dtype=torch.int32)
_SIZES = torch.tensor([2, 0, 3], dtype=torch.int32)

SAMPLES = {
    "grouped_linear": [
        Sample(grouped(6, 16, 16, _SIZES), grouped_linear),
        Sample(grouped(9, 130, 141, torch.tensor([4, 5])) | {"fp8": True}, grouped_linear, IN_FP8),
    ],
    "grouped_linear_fp8": [
        Sample(operands((6, 144), (6, 2), (3, 8, 144), (3, 1, 2)) | {"sizes": _SIZES}, grouped_linear_fp8, 5e-3)
    ],
    "moe_route": [
        Sample({"logits": normal(4, 6), "top_k": 2}, moe_route),
        Sample({"logits": normal(2, 3, 70), "top_k": 40, "normalize": False}, moe_route),
        Sample({"logits": normal(3, 9), "top_k": 3, "scores": "sigmoid"}, moe_route),
        Sample({"logits": normal(3, 9), "top_k": 3, "scores": "sigmoid", "normalize": False}, moe_route),
    ],
    "moe": [
        Sample(layer(_EXPERTS, 16, 16, 8), moe),
        Sample(layer(_EXPERTS.long().repeat(2, 1, 3), 21, 261, 13) | {"activation": "gelu"}, moe),
        Sample(layer(_EXPERTS, 136, 130, 8) | {"fp8": True}, moe, IN_FP8),
    ],
    "moe_fp8": [
        Sample(layer(_EXPERTS, 16, 16, 8, E4M3) | {f"{it}_scales": normal(3, 1, 1) for it in NAMES}, moe_fp8, IN_FP8)
    ],
}
