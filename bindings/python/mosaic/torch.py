"""Kernels as PyTorch custom operators, which work under `torch.compile` and in CUDA graphs."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from . import _torch_library  # noqa: F401
from ._native import Kernel
from ._operation import GridRule, Operation, Outputs
from ._torch_operators import declare

__all__ = ["custom_op"]


def custom_op(
    name: str,
    kernel: Kernel,
    grid: GridRule,
    *,
    outputs: Outputs | None = None,
    updates: Iterable[str | int] = (),
) -> Callable[..., Any]:
    """Registers a kernel as the operator `name`, such as `"mine::saxpy"`, and gives `torch.library`'s object for it.

    The operator takes the kernel's arguments without the `outputs`, and changes the `updates` in place. It returns the
    outputs in the order of the parameters: nothing, one tensor, or a tuple. The other arguments are as for
    `mosaic.jax.function`.
    """
    operation = Operation(kernel, grid, outputs, updates)
    tensors = [position for position, index in enumerate(operation.inputs) if operation.is_tensor(index)]
    if not tensors:
        raise operation.refusal(operation.outputs[0], "an output takes its device from an input, and none is a tensor")

    read = [index for index in operation.inputs if operation.is_tensor(index) and index not in operation.updates]

    def allocate(args: tuple[Any, ...]) -> dict[int, Any]:
        like = args[tensors[0]]
        return {
            index: like.new_empty(operation.shape(index, args), dtype=getattr(torch, operation.dtype(index)))
            for index in operation.outputs
        }

    def returned(results: dict[int, Any]) -> Any:
        values = tuple(results.values())
        return values if len(values) > 1 else next(iter(values), None)

    def launch(*args: Any) -> Any:
        results = allocate(args)
        values = operation.name_inputs(args) | results
        updates = [values[index] for index in operation.updates]
        aliased = [index for index in read if any(_may_overlap(values[index], update) for update in updates)]
        values |= {index: _copy(values[index]) for index in {*operation.unmarked, *aliased}}
        kernel.launch(operation.grid(args), *(values[index] for index in range(len(values))))
        return returned(results)

    operator: Callable[..., Any] = declare(name, _schema(operation), launch, lambda *args: returned(allocate(args)))
    return operator


def _span(tensor: Any) -> int:
    """How many elements lie from its first to its last."""
    return 1 + sum(int((size - 1) * stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _may_overlap(first: Any, second: Any) -> bool:
    if not torch._C._overlaps(first, second):
        return False
    lower, upper = sorted([first, second], key=torch.Tensor.data_ptr)
    return bool(upper.data_ptr() < lower.data_ptr() + _span(lower) * lower.element_size())


def _copy(tensor: Any) -> Any:
    """It has the same strides, which the kernel may depend on."""
    if not tensor.numel():
        return tensor
    return tensor.as_strided([_span(tensor)], [1]).clone().as_strided(tensor.shape, tensor.stride())


def _schema(operation: Operation) -> str:
    def type_of(index: int) -> str:
        if operation.is_tensor(index):
            return f"Tensor(a{index}!)" if index in operation.updates else "Tensor"
        dtype = operation.dtype(index)
        return "bool" if dtype == "bool" else "float" if "float" in dtype else "SymInt"

    inputs = ", ".join(f"{type_of(index)} arg{index}" for index in operation.inputs)
    outputs = ", ".join("Tensor" for _ in operation.outputs)
    return f"({inputs}) -> {outputs if len(operation.outputs) == 1 else f'({outputs})'}"
