"""Importing this gives DTensor the sharding rules of every operator, present and future."""

from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
from torch.distributed.tensor.experimental import register_sharding

from . import _operator
from . import _torch_library as library
from ._dlpack import dtype_name
from ._operator import Operator


def unmixed(values: list[Any]) -> list[Any]:
    """Beside plain tensors, replicated ones stand for their local copies. That is right whether or not the plain ones
    differ between ranks, but a gradient would depend on it, so DTensor is left to refuse a call that needs theirs."""
    tensors = [it for it in values if isinstance(it, torch.Tensor)]
    spread = [it for it in tensors if isinstance(it, DTensor)]
    if len(spread) in (0, len(tensors)) or any(it.requires_grad and torch.is_grad_enabled() for it in spread):
        return values
    if not all(placement.is_replicate() for it in spread for placement in it.placements):
        return values
    return [it.to_local() if isinstance(it, DTensor) else it for it in values]


def agreed(seed: Any, mesh: Any) -> Any:
    """One seed for all ranks, whose generators may differ. Otherwise a replicated result would not be so."""
    partial_seed = DTensor.from_local(seed, mesh, [Partial("max")] * mesh.ndim, run_check=False)
    return partial_seed.redistribute(mesh, [Replicate()] * mesh.ndim)


def _strategies(operator: Operator, *args: Any) -> list[tuple[list[Any], list[Any]]]:
    """The placements of the results and of the inputs, along one axis of the mesh, under which no rank needs another."""
    schema = operator.schema
    values, save = library.unpack(operator, args)
    specs = {at: values[at] for at in schema.tensors if hasattr(values[at], "placements")}
    for at, spec in specs.items():
        values[at] = (dtype_name(spec.tensor_meta.dtype), spec.shape, spec.stride)
    made, ranks = operator.native.results(tuple(values), save), next(iter(specs.values())).mesh.size()
    strategies = [([Replicate() for _ in schema.results], [Replicate() for _ in specs])]
    for axes in operator.native.splits(tuple(values), save):
        sizes = {specs[at].shape[axis] for at in specs if (axis := axes[at]) is not None}
        # Axes of different sizes stay in step only if every shard is the same part of each.
        if not sizes or (len(sizes) > 1 and any(size % ranks for size in sizes)):
            continue
        results = [
            (Partial() if made[at] else Replicate()) if axes[at] is None else Shard(axes[at]) for at in schema.results
        ]
        strategies.append((results, [Replicate() if axes[at] is None else Shard(axes[at]) for at in specs]))
    return strategies


def _register(operator: Operator) -> None:
    overload = library.overload(operator)
    register_sharding(overload)(partial(_strategies, operator))
    # DTensor would cache a rule without the scalars that come before the first integer, and any of them may matter.
    propagator = DTensor._op_dispatcher.sharding_propagator
    propagator.op_to_schema_info[overload] = RuntimeSchemaInfo(static_argnum=0)


_operator.for_each(_register)
