"""An operator's call on arrays of JAX: one XLA custom call, with rules for `vmap` and for the gradient."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from . import _batching
from ._errors import invalid, no_gradient_error
from ._jax_calls import OPERATOR_TARGET, register, result_types, vary_alike
from ._operator import Operator

# The arrays of a call, by their parameters' positions.
Arrays = dict[int, Any]


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """What the backward pass must know, beside the arrays."""

    needs: tuple[bool, ...]
    types: tuple[Any, ...]


def call(operator: Operator, values: Sequence[Any]) -> list[Any]:
    """Gives each result, and the new value of each updated tensor, in its parameter's place."""
    schema, scalars, arrays = operator.schema, list(values), {}
    for at, (name, value) in enumerate(zip(schema.names, values, strict=True)):
        if value is None:
            continue
        if at in schema.tensors:
            is_key = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
            scalars[at], arrays[at] = None, jax.random.bits(value, (2,), "uint32") if is_key else jnp.asarray(value)
        elif isinstance(value, jax.Array) or not isinstance(value, Hashable):
            raise invalid(operator.name, f"`{name}` decides the kernel, so it must be a Python value and no array")
    register()
    results = _function(operator, operator.tuner, *scalars)(arrays)
    return [results.get(at) for at in range(len(values))]


def _merged(scalars: Sequence[Any], arrays: Arrays) -> list[Any]:
    return [arrays.get(at, scalar) for at, scalar in enumerate(scalars)]


def _present(values: Sequence[Any]) -> Arrays:
    return {at: value for at, value in enumerate(values) if value is not None}


@lru_cache(1024, typed=True)
def _function(operator: Operator, tuner: object, *scalars: Any) -> Callable[[Arrays], Arrays]:
    schema, gradient = operator.schema, operator.gradient

    @jax.custom_vjp
    def differentiable(arrays: Arrays) -> Arrays:
        return _mappable(operator, scalars, 0)(arrays)

    def forward(primals: Arrays) -> tuple[Arrays, tuple[Arrays, _Static]]:
        arrays = {at: primal.value for at, primal in primals.items()}
        needs = tuple(at in primals and primals[at].perturbed for at in range(len(scalars)))
        results = _mappable(operator, scalars, schema.saves_for(needs))(arrays)
        values = _merged(scalars, arrays | results)
        kept = {at: values[at] for at in gradient.kept(values, needs)} if gradient else {}
        types = tuple(jax.typeof(values[at]) if at in arrays | results else None for at in range(len(values)))
        given = {at: it for at, it in results.items() if at in schema.updated or schema.is_returned(at, values)}
        return given, (kept, _Static(needs, types))

    def backward(residuals: tuple[Arrays, _Static], outputs: Arrays) -> tuple[Arrays]:
        kept, needs, types = residuals[0], residuals[1].needs, residuals[1].types
        cotangents = {at: it for at, it in outputs.items() if not isinstance(it, SymbolicZero)}
        is_updating = any(types[at] is not None for at in schema.updated)
        if gradient is None or is_updating or not all(map(gradient.takes_cotangent, cotangents)):
            raise no_gradient_error(operator.name)

        def cotangent(at: int, is_optional: bool) -> Any:
            if at in cotangents or is_optional or types[at] is None:
                return cotangents.get(at)
            return jnp.zeros(types[at].shape, types[at].dtype)

        results = call(gradient.backward, gradient.values(_merged(scalars, kept), needs, cotangent))

        def gradient_of(at: int) -> Any:
            kind, source = gradient.gradients[at]
            if kind == "Nothing" or (kind == "Backward" and results[source] is None):
                raise no_gradient_error(f"{operator.name}({schema.names[at]}=...)")
            found = results[source] if kind == "Backward" else cotangents.get(source)
            return None if found is None else _summed_to(found, types[at])

        inputs = (at for at in schema.arguments if types[at] is not None)
        return ({at: gradient_of(at) if needs[at] else None for at in inputs},)

    differentiable.defvjp(forward, backward, symbolic_zeros=True)

    def function(arrays: Arrays) -> Arrays:
        # Outside the rule, so that JAX itself sums the gradient of what `shard_map` has not split.
        return differentiable(dict(zip(arrays, vary_alike(list(arrays.values())), strict=True)))

    function.__name__ = operator.name
    return jax.jit(function)


def _summed_to(array: Any, kind: Any) -> Any:
    """The gradient of an input that was broadcast, from that of what it became."""
    extra = array.ndim - kind.ndim
    axes = [axis for axis in range(array.ndim) if axis < extra or kind.shape[axis - extra] != array.shape[axis]]
    return (array.sum(axes, dtype="float32").reshape(kind.shape) if axes else array).astype(kind.dtype)


def _mappable(operator: Operator, scalars: Sequence[Any], save: int) -> Callable[[Arrays], Arrays]:
    @custom_vmap
    def function(arrays: Arrays) -> Arrays:
        values = _merged(scalars, arrays)
        if operator.tuner is not None and all(isinstance(size, int) for it in arrays.values() for size in it.shape):
            # Traced arrays have no values, so the trials get zeros.
            with jax.core.eval_context():
                zeros = _merged(scalars, {at: jnp.zeros(it.shape, it.dtype) for at, it in arrays.items()})
                tuned = operator.tuner.complete(zeros, lambda trial: _custom_call(operator, trial, save))
            values = _merged(tuned, arrays)
        return _present(_custom_call(operator, values, save))

    @function.def_vmap
    def over_batch(size: int, is_batched: Sequence[dict[int, bool]], arrays: Arrays) -> tuple[Arrays, dict[int, bool]]:
        marks = [is_batched[0].get(at, False) for at in range(len(scalars))]

        def whole(values: Sequence[Any]) -> list[Any]:
            return _merged([None] * len(values), function({at: values[at] for at in arrays}))

        has_key = any(_is_seed(operator, _merged(scalars, arrays), at) for at in arrays)
        joined = None if has_key else _batching.in_one_call(operator, _merged(scalars, arrays), save, marks, jnp, whole)
        rows = {at: it for at, it in arrays.items() if marks[at]}
        results = jax.lax.map(lambda row: function(arrays | row), rows) if joined is None else _present(joined)
        return results, dict.fromkeys(results, True)

    return function


def _is_seed(operator: Operator, values: Sequence[Any], at: int) -> bool:
    form = operator.schema.form(at, values)
    return form is not None and form.is_one_long and values[at].dtype == "uint32" and values[at].shape[-1:] == (2,)


def _custom_call(operator: Operator, values: Sequence[Any], save: int) -> list[Any]:
    schema, native = operator.schema, operator.native
    inputs = [at for at in schema.tensors if values[at] is not None]
    operands, described = vary_alike([values[at] for at in inputs]), list(values)
    for at in inputs:
        is_seed = _is_seed(operator, values, at)
        described[at] = ("int64", (1,), ()) if is_seed else (values[at].dtype.name, values[at].shape, ())
    for at, result in enumerate(native.results(tuple(described), save)):
        if result is not None:
            if jax.dtypes.canonicalize_dtype(result[0]) != result[0]:
                variable = getattr(schema.form(at, values), "variable", None)
                others = "".join(
                    f" or another `{it.name}`" for it in schema.parameters if variable and it.variable == variable
                )
                raise invalid(operator.name, f"a result holds {result[0]}, which needs `jax_enable_x64`{others}")
            described[at] = (result[0], result[1], ())
    outputs = [at for at in schema.results + schema.updated if described[at] is not None]
    buffers = list(values)
    for index, at in enumerate(inputs):
        buffers[at] = (index, None, _is_seed(operator, values, at))
    for index, at in enumerate(outputs):
        buffers[at] = (len(inputs) + index, inputs.index(at) if at in inputs else None, False)
    scratch = 0
    if all(isinstance(size, int) for at in inputs for size in values[at].shape):
        device = jax.local_devices()[0]
        scratch = native.scratch_bytes(tuple(described), device.local_hardware_id if device.platform == "gpu" else None)
    kinds = [(described[at][1], described[at][0]) for at in outputs] + [((scratch,), "uint8")]
    aliases = {inputs.index(at): index for index, at in enumerate(outputs) if at in inputs}
    run = jax.ffi.ffi_call(OPERATOR_TARGET, result_types(operands, kinds), input_output_aliases=aliases)
    results = run(*operands, call=native.xla_call(tuple(buffers)))
    return _merged([None] * len(values), dict(zip(outputs, results, strict=False)))
