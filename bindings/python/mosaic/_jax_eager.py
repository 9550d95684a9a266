"""Calls from outside any JAX transformation, whose custom call XLA compiles while Mosaic compiles the kernels.

XLA takes as long for one custom call as Mosaic for a small kernel. So such a call holds only the ticket of a promise. All
other uses, such as `lower` and `jax.export`, get a custom call that holds the program.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any

import jax
from jax.extend.core import find_top_trace

from . import _native
from ._jax_calls import TARGETS, check_entry, register

# It takes what compiles the program, the types of its results and its operands, and gives the results.
Invoke = Callable[[Callable[[], _native.Program], Sequence[Any], Sequence[Any]], Sequence[Any]]

with jax.core.eval_context():
    _NO_TRANSFORMATION = find_top_trace(())


class _Untraced(BaseException):
    """Ends a call whose signature is new. As no `Exception`, it is spared JAX's slow filtering of tracebacks."""


class _Ticket(bytes):
    """As an attribute of the call, it keeps the promise for as long as JAX keeps the trace."""

    promise: _native.XlaPromise


class _Compiles:
    """Those that one trace has put off."""

    def __init__(self) -> None:
        self.due: list[tuple[_native.XlaPromise, Callable[[], _native.Program], Sequence[Any]]] = []

    def put_off(self, compile: Callable[[], _native.Program], outputs: Sequence[Any], inputs: Sequence[Any]) -> Any:
        promise = _native.XlaPromise()
        self.due.append((promise, compile, outputs))
        ticket = _Ticket(promise.ticket)
        ticket.promise = promise
        register()
        # Whether the program waits for the GPU is not known yet, and XLA makes no graph of a single call anyway.
        types = [jax.ShapeDtypeStruct(it.shape, it.dtype) for it in outputs]
        return jax.ffi.ffi_call(TARGETS[True], types)(*inputs, artifact=ticket)

    def run_beside_xla(self, traced: Any) -> None:
        """Mosaic's compile stays on this thread, which gets its errors, its warnings and Ctrl-C."""
        begun = threading.Event()

        def fill_caches() -> None:
            # Else this thread would take Python's lock before the compile has been started.
            begun.wait()
            # The call itself does again what fails here, and raises the error.
            with suppress(Exception):
                traced.lower().compile()

        xla = threading.Thread(target=fill_caches, name="mosaic-xla-compile")
        xla.start()
        begun.set()
        for promise, compile, outputs in self.due:
            program = compile()
            function = program.function("main")
            sources = [("operand", index) for index in range(len(check_entry(function, outputs).parameters))]
            promise.keep(program, _native.xla_call(function, sources)[0])
        xla.join()


def jit(stage: Callable[[Invoke | None], Callable[..., Any]], **static: Any) -> Callable[..., Any]:
    """`jax.jit(stage(None), **static)`, but for eager calls, which trace `stage(invoke)`."""
    portable, local = stage(None), threading.local()
    general: Any = jax.jit(portable, **static)

    def untraced() -> Any:
        @wraps(portable)
        def staged(*args: Any, **kwargs: Any) -> Any:
            compiles = vars(local).pop("compiles", None)
            if compiles is None:
                raise _Untraced
            return stage(compiles.put_off)(*args, **kwargs)

        return jax.jit(staged, **static)

    eager = untraced()

    def first_call(*args: Any, **kwargs: Any) -> Any:
        nonlocal eager
        own = eager
        local.compiles = compiles = _Compiles()
        try:
            compiles.run_beside_xla(own.trace(*args, **kwargs))
        except BaseException:
            if compiles.due:
                # JAX may have kept the trace, and the next call must compile again.
                eager = untraced()
            for promise, *_ in compiles.due:
                promise.abandon()
            raise
        finally:
            vars(local).pop("compiles", None)
        with suppress(_Untraced):
            return own(*args, **kwargs)
        # JAX keeps no traces, as under `disable_jit`.
        return general(*args, **kwargs)

    @wraps(portable)
    def call(*args: Any, **kwargs: Any) -> Any:
        if find_top_trace(()) is not _NO_TRANSFORMATION:
            return general(*args, **kwargs)
        try:
            return eager(*args, **kwargs)
        except _Untraced:
            pass
        return first_call(*args, **kwargs)

    def clear_cache() -> None:
        general.clear_cache()
        eager.clear_cache()

    vars(call).update(lower=general.lower, trace=general.trace, eval_shape=general.eval_shape, clear_cache=clear_cache)
    return call
