"""What autograd and PyTorch's tracers must know when a kernel uses tensors directly. `src/torch.rs` calls these."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch as python_dispatch

from ._errors import invalid, no_gradient_error
from ._schema import DTYPES

# The quick questions that each launch asks.
plain_types = (torch.Tensor, torch.nn.Parameter)
is_neg = torch.Tensor.is_neg
is_grad_enabled = torch.is_grad_enabled
is_tracing = torch._C._is_tracing
count_modes = torch._C._len_torch_dispatch_stack
increment_version = torch._C._increment_version
is_autocasting = torch._C._is_any_autocast_enabled
is_transforming = torch._C._are_functorch_transforms_active
is_mapped = torch._C._functorch.is_batchedtensor
# The older `vmap`, which `is_grads_batched` and a vectorized Jacobian use.
is_vectorized = torch._C._functorch.is_legacy_batchedtensor
# A build for the CPU lacks these.
current_gpu, count_gpus = (getattr(torch._C, name, None) for name in ("_cuda_getDevice", "_cuda_getDeviceCount"))
# Inductor's way to allocate, which costs half of what `torch.empty` does.
empty_strided = (torch._C._dynamo.guards._empty_strided_cpu, torch._C._dynamo.guards._empty_strided_cuda)
dtypes = [getattr(torch, name) for name in DTYPES.values()]

_USE_AN_OPERATOR = "make the kernel an operator with `mosaic.torch.custom_op`"
NO_TANGENT = "has a forward-mode tangent, and the kernel has no derivative; give it one in a `torch.autograd.Function`"
_KEYS = torch._C._TorchDispatchModeKey


def is_traced() -> bool:
    """Whether PyTorch is recording a program, which has only operators in it."""
    if is_tracing():
        return True
    if not count_modes() and not python_dispatch.is_in_torch_dispatch_mode():
        return False
    return any(torch._C._get_dispatch_mode(key) for key in (_KEYS.PROXY, _KEYS.FAKE, _KEYS.FUNCTIONAL)) or any(
        torch._ops._get_dispatch_mode_pre_dispatch(key) for key in (_KEYS.PROXY, _KEYS.FUNCTIONAL)
    )


def is_virtual(tensor: Any) -> bool:
    """Whether its values are elsewhere than in memory of its own, so that only operators can take it."""
    return bool(
        tensor.is_meta
        or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or is_vectorized(tensor)
    )


def has_tangent(tensor: Any) -> bool:
    if forward_ad._current_level < 0 or not torch._C._is_fwd_grad_enabled():
        return False
    # An operator's body runs below autograd, which has looked at its arguments already.
    is_below = torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.AutogradFunctionality)
    return not is_below and forward_ad.unpack_dual(tensor).tangent is not None


@torch._disable_dynamo  # type: ignore[untyped-decorator]
def find_problem(tensor: Any) -> str | None:
    """Why a kernel cannot be given this tensor's memory now."""
    if is_traced():
        return f"PyTorch is tracing, and would leave this launch out; {_USE_AN_OPERATOR}"
    if is_virtual(tensor):
        kind = "meta tensor" if tensor.is_meta else f"`{type(tensor).__name__}` that wraps another tensor"
        return f"it is a {kind}, with no memory of its own; pass a plain tensor, or {_USE_AN_OPERATOR}"
    if tensor.layout != torch.strided or tensor.is_nested:
        return f"it is {'nested' if tensor.is_nested else tensor.layout}, and a kernel takes only dense tensors"
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        return "its storage has been freed"
    return f"it {NO_TANGENT}" if has_tangent(tensor) else None


def _raise_no_gradient(gradient: Any, shape: Sequence[int], dtype: Any, operation: str) -> Any:
    raise no_gradient_error(operation)


# As an operator, it raises when a compiled backward pass runs, and not when that is traced with the forward pass.
no_gradient = torch.library.custom_op(
    "mosaic::no_gradient",
    _raise_no_gradient,
    mutates_args=(),
    schema="(Tensor gradient, SymInt[] shape, ScalarType dtype, str operation) -> Tensor",
)
no_gradient.register_fake(lambda gradient, shape, dtype, operation: gradient.new_empty(shape, dtype=dtype))


class _Written(torch.autograd.Function):  # type: ignore[misc]
    """Makes a tensor depend on others, through a step that has no gradient."""

    @staticmethod
    def forward(context: Any, *args: Any) -> Any:
        written, *sources, operation = args
        context.operation, context.inputs = operation, [(it.shape, it.dtype) for it in (written, *sources)]
        context.mark_dirty(written)
        return written

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        inputs = zip(context.inputs, context.needs_input_grad, strict=False)
        return (
            *(no_gradient(gradient, *kind, context.operation) if is_needed else None for kind, is_needed in inputs),
            None,
        )


@torch._disable_dynamo  # type: ignore[untyped-decorator]
def record(operation: str, written: Sequence[Any], sources: Sequence[Any]) -> str | None:
    """Has a backward pass raise if it reaches one of `written`, or else says why that cannot be."""
    if is_transforming():
        return "it has no gradient, which a transform of `torch.func` asks for"
    bases = (tensor if tensor._base is None else tensor._base for tensor in written)
    if any(base.is_leaf and base.requires_grad for base in bases):
        return (
            "it may write a leaf tensor that requires grad; do that under `torch.no_grad()`, or, if the tensor is only "
            'read, mark its parameter `mosaic.access = "read"`'
        )
    for tensor in written:
        if tensor.is_floating_point():
            _Written.apply(tensor, *(source for source in sources if source is not tensor), operation)
    return None


def tensors_of(values: Sequence[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def check_one_device(operation: str, values: Sequence[Any]) -> None:
    if len(devices := {str(tensor.device) for tensor in tensors_of(values)}) > 1:
        raise invalid(operation, f"its tensors must be on one device, and are on {sorted(devices)}")


def sources(operation: str, values: Sequence[Any], written: Sequence[Any]) -> list[Any]:
    """For an operator's autograd kernel: the tensors that a backward pass may have to reach."""
    tensors = tensors_of(values)
    if any(map(has_tangent, tensors)):
        raise invalid(operation, f"an argument {NO_TANGENT}")
    if any(map(is_neg, tensors_of(written))):
        raise invalid(operation, "it cannot write a negated view; use `resolve_neg()`")
    return [it for it in tensors if it.requires_grad] if is_grad_enabled() else []


def without_gradient(operation: str, sources: Sequence[Any], written: Sequence[Any], run: Callable[[], Any]) -> Any:
    """Gives what `run` does. A backward pass that reaches that, or one of `written`, raises."""

    def mark(tensors: Sequence[Any]) -> None:
        if problem := record(operation, tensors_of(tensors), sources):
            raise invalid(operation, problem)

    mark(written)
    with torch.no_grad():
        results = run()
    mark(results if isinstance(results, tuple | list) else [results])
    return results
