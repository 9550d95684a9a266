"""Mosaic's kernel library. Each operator is one call, which compiles its kernels the first time that they are needed.

Tensors on a GPU are worked on there, on `stream` or else on their library's current stream, with no waiting and also
under CUDA graph capture. Tensors on the CPU go to the simulator. A result is a new tensor of the input's library
(PyTorch, JAX, NumPy or CuPy), unless `out` gives one, which must overlap no input. PyTorch and JAX get the gradients.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from . import _native, _operator

_FUNCTIONS = _operator.adopt(_native.library_operators())
globals().update(_FUNCTIONS)
__all__ = sorted(_FUNCTIONS)


@contextmanager
def warming_up() -> Iterator[None]:
    """In here, this thread's calls also compile the kernels that a linear layer takes for any other number of rows, in
    parallel. One pass through a model keeps later calls from stalling."""
    before = _native.set_warming_up(True)
    try:
        yield
    finally:
        _native.set_warming_up(before)


if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
