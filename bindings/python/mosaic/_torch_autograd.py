"""An operator's gradient in PyTorch's autograd."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch

from . import _torch_rules as rules
from ._errors import invalid, no_gradient_error
from ._operator import Operator

# These give each result in its parameter's place. The first takes the values and `save`.
Run = Callable[[list[Any], int], Sequence[Any]]
RunBackward = Callable[[Operator, list[Any]], Sequence[Any]]
# What stands for a tensor in a kind of call, by whether it needs a gradient.
_TENSOR = {False: object(), True: object()}


class _Recipe:
    """What is the same for all calls with the same scalars, and tensors in the same places that need the same gradients.

    `asked` has the saved tensors that the caller wants. Tensors are counted inputs first, and then outputs.
    """

    def __init__(self, operator: Operator, asked: int, *kinds: Any):
        schema, gradient = operator.schema, operator.gradient
        values, needs = schema.with_defaults(kinds), [it is _TENSOR[True] for it in kinds]
        self.operator, self.save = operator, asked | schema.saves_for(needs)
        self.inputs = [at for at in schema.tensors if values[at] is not None]
        self.outputs = [at for at in schema.results if schema.is_made(at, values, self.save)]
        self.scalars = [None if at in schema.tensors else it for at, it in enumerate(values)]
        self.returned = [index for index, at in enumerate(self.outputs) if schema.is_returned(at, values)]
        self.hidden = [index for index, at in enumerate(self.outputs) if not schema.is_made(at, values, asked)]
        self.positions = self.inputs + self.outputs
        values = [_TENSOR[False] if at in self.outputs else it for at, it in enumerate(values)]
        self.kept = [self.positions.index(at) for at in gradient.kept(values, needs)] if gradient else []
        # Only a cotangent that is missing, or a gradient that does not exist, takes a tensor's shape.
        self.needs_shapes = (
            gradient is None
            or len(self.outputs) - len(self.hidden) > 1
            or any(needs[at] and gradient.gradients[at][0] == "Nothing" for at in self.inputs)
        )


_recipe = lru_cache(1024, typed=True)(_Recipe)


class _Call:
    """A plain class, since `torch.func` would look inside a tuple."""

    def __init__(self, recipe: _Recipe, run: Run, run_backward: RunBackward):
        self.recipe, self.run, self.run_backward = recipe, run, run_backward


def is_needed(operator: Operator, values: Sequence[Any]) -> bool:
    """Whether an input needs a gradient, in a call that updates nothing."""
    schema = operator.schema
    if any(values[at] is not None for at in schema.updated):
        return False
    return any(getattr(values[at], "requires_grad", False) for at in schema.tensors if at not in schema.results)


def _apply(
    operator: Operator, values: Sequence[Any], save: int, run: Run, run_backward: RunBackward
) -> tuple[_Recipe, Sequence[Any]]:
    # Under `torch.func`, an outer transform may need a gradient that the tensor does not show.
    kinds, tensors, needs_all = list(values), [], rules.is_transforming()
    for at in operator.schema.tensors:
        if (tensor := values[at]) is not None:
            if not isinstance(tensor, torch.Tensor):
                name, kind = operator.schema.names[at], type(tensor).__name__
                raise invalid(operator.name, f"`{name}` is a `{kind}`, and a gradient needs tensors of PyTorch")
            kinds[at] = _TENSOR[tensor.requires_grad or needs_all]
            tensors.append(tensor)
    try:
        recipe = _recipe(operator, save, *kinds)
    except TypeError:
        # A scalar that cannot be hashed, which the extension will name.
        recipe = _Recipe(operator, save, *kinds)
    return recipe, (_Transformable.apply if needs_all else _apply_plain)(*tensors, _Call(recipe, run, run_backward))


def apply(operator: Operator, values: Sequence[Any], save: int, run: Run, run_backward: RunBackward) -> list[Any]:
    """What `run` gives, but in autograd's graph. No result is given."""
    recipe, outputs = _apply(operator, values, save, run, run_backward)
    return _placed([None] * len(values), recipe.outputs, outputs)


def returned(operator: Operator, values: Sequence[Any], run: Run, run_backward: RunBackward) -> Any:
    """The same, as the operator's function gives it. `values` may lack their defaults."""
    recipe, outputs = _apply(operator, values, 0, run, run_backward)
    chosen = recipe.returned
    return outputs[chosen[0]] if len(chosen) == 1 else tuple(outputs[index] for index in chosen) or None


def _placed(values: Sequence[Any], positions: Sequence[int], tensors: Sequence[Any]) -> list[Any]:
    placed = list(values)
    for at, tensor in zip(positions, tensors, strict=False):
        placed[at] = tensor
    return placed


def _forward(*args: Any) -> tuple[Any, ...]:
    call, recipe = args[-1], args[-1].recipe
    results = call.run(_placed(recipe.scalars, recipe.inputs, args), recipe.save)
    return tuple([results[at] for at in recipe.outputs])


def _remember(context: Any, args: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
    call, tensors = args[-1], args[:-1] + outputs
    recipe = call.recipe
    context.call = call
    context.save_for_backward(*[tensors[index] for index in recipe.kept])
    context.set_materialize_grads(False)
    if recipe.hidden:
        context.mark_non_differentiable(*[outputs[index] for index in recipe.hidden])
    if recipe.needs_shapes:
        context.kinds = {at: (it.shape, it.dtype) for at, it in zip(recipe.positions, tensors, strict=True)}


def _backward(context: Any, *outputs: Any) -> tuple[Any, ...]:
    recipe = context.call.recipe
    operator, gradient = recipe.operator, recipe.operator.gradient
    cotangents = {at: it for at, it in zip(recipe.outputs, outputs, strict=True) if it is not None}
    gradients: list[Any] = [None] * (len(recipe.inputs) + 1)
    if not cotangents:
        return tuple(gradients)
    like = next(iter(cotangents.values()))

    def cotangent(at: int, is_optional: bool) -> Any:
        if at in cotangents or is_optional or at not in recipe.outputs:
            return cotangents.get(at)
        return like.new_zeros(context.kinds[at][0], dtype=context.kinds[at][1])

    is_complete = gradient is not None and all(map(gradient.takes_cotangent, cotangents))
    needs, results = _placed([False] * len(recipe.scalars), recipe.inputs, context.needs_input_grad), None
    for index, at in enumerate(recipe.inputs):
        if not needs[at]:
            continue
        kind, source = gradient.gradients[at] if is_complete else ("Nothing", 0)
        if kind == "Backward" and results is None:
            forward = _placed(recipe.scalars, [recipe.positions[it] for it in recipe.kept], context.saved_tensors)
            results = context.call.run_backward(gradient.backward, gradient.values(forward, needs, cotangent))
        if kind == "Cotangent":
            gradients[index] = cotangents.get(source)
        elif kind == "Backward" and results is not None and results[source] is not None:
            gradients[index] = results[source]
        else:
            name = f"{operator.name}({operator.schema.names[at]}=...)" if is_complete else operator.name
            if not recipe.needs_shapes:
                raise no_gradient_error(name)
            with torch.no_grad():
                gradients[index] = rules.no_gradient(like, *context.kinds[at], name)
    return tuple(gradients)


def _refuse_tangent(context: Any, *tangents: Any) -> Any:
    raise invalid(context.call.recipe.operator.name, f"an argument {rules.NO_TANGENT}")


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, *args: Any) -> Any:
        outputs = _forward(*args)
        _remember(context, args, outputs)
        return outputs

    backward, jvp = staticmethod(_backward), staticmethod(_refuse_tangent)


class _Transformable(torch.autograd.Function):  # type: ignore[misc]
    """The form that `torch.func` needs, which costs more."""

    generate_vmap_rule = True
    forward, setup_context = staticmethod(_forward), staticmethod(_remember)
    backward, jvp = staticmethod(_backward), staticmethod(_refuse_tangent)


# `Function.apply` adds only what `torch.func` needs to this.
_apply_plain: Any = super(torch.autograd.Function, _Differentiable).apply
