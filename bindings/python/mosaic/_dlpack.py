"""What the extension asks about a tensor and its library, where DLPack's table of C functions is missing or silent."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from ._errors import invalid

# NumPy holds these through ml_dtypes and cannot export them. Each has its name in MLIR, and a stand-in of its size.
_UNEXPORTABLE = {"bfloat16": ("bf16", "u2"), "float8_e4m3fn": ("f8E4M3FN", "u1"), "float8_e5m2": ("f8E5M2", "u1")}
# DLPack calls CUDA's default stream 1.
_DEFAULT_STREAM = 1


def _is(kind: type, library: str, name: str) -> bool:
    """This imports nothing."""
    return issubclass(kind, getattr(sys.modules.get(library), name, ()))


def is_torch(kind: type) -> bool:
    return _is(kind, "torch", "Tensor")


def export(tensor: Any, stream: int | None) -> tuple[object, str | None, bool]:
    """Its capsule, its element type if the capsule gives a stand-in, and whether it is immutable though that says no."""
    real_type = None
    jax = sys.modules.get("jax")
    is_immutable = jax is not None and isinstance(tensor, jax.Array)
    if is_torch(type(tensor)):
        tensor = tensor.detach()
    if _is(type(tensor), "numpy", "ndarray") and tensor.dtype.name in _UNEXPORTABLE:
        real_type, stand_in = _UNEXPORTABLE[tensor.dtype.name]
        tensor = tensor.view(stand_in)
    if stream == 0:
        stream = _DEFAULT_STREAM
    try:
        return tensor.__dlpack__(stream=stream, max_version=(1, 1), copy=False), real_type, is_immutable
    except TypeError:
        return tensor.__dlpack__(stream=stream), real_type, is_immutable


def own_stream(tensor: object, ordinal: int) -> int | None:
    """The current stream of the tensor's library, if that has one, and reuses memory in its order."""
    if _is(type(tensor), "cupy", "ndarray"):
        return int(sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr)
    return usual_stream(ordinal) if is_torch(type(tensor)) else None


def usual_stream(ordinal: int) -> int:
    """PyTorch's current stream if it is in use, or else the default stream."""
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_stream(ordinal).cuda_stream) if torch and torch.cuda.is_initialized() else 0


def can_allocate(kind: type) -> bool:
    return is_torch(kind) or _is(kind, "cupy", "ndarray")


def allocate(like: Any, size: int) -> tuple[object, int]:
    """The owner and the address of that many bytes beside a tensor of PyTorch or CuPy, from the same allocator."""
    if is_torch(type(like)):
        torch = sys.modules["torch"]
        memory = torch.empty(size, dtype=torch.uint8, device=like.device)
        return memory, memory.data_ptr()
    with like.device:
        memory = sys.modules["cupy"].cuda.alloc(size)
    return memory, memory.ptr


def maker(args: Sequence[Any], is_on_host: bool) -> Callable[[Sequence[int], str], tuple[Any, int]] | None:
    """What gives a new tensor and its address, for a shape and a type, from the first library among `args` that can."""
    like: Any = next((arg for arg in args if can_allocate(type(arg))), None)

    def make(shape: Sequence[int], dtype: str) -> tuple[object, int]:
        if is_torch(type(like)):
            tensor = like.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))
            return tensor, tensor.data_ptr()
        if dtype in _UNEXPORTABLE:
            import_module("ml_dtypes")
        if like is None:
            tensor = import_module("numpy").empty(shape, dtype)
            return tensor, tensor.ctypes.data
        with like.device:
            tensor = sys.modules["cupy"].empty(shape, dtype)
        return tensor, tensor.data.ptr

    return make if is_on_host or like is not None else None


def result(
    operation: str, given: Sequence[Any], is_on_host: bool, dtype: str, shape: Sequence[int], strides: Sequence[int]
) -> tuple[object, int]:
    """A new dense tensor beside the `given` ones, and its address."""
    make = maker(given, is_on_host)
    if make is None:
        raise invalid(operation, f"cannot make a result like a `{type(given[0]).__name__}`; pass `out`")
    if like := [tensor for tensor in given if is_torch(type(tensor))]:
        made = like[0].new_empty_strided(shape, strides, dtype=getattr(sys.modules["torch"], dtype))
        return made, made.data_ptr()
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    made, address = make([shape[axis] for axis in order], dtype)
    return made.transpose([order.index(axis) for axis in range(len(shape))]), address


def dtype_name(dtype: Any) -> str:
    """The name that the libraries share for an element type of any of them."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def at_least_one(size: Any) -> Any:
    """The larger of a symbolic size and 1, which decides nothing about the symbol."""
    return sys.modules["torch"].sym_max(size, 1) if _is(type(size), "torch", "SymInt") else size


def handle(stream: Any) -> int:
    """The `CUstream` of a library's stream object."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for name in ("cuda_stream", "ptr"):
        if hasattr(stream, name):
            return int(getattr(stream, name))
    raise TypeError(f"`stream` must be a CUDA stream or its handle, and is {stream!r}")
