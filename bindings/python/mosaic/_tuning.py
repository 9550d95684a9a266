"""Chooses an operator's optional scalars by timing the candidates."""

import copy
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from . import _native
from ._errors import ArgumentError, CompileError, invalid
from ._schema import Schema

# A candidate is timed over this many calls, or over fewer that take this long.
_MOST_CALLS, _SECONDS = 20, 0.02
# How far a result may lie from the first candidate's, relative to its largest element: a few roundings of bfloat16.
_TOLERANCE = 2**-6

Trial = Callable[[Sequence[Any]], Sequence[Any]]


class Tuner:
    """`choices` has the values that won for each kind of call so far."""

    def __init__(self, schema: Schema, candidates: Mapping[str, Iterable[Any]]):
        self._schema = schema
        self._candidates = {name: list(values) for name, values in candidates.items()}
        self.choices: dict[tuple[Any, ...], dict[str, Any]] = {}
        tunable = [it.name for it in schema.parameters if it.is_optional and it.default is None and not it.forms]
        for name, values in self._candidates.items():
            if name not in tunable or not values:
                raise invalid(schema.name, f"`{name}` needs candidates, and must be an optional scalar: {tunable}")

    def complete(self, values: Sequence[Any], trial: Trial) -> list[Any]:
        """The values, with the best for each that is left out. `trial` runs a call."""
        schema = self._schema
        free = {name: it for name, it in self._candidates.items() if values[schema.names.index(name)] is None}
        if not free:
            return list(values)
        key = tuple(_kind(value) if at in schema.tensors else value for at, value in enumerate(values))
        choice = self.choices.get(key)
        if choice is None:
            choices = [dict(zip(free, each, strict=True)) for each in itertools.product(*free.values())]
            # Waiting for a trial would ruin a capture.
            choice = choices[0] if _is_capturing() else self.choices.setdefault(key, self._race(values, choices, trial))
        return self._with(values, choice)

    def _with(self, values: Sequence[Any], choice: Mapping[str, Any]) -> list[Any]:
        return [choice.get(name, value) for name, value in zip(self._schema.names, values, strict=True)]

    def _race(self, values: Sequence[Any], choices: Sequence[dict[str, Any]], trial: Trial) -> dict[str, Any]:
        schema, times, refusals = self._schema, dict[int, float](), list[Exception]()
        expected: list[Any] = []
        for index, choice in enumerate(choices):
            own = self._with(values, choice)
            for at in schema.results + schema.updated:
                own[at] = None if at in schema.results else _copy(own[at])
            try:
                results = trial(own)
            except (ArgumentError, CompileError) as error:
                refusals.append(error)
                continue
            written = [_copy(own[at]) if results[at] is None else results[at] for at in schema.results + schema.updated]
            expected = expected or written
            if not all(map(_agree, written, expected)):
                raise invalid(schema.name, f"the candidates {choices[next(iter(times))]} and {choice} disagree")
            times[index] = _seconds(trial, own)
        if not times:
            raise refusals[0]
        return choices[min(times, key=times.__getitem__)]


def _kind(tensor: Any) -> Any:
    if tensor is None:
        return None
    strides = tensor.stride() if hasattr(tensor, "stride") else getattr(tensor, "strides", None)
    return str(tensor.dtype), tuple(tensor.shape), strides, str(getattr(tensor, "device", None))


def _copy(tensor: Any) -> Any:
    return tensor.detach().clone() if hasattr(tensor, "detach") else copy.copy(tensor)


def _is_capturing() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _agree(got: Any, expected: Any) -> bool:
    if expected is None or not math.prod(expected.shape):
        return True
    got, expected = (it.detach().float() if hasattr(it, "detach") else it.astype("float32") for it in (got, expected))
    is_finite = abs(expected) < math.inf
    largest = abs(expected[is_finite]).max() if is_finite.any() else 0
    is_same = (got == expected) | ((got != got) & (expected != expected))
    return bool((is_same | (abs(got - expected) <= _TOLERANCE * largest)).all())


def _seconds(trial: Trial, values: Sequence[Any]) -> float:
    def time_of(calls: int) -> float:
        _native.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            results = trial(values)
        for result in results:
            getattr(result, "block_until_ready", bool)()
        _native.synchronize()
        return (time.perf_counter() - start) / calls

    once = time_of(1)
    return once if once > _SECONDS else time_of(min(_MOST_CALLS, math.ceil(_SECONDS / once)))
