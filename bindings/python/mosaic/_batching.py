"""`vmap` of an operator, for PyTorch and JAX alike."""

from collections.abc import Callable, Sequence
from typing import Any

from ._dlpack import dtype_name
from ._operator import Operator


def in_one_call(
    operator: Operator,
    values: Sequence[Any],
    save: int,
    is_batched: Sequence[bool],
    library: Any,
    call: Callable[[list[Any]], Sequence[Any]],
) -> list[Any] | None:
    """The results of a whole batch, unless that takes a call for each row. The batch is the first axis throughout."""
    size = values[is_batched.index(True)].shape[0]
    rows = {at: tuple(values[at].shape[is_batched[at] :]) for at in operator.schema.tensors if values[at] is not None}
    described = tuple((dtype_name(it.dtype), rows[at], ()) if at in rows else it for at, it in enumerate(values))
    rule = operator.native.batching(described, save, is_batched)
    if rule is None:
        return None
    (axes, merges), folded = rule, list(values)
    for at, shape in rows.items():
        if (axis := axes[at]) is not None:
            tensor = library.moveaxis(library.broadcast_to(values[at], (size, *shape)), 0, axis)
            folded[at] = tensor.reshape(*shape[:axis], size * shape[axis], *shape[axis + 1 :]) if merges else tensor
    results = list(call(folded))
    for at, result in enumerate(operator.native.results(described, save)):
        if result is not None and (axis := axes[at]) is not None:
            results[at] = library.moveaxis(results[at].reshape(*result[1][:axis], size, *result[1][axis:]), axis, 0)
    return results
