"""Mosaic's kernel library. Each operation is one call, which compiles its kernel the first time that it is needed.

Tensors on a GPU are worked on there, on `stream` or else on their library's current stream, with no waiting and also
under CUDA graph capture. Tensors on the CPU go to the simulator. A result is a new tensor of the input's library
(PyTorch, NumPy or CuPy), unless `out` gives one, which must overlap no input. Autograd does not see these calls.
"""

import sys
from collections.abc import Sequence
from typing import Any

from ._errors import invalid
from ._native import Kernels

__all__ = [
    "cross_entropy",
    "decode_attention",
    "gemv",
    "gemv_int4",
    "layer_norm",
    "quantize_int4",
    "rms_norm",
    "softmax",
]


def _shape(tensor: object) -> tuple[int, ...]:
    return tuple(getattr(tensor, "shape", ()))


def _output(operation: str, out: Any, like: Any, shape: Sequence[int], dtype: str | None = None) -> Any:
    """`out`, or else a new tensor beside `like`, of its type unless `dtype` names another."""
    if out is not None:
        return out
    if hasattr(like, "new_empty"):
        return like.new_empty(shape, dtype=dtype and getattr(sys.modules["torch"], dtype))
    for library in filter(None, map(sys.modules.get, ("numpy", "cupy"))):
        if isinstance(like, library.ndarray):
            return library.empty_like(like, dtype, "C", shape=shape)
    raise invalid(operation, f"cannot make a result like a `{type(like).__name__}`; pass a tensor, and `out`")


def softmax(x: Any, *, out: Any = None, stream: object = None) -> Any:
    """The softmax along the last axis. An element of -inf gets 0, also where the whole row is -inf."""
    out = _output("softmax", out, x, _shape(x))
    Kernels.softmax(x, out, stream)
    return out


def rms_norm(x: Any, weight: Any = None, *, epsilon: float = 1e-5, out: Any = None, stream: object = None) -> Any:
    """`x / sqrt(mean(x²) + epsilon) * weight` along the last axis."""
    out = _output("rms_norm", out, x, _shape(x))
    Kernels.rms_norm(x, weight, epsilon, out, stream)
    return out


def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, *, epsilon: float = 1e-5, out: Any = None, stream: object = None
) -> Any:
    """`(x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias` along the last axis."""
    out = _output("layer_norm", out, x, _shape(x))
    Kernels.layer_norm(x, weight, bias, epsilon, out, stream)
    return out


def cross_entropy(logits: Any, labels: Any, *, out: Any = None, stream: object = None) -> Any:
    """`-ln(softmax(row)[label])` for each row along the last axis, in float32. A negative label gives 0."""
    out = _output("cross_entropy", out, logits, _shape(logits)[:-1], "float32")
    Kernels.cross_entropy(logits, labels, out, stream)
    return out


def gemv(weights: Any, x: Any, *, out: Any = None, stream: object = None) -> Any:
    """`weights @ x`, for a matrix and a vector."""
    out = _output("gemv", out, x, _shape(weights)[:1])
    Kernels.gemv(weights, x, out, stream)
    return out


def quantize_int4(
    weights: Any, group_size: int = 128, *, out: tuple[Any, Any] | None = None, stream: object = None
) -> tuple[Any, Any]:
    """`(packed, scales)` for `gemv_int4`. `group_size` is a multiple of 32 that divides the length of a row."""
    shape = _shape(weights)
    rows, length = shape[:-1], shape[-1] if shape else 0
    if group_size <= 0 or group_size % 32 or length % group_size:
        raise invalid("quantize_int4", f"`group_size` is {group_size}, and must be a multiple of 32 dividing {length}")
    packed, scales = out or (None, None)
    packed = _output("quantize_int4", packed, weights, (*rows, length // 8), "int32")
    scales = _output("quantize_int4", scales, weights, (*rows, length // group_size))
    if _shape(scales) != (*rows, length // group_size):
        raise invalid(
            "quantize_int4", f"`scales` has the shape {_shape(scales)}, for groups of {group_size} in {shape}"
        )
    Kernels.quantize_int4(weights, packed, scales, stream)
    return packed, scales


def gemv_int4(packed: Any, scales: Any, x: Any, *, out: Any = None, stream: object = None) -> Any:
    """`weights @ x`, for the 4-bit weights that `quantize_int4` gives."""
    out = _output("gemv_int4", out, x, _shape(packed)[:1])
    Kernels.gemv_int4(packed, scales, x, out, stream)
    return out


def decode_attention(
    q: Any, k: Any, v: Any, lengths: Any = None, *, scale: float | None = None, out: Any = None, stream: object = None
) -> Any:
    """Attention for one new token. `q` is [batch, heads, size], and `k` and `v` are [batch, kv_heads, positions, size].

    `lengths`, of int32, says how many positions each sequence uses. `scale` is `size ** -0.5` unless it is given.
    """
    out = _output("decode_attention", out, q, _shape(q))
    Kernels.decode_attention(q, k, v, lengths, scale, out, stream)
    return out
