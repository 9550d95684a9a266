"""An operator as a Python function, which hands each call to the framework that its tensors belong to."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from . import _native
from ._errors import invalid
from ._schema import Schema, tagged
from ._tuning import Tuner

# Every operator of this process, and what a framework does with each new one.
_OPERATORS: list["Operator"] = []
_LISTENERS: list[Callable[["Operator"], None]] = []

# A real `def` gives Python's own errors for a bad call, and is what `torch.compile` and `help` understand.
_SOURCE = """
def make(_operator, _quick, _modules, _defaults):
    def {name}({signature}):
        _values = ({values},)
        if out is not None:
            _values = _operator.with_out(_values, out)
        _torch = _modules.get("torch")
        if _torch is not None and not _torch.compiler.is_dynamo_compiling() and _operator.tuner is None:
            _result = _quick(_values, stream, _operator)
            if _result is not NotImplemented:
                return _result
        return _operator.dispatch(_values, stream)

    return {name}
"""


class Gradient(NamedTuple):
    """Each source is `Forward`, `Cotangent` or `Backward` with a position, `Needs` with several, or `Nothing`."""

    backward: "Operator"
    arguments: list[tuple[str, Any]]
    gradients: list[tuple[str, Any]]

    def values(self, forward: Sequence[Any], needs: Sequence[bool], cotangent: Callable[[int, bool], Any]) -> list[Any]:
        """Those of the backward call. `cotangent` is told a result's position, and whether `None` will do."""
        schema = self.backward.schema
        values = list(schema.defaults)
        for at, (kind, source) in enumerate(self.arguments):
            if kind == "Forward" and forward[source] is not None:
                values[at] = forward[source]
            elif kind == "Cotangent":
                values[at] = cotangent(source, schema.parameters[at].is_optional)
            elif kind == "Needs":
                values[at] = any(needs[it] for it in source)
        for at in schema.conditional:
            if values[at] is not None and schema.form(at, values) is None:
                values[at] = None
        return values

    def kept(self, forward: Sequence[Any], needs: Sequence[bool]) -> list[int]:
        """The positions of the forward call's tensors that the backward call may take."""
        values = self.values(forward, needs, lambda at, _: True)
        taken = (self.arguments[at] for at in self.backward.schema.tensors if values[at] is not None)
        return [source for kind, source in taken if kind == "Forward"]

    def takes_cotangent(self, at: int) -> bool:
        return ("Cotangent", at) in self.arguments or ("Cotangent", at) in self.gradients


class Operator:
    def __init__(self, native: _native.Operator):
        self.native, self.namespace, self.schema = native, native.namespace, Schema(native.schema())
        self.name = self.schema.name
        self.gradient: Gradient | None = None
        self.tuner: Tuner | None = None
        self.function = self._make_function()

    def _make_function(self) -> Callable[..., Any]:
        schema, positional, keywords = self.schema, list[str](), list[str]()
        for at, parameter in enumerate(schema.parameters):
            has_default = parameter.is_optional or parameter.is_conditional or parameter.role == "Seed"
            text = f"{parameter.name}=_defaults[{at}]"
            if parameter.role == "Saved" or (parameter.is_keyword and parameter.role != "Result"):
                keywords.append(text if has_default else parameter.name)
            elif parameter.role != "Result":
                positional.append(text if has_default or "=" in "".join(positional) else parameter.name)
        signature = ", ".join([*positional, "*", *keywords, "out=None", "stream=None"])
        values = ", ".join("None" if at in schema.outs else name for at, name in enumerate(schema.names))
        scope: dict[str, Any] = {}
        try:
            source = _SOURCE.format(name=self.name, signature=signature, values=values)
            exec(compile(source, f"<operator {self.name}>", "exec"), globals(), scope)
        except SyntaxError as error:
            raise invalid(self.name, f"Python cannot have the parameters ({signature}): {error.msg}") from None
        function: Any = scope["make"](self, self.native.quick, sys.modules, schema.defaults)
        function.__doc__, function.__qualname__, function.__module__ = schema.doc, self.name, "mosaic.kernels"
        function.autotune = self._autotune
        return function  # type: ignore[no-any-return]

    def _autotune(self, **candidates: Iterable[Any]) -> Tuner:
        """From now on, a call that leaves these optional parameters out gets the values that are fastest for its shapes."""
        self.tuner = Tuner(self.schema, candidates)
        return self.tuner

    def with_out(self, values: Sequence[Any], out: Any) -> tuple[Any, ...]:
        outs, placed = out if isinstance(out, tuple | list) else (out,), list(values)
        if len(outs) > len(self.schema.outs):
            raise invalid(self.name, f"`out` has {len(outs)} tensors, and there are {len(self.schema.outs)} results")
        for index, tensor in enumerate(outs):
            placed[self.schema.outs[index]] = tensor
        return tuple(placed)

    @cached_property
    def find_node(self) -> Callable[..., Any]:
        from . import _torch_autograd, _torch_calls

        return _torch_autograd.node_finder(self, _torch_calls.call)

    def dispatch(self, given: Sequence[Any], stream: object) -> Any:
        schema, values = self.schema, self.schema.with_defaults(given)
        torch, updated = sys.modules.get("torch"), []
        if torch is not None and any(isinstance(values[at], torch.Tensor) for at in schema.tensors):
            from . import _torch_calls

            results = _torch_calls.call(self, values, stream)
        elif self._is_for_jax(values):
            from . import _jax_operators

            if stream is not None:
                raise invalid(self.name, "`stream` is given, and XLA chooses the stream for arrays of JAX")
            results = _jax_operators.call(self, values)
            updated = [results[at] for at in schema.updated if values[at] is not None]
        else:
            results = self.run(values, 0, stream)
        returned = [results[at] for at in schema.results if schema.is_returned(at, values)] + updated
        return returned[0] if len(returned) == 1 else tuple(returned) if returned else None

    def _is_for_jax(self, values: Sequence[Any]) -> bool:
        jax = sys.modules.get("jax")
        if jax is None or any(values[at] is not None for at in self.schema.results):
            return False
        tensors = [values[at] for at in self.schema.tensors if values[at] is not None]
        return any(isinstance(it, jax.core.Tracer if index else jax.Array) for index, it in enumerate(tensors))

    def run(self, values: Sequence[Any], save: int, stream: object = None) -> list[Any]:
        """Launches it on tensors that have memory, and gives each result in its parameter's place."""
        if self.tuner is not None:
            values = self.tuner.complete(values, lambda trial: self.native.run(tuple(trial), save, stream))
        return self.native.run(tuple(values), save, stream)


def adopt(natives: Sequence[_native.Operator]) -> dict[str, Callable[..., Any]]:
    """The function of each operator of one namespace."""
    operators = {operator.name: operator for operator in map(Operator, natives)}
    for operator in operators.values():
        if gradient := json.loads(operator.native.gradient()):
            name, arguments, gradients = gradient
            operator.gradient = Gradient(operators[name], [*map(tagged, arguments)], [*map(tagged, gradients)])
        _OPERATORS.append(operator)
        for listen in _LISTENERS:
            listen(operator)
    return {name: operator.function for name, operator in operators.items()}


def for_each(listen: Callable[[Operator], None]) -> None:
    """Calls `listen` with every operator, now or when it is loaded."""
    _LISTENERS.append(listen)
    for operator in _OPERATORS:
        listen(operator)
