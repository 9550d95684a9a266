"""The one method of every group that measures time on the device.

Each contestant's result is checked first. Its calls are then captured in a CUDA graph, so that no host time counts, and
they go round several sets of random normal data, so that none stays in the L2 cache. In each round the contestants take
turns, in a new random order, and each replay lies between two events. The figure is the median over the rounds.
"""

import math
import random
import statistics
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from . import AtLeast, Row, Target

Data = TypeVar("Data")

WARM_UP_ROUNDS = 2
ROUNDS = 15
# A replay varies by up to 3%, so it takes this many to tell a difference of 1%.
MANY_ROUNDS = 80
# A replay is at least about this long, which makes the events' own cost small.
REPLAY_SECONDS = 2e-3


def normal(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(shape, device="cuda", dtype=dtype)


def data_sets(make: Callable[[], Data], bytes_each: int) -> list[Data]:
    """So many results of `make` that four times the L2 cache has passed before one is used again."""
    cache = torch.cuda.get_device_properties().L2_cache_size
    return [make() for _ in range(min(1 + math.ceil(4 * cache / bytes_each), 64))]


def check(name: str, got: Any, reference: Any, tolerance: float) -> None:
    """Fails unless each row is within `tolerance` of the reference's, by their norms. A vector is one row."""
    reference = reference.double()
    assert reference.any(), f"the reference for {name} is all zeros"
    # A row of zeros must be exact.
    norms = reference.norm(dim=-1).clamp(min=torch.finfo(torch.float64).tiny)
    error = ((got.reshape(reference.shape).double() - reference).norm(dim=-1) / norms).max().item()
    if not error <= tolerance:
        raise AssertionError(f"{name} is off by {error:.2e}, and may be by {tolerance:.2e}")


def check_call(name: str, call: Callable[[Data], Any], data: Data, reference: Any, tolerance: float) -> None:
    """Calls a contestant, and compares its result with the reference unless it is a copy."""
    result = call(data)
    if not name.startswith("copy"):
        check(name, result, reference, tolerance)
        # The next contestant may write to the same tensor.
        result.zero_()


def _timer(work: Callable[[], object], calls: int, before: Callable[[], object] | None = None) -> Callable[[], float]:
    """Captures `work`. What it gives replays that, and returns the seconds of one of its `calls`.

    `before`, or else one more replay, keeps the device busy while the host submits the one that counts.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        # JAX polls its streams on a thread of its own, which would break a capture in the default mode.
        graph.capture_begin(capture_error_mode="thread_local")
        work()
        graph.capture_end()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def replay() -> float:
        (before or graph.replay)()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / calls

    return replay


def _replayer(call: Callable[[Data], object], sets: Sequence[Data], laps: int) -> Callable[[], float]:
    """The timer of `laps` calls on each set."""
    # While a result is held, the next call cannot write to the same memory.
    results: deque[object] = deque(maxlen=len(sets) - 1)
    return _timer(lambda: results.extend(call(data) for _ in range(laps) for data in sets), laps * len(sets))


def race(
    contestants: Mapping[str, Callable[[Data], Any]],
    sets: Sequence[Data],
    reference: Any,
    tolerance: float,
    self_timed: Mapping[str, Callable[[int], float]] | None = None,
    rounds: int = ROUNDS,
) -> dict[str, float]:
    """The median seconds of one call of each contestant, which takes a set of data and returns its result.

    `reference` is the result for the first set; only a copy is not compared with it. Contestants named `peer/variant`
    are configurations of one peer, which gets the time of its best. Those in `self_timed` cannot be captured: they take
    the same turns, go round the sets as many times as they are told, and return their own seconds.
    """
    for name, call in contestants.items():
        check_call(name, call, sets[0], reference, tolerance)
    return race_in_graph(contestants, sets, self_timed, rounds)


def race_in_graph(
    contestants: Mapping[str, Callable[[Data], Any]],
    sets: Sequence[Data],
    self_timed: Mapping[str, Callable[[int], float]] | None = None,
    rounds: int = ROUNDS,
) -> dict[str, float]:
    """The same for contestants that have been checked."""
    torch.cuda.synchronize()
    laps = math.ceil(REPLAY_SECONDS / (_replayer(next(iter(contestants.values())), sets, 1)() * len(sets)))
    turns = [(name, _replayer(call, sets, laps)) for name, call in contestants.items()]
    turns.extend((name, partial(replay, laps)) for name, replay in (self_timed or {}).items())
    return _take_turns(turns, rounds)


def race_alone(contestants: Mapping[str, Callable[[Data], Any]], data: Data) -> dict[str, float]:
    """The same for single calls, each after the L2 cache has been flushed. It checks no result."""
    flush = torch.empty(2 * torch.cuda.get_device_properties().L2_cache_size, dtype=torch.int32, device="cuda")
    # Reading it after writing it leaves the cache nothing to write back.
    turns = [(name, _timer(partial(call, data), 1, lambda: flush.zero_().max())) for name, call in contestants.items()]
    return _take_turns(turns, 2 * ROUNDS)


def _take_turns(turns: list[tuple[str, Callable[[], float]]], rounds: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name, _ in turns}
    order = random.Random(0)
    for _ in range(WARM_UP_ROUNDS + rounds):
        # At its power limit a GPU's clock depends on what ran just before, so nobody may always follow the same one.
        order.shuffle(turns)
        for name, replay in turns:
            samples[name].append(replay())
    best: dict[str, float] = {}
    for name, seconds in samples.items():
        peer = name.partition("/")[0]
        best[peer] = min(best.get(peer, math.inf), statistics.median(seconds[WARM_UP_ROUNDS:]))
    return best


def rates(group: str, case: str, unit: str, work: float, seconds: Mapping[str, float]) -> Row:
    """A row of `work` per second, where `work` counts gigabytes or teraflops."""
    peers = {name: work / time for name, time in seconds.items()}
    return Row(group, case, unit, peers.pop("ours"), peers)


def against_copy(
    group: str,
    case: str,
    contestants: Mapping[str, Callable[[Data], Any]],
    make: Callable[[], Data],
    reference: Callable[[Data], Any],
    moved: int,
    floor_and_aim: tuple[float, float] | None = None,
) -> tuple[Row, list[Target]]:
    """Races bf16 contestants that must read and write `moved` bytes in all, beside a copy that moves as many."""
    sets = data_sets(lambda: (make(), normal(moved // 4), normal(moved // 4)), moved)

    def on_own_data(call: Callable[[Data], Any]) -> Callable[[tuple[Data, Any, Any]], Any]:
        return lambda data: call(data[0])

    everyone = {name: on_own_data(call) for name, call in contestants.items()}
    everyone["copy/driver"] = lambda data: data[2].copy_(data[1])
    everyone["copy/kernel"] = lambda data: torch.mul(data[1], 1, out=data[2])
    row = rates(group, case, "GB/s", moved / 1e9, race(everyone, sets, reference(sets[0][0]), 1e-2))
    return row, [AtLeast("ours / copy", row.ours / row.peers["copy"], *floor_and_aim)] if floor_and_aim else []
