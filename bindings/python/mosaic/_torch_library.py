"""Importing this makes every operator, present and future, one of `torch.ops`.

That takes the arguments in their order, and `save` last if it has saved tensors. It returns every result that the schema
has, with an empty tensor for one that the call lacks.
"""

import math
import sys
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch

from . import _batching, _operator
from . import _torch_autograd as autograd
from . import _torch_rules as rules
from ._dlpack import dtype_name
from ._errors import invalid
from ._operator import Operator

_TYPES = {"Flag": "bool", "Int": "int", "Float": "float", "Choice": "str", "DType": "ScalarType"}
_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)
_DIRECT_KEYS: dict[int, bool] = {}
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


def overload(operator: Operator) -> Any:
    return getattr(getattr(torch.ops, operator.namespace), operator.name).default


def call(operator: Operator, values: list[Any], save: int) -> list[Any]:
    """Calls it through the dispatcher, and gives each result in its parameter's place."""
    return _unpack_results(operator, values, save, overload(operator)(*_pack(operator, values, save)))


def _pack(operator: Operator, values: Sequence[Any], save: int) -> list[Any]:
    return [values[at] for at in operator.schema.arguments] + ([save] if operator.schema.saved else [])


def unpack(operator: Operator, args: Sequence[Any]) -> tuple[list[Any], int]:
    """The dispatcher leaves out the last arguments if they have their defaults."""
    schema = operator.schema
    values = list(schema.defaults)
    for at, arg in zip(schema.arguments, args, strict=False):
        values[at] = arg
    return values, args[-1] if len(args) > len(schema.arguments) else 0


def _pack_results(operator: Operator, values: Sequence[Any], results: Sequence[Any]) -> Any:
    packed = [results[at] for at in operator.schema.results]
    packed = [rules.tensors_of(values)[0].new_empty(0) if it is None else it for it in packed]
    return packed[0] if len(packed) == 1 else tuple(packed) or None


def _unpack_results(operator: Operator, values: Sequence[Any], save: int, packed: Any) -> list[Any]:
    schema = operator.schema
    results: list[Any] = [None] * len(values)
    for index, at in enumerate(schema.results):
        if schema.is_made(at, values, save):
            results[at] = packed if len(schema.results) == 1 else packed[index]
    return results


def _signature(operator: Operator) -> str:
    schema, defaults_follow = operator.schema, True
    arguments = ["int save=0"] if schema.saved else []
    for at in reversed(schema.arguments):
        it = schema.parameters[at]
        takes_none = it.default is None and (it.is_optional or it.is_conditional)
        kind = _TYPES.get(it.role, f"Tensor(a{at}!)" if it.role == "Updated" else "Tensor")
        has_literal = it.default is not None and (not isinstance(it.default, float) or math.isfinite(it.default))
        defaults_follow = defaults_follow and (takes_none or has_literal)
        arguments.insert(0, f"{kind}{'?' * takes_none} {it.name}{f'={it.default!r}' * defaults_follow}")
    results = ", ".join("Tensor" for _ in schema.results)
    return f"{operator.name}({', '.join(arguments)}) -> {results if len(schema.results) == 1 else f'({results})'}"


def _launch(operator: Operator, *args: Any) -> Any:
    values, save = unpack(operator, args)
    return _pack_results(operator, values, operator.run(values, save))


def _fake(operator: Operator, *args: Any) -> Any:
    values, save = unpack(operator, args)
    rules.check_one_device(operator.name, values)
    like = rules.tensors_of(values)[0]
    described = [(dtype_name(it.dtype), it.shape, it.stride()) if isinstance(it, torch.Tensor) else it for it in values]
    results = [
        it and like.new_empty_strided(it[1], it[2], dtype=getattr(torch, it[0]))
        for it in operator.native.results(tuple(described), save)
    ]
    return _pack_results(operator, values, results)


def _is_next_the_kernel(keys: Any) -> bool:
    """Whether nothing lies between autograd and the device."""
    known = _DIRECT_KEYS.get(bits := keys.raw_repr())
    if known is None:
        first = (keys & torch._C._after_autograd_keyset).highestPriorityTypeId()
        known = _DIRECT_KEYS[bits] = first in (torch.DispatchKey.CPU, torch.DispatchKey.CUDA)
    return known


def _differentiate(operator: Operator, keys: Any, *args: Any) -> Any:
    is_inert = not operator.schema.updated and torch.autograd.forward_ad._current_level < 0
    if is_inert and _is_next_the_kernel(keys) and not (rules.is_grad_enabled() and torch._C._any_requires_grad(*args)):
        # This is how a compiled graph calls it, and a second dispatch would double the host's time.
        return _launch(operator, *args)
    from . import _torch_calls

    if "torch.distributed.tensor" in sys.modules:
        from . import _torch_sharding  # noqa: F401

    def below(values: Sequence[Any], save: int) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return overload(operator).redispatch(keys & torch._C._after_autograd_keyset, *_pack(operator, values, save))

    def run(values: list[Any], save: int) -> list[Any]:
        return _unpack_results(operator, values, save, below(values, save))

    values, save = unpack(operator, args)
    updated = rules.tensors_of([values[at] for at in operator.schema.updated])
    sources = rules.sources(operator.name, values, updated)
    rules.increment_version(updated)
    if not sources:
        return below(values, save)
    if not autograd.is_needed(operator, values) or rules.is_transforming():
        return rules.without_gradient(operator.name, sources, updated, lambda: below(values, save))
    return _pack_results(operator, values, autograd.apply(operator, values, save, run, _torch_calls.call))


def autocast(operator: Operator, values: Sequence[Any], device: str) -> list[Any]:
    """The values, with the inputs in the types that the operator's policy gives them."""
    schema, cast, low = operator.schema, list(values), torch.get_autocast_dtype(device)
    for variable, allowed in schema.allowed.items():
        forms = {at: schema.form(at, values) for at in schema.tensors if isinstance(values[at], torch.Tensor)}
        members = [at for at, form in forms.items() if form and form.variable == variable]
        inputs = [at for at in members if schema.parameters[at].role == "Input" and not schema.parameters[at].is_uncast]
        fixed = [values[at].dtype for at in members if at not in inputs]
        fixed += [values[at] for at, it in enumerate(schema.parameters) if it.variable == variable and values[at]]
        own = {values[at].dtype for at in inputs}
        policies = {"Lower": [low], "Float32": [torch.float32]}
        wanted = fixed + policies.get(schema.autocast, [*own, low] if len(own) == 1 else [torch.float32, low])
        target = next((dtype for dtype in wanted if dtype_name(dtype) in allowed), None)
        for at in inputs:
            if target in _CASTABLE and values[at].dtype in _CASTABLE:
                cast[at] = values[at].to(target)
    return cast


def _cast(operator: Operator, device: str, *args: Any) -> Any:
    values, save = unpack(operator, args)
    key = torch._C.DispatchKeySet(getattr(torch.DispatchKey, _AUTOCAST_KEYS[device]))
    with torch._C._ExcludeDispatchKeyGuard(key):
        return overload(operator)(*_pack(operator, autocast(operator, values, device), save))


def _vmap(operator: Operator, info: Any, axes: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
    schema = operator.schema
    values, save = unpack(operator, args)
    is_batched = [False] * len(values)
    for at, axis in zip(schema.arguments, axes, strict=False):
        if axis is not None:
            values[at], is_batched[at] = values[at].movedim(axis, 0), True
    for at in schema.updated:
        if values[at] is not None and not is_batched[at]:
            raise invalid(operator.name, f"`vmap` must also map over `{schema.names[at]}`, since it is written")
    results = _batching.in_one_call(operator, values, save, is_batched, torch, lambda it: call(operator, it, save))
    if results is None:
        rows = [
            call(operator, [it[row] if is_batched[at] else it for at, it in enumerate(values)], save)
            for row in range(info.batch_size)
        ]
        results = [None if each[0] is None else torch.stack(each) for each in zip(*rows, strict=True)]
    out_axes = tuple(None if results[at] is None else 0 for at in schema.results)
    return _pack_results(operator, values, results), out_axes[0] if len(out_axes) == 1 else out_axes or None


@cache
def _library(namespace: str) -> Any:
    return torch.library.Library(namespace, "FRAGMENT")


def _define(operator: Operator) -> None:
    library, name = _library(operator.namespace), operator.name
    library.define(_signature(operator), tags=[torch.Tag.pt2_compliant_tag])
    library.impl(name, torch._disable_dynamo(partial(_launch, operator)), "CompositeExplicitAutograd")
    library.impl(name, torch._disable_dynamo(partial(_differentiate, operator)), "Autograd", with_keyset=True)
    for device, key in _AUTOCAST_KEYS.items():
        library.impl(name, partial(_cast, operator, device), key)
    torch.library.register_fake(overload(operator), partial(_fake, operator), lib=library)
    torch.library.register_vmap(overload(operator), partial(_vmap, operator), lib=library)


_operator.for_each(_define)
