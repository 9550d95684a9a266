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


class _Recipe:
    """What is the same for all calls with the same scalars, and tensors in the same places that need the same gradients.

    `asked` has the saved tensors that the caller wants. In `kinds`, a tensor is whether it needs a gradient.
    """

    def __init__(self, operator: Operator, asked: int, *kinds: Any):
        schema, gradient = operator.schema, operator.gradient
        needs, tensor = [at in schema.tensors and it is True for at, it in enumerate(kinds)], object()
        values = schema.with_defaults(
            [tensor if at in schema.tensors and it is not None else it for at, it in enumerate(kinds)]
        )
        self.operator, self.save = operator, asked | schema.saves_for(needs)
        self.inputs = [at for at in schema.tensors if values[at] is not None]
        made = [at for at in schema.results if schema.is_made(at, values, self.save)]
        self.outputs = [at for at in made if schema.is_made(at, values, asked)]
        # These are only saved, and are no outputs of the node.
        self.hidden = [at for at in made if at not in self.outputs]
        self.scalars = [None if at in schema.tensors else it for at, it in enumerate(values)]
        values = [tensor if at in made else it for at, it in enumerate(values)]
        self.kept = sorted(set(gradient.kept(values, needs))) if gradient else []
        # Only a cotangent that is missing, or a gradient that does not exist, takes a tensor's shape.
        self.needs_shapes = (
            gradient is None
            or len(self.outputs) > 1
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


def apply(operator: Operator, values: Sequence[Any], save: int, run: Run, run_backward: RunBackward) -> list[Any]:
    """What `run` gives, but in autograd's graph. No result is given."""
    # Under `torch.func`, an outer transform may need a gradient that the tensor does not show.
    kinds, tensors, needs_all = list(values), [], rules.is_transforming()
    for at in operator.schema.tensors:
        if (tensor := values[at]) is not None:
            if not isinstance(tensor, torch.Tensor):
                name, kind = operator.schema.names[at], type(tensor).__name__
                raise invalid(operator.name, f"`{name}` is a `{kind}`, and a gradient needs tensors of PyTorch")
            kinds[at] = tensor.requires_grad or needs_all
            tensors.append(tensor)
    try:
        recipe = _recipe(operator, save, *kinds)
    except TypeError:
        # A scalar that cannot be hashed, which the extension will name.
        recipe = _Recipe(operator, save, *kinds)
    call = _Call(recipe, run, run_backward)
    if needs_all:
        outputs = _Transformable.apply(*tensors, call)
    else:
        with torch.no_grad():
            made = _forward(*tensors, call)
        outputs = _add_node(*tensors, (call, _kept(recipe, tensors, made), made[: len(recipe.outputs)]))
    return _placed([None] * len(values), recipe.outputs, outputs)


def node_finder(operator: Operator, run_backward: RunBackward) -> Callable[..., Any]:
    """What `src/operators/autograd.rs` asks about a kind of call, to do the work of `apply` itself."""

    def find(*kinds: Any) -> Any:
        recipe = _Recipe(operator, 0, *kinds)
        return recipe.save, sum(1 << at for at in recipe.kept), _Call(recipe, operator.run, run_backward), _add_node

    return lru_cache(1024)(find)


def _placed(values: Sequence[Any], positions: Sequence[int], tensors: Sequence[Any]) -> list[Any]:
    placed = list(values)
    for at, tensor in zip(positions, tensors, strict=False):
        placed[at] = tensor
    return placed


def _forward(*args: Any) -> tuple[Any, ...]:
    call, recipe = args[-1], args[-1].recipe
    results = call.run(_placed(recipe.scalars, recipe.inputs, args), recipe.save)
    return tuple([results[at] for at in recipe.outputs + recipe.hidden])


def _kept(recipe: _Recipe, inputs: Sequence[Any], made: Sequence[Any]) -> tuple[Any, ...]:
    tensors = _placed(recipe.scalars, recipe.inputs + recipe.outputs + recipe.hidden, [*inputs, *made])
    return tuple([tensors[at] for at in recipe.kept])


def _remember(context: Any, *args: Any) -> Any:
    """The last argument has the call, the tensors to keep, and the outputs."""
    call, context.to_save, outputs = args[-1]
    context.call, context.materialize_grads = call, False
    if call.recipe.needs_shapes:
        tensors = zip(call.recipe.inputs + call.recipe.outputs, args[:-1] + outputs, strict=True)
        context.kinds = {at: (it.shape, it.dtype) for at, it in tensors}
    return outputs


def _set_up(context: Any, args: tuple[Any, ...], made: tuple[Any, ...]) -> None:
    *inputs, call = args
    count = len(call.recipe.outputs)
    _remember(context, *inputs, (call, (), made[:count]))
    context.save_for_backward(*_kept(call.recipe, inputs, made))
    context.mark_non_differentiable(*made[count:])


def _backward(context: Any, *outputs: Any) -> tuple[Any, ...]:
    recipe = context.call.recipe
    operator, gradient = recipe.operator, recipe.operator.gradient
    cotangents = {at: it for at, it in zip(recipe.outputs, outputs, strict=False) if it is not None}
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
            forward = _placed(recipe.scalars, recipe.kept, context.saved_tensors)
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
    """The node of a call that has been made."""

    forward, backward, jvp = staticmethod(_remember), staticmethod(_backward), staticmethod(_refuse_tangent)


class _Transformable(torch.autograd.Function):  # type: ignore[misc]
    """The form that `torch.func` needs, which costs more."""

    generate_vmap_rule = True
    forward, setup_context = staticmethod(_forward), staticmethod(_set_up)
    backward, jvp = staticmethod(_backward), staticmethod(_refuse_tangent)


# `Function.apply` adds only what `torch.func` needs to this.
_add_node: Any = super(torch.autograd.Function, _Differentiable).apply
