"""Mosaic's kernel library. Each operation is one call, which compiles its kernel the first time that it is needed.

Tensors on a GPU are worked on there, on `stream` or else on their library's current stream, with no waiting and also
under CUDA graph capture. Tensors on the CPU go to the simulator. A result is a new tensor of the input's library
(PyTorch, NumPy or CuPy), unless `out` gives one, which must overlap no input. There are no gradients yet, so a
backward pass that reaches a result raises.
"""

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from itertools import zip_longest
from typing import Any, Literal

from ._errors import invalid
from ._native import Kernels

__all__ = [
    "attention",
    "cross_entropy",
    "decode_attention",
    "gemm",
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


def _submit(operation: str, *arguments: Any, stream: object) -> None:
    """Calls the extension, through a PyTorch operator where PyTorch must see the call."""
    torch = sys.modules.get("torch")
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)] if torch else []
    if torch and tensors and (torch.compiler.is_compiling() or _needs_operator(tensors)):
        from . import _torch_operators  # noqa: F401

        # `stream` is ordered with the current stream both ways, so that one gives the same result.
        getattr(torch.ops.mosaic, operation)(*arguments)
    else:
        getattr(Kernels, operation)(*arguments, stream)


@cache
def _torch_rules() -> Any:
    return import_module("mosaic._torch_rules")


def _needs_operator(tensors: Sequence[Any]) -> bool:
    rules = _torch_rules()
    return rules.is_traced() or any(map(rules.is_virtual, tensors))


def gemm(
    a: Any,
    b: Any,
    *,
    a_scale: Any = None,
    b_scale: Any = None,
    bias: Any = None,
    activation: Literal["relu", "gelu", "gelu_tanh", "silu"] | None = None,
    residual: Any = None,
    out: Any = None,
    stream: object = None,
) -> Any:
    """`activation(a_scale * b_scale * (a @ b) + bias) + residual`, in one kernel that sums in float32.

    The matrices have any strides. Leading axes are a batch, the same for both operands unless one is a single matrix, and
    their strides must merge into one. A scale is float32, with one element, or one for each row of `a` or column of `b`,
    and serves the whole batch. `bias` has an element for each column, and `residual` the result's shape. Both have the
    result's type: that of `a`, or bfloat16 for 8-bit operands, or that of `out`.
    """
    left, right = _shape(a), _shape(b)
    sizes = list(zip_longest(left[-3::-1], right[-3::-1], fillvalue=1))[::-1]
    if any(ours != theirs and ours != 1 and theirs != 1 for ours, theirs in sizes):
        raise invalid("gemm", f"`b` has the batch {right[:-2]}, and must have {left[:-2]} like `a`, or one matrix")
    batch = [theirs if ours == 1 else ours for ours, theirs in sizes]
    dtype = "bfloat16" if "float8" in str(getattr(a, "dtype", "")) else None
    out = _output("gemm", out, a, (*batch, *left[-2:-1], *right[-1:]), dtype)
    _submit("gemm", a, b, a_scale, b_scale, bias, activation, residual, out, stream=stream)
    return out


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    log_sum_exp: Any = None,
    out: Any = None,
    stream: object = None,
) -> Any:
    """`softmax(q @ k.T * scale) @ v`. Each is [batch, heads, positions, head_dim], and `k` and `v` may have fewer heads.

    With `causal`, the last query is at the position of the last key. `scale` is `head_dim ** -0.5` unless it is given.
    `log_sum_exp` is a float32 tensor of [batch, heads, queries] to fill, if that is wanted.
    """
    out = _output("attention", out, q, _shape(q))
    _submit("attention", q, k, v, causal, scale, out, log_sum_exp, stream=stream)
    return out


def softmax(x: Any, *, out: Any = None, stream: object = None) -> Any:
    """The softmax along the last axis. An element of -inf gets 0, also where the whole row is -inf."""
    out = _output("softmax", out, x, _shape(x))
    _submit("softmax", x, out, stream=stream)
    return out


def rms_norm(x: Any, weight: Any = None, *, epsilon: float = 1e-5, out: Any = None, stream: object = None) -> Any:
    """`x / sqrt(mean(x²) + epsilon) * weight` along the last axis."""
    out = _output("rms_norm", out, x, _shape(x))
    _submit("rms_norm", x, weight, epsilon, out, stream=stream)
    return out


def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, *, epsilon: float = 1e-5, out: Any = None, stream: object = None
) -> Any:
    """`(x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias` along the last axis."""
    out = _output("layer_norm", out, x, _shape(x))
    _submit("layer_norm", x, weight, bias, epsilon, out, stream=stream)
    return out


def cross_entropy(logits: Any, labels: Any, *, out: Any = None, stream: object = None) -> Any:
    """`-ln(softmax(row)[label])` for each row along the last axis, in float32. A negative label gives 0."""
    out = _output("cross_entropy", out, logits, _shape(logits)[:-1], "float32")
    _submit("cross_entropy", logits, labels, out, stream=stream)
    return out


def gemv(weights: Any, x: Any, *, out: Any = None, stream: object = None) -> Any:
    """`weights @ x`, for a matrix and a vector."""
    out = _output("gemv", out, x, _shape(weights)[:1])
    _submit("gemv", weights, x, out, stream=stream)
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
    _submit("quantize_int4", weights, packed, scales, stream=stream)
    return packed, scales


def gemv_int4(packed: Any, scales: Any, x: Any, *, out: Any = None, stream: object = None) -> Any:
    """`weights @ x`, for the 4-bit weights that `quantize_int4` gives."""
    out = _output("gemv_int4", out, x, _shape(packed)[:1])
    _submit("gemv_int4", packed, scales, x, out, stream=stream)
    return out


def decode_attention(
    q: Any, k: Any, v: Any, lengths: Any = None, *, scale: float | None = None, out: Any = None, stream: object = None
) -> Any:
    """Attention for one new token. `q` is [batch, heads, head_dim], and `k` and `v` are [batch, kv_heads, positions, head_dim].

    `lengths`, of int32, says how many positions each sequence uses. `scale` is `head_dim ** -0.5` unless it is given.
    """
    out = _output("decode_attention", out, q, _shape(q))
    _submit("decode_attention", q, k, v, lengths, scale, out, stream=stream)
    return out
