"""Linear layers with 4-bit weights in groups of 128, in calls a second, against Humming. Both load the same GPTQ tensors.

The method and the seed are those of `untuned.py`. It needs the wheel `humming-kernels`.
"""

from collections.abc import Iterator
from random import Random
from typing import Any

import torch
from humming.layer import HummingLayer

from mosaic import kernels

from . import Results, Row
from .device import data_sets, normal
from .untuned import MODELS, between, summed_up, worse_way

GROUP = 128


def words(*shape: int) -> Any:
    return torch.randint(-(2**31), 2**31, shape, device="cuda").int()


def nibbles(packed: Any) -> Any:
    return (packed[..., None] >> 4 * torch.arange(8, device=packed.device) & 15).flatten(-2)


def layer(m: int, n: int, k: int, *, has_zeros: bool = False) -> Row:
    config = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "checkpoint_format": "gptq_v2"}

    def make() -> dict[str, Any]:
        eights = torch.full((k // GROUP, n // 8), 0x88888888 - 2**32, dtype=torch.int32, device="cuda")
        stored = {"qweight": words(k // 8, n), "qzeros": words(*eights.shape) if has_zeros else eights}
        stored["scales"] = (normal(k // GROUP, n).abs() + 0.5) / 100
        theirs = HummingLayer(n, k, config | {"sym": not has_zeros}, torch_dtype=torch.bfloat16).cuda()
        theirs.load_from_tensors(stored | {"g_idx": (torch.arange(k, device="cuda") // GROUP).int()})
        theirs.transform()
        ours = kernels.int4_from_gptq(**stored, group_size=GROUP, checkpoint_format="gptq_v2")
        return stored | {"x": normal(m, k), "theirs": theirs, "ours": ours[: 3 if has_zeros else 2]}

    sets = data_sets(make, n * k // 2 + 2 * m * (n + k))
    x, qweight, qzeros, scales = (sets[0][name] for name in ("x", "qweight", "qzeros", "scales"))
    levels = nibbles(qweight.T).T.unflatten(0, (-1, GROUP)) - nibbles(qzeros)[:, None]
    reference = x.float() @ (levels * scales.float()[:, None]).flatten(0, 1)
    contestants = {
        "ours": lambda data: kernels.linear_int4(data["x"], *data["ours"]),
        "humming": lambda data: data["theirs"](data["x"]),
    }
    case = f"{m}x{n}x{k}{', zero points' if has_zeros else ''}"
    return worse_way(case, "calls/s", 1, contestants, sets, reference)


def largest_layer(_: Random) -> Iterator[Row]:
    return (layer(m, 28672, 8192) for m in (1, 16, 64, 256))


def layers(draw: Random) -> Iterator[Row]:
    for model in MODELS[1:]:
        for least, most in [(1, 32), (32, 2048)]:
            yield layer(between(draw, least, most), *draw.choice(model.layers()), has_zeros=draw.random() < 0.5)


def measure() -> Results:
    for family in (largest_layer, layers):
        yield from summed_up("int4", family, (1.0, 1.1), (0.9, 0.9))
