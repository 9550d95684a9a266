"""The groups of `peers.py`. Each is a module whose `measure` yields rows, each with the targets that it must meet."""

import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass
class Candidate:
    """One of an operator's configurations, with its ratio to the best peer by each way of timing."""

    config: str
    ways: dict[str, float]


@dataclass
class Row:
    group: str
    case: str
    unit: str
    ours: float
    peers: dict[str, float]
    # Of kernel code, for a port.
    lines: dict[str, int] = field(default_factory=dict)
    # The ratio by each way of timing, for a case that has several.
    ways: dict[str, float] = field(default_factory=dict)
    # The contestants that could not race.
    failed: list[str] = field(default_factory=list)
    # After a sweep, in the operator's order.
    candidates: list[Candidate] = field(default_factory=list)

    @property
    def ratio(self) -> float:
        """Of our rate to the best peer's."""
        return self.ours / max(self.peers.values())


@dataclass
class AtMost:
    """A target for a ratio."""

    what: str
    ratio: float
    limit: float

    @property
    def is_met(self) -> bool:
        return self.ratio <= self.limit

    def __str__(self) -> str:
        return f"{self.what}: {self.ratio:.3g}, at most {self.limit}: {'met' if self.is_met else 'MISSED'}"


@dataclass
class AtLeast:
    """A floor for a ratio, and the aim above it."""

    what: str
    ratio: float
    floor: float
    aim: float

    @property
    def is_met(self) -> bool:
        return self.ratio >= self.floor

    def __str__(self) -> str:
        verdict = "met" if self.ratio >= self.aim else "floor met" if self.is_met else "MISSED"
        return f"{self.what}: {self.ratio:.3f}, at least {self.floor}, aim {self.aim}: {verdict}"


@dataclass
class Failure:
    """What could not be measured. It counts as a missed target."""

    what: str
    reason: str
    is_met = False

    @staticmethod
    def of(what: str, error: Exception) -> "Failure":
        """It also prints the traceback."""
        traceback.print_exception(error)
        return Failure(what, f"{type(error).__name__}: {error}".splitlines()[0])

    def __str__(self) -> str:
        return f"{self.what}: FAILED: {self.reason}"


Target = AtMost | AtLeast | Failure
# A failure, or a target for several rows, may come with no row.
Result = tuple[Row | None, Sequence[Target]]
Results = Iterator[Result]
# A floor and an aim.
Bounds = tuple[float, float]


def overall(
    what: str, statistic: Callable[[list[float]], float], ratios: list[float], cases: int, bounds: Bounds
) -> Target:
    """A target for the ratios of so many cases, which is missed if any case has none."""
    if len(ratios) == cases:
        return AtLeast(what, statistic(ratios), *bounds)
    figure = f", and give {statistic(ratios):.3f}" if ratios else ""
    return Failure(what, f"only {len(ratios)} of {cases} cases are whole{figure}")


def timed(work: Callable[[], object]) -> float:
    """Seconds."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(rounds: int, contestants: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """The median of what each contestant returns. They take turns, and a first round warms them up."""
    samples = [{name: run() for name, run in contestants.items()} for _ in range(rounds + 1)][1:]
    return {name: statistics.median(sample[name] for sample in samples) for name in contestants}


def against(row: Row, limit: float, *peers: str) -> list[AtMost]:
    return [AtMost(f"ours / {peer}", row.ours / row.peers[peer], limit) for peer in peers]
