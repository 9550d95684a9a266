"""Calls of each operator, with references in float64. Each file here has `SAMPLES`, a list for each operator's name.

`test_operators.py` checks every sample's results and gradients in PyTorch. The first of each operator also goes through
`opcheck`, `torch.compile`, `vmap`, JAX, and its splits along axes of even size, so keep it small.
A backward operator is covered by its forward's samples.
"""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

_GENERATOR = torch.Generator().manual_seed(0)


@dataclass
class Sample:
    """`reference` takes the `arguments` by name, with floats in float64. It gives what the operator returns, and writes
    in place what that does."""

    arguments: dict[str, Any]
    reference: Callable[..., Any]
    # The largest error, relative to the reference's largest element. The default depends on the narrowest float.
    tolerance: float | None = None
    # The floating-point inputs that have no gradient.
    constants: Sequence[str] = ()


def normal(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape, generator=_GENERATOR).to(dtype)


def integers(end: int, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    return torch.randint(end, shape, generator=_GENERATOR, dtype=dtype)


def collect() -> dict[str, list[Sample]]:
    modules = (importlib.import_module(f"{__name__}.{it.name}") for it in pkgutil.iter_modules(__path__))
    return {name: samples for module in modules for name, samples in module.SAMPLES.items()}
