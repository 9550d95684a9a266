"""Linear layers with 4-bit weights in groups of 128, in calls a second, against Humming. Both load the same GPTQ tensors."""

import json
from collections.abc import Iterator
from functools import cached_property, partial
from random import Random
from typing import Any

import torch

from mosaic import kernels

from . import Results
from .device import normal
from .drawn import Case, between, compile_peer, summed_up
from .untuned import MODELS

GROUP = 128
FORMAT: dict[str, Any] = {"group_size": GROUP, "checkpoint_format": "gptq_v2"}


def words(*shape: int) -> Any:
    return torch.randint(-(2**31), 2**31, shape, device="cuda").int()


def nibbles(packed: Any) -> Any:
    return (packed[..., None] >> 4 * torch.arange(8, device=packed.device) & 15).flatten(-2)


class Layer:
    """An input, and the tensors of a checkpoint, which each contestant converts at its first call."""

    def __init__(self, m: int, n: int, k: int, has_zeros: bool) -> None:
        self.x, self.has_zeros = normal(m, k), has_zeros
        eights = torch.full((k // GROUP, n // 8), 0x88888888 - 2**32, dtype=torch.int32, device="cuda")
        self.stored = {
            "qweight": words(k // 8, n),
            "qzeros": words(*eights.shape) if has_zeros else eights,
            "scales": (normal(k // GROUP, n).abs() + 0.5) / 100,
        }

    def reference(self) -> Any:
        qweight, qzeros, scales = self.stored.values()
        levels = nibbles(qweight.T).T.unflatten(0, (-1, GROUP)) - nibbles(qzeros)[:, None]
        return self.x.float() @ (levels * scales.float()[:, None]).flatten(0, 1)

    @cached_property
    def ours(self) -> Any:
        return kernels.int4_from_gptq(**self.stored, **FORMAT)[: 3 if self.has_zeros else 2]

    @cached_property
    def humming(self) -> Any:
        from humming.layer import HummingLayer

        n, k = self.stored["scales"].shape[1], self.x.shape[1]
        config = FORMAT | {"quant_method": "gptq", "bits": 4, "sym": not self.has_zeros}
        with torch.device("cuda"):
            theirs = HummingLayer(n, k, config, torch_dtype=torch.bfloat16)
        theirs.load_from_tensors(self.stored | {"g_idx": (torch.arange(k, device="cuda") // GROUP).int()})
        theirs.transform()
        return theirs


def through_humming(use_pdl: bool, data: Layer) -> Any:
    """With its own choice for this many rows. Left to itself, it would compile its choices for every number of rows."""
    from humming.tune import get_heuristics_config

    choice = get_heuristics_config(data.humming.humming_config, len(data.x))
    return data.humming(data.x, tuning_config=json.dumps(choice | {"use_pdl": use_pdl}))


def layer(m: int, n: int, k: int, *, has_zeros: bool = False) -> Case:
    contestants: dict[str, Any] = {
        "ours": lambda data: kernels.linear_int4(data.x, *data.ours),
        "humming/plain": partial(through_humming, False),
        "humming/programmatic": partial(through_humming, True),
    }
    name, make = f"{m}x{n}x{k}{', zero points' if has_zeros else ''}", partial(Layer, m, n, k, has_zeros)
    return Case(name, "calls/s", 1, make, n * k // 2 + 2 * m * (n + k), contestants, Layer.reference)


def largest_layer(_: Random) -> Iterator[Case]:
    return (layer(m, 28672, 8192) for m in (1, 16, 64, 256))


def layers(draw: Random) -> Iterator[Case]:
    for model in MODELS[1:]:
        for least, most in [(1, 32), (32, 2048)]:
            yield layer(between(draw, least, most), *draw.choice(model.layers()), has_zeros=draw.random() < 0.5)


def measure() -> Results:
    compile_peer("humming", largest_layer, layers)
    for family in (largest_layer, layers):
        yield from summed_up("int4", family, (1.0, 1.1), (0.9, 0.9))
