"""JAX's primitives that jaxlib cannot turn into linalg, or only at a quadratic cost, written with those that it can.

None of them needs atomics, so each gives the same bits in every run.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters.mlir import lower_fun

from ._errors import uncompilable

Combine = Callable[[Array, Array], Array]

# A scan reduces a triangle of this side for each block of its axis.
_SCAN_BLOCK = 32
# A scatter compares each index with each position if there are no more than this of either, and else sorts the indices.
_MOST_COMPARED = 64


def _widened(x: Array) -> Array:
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4 else x


def _identity(combine: Combine, dtype: Any) -> Any:
    if combine in (jnp.add, jnp.multiply):
        return np.array(combine is jnp.multiply, dtype)
    if dtype == jnp.bool_:
        return np.array(combine is jnp.minimum)
    ends = (np.iinfo(dtype).min, np.iinfo(dtype).max) if jnp.issubdtype(dtype, jnp.integer) else (-np.inf, np.inf)
    return np.array(ends[combine is jnp.minimum], dtype)


def _reduce_where(combine: Combine, mask: Array, x: Array, axis: int) -> Array:
    identity = _identity(combine, x.dtype)
    masked = jnp.where(mask, x, identity)
    result: Array = lax.reduce(masked, identity, combine, [axis % masked.ndim])
    return result


def _take(x: Array, indices: Array, axis: int) -> Array:
    return jnp.take_along_axis(x, indices, axis, mode="clip")


def _pad_last(x: Array, value: Any, low: int, high: int) -> Array:
    return lax.pad(x, jnp.asarray(value, x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(low, high, 0)])


def _scan_last(combine: Combine, x: Array) -> Array:
    *rest, size = x.shape
    if size <= _SCAN_BLOCK:
        return _reduce_where(combine, jnp.tri(size, dtype=bool), x[..., None, :], -1)
    identity, count = _identity(combine, x.dtype), -(-size // _SCAN_BLOCK)
    blocks = _pad_last(x, identity, 0, count * _SCAN_BLOCK - size).reshape(*rest, count, _SCAN_BLOCK)
    totals = lax.reduce(blocks, identity, combine, [x.ndim])
    before = _pad_last(_scan_last(combine, totals), identity, 1, -1)
    return combine(before[..., None], _scan_last(combine, blocks)).reshape(*rest, count * _SCAN_BLOCK)[..., :size]


def _scan(combine: Combine, x: Array, *, axis: int, reverse: bool) -> Array:
    flip = partial(jnp.flip, axis=-1 if reverse else ())
    return jnp.moveaxis(flip(_scan_last(combine, flip(jnp.moveaxis(_widened(x), axis, -1)))), -1, axis).astype(x.dtype)


def _comparable(key: Array) -> list[Array]:
    """Keys that `<` puts in the order of `lax.sort`, which has NaN last."""
    if jnp.iscomplexobj(key):
        return _comparable(key.real) + _comparable(key.imag)
    if jnp.issubdtype(key.dtype, jnp.floating):
        return [jnp.isnan(key), jnp.where(jnp.isnan(key), 0, key)]
    return [key]


def _sorting_order(keys: Sequence[Array]) -> Array:
    """The stable order of the last axis, by a bitonic network in which every comparison puts the lesser key first."""
    size = keys[0].shape[-1]
    positions = lax.broadcasted_iota(jnp.int32, keys[0].shape, keys[0].ndim - 1)
    levels = range(1, (size - 1).bit_length() + 1)
    masks = [mask for level in levels for mask in (2**level - 1, *(2**bit for bit in reversed(range(level - 1))))]

    def exchange(columns: list[Array], mask: Any) -> tuple[list[Array], None]:
        partners = positions ^ mask
        others = [_take(column, partners, -1) for column in columns]
        is_less = others[-1] < columns[-1]
        for other, own in zip(others[-2::-1], columns[-2::-1], strict=True):
            pairs = zip(_comparable(other), _comparable(own), strict=True)
            for left, right in reversed(list(pairs)):
                is_less = (left < right) | (left == right) & is_less
        # A missing partner counts as the greatest key, so it never moves.
        swaps = (partners < size) & (is_less == (partners > positions))
        return [jnp.where(swaps, *pair) for pair in zip(others, columns, strict=True)], None

    return lax.scan(exchange, [*keys, positions], np.array(masks, np.int32))[0][-1] if size > 1 else positions


def _sort(*operands: Array, dimension: int, num_keys: int, **_: object) -> list[Array]:
    order = _sorting_order([jnp.moveaxis(key, dimension, -1) for key in operands[:num_keys]])
    return [_take(operand, jnp.moveaxis(order, -1, dimension), dimension) for operand in operands]


def _top_k(x: Array, *, k: int, axis: int = -1, **_: object) -> list[Array]:
    key = jnp.moveaxis(x, axis, -1)
    if jnp.issubdtype(x.dtype, jnp.floating):
        # It goes by the total order of IEEE 754.
        bits = lax.bitcast_convert_type(key, f"int{8 * x.dtype.itemsize}")
        key = jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
    order = jnp.moveaxis(_sorting_order([~key])[..., :k], -1, axis)
    return [_take(x, order, axis), order]


def _gathered_by_comparing(combine: Combine | None, keys: Array, values: Array, count: int) -> tuple[Array, Array]:
    hits = keys[:, None, :] == jnp.arange(count)[:, None]
    last = jnp.where(hits, jnp.arange(keys.shape[1]), -1).max(-1)
    if combine is None:
        return last >= 0, _take(values, last[..., None], 1)
    return last >= 0, _reduce_where(combine, hits[..., None], _widened(values)[:, None], 2)


def _gathered_by_sorting(combine: Combine | None, keys: Array, values: Array, count: int) -> tuple[Array, Array]:
    size, order = keys.shape[1], _sorting_order([keys])
    keys, values = _take(keys, order, 1), _take(values, order[..., None], 1)
    steps = [2**bit for bit in range((size - 1).bit_length())]
    if combine is not None:

        def join(totals: Array, step: Any) -> tuple[Array, None]:
            earlier = jnp.broadcast_to(jnp.arange(size) - step, keys.shape)
            is_same = (earlier >= 0) & (_take(keys, earlier, 1) == keys)
            return jnp.where(is_same[..., None], combine(_take(totals, earlier[..., None], 1), totals), totals), None

        values = lax.scan(join, _widened(values), np.array(steps, np.int32))[0]
    # A binary search for the last key that is at most each position.
    wanted, last = jnp.arange(count), jnp.zeros((len(keys), count), jnp.int32)
    for step in reversed(steps):
        last = jnp.where((last + step < size) & (_take(keys, last + step, 1) <= wanted), last + step, last)
    return _take(keys, last, 1) == wanted, _take(values, last[..., None], 1)


def _scatter(
    combine: Combine | None,
    operand: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: Any,
    unique_indices: bool,
    update_jaxpr: object,
    **_: object,
) -> Array:
    """Each element gathers the updates that hit it. With no `combine`, the last of them replaces it."""
    if combine is None and update_jaxpr is not None:
        raise uncompilable("`scatter` with a function of its own, as from `.at[].apply`, has no lowering to linalg")
    if not operand.size or not updates.size:
        return operand
    numbers, axes = dimension_numbers, range(operand.ndim)
    batched, indexed = list(numbers.operand_batching_dims), list(numbers.scatter_dims_to_operand_dims)
    windowed = [axis for axis in axes if axis not in (*numbers.inserted_window_dims, *batched)]
    sizes = dict(zip(windowed, (updates.shape[axis] for axis in numbers.update_window_dims), strict=True))
    window = [sizes.get(axis, 1) for axis in axes]
    # The axes of which a window covers only a part, and those that it covers whole.
    parts = [axis for axis in axes if axis not in batched and window[axis] < operand.shape[axis]]
    wholes = [axis for axis in axes if axis not in batched + parts]
    batch, count, width = (math.prod(operand.shape[axis] for axis in group) for group in (batched, parts, wholes))

    leading = list(numbers.scatter_indices_batching_dims)
    leading += [axis for axis in range(indices.ndim - 1) if axis not in leading]
    spread = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
    updates = updates.transpose(*(spread[axis] for axis in leading), *numbers.update_window_dims)
    updates = updates.reshape(batch, -1, *window)
    if np.iinfo(indices.dtype).max >= 2**31:
        indices = jnp.clip(indices, max(np.iinfo(indices.dtype).min, -1), 2**31 - 1)
    indices = indices.transpose(*leading, indices.ndim - 1).reshape(*updates.shape[:2], len(indexed)).astype(jnp.int32)
    is_inside, starts = jnp.ones(indices.shape[:2], bool), [jnp.zeros(indices.shape[:2], jnp.int32)] * operand.ndim
    for at, axis in enumerate(indexed):
        starts[axis] = jnp.clip(indices[..., at], 0, operand.shape[axis] - window[axis])
        if mode != lax.GatherScatterMode.CLIP:
            is_inside &= starts[axis] == indices[..., at]

    def merged(is_hit: Array, old: Array, new: Array) -> Array:
        return jnp.where(is_hit, new if combine is None else combine(old.astype(new.dtype), new).astype(old.dtype), old)

    if is_inside.size == 1:
        corner = [start[0, 0] for start in starts]
        old = lax.dynamic_slice(operand, corner, window, allow_negative_indices=False)
        new = merged(is_inside[0, 0], old, updates[0, 0])
        return lax.dynamic_update_slice(operand, new, corner, allow_negative_indices=False)
    # Each position in a window becomes an update of its own, with the position in the operand as its key.
    keys = jnp.zeros((*is_inside.shape, 1), jnp.int32)
    for axis in parts:
        along = starts[axis][..., None, None] + jnp.arange(window[axis], dtype=jnp.int32)
        keys = (keys[..., None] * operand.shape[axis] + along).reshape(*is_inside.shape, -1)
    keys = jnp.where(is_inside[..., None], keys, count).reshape(batch, -1)
    order = batched + parts + wholes
    values = updates.transpose(0, 1, *(2 + axis for axis in order)).reshape(batch, -1, width)
    gathered = _gathered_by_comparing if min(count, keys.shape[1]) <= _MOST_COMPARED else _gathered_by_sorting
    is_hit, new = gathered(None if unique_indices else combine, keys, values, count)
    moved = operand.transpose(order)
    result = merged(is_hit[..., None], moved.reshape(batch, count, width), new)
    return result.reshape(moved.shape).transpose(np.argsort(order))


def _scatter_sub(operand: Array, indices: Array, updates: Array, **options: Any) -> Array:
    return _scatter(jnp.add, operand, indices, -updates, **options)


def _select_and_scatter_add(
    source: Array,
    operand: Array,
    *,
    select_prim: Any,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> Array:
    """The gradient of pooling by the maximum or the minimum."""
    identity = _identity(jnp.maximum if select_prim is lax.ge_p else jnp.minimum, operand.dtype)
    padded = lax.pad(operand, identity, [(low, high, 0) for low, high in padding])
    spans = [(size - 1) * stride + 1 for size, stride in zip(source.shape, window_strides, strict=True)]
    corners = list(itertools.product(*map(range, window_dimensions)))
    total, zero = _widened(jnp.zeros_like(operand)), np.zeros((), _widened(source).dtype)
    if not source.size:
        return total.astype(operand.dtype)
    best, *others = (lax.slice(padded, at, np.add(at, spans).tolist(), window_strides) for at in corners)
    chosen = jnp.zeros(source.shape, jnp.int32)
    for number, other in enumerate(others, 1):
        stays = select_prim.bind(best, other)
        best, chosen = jnp.where(stays, best, other), jnp.where(stays, chosen, number)
    for number, corner in enumerate(corners):
        each = zip(corner, padding, spans, operand.shape, window_strides, strict=True)
        around = [(at - low, size - span - at + low, stride - 1) for at, (low, _), span, size, stride in each]
        total += lax.pad(jnp.where(chosen == number, _widened(source), zero), zero, around)
    return total.astype(operand.dtype)


_REWRITES: dict[Any, Callable[..., Any]] = {
    lax.cumsum_p: partial(_scan, jnp.add),
    lax.cumprod_p: partial(_scan, jnp.multiply),
    lax.cummax_p: partial(_scan, jnp.maximum),
    lax.cummin_p: partial(_scan, jnp.minimum),
    lax.cumlogsumexp_p: partial(_scan, jnp.logaddexp),
    lax.sort_p: _sort,
    lax.top_k_p: _top_k,
    lax.scatter_p: partial(_scatter, None),
    lax.scatter_add_p: partial(_scatter, jnp.add),
    lax.scatter_sub_p: _scatter_sub,
    lax.scatter_mul_p: partial(_scatter, jnp.multiply),
    lax.scatter_min_p: partial(_scatter, jnp.minimum),
    lax.scatter_max_p: partial(_scatter, jnp.maximum),
    lax.select_and_scatter_add_p: _select_and_scatter_add,
}
RULES: Any = tuple((primitive, lower_fun(rule, primitive.multiple_results)) for primitive, rule in _REWRITES.items())
