"""Dropout in bf16. Both sides draw the same numbers, four from each run of Philox."""

from functools import partial
from typing import Any

import torch
from triton import cdiv

import mosaic

from .. import Results
from ..device import data_sets, normal, race, rates
from .own import variants
from .twins.dropout import dropout

# Tokens and their width.
SHAPES = [(16384, 4096), (8192, 14336), (1001, 50257)]
# Elements of a block, and warps.
TWINS = [(1024, 4), (2048, 8), (2048, 4), (4096, 8)]
P, SEED = 0.125, 0x1234_5678_9ABC_DEF0


def ours(tile: dict[str, int], kernel: mosaic.Kernel, data: Any) -> Any:
    kernel.launch(mosaic.Grid(cdiv(len(data[0]), tile["n"]), tile["threads"]), *data, P, SEED)
    return data[1]


def twin(n: int, warps: int, data: Any) -> Any:
    dropout[(cdiv(len(data[0]), n),)](*data, len(data[0]), P, SEED, n, num_warps=warps)
    return data[1]


def make(count: int) -> Any:
    return normal(count), normal(count)


def reference(x: Any) -> Any:
    low = 0xFFFF_FFFF
    a = torch.arange(cdiv(len(x), 4), device="cuda")
    b = c = d = torch.zeros_like(a)
    for step in range(10):
        keys = (SEED + step * 0x9E37_79B9) & low, ((SEED >> 32) + step * 0xBB67_AE85) & low
        first, second = a * 0xD251_1F53, c * 0xCD9E_8D57
        a, b, c, d = (second >> 32 & low) ^ b ^ keys[0], second & low, (first >> 32 & low) ^ d ^ keys[1], first & low
    return x.float() * (torch.stack([a, b, c, d], 1).flatten()[: len(x)] >= int(P * 2**32)) / (1 - P)


def measure() -> Results:
    contestants = {f"ours/{it[0]}": partial(ours, *it) for it in variants("dropout", "dropout")}
    contestants |= {f"triton/{it}": partial(twin, *it) for it in TWINS}
    for tokens, width in SHAPES:
        sets = data_sets(partial(make, tokens * width), 4 * tokens * width)
        seconds = race(contestants, sets, reference(sets[0][0]), 4e-3)
        yield rates("ports", f"dropout {tokens}x{width}", "GB/s", 4e-9 * tokens * width, seconds), []
