"""Declares a kernel as a PyTorch operator that has no derivative."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._library.autograd import make_autograd_impl

from . import _torch_rules as rules
from ._errors import invalid


def declare(name: str, schema: str, body: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    """An operator that has no derivative until it is given one. `allocate` makes its results, and leaves them empty."""
    parsed = torch._C.parse_schema(name + schema)
    updates = {place: it.name for place, it in enumerate(parsed.arguments) if it.alias_info}

    def fake(*args: Any) -> Any:
        rules.check_one_device(name, args)
        return allocate(*args)

    def one_by_one(info: Any, axes: Sequence[int | None], *args: Any) -> tuple[None, None]:
        for place, argument in updates.items():
            if args[place] is not None and axes[place] is None:
                raise invalid(name, f"`vmap` must also map over `{argument}`, since it is written")
        for index in range(info.batch_size):
            operator(*(arg if axis is None else arg.select(axis, index) for arg, axis in zip(args, axes, strict=True)))
        return None, None

    operator = torch.library.custom_op(name, body, mutates_args=list(updates.values()), schema=schema)
    operator.register_fake(fake)
    if not parsed.returns:
        operator.register_vmap(one_by_one)
    _guard_autograd(operator, name, list(updates))
    return operator


def _guard_autograd(operator: Any, name: str, updates: Sequence[int]) -> None:
    """Replaces PyTorch's autograd kernel.

    That one drops forward-mode tangents, leaves a tensor that is written in place out of the graph, and under
    `torch.compile` raises for a missing gradient in the forward pass.
    """
    default = make_autograd_impl(operator._opoverload, operator)

    def guarded(keys: Any, *args: Any) -> Any:
        written = [args[place] for place in updates]
        sources = rules.sources(name, args, written)
        if not sources or operator._backward_fn:
            return default(keys, *args)
        return rules.without_gradient(name, sources, written, lambda: default(keys, *args))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        operator._lib.impl(name.partition("::")[2], guarded, "Autograd", with_keyset=True, allow_override=True)
