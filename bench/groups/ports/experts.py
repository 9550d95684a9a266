"""The product of a mixture of experts in bf16, with tokens that choose their experts at random."""

from functools import partial
from typing import Any

import torch
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

import mosaic

from .. import Results
from ..device import MANY_ROUNDS, data_sets, normal, race, rates
from .own import SMS, cost_of_checks, variants
from .twins.experts import experts

# Tokens, experts, the choices of a token, N and K: those of Mixtral, of Qwen3-30B-A3B, and of Mixtral over four GPUs.
SHAPES = [(4096, 8, 2, 14336, 4096), (8192, 128, 8, 1536, 2048), (1500, 8, 2, 4096, 3584)]
# M, N, warps and stages.
TWINS = [(128, 256, 8, 4), (128, 256, 8, 3), (128, 128, 4, 3), (64, 256, 4, 4)]


def ours(tile: dict[str, int], kernel: mosaic.Kernel, data: Any) -> Any:
    *inputs, routes, y = data
    kernel.launch(mosaic.Grid(SMS * 128 // tile["m"], 2 * tile["m"]), *inputs, *routes[tile["m"]], y)
    return y


def twin(m: int, n: int, warps: int, stages: int, data: Any) -> Any:
    x, w, gates, routes, y = data
    slots, owners = routes[m]
    tensors = x, TensorDescriptor.from_tensor(w, [1, n, 64]), gates, slots, owners, y
    launch = experts[(len(owners) * cdiv(y.shape[1], n),)]
    launch(*tensors, len(slots), *w.shape[1:], m, n, len(y) // len(x), num_warps=warps, num_stages=stages)
    return y


def route(chosen: Any, height: int) -> Any:
    """The slots, and the expert of each tile of so many rows."""
    groups = chosen.argsort(stable=True).split(chosen.bincount().tolist())
    slots = torch.cat([torch.nn.functional.pad(group, (0, -len(group) % height), value=-1) for group in groups])
    return slots.int(), chosen[slots[::height]].int()


def make(chosen: Any, count: int, n: int, k: int) -> Any:
    routes, gates = {m: route(chosen.flatten(), m) for m in (64, 128)}, torch.rand(chosen.numel(), 1, device="cuda")
    return normal(len(chosen), k), normal(count, n, k), gates + 0.1, routes, normal(chosen.numel(), n)


def reference(chosen: Any, x: Any, w: Any, gates: Any) -> Any:
    y = torch.empty(len(gates), w.shape[1], device="cuda")
    for expert, weights in enumerate(w):
        choices = (chosen.flatten() == expert).nonzero()[:, 0]
        y[choices] = x[choices // chosen.shape[1]].float() @ weights.float().T
    return y * gates


def measure() -> Results:
    for tokens, count, top, n, k in SHAPES:
        contestants = {f"ours/{it[0]}": partial(ours, *it) for it in variants("experts", "experts", top=top)}
        unchecked = variants("experts", "experts", checks=False, top=top, m=128, n=256)
        contestants |= {f"unchecked/{it[0]}": partial(ours, *it) for it in unchecked}
        contestants |= {f"triton/{it}": partial(twin, *it) for it in TWINS}
        chosen = torch.rand(tokens, count, device="cuda").topk(top).indices
        sets = data_sets(partial(make, chosen, count, n, k), 2 * count * n * k)
        seconds = race(contestants, sets, reference(chosen, *sets[0][:3]), 4e-3, rounds=MANY_ROUNDS)
        case = f"experts {tokens}x{n}x{k}, {top} of {count}"
        row = rates("ports", case, "TFLOP/s", 2e-12 * tokens * top * n * k, seconds)
        yield row, cost_of_checks(row)
