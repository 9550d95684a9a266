"""Whole JAX functions, compiled by Mosaic's front end for linalg."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp

from . import _native
from ._errors import uncompilable
from ._jax_calls import entry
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
        named = {"name": f"{getattr(function, '__name__', 'function')}.mlir"} | options
        return _native.compile(text, device=device or ("sim" if jax.default_backend() == "cpu" else "cuda"), **named)

    @wraps(function)
    def staged(*args: Any, **kwargs: Any) -> Any:
        return _stage(partial(function, *args, **kwargs), compiled)

    return jax.jit(staged, **static)


def _stage(thunk: Callable[[], Any], compiled: Compile) -> Any:
    """Gives what `thunk` does, through one custom call. Its operands are the arrays that it uses, however it got them."""
    closed, shapes = jax.make_jaxpr(thunk, return_shape=True)()
    jaxpr, (leaves, tree) = closed.jaxpr, jax.tree.flatten(shapes)

    def main(*operands: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, operands)

    @jax.custom_vjp
    def call(*operands: Any) -> list[Any]:
        inputs = [_physical(operand) for operand in operands]
        outputs = [jax.eval_shape(_physical, leaf) if _is_key(leaf) else leaf for leaf in leaves]
        for array in (*inputs, *outputs):
            if jnp.issubdtype(array.dtype, jnp.complexfloating):
                raise uncompilable(f"an argument or a result is {array.dtype}; pass its real and imaginary parts")
        text = to_linalg(main, *(jax.typeof(operand) for operand in operands))
        results = entry(compiled(text).function("main"), outputs)(*inputs)
        results = results if len(leaves) > 1 else [results]
        pairs = zip(results, leaves, strict=True)
        return [jax.random.wrap_key_data(it, dtype=leaf.dtype) if _is_key(leaf) else it for it, leaf in pairs]

    def backward(operands: Sequence[Any], incoming: Sequence[Any]) -> tuple[Any, ...]:
        def gradients() -> list[Any]:
            outgoing = jax.vjp(main, *operands)[1](list(incoming))
            return [None if it.dtype == jax.dtypes.float0 else it for it in outgoing]

        return tuple(_stage(gradients, compiled))

    call.defvjp(lambda *operands: (call(*operands), operands), backward)
    return jax.tree.unflatten(tree, call(*closed.consts) if leaves else [])


def _is_key(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key))


def _physical(array: Any) -> Any:
    return jax.random.key_data(array) if _is_key(array) else array
