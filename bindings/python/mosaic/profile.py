"""Where the time goes: a `Profiler` for timelines and tables, `measure` for one number, and names for NVIDIA's tools.

Times are in seconds. `device` is `cuda`, `cuda:N`, `sim` or `auto`, and the default is `MOSAIC_DEVICE`. A `stream` is a
library's stream or its handle, and the default is PyTorch's current stream, or else CUDA's default stream.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Literal, Self

from . import _native
from ._errors import ArgumentError, Error

__all__ = [
    "Access",
    "Activity",
    "KernelSummary",
    "Measurement",
    "Profile",
    "Profiler",
    "RegionSummary",
    "load_cupti",
    "measure",
    "range",
    "set_context_name",
    "set_device_name",
    "set_stream_name",
]


@dataclass(frozen=True)
class KernelSummary:
    """The runs of one kernel with one block size. What is not known is `None`, as are times on the simulator."""

    name: str
    calls: int
    calls_in_graphs: int
    time: float | None
    shortest: float | None
    threads: int
    registers: int
    spill_bytes: int | None
    shared_bytes: int
    occupancy: float | None


@dataclass(frozen=True)
class RegionSummary:
    """The recorded passes through one region. `share` is its part of the time of the warps that pass through it."""

    kernel: str
    name: str
    passes: int
    time: float | None
    cycles: int | None
    share: float | None


@dataclass(frozen=True)
class Activity:
    """A piece of a stream's work. On the simulator its times are the host's."""

    kind: Literal["kernel", "memcpy", "memset"]
    name: str
    stream: str
    start: float
    duration: float
    in_graph: bool
    blocks: tuple[int, int, int] | None
    threads: tuple[int, int, int] | None
    bytes: int | None


@dataclass(frozen=True)
class Access:
    """What a source line's accesses cost on the simulator: passes over shared memory's banks, or global sectors."""

    memory: Literal["shared", "global"]
    kernel: str
    file: str | None
    line: int | None
    requests: int
    cost: int
    ideal: int


@dataclass(frozen=True)
class Measurement:
    """A time, and how it was measured. Only times with the same method can be compared."""

    time: float
    method: Literal["cupti", "events", "simulator"]


class Profile:
    """What a `Profiler` has seen. It prints as a table, and `warnings` says what is missing from it."""

    def __init__(self, native: _native.Profile):
        self._native = native
        self.is_simulated, self.dropped_records, self.dropped_regions, self.warnings = native.facts()

    @cached_property
    def kernels(self) -> list[KernelSummary]:
        """Each kernel, the one that took longest first."""
        return [KernelSummary(*row) for row in self._native.kernels()]

    @cached_property
    def regions(self) -> list[RegionSummary]:
        """Each region of the kernels that were compiled with `regions=True`."""
        return [RegionSummary(*row) for row in self._native.regions()]

    @cached_property
    def activities(self) -> list[Activity]:
        """The kernels, copies and fills, in the order in which they started."""
        return [Activity(*row) for row in self._native.activities()]

    @cached_property
    def accesses(self) -> list[Access]:
        """On the simulator, each source line that accesses memory, the most wasteful first."""
        return [Access(*row) for row in self._native.accesses()]

    def chrome_trace(self) -> str:
        """The timeline in Chrome's trace format, which Perfetto opens."""
        return self._native.chrome_trace()

    def html(self) -> str:
        """One page with a zoomable timeline and the tables."""
        return self._native.html()

    def write_trace(self, path: str | PathLike[str]) -> None:
        """Writes `chrome_trace` to a file, whole or not at all."""
        self._native.write(path, self.chrome_trace())

    def write_html(self, path: str | PathLike[str]) -> None:
        """Writes `html` to a file, whole or not at all."""
        self._native.write(path, self.html())

    def __str__(self) -> str:
        return self._native.text()


class Profiler:
    """Records from now until `finish`, or until its `with` block ends. On a GPU it sees every library's work.

    `records` limits the activities that are kept. The last `region_launches` launches of each kernel record regions in
    their first `region_blocks` blocks, where each warp has room for `region_capacity` passes.
    """

    def __init__(
        self,
        device: str | None = None,
        *,
        records: int | None = None,
        region_blocks: int | None = None,
        region_capacity: int | None = None,
        region_launches: int | None = None,
    ):
        limits = (records, region_blocks, region_capacity, region_launches)
        for limit in limits:
            if limit is not None and not (isinstance(limit, int) and 0 <= limit < 2**64):
                message = f"a profiler's limit must be a whole number that is not negative, and is {limit!r}"
                raise ArgumentError(message, 10_001, "MOSAIC_ERROR_INVALID_ARGUMENT")
        self._native = _native.Profiler(device, limits)
        self._profile: Profile | None = None

    def finish(self) -> Profile:
        """Waits for the device, and stops. Later calls give the same profile."""
        if self._profile is None:
            self._profile = Profile(self._native.finish())
        return self._profile

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        try:
            self.finish()
        except Error:
            # The block's own exception says more than the failure that follows from it.
            if raised is None:
                raise


def measure(work: Callable[[], object], *, device: str | None = None, stream: object = None) -> Measurement:
    """Calls `work` once, and gives the device time of what it submits to `stream`, without the gaps between launches."""
    return Measurement(*_native.measure(work, device, stream))


@contextmanager
def range(name: str) -> Iterator[None]:
    """Names a stretch of this thread's time, for profiles and NVIDIA's tools. It is also a decorator."""
    _native.push_range(name)
    try:
        yield
    finally:
        _native.pop_range()


def set_stream_name(name: str, stream: object = None, *, device: str | None = None) -> None:
    """Renames a stream in errors, profiles and NVIDIA's tools."""
    _native.set_stream_name(name, device, stream)


def set_device_name(name: str, *, device: str | None = None) -> None:
    """Renames a device in errors, profiles and NVIDIA's tools."""
    _native.set_device_name(name, device)


def set_context_name(name: str, *, device: str | None = None) -> None:
    """Renames a device's context in errors, profiles and NVIDIA's tools."""
    _native.set_context_name(name, device)


def load_cupti(path: str | PathLike[str] | None = None) -> Path:
    """Loads CUPTI from a file, a folder or a toolkit, or else finds it as a profiler would. Gives the library's path."""
    return _native.load_cupti(path)
