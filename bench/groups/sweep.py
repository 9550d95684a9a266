"""Times the configurations that an operator could have chosen for a case, to check and to fit its choice."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from mosaic import _native

from . import Candidate
from .device import race_alone, race_in_graph

ROUNDS = 5
Call = Callable[[Any], Any]


def most_candidates() -> int:
    """What `--sweep` has asked for, or 0."""
    return int(os.environ.get("MOSAIC_BENCH_SWEEP", "0"))


def under(trial: _native.Trial, call: Call, data: Any) -> Any:
    with trial:
        return call(data)


def candidates(call: Call, data: Any) -> dict[str, Call]:
    """Our call with each configuration, by its description. The first is the operator's own choice."""
    under(first := _native.Trial(0), call, data)
    listed = first.candidates()[: most_candidates()]
    calls: dict[str, Call] = {name: partial(under, _native.Trial(rank), call) for rank, name in enumerate(listed)}

    def compile_one(one: Call) -> None:
        # It fails again when its result is checked.
        with suppress(Exception):
            one(data)

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        threads.map(compile_one, calls.values())
    return calls


def timed(calls: dict[str, Call], sets: list[Any], peers: dict[str, float]) -> list[Candidate]:
    """Each one's speed against the best peer, whose seconds `peers` has for each way of timing."""
    ways = {"in a graph": race_in_graph(calls, sets, rounds=ROUNDS), "alone": race_alone(calls, sets[0])}
    return [Candidate(name, {way: seconds / ways[way][name] for way, seconds in peers.items()}) for name in calls]
