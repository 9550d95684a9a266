"""An operator's call on tensors of PyTorch. It goes through `torch.ops` only where PyTorch must see it."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from . import _torch_autograd as autograd
from . import _torch_library as library
from . import _torch_rules as rules
from ._errors import invalid
from ._operator import Operator


def call(operator: Operator, values: list[Any], stream: object = None) -> list[Any]:
    """Gives each result in its parameter's place. `values` have their defaults."""
    schema = operator.schema
    tensors = [values[at] for at in schema.tensors if isinstance(values[at], torch.Tensor)]
    for at in schema.seeds:
        if values[at] is None and schema.form(at, values) is not None:
            values[at] = _draw_seed(tensors[0])
    if torch.compiler.is_dynamo_compiling() or _is_watched(tensors):
        # `stream` is ordered with the current stream both ways, so that one gives the same result.
        return _into_given(operator, values, _through_operator)
    if rules.is_autocasting() and torch.is_autocast_enabled(tensors[0].device.type):
        values = library.autocast(operator, values, tensors[0].device.type)
    if rules.is_grad_enabled() and autograd.is_needed(operator, values):
        run = partial(operator.run, stream=stream)
        return _into_given(operator, values, partial(autograd.apply, run=run, run_backward=call))
    return operator.run(values, 0, stream)


def _is_watched(tensors: Sequence[Any]) -> bool:
    if rules.count_modes() or rules.is_traced() or rules.is_transforming():
        return True
    return any(
        type(tensor) not in rules.plain_types or tensor.is_meta or rules.is_vectorized(tensor) for tensor in tensors
    )


def _through_operator(operator: Operator, values: list[Any], save: int) -> list[Any]:
    if "torch.distributed.tensor" in sys.modules:
        from . import _torch_sharding

        values = _torch_sharding.unmixed(values)
    if not torch.compiler.is_dynamo_compiling() and rules.is_transforming() and autograd.is_needed(operator, values):
        return autograd.apply(operator, values, save, partial(library.call, operator), call)
    return library.call(operator, values, save)


def _draw_seed(like: Any) -> Any:
    seed = torch.randint(2**62, (1,), device=like.device)
    if not hasattr(like, "device_mesh"):
        return seed
    from . import _torch_sharding

    return _torch_sharding.agreed(seed, like.device_mesh)


def _into_given(
    operator: Operator, values: list[Any], run: Callable[[Operator, list[Any], int], list[Any]]
) -> list[Any]:
    """`run` makes new results, which are copied into those that the caller gave."""
    schema = operator.schema
    given = {
        at: "out" if at in schema.outs[:1] else schema.names[at] for at in schema.results if values[at] is not None
    }
    if not given:
        return run(operator, values, 0)
    inputs = [None if at in given else value for at, value in enumerate(values)]
    for at, name in given.items():
        form = schema.form(at, values)
        if form is None or not isinstance(values[at], torch.Tensor):
            raise invalid(operator.name, f"`{name}` is given, and is no tensor that this call writes")
        for place, parameter in enumerate(schema.parameters):
            if parameter.variable is not None and parameter.variable == form.variable and inputs[place] is None:
                inputs[place] = values[at].dtype
    rules.check_one_device(operator.name, values)
    results = run(operator, inputs, sum(1 << bit for bit, at in enumerate(schema.saved) if at in given))
    for at, name in given.items():
        out, result = values[at], results[at]
        if out.shape != result.shape or (out.dtype != result.dtype and result.is_floating_point()):
            have, need = f"{out.dtype}{list(out.shape)}", f"{result.dtype}{list(result.shape)}"
            raise invalid(operator.name, f"`{name}` is a {have}, and must be a {need}")
        if not torch.compiler.is_dynamo_compiling() and rules.is_mapped(result) and not rules.is_mapped(out):
            raise invalid(operator.name, f"`vmap` must also map over `{name}`, since it is written")
        results[at] = out.copy_(result)
    return results
