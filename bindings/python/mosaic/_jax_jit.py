"""Whole JAX functions, compiled by Mosaic's front end for linalg."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import _jax_eager, _native
from ._errors import uncompilable
from ._jax_calls import entry_of, vary_alike
from ._jax_eager import Invoke
from ._jax_lowering import to_linalg

Compile = Callable[[str], _native.Program]


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    device: str | None = None,
    **options: Any,
) -> Callable[..., Any]:
    """Like `jax.jit`, but Mosaic compiles the kernels, once for each signature. It is also a decorator.

    Args:
        function: It takes and returns pytrees of arrays. Without it, the result is a decorator with these options.
        static_argnums: As for `jax.jit`.
        static_argnames: As for `jax.jit`.
        device: As for `mosaic.compile`. The default is the simulator if JAX's default back end is the CPU.
        options: The other options of `mosaic.compile`.
    """
    static: dict[str, Any] = {"static_argnums": static_argnums, "static_argnames": static_argnames}
    if function is None:
        return partial(jit, device=device, **static, **options)

    def compiled(text: str) -> _native.Program:
        named: dict[str, Any] = {"name": f"{getattr(function, '__name__', 'function')}.mlir"} | options
        return _native.compile(text, device=device or ("sim" if jax.default_backend() == "cpu" else "cuda"), **named)

    def stage(eager: Invoke | None) -> Callable[..., Any]:
        @wraps(function)
        def staged(*args: Any, **kwargs: Any) -> Any:
            return _stage(lambda args, kwargs: function(*args, **kwargs), (args, kwargs), compiled, eager)

        return staged

    return _jax_eager.jit(stage, **static)


def _invoke(compile: Callable[[], _native.Program], outputs: Sequence[Any], inputs: Sequence[Any]) -> Sequence[Any]:
    program = compile()
    results = entry_of(_native.xla_artifact(program), program.function("main"), outputs)(*inputs)
    return list(results) if len(outputs) > 1 else [results]


def _stage(function: Callable[..., Any], args: tuple[Any, ...], compiled: Compile, eager: Invoke | None = None) -> Any:
    """Gives `function(*args)` through one custom call, whose operands are the tracers there and the arrays that it captures.

    `eager` makes the custom call if no transformation is around it.
    """

    def is_traced(value: Any) -> bool:
        return isinstance(value, jax.core.Tracer)

    def of_tracers(*given: Any) -> Any:
        rest = iter(given)
        return function(*jax.tree.map(lambda it: next(rest) if is_traced(it) else it, args))

    args = jax.tree.map(lambda it: np.zeros(it.shape, it.dtype) if is_traced(it) and _is_void(it) else it, args)
    tracers = list(filter(is_traced, jax.tree.leaves(args)))
    with _on_one_device():
        closed, shapes = jax.make_jaxpr(of_tracers, return_shape=True)(*map(_plain_type, tracers))
    jaxpr, captured, (leaves, tree) = closed.jaxpr, len(closed.consts), jax.tree.flatten(shapes)

    def main(*operands: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, operands[:captured], *operands[captured:])

    def call(*operands: Any) -> list[Any]:
        inputs = [_physical(operand) for operand in operands]
        outputs = [_physical_type(leaf) for leaf in leaves]
        for array in (*inputs, *outputs):
            if jnp.issubdtype(array.dtype, jnp.complexfloating):
                raise uncompilable(f"an argument or a result is {array.dtype}; pass its real and imaginary parts")
        with _on_one_device():
            text = to_linalg(main, *map(_plain_type, operands))
        if not leaves:
            return []
        return list(map(_logical, (eager or _invoke)(partial(compiled, text), outputs, inputs), leaves))

    if eager:
        return jax.tree.unflatten(tree, call(*closed.consts, *tracers))

    def gradients(operands: Sequence[Any], incoming: Sequence[Any]) -> tuple[Any, ...]:
        outgoing = jax.vjp(main, *operands)[1](list(incoming))
        return tuple(None if _is_void(it) else it for it in outgoing)

    derivable = jax.custom_vjp(call)
    derivable.defvjp(lambda *given: (derivable(*given), given), lambda *both: _stage(gradients, both, compiled))
    return jax.tree.unflatten(tree, derivable(*vary_alike([*closed.consts, *tracers])))


def _on_one_device() -> Any:
    """Leaves the mesh of a `shard_map`, since the program is that of one shard."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def _plain_type(array: Any) -> Any:
    own = jax.typeof(array)
    return jax.ShapeDtypeStruct(own.shape, own.dtype, weak_type=own.weak_type)


def _is_void(array: Any) -> bool:
    """Whether it is the gradient of an integer, which has no bits."""
    return bool(array.dtype == jax.dtypes.float0)


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _physical(array: Any) -> Any:
    return jax.random.key_data(array) if _is_key(array) else array


def _physical_type(array: Any) -> Any:
    if _is_void(array):
        return jax.ShapeDtypeStruct(array.shape, bool)
    return jax.eval_shape(_physical, array) if _is_key(array) else array


def _logical(result: Any, like: Any) -> Any:
    if _is_void(like):
        return np.zeros(like.shape, like.dtype)
    return jax.random.wrap_key_data(result, dtype=like.dtype) if _is_key(like) else result
