"""The method for cases that are drawn from a seed. `MOSAIC_BENCH_SEED` draws others: tune on those, never on the default's.

Each case is timed back to back in a graph, and alone after a flush of the L2 cache. Its row has the way in which Mosaic does
worse against its best peer.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from statistics import geometric_mean
from typing import Any

import torch

from . import Bounds, Failure, Result, Results, isolated, overall, sweep
from .device import check_call, data_sets, race_alone, race_in_graph, rates

TOLERANCE = 1e-2
Contestants = Mapping[str, Callable[[Any], Any]]


@dataclass
class Case:
    """Only its functions use the GPU, or import a peer. `make` gives a set of data, which the others take."""

    name: str
    unit: str
    work: float
    make: Callable[[], Any]
    bytes_each: int
    contestants: Contestants
    reference: Callable[[Any], Any]


Family = Callable[[Random], Iterator[Case]]


def between(draw: Random, least: int, most: int) -> int:
    """Each octave is as likely as any other."""
    return round(float(least * (most / least) ** draw.random()))


def cases(family: Family) -> list[Case]:
    return list(family(Random(int(os.environ.get("MOSAIC_BENCH_SEED", "0")))))


def try_out(case: Case, sets: list[Any]) -> dict[str, Failure]:
    """The contestants that cannot race. The others have made what they need of each set, which no capture may do."""
    reference, failures = case.reference(sets[0]), {}
    for name, call in case.contestants.items():
        try:
            check_call(name, call, sets[0], reference, TOLERANCE)
            for data in sets[1:]:
                call(data)
        except Exception as error:
            failures[name] = Failure.of(f"{case.name}, {name}", error)
        # After a fault of the GPU this raises, and nobody else gets the blame.
        torch.cuda.synchronize()
    return failures


def worse_way(group: str, family: Family, index: int) -> list[Result]:
    case = cases(family)[index]
    sets = data_sets(case.make, case.bytes_each)
    failures = try_out(case, sets)
    able = {name: call for name, call in case.contestants.items() if name not in failures}
    if not any(name.startswith("ours") for name in able):
        return [(None, list(failures.values()))]
    torch.cuda.empty_cache()
    ways = {"in a graph": race_in_graph(able, sets), "alone": race_alone(able, sets[0])}
    rows = {way: rates(group, f"untuned {case.name}, {way}", case.unit, case.work, it) for way, it in ways.items()}
    ratios = {way: row.ratio for way, row in rows.items() if row.peers}
    row = rows[min(ratios, key=ratios.__getitem__, default="alone")]
    row = replace(row, ways=ratios, failed=list(failures))
    if sweep.most_candidates() and ratios:
        calls = sweep.candidates(next(call for name, call in able.items() if name.startswith("ours")), sets[0])
        failures |= try_out(replace(case, contestants=calls), sets)
        peers = {way: case.work / max(it.peers.values()) for way, it in rows.items()}
        calls = {name: call for name, call in calls.items() if name not in failures}
        row.candidates = sweep.timed(calls, sets, peers) if calls else []
    return [(row, list(failures.values()))]


def call_peer(family: Family, index: int, name: str) -> None:
    case = cases(family)[index]
    case.contestants[name](case.make())


def compile_peer(peer: str, *families: Family) -> None:
    """Has a peer that takes seconds for each kernel compile them all side by side."""
    isolated.rehearse(
        partial(call_peer, family, index, name)
        for family in families
        for index, case in enumerate(cases(family))
        for name in case.contestants
        if name.startswith(peer)
    )


def summed_up(group: str, family: Family, of_mean: Bounds | None, of_worst: Bounds | None) -> Results:
    """The rows of a family, and then the targets for their geometric mean and for the worst."""
    names, ratios = [f"{at + 1}: {case.name}" for at, case in enumerate(cases(family))], []
    works = {name: partial(worse_way, group, family, at) for at, name in enumerate(names)}
    for row, failures in isolated.in_turn(works, isolated.PATIENCE + 3 * sweep.most_candidates()):
        yield row, failures
        if row and not failures:
            ratios.append(row.ratio)
    what = f"{group}, {family.__name__.replace('_', ' ')}: ours / the best peer"
    if of_mean:
        yield None, [overall(f"{what}, the geometric mean", geometric_mean, ratios, len(names), of_mean)]
    if of_worst:
        yield None, [overall(f"{what}, the worst", min, ratios, len(names), of_worst)]
