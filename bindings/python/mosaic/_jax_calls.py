"""Kernels and host functions as JAX functions, through an XLA custom call that can be part of a CUDA graph."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from . import _native
from ._errors import invalid
from ._operation import GridRule, Operation, Outputs, Signature

# By whether the handler waits for the stream, as it must to read a traced scalar.
TARGETS = {False: "mosaic_launch", True: "mosaic_launch_blocking"}
OPERATOR_TARGET = "mosaic_operator"
_registered: set[str] = set()
_registering = threading.Lock()


def register(platform: str | None = None) -> None:
    """Registers the handler with XLA, for one platform or for both. `function` does this by itself.

    `gpu`, `cuda` and `CUDA` are one platform, `cpu`, `host` and `sim` are the other, and any other name is an error.
    """
    for name in map(_native.xla_platform, ["cuda", "host"] if platform is None else [platform]):
        with _registering:
            if name not in _registered:
                for blocking, target in TARGETS.items():
                    stages = dict.fromkeys(
                        ["instantiate", "initialize", "execute"], _native.xla_handler(name, blocking)
                    )
                    jax.ffi.register_ffi_target(target, stages, platform=name)
                stages = dict.fromkeys(["initialize", "execute"], _native.xla_operator_handler(name))
                jax.ffi.register_ffi_target(OPERATOR_TARGET, stages, platform=name)
                _registered.add(name)


class LaunchCounts(NamedTuple):
    """How many launches XLA has asked for in this process. The replays of a graph ask for none."""

    direct: int
    recorded: int


def launch_counts() -> LaunchCounts:
    """Shows whether kernels run inside CUDA graphs: a launch is `recorded` if the driver said its stream was captured."""
    return LaunchCounts(*_native.xla_counts())


def function(
    kernel: _native.Kernel,
    grid: GridRule,
    *,
    outputs: Outputs | None = None,
    updates: Iterable[str | int] = (),
    platform: str | None = None,
) -> Callable[..., Any]:
    """Makes a JAX function of a kernel. It works under `jit`, `shard_map` and `vmap`.

    The function takes the kernel's arguments without the `outputs`. It returns the outputs and the new values of the
    `updates`, in the order of the parameters: one array, or a tuple. A scalar may be traced. On a GPU the call then
    waits for its value and stays out of CUDA graphs, which a memref of rank 0 avoids.

    Args:
        kernel: What to launch.
        grid: A `Grid`, or a function that takes the same arguments and gives one.
        outputs: For each parameter that the kernel only writes, by name or position: its shape, or a function that
            takes the arguments and gives it.
        updates: The parameters that the kernel reads and writes. Those marked `mosaic.access = "write"` are implied.
            The kernel gets a copy of any other input that is not marked `"read"`.
        platform: As for `register`.
    """
    operation = Operation(kernel, grid, outputs, updates)
    returned = sorted(operation.outputs + operation.updates)
    # XLA copies an operand that is also a result, unless nothing needs its old value.
    written, aliased = returned + operation.unmarked, operation.updates + operation.unmarked
    artifact = kernel.program.to_bytes()
    register(platform)

    def call(*args: Any) -> Any:
        inputs = {index: _checked(operation, index, arg) for index, arg in operation.name_inputs(args).items()}
        traced = [index for index in inputs if not operation.is_tensor(index) and _is_traced(inputs[index])]
        operands = [index for index in inputs if operation.is_tensor(index) or index in traced]
        args = tuple(inputs.values())

        def source(index: int) -> tuple[str, Any]:
            if index in aliased:
                return "update", (written.index(index), operands.index(index))
            if index in written:
                return "result", written.index(index)
            return ("operand", operands.index(index)) if index in operands else ("scalar", inputs[index])

        sources = [source(index) for index in range(len(operation.parameters))]
        launch = _native.xla_launch(kernel, operation.grid(args), sources)
        # Under `shard_map`, every result varies along the mesh axes that any operand does.
        varying = frozenset().union(*(_varying(inputs[index]) for index in operands))
        arrays = {index: _vary(inputs[index], varying) for index in operands}
        for index in operation.outputs:
            empty = jnp.empty(operation.shape(index, args), operation.dtype(index))
            inputs[index] = _vary(_checked(operation, index, empty), varying)
        custom_call = jax.ffi.ffi_call(
            TARGETS[bool(traced)],
            [jax.typeof(arrays[index] if index in arrays else inputs[index]) for index in written],
            input_output_aliases={operands.index(index): written.index(index) for index in aliased},
            vmap_method="sequential",
        )
        results = custom_call(*arrays.values(), artifact=artifact, launch=np.array(launch, np.uint64))[: len(returned)]
        return results[0] if len(results) == 1 else tuple(results)

    call.__name__ = call.__qualname__ = kernel.name
    return call


def entry(
    function: _native.Function,
    results: Sequence[Any] | Callable[..., Sequence[Any]] | None = None,
    *,
    platform: str | None = None,
) -> Callable[..., Any]:
    """Makes a JAX function of a host function that only reads its arguments, and returns tensors: one, or a tuple.

    Args:
        function: What to call. If it may wait for the GPU, the call stays out of CUDA graphs.
        results: For each result, its shape or something with a shape and a dtype; or a function that takes the arguments
            and gives those. It is needed for dynamic sizes, and for unsigned types, since MLIR's integers have no sign.
        platform: As for `register`.
    """
    return entry_of(function.program.to_bytes(), function, results, platform)


def entry_of(
    artifact: bytes,
    function: _native.Function,
    results: Sequence[Any] | Callable[..., Sequence[Any]] | None,
    platform: str | None = None,
) -> Callable[..., Any]:
    """The same, with the file that XLA is to keep."""
    signature, declared = check_entry(function, results), function.results
    register(platform)

    def call(*args: Any) -> Any:
        if len(args) != len(signature.parameters):
            raise invalid(function.name, f"takes {len(signature.parameters)} inputs, and got {len(args)}")
        inputs = [_checked(signature, index, arg) for index, arg in enumerate(args)]
        operands = [index for index, arg in enumerate(inputs) if signature.is_tensor(index) or _is_traced(arg)]
        numbers = {index: number for number, index in enumerate(operands)}
        sources = [("operand", numbers[at]) if at in numbers else ("scalar", arg) for at, arg in enumerate(inputs)]
        launch, waits = _native.xla_call(function, sources)
        wanted: Sequence[Any] = results(*inputs) if callable(results) else declared if results is None else results
        if len(wanted) != len(declared):
            raise invalid(function.name, f"it has {len(declared)} results, and `results` describes {len(wanted)}")
        varying = frozenset().union(*(_varying(inputs[index]) for index in operands))
        types = [
            _result_type(getattr(it, "shape", it), getattr(it, "dtype", own.dtype), varying)
            for it, own in zip(wanted, declared, strict=True)
        ]
        target = TARGETS[waits or not all(map(signature.is_tensor, operands))]
        given = jax.ffi.ffi_call(target, types, vmap_method="sequential")(
            *(_vary(inputs[index], varying) for index in operands),
            artifact=artifact,
            launch=np.array(launch, np.uint64),
        )
        return given[0] if len(given) == 1 else tuple(given)

    call.__name__ = call.__qualname__ = function.name
    return call


def check_entry(function: _native.Function, results: object) -> Signature:
    """Refuses a function that XLA cannot call."""
    signature, declared = Signature(function.name, function.parameters), function.results
    for index, parameter in enumerate(signature.parameters):
        if parameter.dtype is None or (signature.is_tensor(index) and parameter.access != "read"):
            raise signature.refusal(index, 'it must be a scalar, a tensor, or a memref that is marked "read"')
    if not declared or any(result.shape is None for result in declared):
        raise invalid(function.name, "it must return tensors and nothing else; make a number a tensor of rank 0")
    if results is None and any(None in (result.shape or ()) for result in declared):
        raise invalid(function.name, "a result has a dynamic size; give the shapes in `results`")
    return signature


def vary_alike(arrays: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, has each vary along the mesh axes that any of them does."""
    varying = frozenset().union(*map(_varying, arrays))
    return [_vary(array, varying) for array in arrays]


def result_types(operands: Sequence[Any], results: Iterable[tuple[Sequence[int], Any]]) -> list[Any]:
    """For each shape and element type, the type of a result that depends on these operands."""
    varying = frozenset().union(*map(_varying, operands))
    return [_result_type(shape, dtype, varying) for shape, dtype in results]


def _result_type(shape: Sequence[int], dtype: Any, varying: frozenset[Any]) -> Any:
    return jax.typeof(_vary(jnp.empty(shape, dtype), varying)) if varying else jax.ShapeDtypeStruct(shape, dtype)


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _varying(array: Any) -> frozenset[Any]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def _vary(array: Any, axes: frozenset[Any]) -> Any:
    missing = tuple(axes - _varying(array))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def _checked(operation: Signature, index: int, value: Any) -> Any:
    """Refuses a wrong argument while tracing, where the traceback still points at the caller."""
    dtype, shape = operation.dtype(index), operation.parameters[index].shape
    if shape is None:
        if _is_traced(value):
            if value.ndim or (jnp.issubdtype(value.dtype, jnp.inexact) and "float" not in dtype):
                raise operation.refusal(index, f"expected {dtype}, and got {value.dtype}{list(value.shape)}")
            return value
        return value.item() if isinstance(value, jax.Array | np.ndarray) and value.ndim == 0 else value
    array = jnp.asarray(value)
    fits = len(shape) == array.ndim and all(size in (None, own) for size, own in zip(shape, array.shape, strict=True))
    # MLIR's integers have no sign.
    if not fits or array.dtype.name.removeprefix("u") != dtype.removeprefix("u"):
        expected = ", ".join("?" if size is None else str(size) for size in shape)
        raise operation.refusal(index, f"expected {dtype}[{expected}], and got {array.dtype}{list(array.shape)}")
    return array
