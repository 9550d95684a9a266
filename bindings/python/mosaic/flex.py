"""Closures that change or mask attention's scores, as in PyTorch's FlexAttention.

    options = mosaic.flex.options(score_mod=lambda score, batch, head, query, key: score + slopes[head] * (key - query))
    kernels.attention(q, k, v, causal=True, **options)

A closure is traced once, here, and compiled into the kernels of both passes. It can use Python's operators, the functions of
this module, and their namesakes in PyTorch and NumPy. It can index up to four tensors, whose values are read in each call.
"""

import math
import numbers
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ._errors import invalid

__all__ = ["Term", "lookup", "maximum", "minimum", "options", "where"]

_TABLES: ContextVar[list[Any]] = ContextVar("tables")
_MOST_TABLES = 4
# A term that is used twice is spelled twice.
_LONGEST = 1 << 16

_OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floordiv", "mod": "mod"}
_OPERATORS |= {name: name for name in ("pow", "and", "or", "xor")}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_FUNCTIONS = ("abs", "floor", "exp", "exp2", "log", "log2", "sqrt", "tanh", "sin", "cos", "float", "int")
# What PyTorch and NumPy call them.
_NAMES = {name: name for name in (*_FUNCTIONS, *_COMPARISONS, "div", "neg", "where")} | _OPERATORS
_NAMES |= {"minimum": "min", "maximum": "max", "absolute": "abs", "negative": "neg", "remainder": "mod", "power": "pow"}
_NAMES |= {"subtract": "sub", "multiply": "mul", "divide": "div", "floor_divide": "floordiv", "invert": "not"}
_NAMES |= {f"{kind}_{name}": name for kind in ("logical", "bitwise") for name in ("and", "or", "xor", "not")}
_NAMES |= {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "equal": "eq", "not_equal": "ne"}


class Term:
    """A number or a truth value inside a closure."""

    def __init__(self, word: str, *operands: Any):
        self.text: str = " ".join([word, *map(_spell, operands)])
        if len(self.text) > _LONGEST:
            raise invalid("flex", "the closure is too long")

    def __bool__(self) -> bool:
        raise invalid("flex", "a closure cannot branch on its arguments; use `where`, `&`, `|` and `~`")

    def __index__(self) -> int:
        raise invalid("flex", "only a PyTorch tensor can be indexed by a closure's arguments; use `lookup`")

    def __neg__(self) -> "Term":
        return Term("neg", self)

    def __invert__(self) -> "Term":
        return Term("not", self)

    def __abs__(self) -> "Term":
        return Term("abs", self)

    def clamp(self, min: Any = None, max: Any = None) -> "Term":
        raised = self if min is None else maximum(self, min)
        return raised if max is None else minimum(raised, max)

    def to(self, dtype: Any) -> "Term":
        name = str(dtype)
        return Term("ne", self, 0) if "bool" in name else Term("int" if "int" in name else "float", self)

    def masked_fill(self, condition: Any, value: Any) -> "Term":
        return where(condition, value, self)

    def sigmoid(self) -> "Term":
        return Term("div", 1, Term("add", 1, Term("exp", -self)))

    def relu(self) -> "Term":
        return where(Term("gt", self, 0), self, 0)

    # PyTorch's `and_masks`, `or_masks` and `noop_mask` start from these.
    device = None
    # What `.to(score.dtype)` asks for.
    dtype = "float32"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"an argument of a closure for attention has no `{name}`; the manual lists what it has")

    def new_ones(self, *_: Any, **__: Any) -> "Term":
        return Term("eq", 0, 0)

    def new_zeros(self, *_: Any, **__: Any) -> "Term":
        return Term("ne", 0, 0)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(function.__name__.strip("_"), args, kwargs or {})

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return _call(function.__name__, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _call(function.__name__, args, kwargs)


def _method(word: str, is_reflected: bool = False) -> Callable[..., Term]:
    return lambda *operands: Term(word, *(operands[::-1] if is_reflected else operands))


for _name, _word in _OPERATORS.items():
    setattr(Term, f"__{_name}__", _method(_word))
    setattr(Term, f"__r{_name}__", _method(_word, is_reflected=True))
for _name in _COMPARISONS:
    setattr(Term, f"__{_name}__", _method(_name))
for _name in _FUNCTIONS:
    setattr(Term, _name, _method(_name))


class _Part:
    """A tensor that has been given some of its indices."""

    def __init__(self, table: Any, indices: tuple[Any, ...]):
        self.table, self.indices = table, indices

    def __getitem__(self, more: Any) -> Any:
        return lookup(self.table, *self.indices, *(more if isinstance(more, tuple) else (more,)))


def _call(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name == "getitem":
        return _Part(args[0], ())[args[1]]
    if name in ("clamp", "clip"):
        return Term.clamp(*args, **kwargs)
    if name == "div" and kwargs == {"rounding_mode": "floor"}:
        return Term("floordiv", *args)
    if name in ("sigmoid", "relu"):
        return getattr(args[0], name)()
    if name not in _NAMES or kwargs:
        raise invalid("flex", f"a closure cannot call `{name}`{' with keywords' if name in _NAMES else ''}")
    return Term(_NAMES[name], *args)


def _spell(operand: Any) -> str:
    if isinstance(operand, Term):
        return operand.text
    if isinstance(operand, bool):
        return f"eq {int(operand)} 1"
    if isinstance(operand, numbers.Integral):
        return str(int(operand))
    if isinstance(operand, numbers.Real):
        return f"{float(operand):.17e}"
    if hasattr(operand, "shape") and math.prod(operand.shape) == 1:
        return _spell(lookup(operand, *[0] * len(operand.shape)))
    raise invalid(
        "flex", f"a closure computes with numbers, and got a `{type(operand).__name__}`; index every axis of a tensor"
    )


def lookup(table: Any, *indices: Any) -> Any:
    """`table[indices]`, for a tensor of any library. It must be on the device of the queries, and gets no gradient."""
    if len(indices) > len(table.shape):
        raise invalid("flex", f"a tensor of {len(table.shape)} axes is given {len(indices)} indices")
    if len(indices) < len(table.shape):
        return _Part(table, indices)
    tables = _TABLES.get()
    if all(known is not table for known in tables):
        tables.append(table)
    if len(tables) > _MOST_TABLES:
        raise invalid("flex", f"the closures index more than {_MOST_TABLES} tensors")
    return Term(f"table{next(number for number, known in enumerate(tables) if known is table)}", *indices)


def where(condition: Any, yes: Any, no: Any) -> Term:
    return Term("where", condition, yes, no)


def minimum(one: Any, other: Any) -> Term:
    return Term("min", one, other)


def maximum(one: Any, other: Any) -> Term:
    return Term("max", one, other)


def options(score_mod: Callable[..., Any] | None = None, mask_mod: Callable[..., Any] | None = None) -> dict[str, Any]:
    """The keyword arguments that give `attention` these closures.

    `score_mod(score, batch, head, query, key)` gives a new score, and `mask_mod(batch, head, query, key)` whether that counts.
    """
    tables: list[Any] = []
    indices = [Term(name) for name in ("batch", "head", "query", "key")]
    outer = _TABLES.set(tables)
    try:
        closures = {"score_mod": (score_mod, [Term("score"), *indices]), "mask_mod": (mask_mod, indices)}
        texts = {name: _spell(closure(*arguments)) for name, (closure, arguments) in closures.items() if closure}
    finally:
        _TABLES.reset(outer)
    return texts | {f"table{number}": table for number, table in enumerate(tables)}
