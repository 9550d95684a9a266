"""The cross-entropy loss of bf16 logits, and its gradient. The rate counts one read and one write."""

from functools import partial
from typing import Any

import torch

import mosaic

from .. import Results
from ..device import check, data_sets, normal, race, rates
from .own import variants
from .twins.cross_entropy import cross_entropy

# Tokens, and the vocabularies of Llama 2, Llama 3 and GPT-2.
SHAPES = [(8192, 32000), (2048, 128256), (4096, 50257)]
# Logits of a step, and warps.
TWINS = [(32768, 32), (16384, 32), (8192, 16), (4096, 8)]


def ours(split: dict[str, int], kernel: mosaic.Kernel, data: Any) -> Any:
    kernel.launch(mosaic.Grid(len(data[0]) * split["blocks"], 32 * split["warps"]), *data)
    return data[3]


def twin(n: int, warps: int, data: Any) -> Any:
    rows, classes = data[0].shape
    cross_entropy[(rows,)](*data, classes, n, num_warps=warps)
    return data[3]


def make(rows: int, classes: int) -> Any:
    targets = torch.randint(classes, (rows,), device="cuda")
    return 4 * normal(rows, classes), targets, normal(rows, dtype=torch.float32), normal(rows, classes)


def reference(logits: Any, targets: Any) -> tuple[Any, Any]:
    logits = logits.float().requires_grad_()
    losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    return losses.detach(), torch.autograd.grad(losses.sum(), logits)[0]


def measure() -> Results:
    for rows, classes in SHAPES:
        own = variants("cross_entropy", "cross_entropy", classes=classes)
        contestants = {f"ours/{it[0]}": partial(ours, *it) for it in own}
        contestants |= {f"triton/{it}": partial(twin, *it) for it in TWINS}
        sets = data_sets(partial(make, rows, classes), 4 * rows * classes)
        losses, gradients = reference(*sets[0][:2])
        for name, call in contestants.items():
            sets[0][2].zero_()
            call(sets[0])
            check(f"the losses of {name}", sets[0][2], losses, 1e-4)
        seconds = race(contestants, sets, gradients, 8e-3)
        yield rates("ports", f"cross-entropy {rows}x{classes}", "GB/s", 4e-9 * rows * classes, seconds), []
