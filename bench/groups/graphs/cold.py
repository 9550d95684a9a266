"""The seconds from a graph's Python function to its first result, with no cache, against XLA and Inductor.

Each graph has a process of its own, in which each contestant has compiled one other small function. So nothing is left of
another graph, not even XLA's tuning, which it keeps in memory. The processes start together, and then take turns.
"""

import math
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import geometric_mean
from typing import Any

import jax
import torch
from torch._inductor.async_compile import AsyncCompile

import mosaic.jax

from .. import AtLeast, AtMost, Results, Row, Target
from . import Selection, in_jax, in_torch
from .cases import CASES, Argument
from .data import MOSAIC_DEVICE, ON_GPU, accuracy, finish, for_jax, random, reference

JAX_COMPILERS: dict[str, Callable[..., Any]] = {
    "ours": partial(mosaic.jax.jit, device=MOSAIC_DEVICE, cache="none"),
    "xla": jax.jit,
}


def warm_up(selection: Selection, caches: str) -> None:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor", TRITON_CACHE_DIR=f"{caches}/triton")

    def other(x: Any) -> Any:
        return (x @ x * 3).sum(1)

    x = random(Argument((64, 64)))
    for contestant in ("ours", *selection.peers):
        if contestant == "inductor":
            finish(torch.compile(other)(x))
            AsyncCompile.wait_pool_ready()
        else:
            finish(JAX_COMPILERS[contestant](other)(*for_jax([x])))


def first_results(name: str, selection: Selection) -> tuple[Row, list[Target]]:
    tensors = [random(argument) for argument in CASES[name].at(selection.is_small)]
    # This also loads the libraries that the peers call.
    expected, arrays, times = reference(name, tensors), for_jax(tensors), {}
    targets: list[Target] = []
    for contestant in ("ours", *selection.peers):
        jax.clear_caches()
        start = time.perf_counter()
        try:
            if contestant == "inductor":
                results = finish(in_torch.compiled(name)(*tensors))
            else:
                results = finish(JAX_COMPILERS[contestant](getattr(in_jax, name))(*arrays))
        except Exception:
            traceback.print_exc()
            targets.append(AtLeast(f"runs of {contestant}", 0, 1, 1))
            continue
        seconds, verdict = time.perf_counter() - start, accuracy(name, contestant, results, expected)
        if verdict.is_met:
            times[contestant] = seconds
        else:
            targets.append(verdict)
    row = Row("graph-compile", name, "s", times.pop("ours", math.inf), times)
    return row, targets


def measure(selection: Selection) -> Results:
    ratios = []
    for row, targets in rows(selection):
        if row.peers and ON_GPU:
            ratios.append(row.ours / min(row.peers.values()))
        if ratios and row.case == selection.graphs[-1]:
            what = f"ours / the faster peer, the geometric mean over {len(ratios)} graphs"
            targets = [*targets, AtMost(what, geometric_mean(ratios), 0.5)]
        yield row, targets


def rows(selection: Selection) -> Iterator[tuple[Row, list[Target]]]:
    cores = len(os.sched_getaffinity(0))
    for first in range(0, len(selection.graphs), cores):
        with ExitStack() as stack:
            names, spawn = selection.graphs[first : first + cores], multiprocessing.get_context("spawn")
            folders = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in names]
            processes = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in names]
            starts = [it.submit(warm_up, selection, folder) for it, folder in zip(processes, folders, strict=True)]
            for start in starts:
                start.result()
            for name, process in zip(names, processes, strict=True):
                yield process.submit(first_results, name, selection).result()
                # This gives its memory back.
                process.shutdown(wait=False)
