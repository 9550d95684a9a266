# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The decode kernels in Triton, for sizes that their steps divide."""

from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def _gemv(weights, x, y, LENGTH: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr):
    rows, i = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, STEP)
    sums = tl.zeros((ROWS, STEP), tl.float32)
    for at in range(0, LENGTH, STEP):
        tile = tl.load(weights + rows[:, None].to(tl.int64) * LENGTH + at + i[None, :])
        sums += tile.to(tl.float32) * tl.load(x + at + i).to(tl.float32)[None, :]
    tl.store(y + rows, tl.sum(sums, 1))


@triton.jit
def _gemv_int4(packed, scales, x, y, LENGTH: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr):
    """Word `i` of a row holds the columns from `8 * i`, from its low bits up."""
    rows, i = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, STEP)
    sums = tl.zeros((ROWS, STEP), tl.float32)
    for at in range(0, LENGTH // 8, STEP):
        words = tl.load(packed + rows[:, None] * (LENGTH // 8) + at + i[None, :])
        products = tl.zeros((ROWS, STEP), tl.float32)
        for nibble in tl.static_range(8):
            # These are the bits of 2^23 + level, which spares a conversion.
            levels = ((words >> 4 * nibble) & 15 | 0x4B000000).to(tl.float32, bitcast=True) - 8388616.0
            products += levels * tl.load(x + 8 * (at + i) + nibble).to(tl.float32)[None, :]
        sums += products * tl.load(scales + rows[:, None] * (LENGTH // GROUP) + (at + i[None, :]) // (GROUP // 8))
    tl.store(y + rows, tl.sum(sums, 1))


@triton.jit
def _attend(q, k, v, sums, logs, GROUP: tl.constexpr, SHARE: tl.constexpr, SIZE: tl.constexpr, STEP: tl.constexpr):
    head, part = tl.program_id(0), tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    row, column = tl.arange(0, 16), tl.arange(0, SIZE)[None, :]
    queries = tl.load(q + (head * GROUP + row[:, None]) * SIZE + column, mask=row[:, None] < GROUP, other=0.0)
    greatest, total = tl.full((16,), -float("inf"), tl.float32), tl.zeros((16,), tl.float32)
    mixed = tl.zeros((16, SIZE), tl.float32)
    for at in range(0, SHARE, STEP):
        offsets = (part.to(tl.int64) * SHARE + at + tl.arange(0, STEP)[:, None]) * SIZE + column
        scores = tl.dot(queries, tl.load(k + offsets).T) * SIZE**-0.5
        raised = tl.maximum(greatest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - raised[:, None]), tl.exp(greatest - raised)
        greatest, total = raised, total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(queries.dtype), tl.load(v + offsets), mixed * decay[:, None])
    tl.store(sums + (part * GROUP + row[:, None]) * SIZE + column, mixed / total[:, None], mask=row[:, None] < GROUP)
    tl.store(logs + part * GROUP + row, greatest + tl.log(total), mask=row < GROUP)


@triton.jit
def _merge(sums, logs, out, GROUP: tl.constexpr, PARTS: tl.constexpr, SIZE: tl.constexpr):
    query, column = tl.program_id(0), tl.arange(0, SIZE)
    rows = (query // GROUP * PARTS + tl.arange(0, PARTS)) * GROUP + query % GROUP
    own = tl.load(logs + rows)
    weights = tl.exp(own - tl.max(own))
    mixed = tl.sum(tl.load(sums + rows[:, None] * SIZE + column[None, :]) * weights[:, None], 0)
    tl.store(out + query * SIZE + column, mixed / tl.sum(weights))


def gemv(rows: int, step: int, weights: Any, x: Any) -> Any:
    y = x.new_empty(len(weights))
    _gemv[(len(y) // rows,)](weights, x, y, len(x), rows, step)
    return y


def gemv_int4(rows: int, step: int, packed: Any, scales: Any, x: Any) -> Any:
    y = x.new_empty(len(packed))
    _gemv_int4[(len(y) // rows,)](packed, scales, x, y, len(x), len(x) // scales.shape[1], rows, step)
    return y


def attention(parts: int, step: int, q: Any, k: Any, v: Any) -> Any:
    (batch, heads, length, size), group, out = k.shape, q.shape[1] // k.shape[1], torch.empty_like(q)
    sums, logs = (q.new_empty((batch * heads, parts, group, last), dtype=torch.float32) for last in (size, 1))
    _attend[(batch * heads, parts)](q, k, v, sums, logs, group, length // parts, size, step)
    _merge[(batch * heads * group,)](sums, logs, out, group, parts, size)
    return out
