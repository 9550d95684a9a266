"""An operator's gradient in PyTorch's autograd."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from . import _torch_rules as rules
from ._errors import invalid
from ._operator import Operator

# These give each result in its parameter's place. The first takes `save` too.
Run = Callable[[Operator, list[Any], int], list[Any]]
RunBackward = Callable[[Operator, list[Any]], list[Any]]


class _Call:
    """A plain class, since `torch.func` would look inside a tuple."""

    def __init__(self, operator: Operator, asked: int, save: int, run: Run, run_backward: RunBackward):
        self.operator, self.asked, self.save, self.run, self.run_backward = operator, asked, save, run, run_backward


class _Kind(NamedTuple):
    shape: Any
    dtype: Any


def is_needed(operator: Operator, values: Sequence[Any]) -> bool:
    """Whether the call has a gradient, and an input that needs it."""
    schema = operator.schema
    if operator.gradient is None or any(values[at] is not None for at in schema.updated):
        return False
    return any(getattr(values[at], "requires_grad", False) for at in schema.tensors if at not in schema.results)


def apply(operator: Operator, values: list[Any], save: int, run: Run, run_backward: RunBackward) -> list[Any]:
    """What `run` gives, but in autograd's graph."""
    return _apply(_Differentiable, operator, values, save, run, run_backward)


def apply_transformed(
    operator: Operator, values: list[Any], save: int, run: Run, run_backward: RunBackward
) -> list[Any]:
    """The same under `torch.func`, whose form of a `Function` costs more."""
    return _apply(_Transformable, operator, values, save, run, run_backward)


def _apply(
    function: Any, operator: Operator, values: list[Any], save: int, run: Run, run_backward: RunBackward
) -> list[Any]:
    schema = operator.schema
    wanted = schema.saves_for([getattr(it, "requires_grad", False) for it in values]) if schema.saved else 0
    outputs = function.apply(*values, _Call(operator, save, save | wanted, run, run_backward))
    return _placed(operator, [None] * len(values), outputs)


def _placed(operator: Operator, values: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    placed = list(values)
    for at, output in zip(operator.schema.results, outputs, strict=True):
        placed[at] = output
    return placed


def _forward(*args: Any) -> tuple[Any, ...]:
    *values, call = args
    results = call.run(call.operator, values, call.save)
    return tuple(results[at] for at in call.operator.schema.results)


def _remember(context: Any, args: Sequence[Any], outputs: Sequence[Any]) -> None:
    call, schema = args[-1], args[-1].operator.schema
    values = _placed(call.operator, args[:-1], outputs)
    context.call, context.kept = call, call.operator.gradient.kept(values, context.needs_input_grad)
    context.save_for_backward(*(values[at] for at in context.kept))
    context.set_materialize_grads(False)
    if hidden := [at for at in schema.saved if values[at] is not None and not schema.is_made(at, values, call.asked)]:
        context.mark_non_differentiable(*(values[at] for at in hidden))
    context.values = [_Kind(it.shape, it.dtype) if isinstance(it, torch.Tensor) else it for it in values]


def _backward(context: Any, *outputs: Any) -> tuple[Any, ...]:
    operator, kinds, needs = context.call.operator, context.values, context.needs_input_grad
    gradient, cotangents = operator.gradient, _placed(operator, [None] * len(kinds), outputs)
    given = [at for at in operator.schema.results if cotangents[at] is not None]
    if not given:
        return (None,) * len(needs)
    like, forward = cotangents[given[0]], list(kinds)
    for at, tensor in zip(context.kept, context.saved_tensors, strict=True):
        forward[at] = tensor

    def cotangent(at: int, is_optional: bool) -> Any:
        if cotangents[at] is not None or is_optional or kinds[at] is None:
            return cotangents[at]
        return like.new_zeros(kinds[at].shape, dtype=kinds[at].dtype)

    is_complete = all(map(gradient.takes_cotangent, given))
    sources = {at: gradient.gradients[at] if is_complete else ("Nothing", 0) for at in range(len(kinds)) if needs[at]}
    results: list[Any] = []
    if any(kind == "Backward" for kind, _ in sources.values()):
        results = context.call.run_backward(gradient.backward, gradient.values(forward, needs, cotangent))
    gradients: list[Any] = [None] * len(needs)
    for at, (kind, source) in sources.items():
        if kind == "Cotangent":
            gradients[at] = cotangents[source]
        elif kind == "Backward" and results[source] is not None:
            gradients[at] = results[source]
        else:
            gradients[at] = rules.no_gradient(like, *kinds[at], f"{operator.name}({operator.schema.names[at]}=...)")
    return tuple(gradients)


def _refuse_tangent(context: Any, *tangents: Any) -> Any:
    raise invalid(context.call.operator.name, f"an argument {rules.NO_TANGENT}")


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, *args: Any) -> Any:
        outputs = _forward(*args)
        _remember(context, args, outputs)
        return outputs

    backward, jvp = staticmethod(_backward), staticmethod(_refuse_tangent)


class _Transformable(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True
    forward, setup_context = staticmethod(_forward), staticmethod(_remember)
    backward, jvp = staticmethod(_backward), staticmethod(_refuse_tangent)
