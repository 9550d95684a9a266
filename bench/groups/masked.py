"""Attention's forward pass in bf16 with a window, packed documents or soft-capping, against FlexAttention.

Rates are in TFLOP/s of the scores that count, and every case is causal. FlexAttention's block mask is made beforehand, while
whatever Mosaic needs is made in each call.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import mosaic.flex
from mosaic import kernels

from . import AtLeast, Results, Row
from .device import data_sets, normal, race, rates

BATCH, HEADS, LENGTH, HEAD_DIM = 2, 16, 8192, 128
WINDOW, CAP = 1024, 50.0
# The lengths of the documents in each sequence.
DOCUMENTS = [[1210, 310, 2105, 764, 1833, 95, 1875], [3020, 517, 1399, 228, 902, 2126]]


def causal(batch: Any, head: Any, query: Any, key: Any) -> Any:
    return query >= key


def in_window(batch: Any, head: Any, query: Any, key: Any) -> Any:
    return (query >= key) & (query - key < WINDOW)


def capped(score: Any, *_: Any) -> Any:
    return CAP * torch.tanh(score / CAP)


def packed(starts: Any, data: Any) -> Any:
    """The sequences lie end to end in memory, so these are views."""
    inputs = (x.transpose(0, 1).flatten(1, 2)[None] for x in data)
    out = kernels.attention(*inputs, causal=True, query_starts=starts, key_starts=starts)
    return out[0].unflatten(1, (BATCH, LENGTH)).transpose(0, 1)


def case(name: str, ours: Callable[[Any], Any], mask_mod: Any, score_mod: Any = None) -> Row:
    shape, positions = (3, HEADS, BATCH, LENGTH, HEAD_DIM), torch.arange(LENGTH, device="cuda")
    sets = data_sets(lambda: list(normal(*shape).transpose(1, 2)), 8 * BATCH * HEADS * LENGTH * HEAD_DIM)
    masks = [mask_mod(batch, 0, positions[:, None], positions) for batch in range(BATCH)]

    def attend(mask: Any, q: Any, k: Any, v: Any) -> Any:
        scores = q.float() @ k.float().T * HEAD_DIM**-0.5
        return (score_mod(scores) if score_mod else scores).masked_fill(~mask, -torch.inf).softmax(-1) @ v.float()

    heads = [
        attend(masks[batch], *(x[batch, head] for x in sets[0])) for batch in range(BATCH) for head in range(HEADS)
    ]
    blocks, flex = create_block_mask(mask_mod, BATCH, None, LENGTH, LENGTH), torch.compile(flex_attention)
    contestants = {"ours": ours, "flex": lambda data: flex(*data, score_mod, blocks)}
    work = 4e-12 * HEADS * HEAD_DIM * sum(int(mask.sum()) for mask in masks)
    return rates("masked", name, "TFLOP/s", work, race(contestants, sets, torch.stack(heads), 1e-2))


def measure() -> Results:
    lengths = [torch.tensor(sequence, device="cuda") for sequence in DOCUMENTS]
    document = torch.stack([torch.repeat_interleave(sequence) for sequence in lengths]).int()
    starts = torch.nn.functional.pad(torch.cat(lengths).cumsum(0), (1, 0))

    def in_document(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return (query >= key) & (document[batch, query] == document[batch, key])

    cases: list[tuple[Any, ...]] = [
        (f"a window of {WINDOW}", lambda data: kernels.attention(*data, causal=True, window=WINDOW), in_window),
        ("packed documents", partial(packed, starts), in_document),
        ("soft-capping", lambda data: kernels.attention(*data, causal=True, softcap=CAP), causal, capped),
    ]
    for arguments in cases:
        row = case(*arguments)
        yield row, [AtLeast("ours / flex", row.ours / row.peers["flex"], 1.3, 2.0)]
    closure = mosaic.flex.options(mask_mod=in_document)
    yield case("packed documents, as a closure", lambda data: kernels.attention(*data, **closure), in_document), []
