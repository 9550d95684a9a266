"""Top-k sampling from bf16 logits, with a block for each row."""

import math
from functools import partial
from typing import Any

import torch
from triton import next_power_of_2

import mosaic

from .. import Results
from ..device import data_sets, normal, race, rates
from .own import variants
from .twins.top_k_sampling import sample

# Rows, the vocabulary and k, for Qwen3, Gemma 3 and GPT-2.
SHAPES = [(256, 151936, 20), (128, 262144, 64), (512, 50257, 50)]
# The logits of a chunk, and warps.
TWINS = [(2048, 4), (4096, 4), (4096, 8), (8192, 8)]
TEMPERATURE = 0.7
SCALE = math.log2(math.e) / TEMPERATURE


def ours(values: dict[str, int], kernel: mosaic.Kernel, data: Any) -> Any:
    kernel.launch(mosaic.Grid(len(data[0]), values["n"] // 32), *data, SCALE)
    return data[2]


def twin(k: int, n: int, warps: int, data: Any) -> Any:
    rows, vocabulary = data[0].shape
    sample[(rows,)](*data, vocabulary, SCALE, k, next_power_of_2(k), n, num_warps=warps)
    return data[2]


def make(rows: int, vocabulary: int) -> Any:
    return normal(rows, vocabulary), torch.rand(rows, device="cuda"), normal(rows).to(torch.int32)


def reference(k: int, logits: Any, uniform: Any) -> Any:
    """The tokens. Each uniform number moves to the middle of its token's interval, so that no rounding changes that."""
    values, ids = (part[:, :k] for part in logits.double().sort(dim=1, descending=True, stable=True))
    weights = (values / TEMPERATURE).softmax(1)
    sums = weights.cumsum(1)
    ranks = (sums < uniform[:, None]).sum(1, keepdim=True).clamp(max=k - 1)
    uniform.copy_((sums - weights / 2).gather(1, ranks)[:, 0])
    return ids.gather(1, ranks)[:, 0]


def measure() -> Results:
    for rows, vocabulary, k in SHAPES:
        contestants = {f"ours/{it[0]}": partial(ours, *it) for it in variants("top_k_sampling", "sample", k=k)}
        contestants |= {f"triton/{it}": partial(twin, k, *it) for it in TWINS}
        sets = data_sets(partial(make, rows, vocabulary), 2 * rows * vocabulary)
        seconds = race(contestants, sets, reference(k, sets[0][0], sets[0][1]), 0.0)
        yield rates("ports", f"top-{k} sampling {rows}x{vocabulary}", "GB/s", 2e-9 * rows * vocabulary, seconds), []
