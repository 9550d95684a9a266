"""Runs cases in other processes, since a kernel that faults or hangs spoils its process for all later ones."""

import faulthandler
import gc
import multiprocessing
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from functools import partial

import torch

from . import Failure, Result, Results

# The seconds after which a case counts as hung.
PATIENCE = 90
# Each process holds a set of data on the GPU.
SIDE_BY_SIDE = 12

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch"])


def _watched(name: str, case: Callable[[], Sequence[Result]], patience: float) -> Sequence[Result] | Failure:
    faulthandler.dump_traceback_later(patience, exit=True)
    try:
        results = case()
        # Nothing can be given back during a capture, so the next case must find the memory free.
        gc.collect()
        torch.cuda.empty_cache()
        return results
    except Exception as error:
        return Failure.of(name, error)
    finally:
        faulthandler.cancel_dump_traceback_later()


def in_turn(cases: Mapping[str, Callable[[], Sequence[Result]]], patience: float = PATIENCE) -> Results:
    """The results of the cases, which are pickled. They share a process until one fails."""
    left = list(cases.items())
    while left:
        with ProcessPoolExecutor(1, CONTEXT) as pool:
            while left:
                name, case = left.pop(0)
                try:
                    results = pool.submit(_watched, name, case, patience).result()
                except BrokenExecutor:
                    results = Failure(name, f"its process crashed, or hung for {patience} s")
                if isinstance(results, Failure):
                    yield None, [results]
                    break
                yield from results


def _rehearsed(work: Callable[[], object]) -> Sequence[Result]:
    with suppress(Exception):
        work()
    return []


def rehearse(works: Iterable[Callable[[], object]]) -> None:
    """Runs them side by side, to fill compilers' caches on disk. What fails here is reported when it is measured."""
    with suppress(BrokenExecutor), ProcessPoolExecutor(SIDE_BY_SIDE, CONTEXT) as pool:
        for work in works:
            pool.submit(_watched, "a rehearsal", partial(_rehearsed, work), PATIENCE)
