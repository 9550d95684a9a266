"""The ops of StableHLO that jaxlib's lowering to linalg leaves alone or gets wrong, such as control flow, which becomes `scf`."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from jaxlib.mlir import ir


def _create(
    name: str, operands: Sequence[Any] = (), results: Sequence[Any] = (), regions: int = 0, **attrs: Any
) -> Any:
    return ir.Operation.create(name, list(results), list(operands), attrs, regions=regions)


def _element(tensor: Any) -> Any:
    return _create("tensor.extract", [tensor], [tensor.type.element_type]).result


def _index(tensor: Any) -> Any:
    return _create("arith.index_cast", [_element(tensor)], [ir.IndexType.get()]).result


def _definer(value: Any, name: str) -> Any:
    return value.owner if isinstance(value, ir.OpResult) and value.owner.name == name else None


def _constant(value: Any) -> int | None:
    op = _definer(value, "stablehlo.constant")
    return None if op is None else int(ir.DenseIntElementsAttr(op.attributes["value"])[0])


def _returned(block: Any) -> list[Any]:
    return list(block.operations[len(block.operations) - 1].operands)


def _move(old: Any, new: Any, arguments: Sequence[Any], finish: Callable[[list[Any]], object]) -> None:
    """Moves a block's ops to the end of another. `finish` makes the terminator, from what the old one returns."""
    for argument, value in zip(old.arguments, arguments, strict=True):
        argument.replace_all_uses_with(value)
    returned = _returned(old)
    for op in list(old.operations)[:-1]:
        new.append(op)
    with ir.InsertionPoint(new):
        finish(returned)


def _yield(values: Sequence[Any]) -> None:
    _create("scf.yield", values)


def _counter(loop: Any) -> tuple[int, int, int] | None:
    """Which value counts up by one between two constants, as in `scan` and most `fori_loop`s, and those two."""
    test, body = (region.blocks[0] for region in loop.regions)
    compare = _definer(_returned(test)[0], "stablehlo.compare")
    if compare is None or "LT" not in str(compare.attributes["comparison_direction"]):
        return None
    counter, limit = compare.operands
    if counter not in list(test.arguments) or str(counter.type) not in ("tensor<i32>", "tensor<i64>"):
        return None
    at = list(test.arguments).index(counter)
    start, end, step = _constant(loop.operands[at]), _constant(limit), _definer(_returned(body)[at], "stablehlo.add")
    if start is None or end is None or step is None:
        return None
    return (at, start, end) if step.operands[0] == body.arguments[at] and _constant(step.operands[1]) == 1 else None


def _counted_loop(loop: Any, at: int, start: int, end: int) -> list[Any]:
    """The host counts, and so need not wait for the GPU."""
    values = list(loop.operands)
    tensor = values.pop(at).type
    bounds = [
        _create("arith.constant", [], [tensor.element_type], value=ir.IntegerAttr.get(tensor.element_type, it)).result
        for it in (start, max(start, end), 1)
    ]
    types = [value.type for value in values]
    new = _create("scf.for", bounds + values, types, regions=1)
    block = new.regions[0].blocks.append(tensor.element_type, *types)

    def with_counter(number: Any, others: Sequence[Any]) -> list[Any]:
        return [*others[:at], _create("tensor.from_elements", [number], [tensor]).result, *others[at:]]

    with ir.InsertionPoint(block):
        arguments = with_counter(block.arguments[0], list(block.arguments)[1:])
    _move(loop.regions[1].blocks[0], block, arguments, lambda given: _yield(given[:at] + given[at + 1 :]))
    return with_counter(bounds[1], list(new.results))


def _loop(op: Any) -> list[Any]:
    if counter := _counter(op):
        return _counted_loop(op, *counter)
    types = [value.type for value in op.operands]
    new = _create("scf.while", op.operands, types, regions=2)
    test, body = (region.blocks.append(*types) for region in new.regions)
    carried = list(test.arguments)
    _move(op.regions[0].blocks[0], test, carried, lambda given: _create("scf.condition", [_element(*given), *carried]))
    _move(op.regions[1].blocks[0], body, body.arguments, _yield)
    return list(new.results)


def _case(op: Any) -> list[Any]:
    *listed, default = op.regions
    cases, types = ir.DenseI64ArrayAttr.get(list(range(len(listed)))), [result.type for result in op.results]
    new = _create("scf.index_switch", [_index(op.operands[0])], types, regions=len(listed) + 1, cases=cases)
    for old, region in zip([default, *listed], new.regions, strict=True):
        _move(old.blocks[0], region.blocks.append(), [], _yield)
    return list(new.results)


def _product(op: Any) -> None:
    """The lowering would widen unsigned operands as signed ones. It takes no `algorithm`, and keeps all bits anyway."""
    if "algorithm" in op.attributes:
        del op.attributes["algorithm"]
    wide = op.result.type.element_type
    for at, operand in enumerate(op.operands):
        if operand.type.element_type != wide and re.fullmatch(r"ui\d+|i1", str(operand.type.element_type)):
            widened = ir.RankedTensorType.get(operand.type.shape, wide)
            op.operands[at] = _create("stablehlo.convert", [operand], [widened]).result


def _reduce(op: Any) -> list[Any] | None:
    """The lowering takes no reduction of nothing, and none along no axis."""
    shape = op.operands[0].type.shape
    if not len(op.attributes["dimensions"]):
        op.attributes["dimensions"] = ir.DenseI64ArrayAttr.get([len(shape)])
        for at, operand in enumerate(list(op.operands)[: len(op.results)]):
            longer = ir.RankedTensorType.get([*shape, 1], operand.type.element_type)
            op.operands[at] = _create("stablehlo.reshape", [operand], [longer]).result
    if 0 not in shape:
        return None
    pairs, no_axes = zip(list(op.operands)[len(op.results) :], op.results, strict=True), ir.DenseI64ArrayAttr.get([])
    return [
        _create("stablehlo.broadcast_in_dim", [start], [result.type], broadcast_dimensions=no_axes).result
        for start, result in pairs
    ]


def _operands(op: Any) -> list[Any]:
    return list(op.operands)


# Each makes the values that replace an op's results, or gives None to keep it. The last two mean nothing to one GPU's kernels.
REPLACEMENTS: dict[str, Callable[[Any], list[Any] | None]] = {
    "stablehlo.dot_general": _product,
    "stablehlo.convolution": _product,
    "stablehlo.reduce": _reduce,
    "stablehlo.while": _loop,
    "stablehlo.case": _case,
    "stablehlo.optimization_barrier": _operands,
    "sdy.sharding_constraint": _operands,
}
