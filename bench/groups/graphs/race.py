"""Whole graphs, in microseconds of the GPU's time, against XLA and Inductor. Mosaic and XLA compile the same JAX function.

XLA cannot be captured in PyTorch's graphs, so all three are timed by CUPTI: the time during which a kernel, a copy or a
fill of theirs was running. Neither the host's time nor a gap between launches counts. As in the other groups, calls go
round several sets of data, the contestants take turns, and the figure is the median over the rounds.

With no GPU, `--small` checks the results on the CPU and the simulator, and the times are the host's.
"""

import math
import multiprocessing
import os
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from statistics import geometric_mean
from typing import Any

import jax
import torch
from torch._inductor import config as inductor_config

import mosaic
import mosaic.jax

from .. import AtLeast, Results, Row, Target, medians, timed
from ..device import data_sets
from . import Selection, in_jax, in_torch
from .cases import CASES
from .data import MOSAIC_DEVICE, ON_GPU, accuracy, finish, for_jax, random, reference

ROUNDS = 7
TURN_SECONDS = 0.01
MOST_LAPS = 20

# Other processes only fill Inductor's caches of code. It tunes its kernels again here, when it has the GPU to itself.
inductor_config.autotune_local_cache = False
inductor_config.compile_threads = 1


def fill_inductors_cache(name: str, is_small: bool) -> None:
    finish(in_torch.compiled(name)(*map(random, CASES[name].at(is_small))))


def compile_all(selection: Selection) -> dict[str, dict[str, Future[Any]]]:
    """For each graph, Mosaic's function and XLA's. No other process uses the GPU while XLA tunes its kernels."""

    def shapes(name: str) -> list[Any]:
        return [jax.ShapeDtypeStruct(it.shape, it.dtype) for it in CASES[name].at(selection.is_small)]

    def ours(name: str) -> Any:
        text = mosaic.jax.to_linalg(getattr(in_jax, name), *shapes(name))
        return mosaic.compile(text, name=f"{name}.mlir", device=MOSAIC_DEVICE).function("main").submit

    def xla(name: str) -> Any:
        return jax.jit(getattr(in_jax, name)).lower(*shapes(name)).compile()

    longest_first = sorted(selection.graphs, key=lambda name: -len(shapes(name)))
    workers = max(len(os.sched_getaffinity(0)) // 2, 1)
    with ThreadPoolExecutor(workers) as threads:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as processes:
            # A failure there happens again in this process, which reports it.
            for name in longest_first * ("inductor" in selection.peers and len(longest_first) > 1):
                processes.submit(fill_inductors_cache, name, selection.is_small)
            compiled = {name: {"ours": threads.submit(ours, name)} for name in longest_first}
        for name in longest_first * ("xla" in selection.peers):
            compiled[name]["xla"] = threads.submit(xla, name)
    return compiled


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """How long any of these starts and durations lasts. An overlap counts once."""
    total, end = 0.0, -math.inf
    for start, duration in sorted(spans):
        total += max(start + duration - max(start, end), 0)
        end = max(end, start + duration)
    return total


def turn(call: Callable[..., Any], sets: Sequence[Sequence[Any]], laps: int) -> float:
    """The seconds of one call."""

    def work() -> None:
        # While a result is held, the next call cannot write to the same memory.
        finish(list(deque((call(*data) for _ in range(laps) for data in sets), maxlen=len(sets) - 1 or 1)))

    if not ON_GPU:
        return timed(work) / (laps * len(sets))
    with mosaic.profile.Profiler("cuda") as profiler:
        work()
    profile = profiler.finish()
    assert len(profile.activities) >= laps * len(sets) and not profile.dropped_records, profile.warnings
    return covered((it.start, it.duration) for it in profile.activities) / (laps * len(sets))


def race(name: str, selection: Selection, compiled: dict[str, Future[Any]]) -> tuple[Row, list[Target]]:
    """A contestant that fails or is wrong is not timed, and misses a target."""
    arguments = CASES[name].at(selection.is_small)
    size = sum(math.prod(it.shape) * getattr(torch, it.dtype).itemsize for it in arguments)

    def make() -> list[Any]:
        return [random(argument) for argument in arguments]

    sets = data_sets(make, size) if ON_GPU else [make()]
    expected, turns = reference(name, sets[0]), {}
    targets: list[Target] = []
    for contestant in ("ours", *selection.peers):
        try:
            call = in_torch.compiled(name) if contestant == "inductor" else compiled[contestant].result()
            own = [for_jax(data) for data in sets] if contestant == "xla" else sets
            verdict = accuracy(name, contestant, call(*own[0]), expected)
        except Exception:
            traceback.print_exc()
            targets.append(AtLeast(f"runs of {contestant}", 0, 1, 1))
            continue
        if verdict.is_met:
            turns[contestant] = partial(turn, call, own)
        else:
            targets.append(verdict)
    lap = max((run(1) * len(sets) for run in turns.values()), default=math.inf)
    laps = min(max(math.ceil(TURN_SECONDS / lap), 1), MOST_LAPS)
    seconds = medians(ROUNDS if ON_GPU else 1, {contestant: partial(run, laps) for contestant, run in turns.items()})
    times = {contestant: 1e6 * time for contestant, time in seconds.items()}
    return Row("graphs", name, "µs", times.pop("ours", math.inf), times), targets


def measure(selection: Selection) -> Results:
    compiled, ratios = compile_all(selection), []
    for name in selection.graphs:
        row, targets = race(name, selection, compiled.pop(name))
        torch.cuda.empty_cache()
        torch.compiler.reset()
        if row.peers and ON_GPU:
            ratios.append(min(row.peers.values()) / row.ours)
            targets.append(AtLeast("our speed / the faster peer's", ratios[-1], 0.60, 1.05))
        if ratios and name == selection.graphs[-1]:
            mean = geometric_mean(ratios) if all(ratios) else 0
            targets.append(AtLeast(f"geometric mean of that over {len(ratios)} graphs", mean, 0.90, 1.05))
        yield row, targets
