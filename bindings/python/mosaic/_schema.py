"""An operator's schema, read from the extension's JSON into plain data that `torch.compile` can trace through.

A call's `values` have an item for each parameter, results included. Each bit of its `save` asks for one saved tensor.
"""

import json
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

# In the order of the extension's enum.
DTYPES = {
    "Bool": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "F8E4M3": "float8_e4m3fn",
    "F8E5M2": "float8_e5m2",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
}


class Test(NamedTuple):
    """That a parameter is set, or has this choice; or the opposite."""

    at: int
    is_tensor: bool
    choice: str | None
    is_negated: bool


# It holds if all the tests of any one list do. `None` always holds.
Condition = tuple[tuple[Test, ...], ...] | None


class Form(NamedTuple):
    """A tensor's type, under a condition."""

    condition: Condition
    variable: str | None
    # Whether it is an `i64[1]`, as a seed is.
    is_one_long: bool


class Parameter(NamedTuple):
    name: str
    role: str
    default: Any
    is_optional: bool
    is_keyword: bool
    forms: tuple[Form, ...]
    # For a `DType`, the type variable that it decides.
    variable: str | None
    returned_if: Condition
    saved_for: tuple[int, ...]
    is_uncast: bool

    @property
    def is_conditional(self) -> bool:
        """Whether it is a tensor that some calls lack."""
        return bool(self.forms) and self.forms[-1].condition is not None


def tagged(value: Any) -> tuple[str, Any]:
    """The name and the contents of a Rust enum's variant."""
    return (value, None) if isinstance(value, str) else next(iter(value.items()))


def holds(condition: Condition, values: Sequence[Any]) -> bool:
    return condition is None or any(all(_passes(test, values[test.at]) for test in tests) for tests in condition)


def _passes(test: Test, value: Any) -> bool:
    if value is None or test.is_tensor:
        return (value is not None) != test.is_negated
    # A branch makes a symbolic answer a plain one.
    if value != 0 if test.choice is None else value == test.choice:
        return not test.is_negated
    return test.is_negated


class Schema:
    def __init__(self, text: str):
        data = json.loads(text)
        self.name: str = data["name"]
        self.doc: str = data["doc"]
        self.autocast: str = data["autocast"]
        self.allowed = {it["name"]: tuple(DTYPES[name] for name in it["allowed"]) for it in data["variables"]}
        self.names = tuple(it["name"] for it in data["parameters"])
        self.tensors = tuple(at for at, it in enumerate(data["parameters"]) if it["forms"])
        self.parameters = tuple(map(self._parameter, data["parameters"]))
        self.results = self._having("Result", "Saved")
        self.arguments = tuple(at for at in range(len(self.names)) if at not in self.results)
        self.saved, self.updated, self.seeds = self._having("Saved"), self._having("Updated"), self._having("Seed")
        self.outs = self._having("Result")
        self.conditional = tuple(at for at, it in enumerate(self.parameters) if it.is_conditional)
        self.defaults = tuple(it.default for it in self.parameters)

    def _having(self, *roles: str) -> tuple[int, ...]:
        return tuple(at for at, it in enumerate(self.parameters) if it.role in roles)

    def _condition(self, data: Any) -> Condition:
        if data is None:
            return None
        return tuple(tuple(map(self._test, tests)) for tests in data["any"])

    def _test(self, data: Any) -> Test:
        at = self.names.index(data["name"])
        return Test(at, at in self.tensors, data["choice"], data["is_negated"])

    def _form(self, data: Any) -> Form:
        elements, axes = data["pattern"]["elements"], data["pattern"]["text"]
        is_one_long = elements == {"OneOf": ["I64"]} and axes == "[1]"
        return Form(self._condition(data["condition"]), elements.get("Variable"), is_one_long)

    def _parameter(self, data: Any) -> Parameter:
        (role, detail), (kind, default) = tagged(data["role"]), tagged(data["default"])
        return Parameter(
            data["name"],
            role,
            struct.unpack("d", struct.pack("Q", default))[0] if kind == "Float" else default,
            data["is_optional"],
            data["is_keyword"],
            tuple(map(self._form, data["forms"])),
            detail if role == "DType" else None,
            self._condition(data["returned_if"]) or (),
            tuple(map(self.names.index, data["saved_for"])),
            data["is_uncast"],
        )

    def with_defaults(self, values: Sequence[Any]) -> list[Any]:
        return [default if value is None else value for value, default in zip(values, self.defaults, strict=True)]

    def form(self, at: int, values: Sequence[Any]) -> Form | None:
        """The type of the tensor at this position, if the call has one."""
        for form in self.parameters[at].forms:
            if holds(form.condition, values):
                return form
        return None

    def is_returned(self, at: int, values: Sequence[Any]) -> bool:
        parameter = self.parameters[at]
        is_wanted = parameter.role == "Result" or holds(parameter.returned_if, values)
        return is_wanted and self.form(at, values) is not None

    def is_made(self, at: int, values: Sequence[Any], save: int) -> bool:
        is_asked = at in self.saved and save >> self.saved.index(at) & 1 == 1
        return self.form(at, values) is not None if is_asked else self.is_returned(at, values)

    def saves_for(self, needs: Sequence[bool]) -> int:
        """The `save` of a call whose parameters need these gradients."""
        wanted = (self.parameters[at].saved_for for at in self.saved)
        return sum(1 << bit for bit, inputs in enumerate(wanted) if not inputs or any(needs[at] for at in inputs))
