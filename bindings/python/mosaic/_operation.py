"""A kernel as an operation with inputs and outputs, which is how JAX and PyTorch see it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ._errors import invalid
from ._native import Grid, Kernel, Parameter

GridRule = Grid | Callable[..., Grid]
ShapeRule = Sequence[int] | Callable[..., Sequence[int]]
Outputs = Mapping[str, ShapeRule] | Mapping[int, ShapeRule]


class Signature:
    """The parameters of a kernel or a host function."""

    def __init__(self, name: str, parameters: Sequence[Parameter]):
        self.name = name
        self.parameters = parameters

    def refusal(self, index: int, message: str) -> Exception:
        """An error about the parameter at `index`."""
        name = self.parameters[index].name
        return invalid(self.name, f"argument {index}{f' (`{name}`)' if name else ''}: {message}")

    def is_tensor(self, index: int) -> bool:
        return self.parameters[index].shape is not None

    def dtype(self, index: int) -> str:
        return str(self.parameters[index].dtype)


class Operation(Signature):
    """Sorts a kernel's parameters, by their positions, into `inputs` and `outputs`.

    `updates` are written inputs. `unmarked` are the other inputs that the kernel has not promised only to read, of which
    it gets copies.
    """

    def __init__(self, kernel: Kernel, grid: GridRule, outputs: Outputs | None, updates: Iterable[str | int]):
        super().__init__(kernel.name, kernel.parameters)
        self.kernel = kernel
        self._grid = grid
        self._shapes = {self._written(key): rule for key, rule in (outputs or {}).items()}
        self.outputs = sorted(self._shapes)
        self.inputs = [index for index in range(len(self.parameters)) if index not in self._shapes]
        declared = {index for index in self.inputs if self.parameters[index].access == "write"}
        self.updates = sorted(declared | {self._written(key) for key in updates})
        tensors = (index for index in self.inputs if self.is_tensor(index) and index not in self.updates)
        self.unmarked = [index for index in tensors if self.parameters[index].access != "read"]
        for index in set(self.updates) & set(self.outputs):
            raise self.refusal(index, "it is among both `outputs` and `updates`")
        for index, parameter in enumerate(self.parameters):
            if parameter.dtype is None:
                raise self.refusal(index, "only scalars and memrefs can be parameters of an operation")
        if not self.outputs and not self.updates:
            raise invalid(kernel.name, "it writes nothing; name what it writes in `outputs` or `updates`")

    def _written(self, key: str | int) -> int:
        names = [parameter.name for parameter in self.parameters]
        index = names.index(key) if isinstance(key, str) and key in names else key
        if not isinstance(index, int) or not 0 <= index < len(names):
            raise invalid(self.kernel.name, f"{key!r} is no parameter of {self.kernel!r}")
        if not self.is_tensor(index) or self.parameters[index].access == "read":
            raise self.refusal(index, "it is no tensor that the kernel may write")
        return index

    def name_inputs(self, args: Sequence[Any]) -> dict[int, Any]:
        """The arguments, by the positions of their parameters."""
        if len(args) != len(self.inputs):
            raise invalid(self.kernel.name, f"takes {len(self.inputs)} inputs, and got {len(args)}")
        return dict(zip(self.inputs, args, strict=True))

    def grid(self, args: Sequence[Any]) -> Grid:
        return self._grid(*args) if callable(self._grid) else self._grid

    def shape(self, output: int, args: Sequence[Any]) -> tuple[int, ...]:
        rule = self._shapes[output]
        return tuple(rule(*args) if callable(rule) else rule)
