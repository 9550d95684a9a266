"""Attention for one new token of each sequence, over a bf16 cache whose pages of 16 positions are shuffled."""

import math
from functools import partial
from typing import Any

import torch

import mosaic

from .. import Results
from ..device import MANY_ROUNDS, data_sets, normal, race, rates
from .own import cost_of_checks, variants
from .twins.paged_attention import attend, join

D, PAGE = 128, 16
SCALE = math.log2(math.e) / math.sqrt(D)
# Sequences, their least and greatest length, heads of keys, and the queries of each: Llama 3's 8B and 70B, and Qwen2's 7B.
SHAPES = [(64, 2048, 2048, 8, 4), (8, 16384, 16384, 8, 8), (96, 100, 5000, 4, 7)]
# The positions of a round, warps and stages.
TWINS = [(64, 4, 3), (64, 4, 5), (32, 4, 5), (128, 4, 3)]
SPLITS = [1, 2, 4, 8]


def ours(split: int, kernel: mosaic.Kernel, joiner: mosaic.Kernel, data: Any) -> Any:
    q, k, v, pages, lengths, work, out = data
    inputs = q, k.transpose(0, 1), v.transpose(0, 1), pages, lengths
    kernel.launch(mosaic.Grid((split, k.shape[1], len(lengths)), 128), *inputs, *work[split], SCALE)
    joiner.launch(mosaic.Grid(tuple(q.shape[:2]), 128), *(it.transpose(1, 2) for it in work[split]), out)
    return out


def twin(split: int, n: int, warps: int, stages: int, data: Any) -> Any:
    q, k, _, pages, lengths, work, out = data
    arguments = *data[:5], *work[split], SCALE, pages.shape[1], q.shape[1], n, D
    attend[split, k.shape[1], len(lengths)](*arguments, num_warps=warps, num_stages=stages)
    join[tuple(q.shape[:2])](*work[split], out, split, D)
    return out


def make(lengths: Any, heads: int, group: int) -> Any:
    most, rows = math.ceil(lengths.max().item() / PAGE), len(lengths) * heads
    pages = torch.randperm(len(lengths) * most, device="cuda").int().view(-1, most, 1)
    work = {it: [normal(rows, it, group, width, dtype=torch.float32) for width in (D, 1)] for it in SPLITS}
    caches = normal(2, pages.numel() * PAGE, heads, D)
    return normal(rows, group, D), *caches, pages, lengths, work, normal(rows, group, D)


def reference(q: Any, k: Any, v: Any, pages: Any, lengths: Any) -> Any:
    def one(queries: Any, own: Any, length: int) -> Any:
        slots = (own * PAGE + torch.arange(PAGE, device="cuda")).flatten()[:length]
        keys, values = (cache[slots].transpose(0, 1).float() for cache in (k, v))
        return torch.nn.functional.scaled_dot_product_attention(queries.float(), keys, values)

    return torch.cat(list(map(one, q.split(k.shape[1]), pages, lengths.tolist())))


def measure() -> Results:
    joiner = variants("paged_attention", "join")[0][1]
    contestants: dict[str, Any] = {}
    for side in ("ours", "unchecked"):
        own = variants("paged_attention", "attend", checks=side == "ours")
        contestants |= {
            f"{side}/{it[0]}/{split}": partial(ours, split, it[1], joiner) for it in own for split in SPLITS
        }
    contestants |= {f"triton/{it}/{split}": partial(twin, split, *it) for it in TWINS for split in SPLITS}
    for count, least, most, heads, group in SHAPES:
        lengths = torch.linspace(most, least, count, device="cuda").int()
        moved = 4 * heads * D * int(lengths.sum())
        sets = data_sets(partial(make, lengths, heads, group), moved)
        seconds = race(contestants, sets, reference(*sets[0][:5]), 1e-2, rounds=MANY_ROUNDS)
        case = f"paged attention {count} of {least} to {most}, {heads}x{group} heads"
        row = rates("ports", case, "GB/s", moved / 1e9, seconds)
        yield row, cost_of_checks(row)
