"""The products of `model`'s step, one at a time, in GB/s of their weights. They have no target: they are for `--sweep`."""

from collections.abc import Iterator
from functools import cache
from random import Random
from typing import Any

from torch.nn import functional

from mosaic import kernels

from . import Results
from .device import normal
from .drawn import Case, summed_up
from .untuned import MODELS


def product(name: str, outputs: int, width: int, has_norm: bool) -> Case:
    """A gated unit has two matrices."""
    count = 2 if name == "gate and up" else 1

    @cache
    def token() -> tuple[Any, Any]:
        return normal(1, width), 1 + normal(width) / 8

    def ours(weights: Any) -> Any:
        x, gains = token()
        operator = kernels.decode_glu if count == 2 else kernels.decode_linear
        return operator(x, *weights, norm_weight=gains if has_norm else None, constant_weights=True)

    def plain(weights: Any, wide: bool = False) -> Any:
        x, gains, weights = (it.float() if wide else it for it in (*token(), weights))
        both = functional.linear(functional.rms_norm(x, [width], gains, 1e-5) if has_norm else x, weights.flatten(0, 1))
        return functional.silu(both[:, :outputs]) * both[:, outputs:] if count == 2 else both

    def make() -> Any:
        return normal(count, outputs, width) / width**0.5

    moved, contestants = 2 * count * outputs * width, {"ours": ours, "torch": plain}
    return Case(f"{name} {outputs}x{width}", "GB/s", moved / 1e9, make, moved, contestants, lambda it: plain(it, True))


def products(_: Random) -> Iterator[Case]:
    for model in (MODELS[1], MODELS[4]):
        for name, sizes in zip(["qkv", "out", "gate and up", "down"], model.layers(), strict=True):
            yield product(name, *sizes, has_norm=name in ("qkv", "gate and up"))
        yield product("head", model.vocabulary, model.width, has_norm=True)


def measure() -> Results:
    return summed_up("model-layers", products, None, None)
