"""The slower way to read a tensor, for a type that lacks DLPack's table of C functions. The extension calls these."""

import sys
from typing import Any

# NumPy holds these through ml_dtypes and cannot export them. Each has its name in MLIR, and a stand-in of its size.
_UNEXPORTABLE = {"bfloat16": ("bf16", "u2"), "float8_e4m3fn": ("f8E4M3FN", "u1"), "float8_e5m2": ("f8E5M2", "u1")}
# DLPack calls CUDA's default stream 1.
_DEFAULT_STREAM = 1


def export(tensor: Any, stream: int | None) -> tuple[object, str | None]:
    """Its capsule, and its element type if the capsule gives a stand-in."""
    real_type = None
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(tensor, numpy.ndarray) and tensor.dtype.name in _UNEXPORTABLE:
        real_type, stand_in = _UNEXPORTABLE[tensor.dtype.name]
        tensor = tensor.view(stand_in)
    if stream == 0:
        stream = _DEFAULT_STREAM
    try:
        return tensor.__dlpack__(stream=stream, max_version=(1, 1), copy=False), real_type
    except TypeError:
        return tensor.__dlpack__(stream=stream), real_type


def current_stream(tensor: object, ordinal: int) -> int:
    """The current stream of the tensor's library, or else PyTorch's if it is in use, or else the default stream."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if cupy and isinstance(tensor, cupy.ndarray):
        return int(cupy.cuda.get_current_stream(ordinal).ptr)
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.current_stream(ordinal).cuda_stream)
    return 0


def handle(stream: Any) -> int:
    """The `CUstream` of a library's stream object."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for name in ("cuda_stream", "ptr"):
        if hasattr(stream, name):
            return int(getattr(stream, name))
    raise TypeError(f"`stream` must be a CUDA stream or its handle, and is {stream!r}")
