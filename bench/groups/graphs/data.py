"""The graphs' arguments, which all contestants share, and the check of their results. With no GPU, all is on the CPU."""

from collections.abc import Sequence
from typing import Any

import jax
import torch

from .. import AtMost
from . import in_torch
from .cases import CASES, Argument

ON_GPU: bool = torch.cuda.is_available()
MOSAIC_DEVICE = "cuda" if ON_GPU else "sim"


def random(argument: Argument) -> Any:
    place = {"device": "cuda" if ON_GPU else "cpu", "dtype": getattr(torch, argument.dtype)}
    if argument.kind == "index":
        return torch.randint(int(argument.scale), argument.shape, **place)
    normal = torch.randn(argument.shape, **place)
    return argument.scale * (normal.abs() + 0.5 if argument.kind == "positive" else normal)


def finish(results: Any = None) -> Any:
    """Waits for these results, and for all of PyTorch's work."""
    jax.block_until_ready(results)
    if ON_GPU:
        torch.cuda.synchronize()
    return results


def for_jax(tensors: Sequence[Any]) -> list[Any]:
    """The same memory."""
    finish()
    return [jax.dlpack.from_dlpack(tensor) for tensor in tensors]


def reference(name: str, tensors: Sequence[Any]) -> list[Any]:
    return jax.tree.leaves(getattr(in_torch, name)(*(x.float() if x.is_floating_point() else x for x in tensors)))


def accuracy(name: str, contestant: str, results: Any, expected: Sequence[Any]) -> AtMost:
    """The worst error of a result or of one of its rows, by their norms. A row may be off by three times as much,
    and a small one by as much as an average one.
    """
    errors = []
    for got, right in zip(jax.tree.leaves(finish(results)), expected, strict=True):
        got = torch.from_dlpack(got) if isinstance(got, jax.Array) else got
        assert got.shape == right.shape, f"{contestant} gave the shape {got.shape} for {right.shape}"
        off, size = (got.float() - right).norm(dim=-1), right.norm(dim=-1)
        errors += [off.norm() / size.norm(), (off / size.clamp(min=size.mean())).max() / 3]
    return AtMost(f"error of {contestant}", torch.stack(errors).max().item(), CASES[name].tolerance)
