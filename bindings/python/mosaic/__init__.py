"""Compile MLIR to GPU kernels, and launch them on PyTorch tensors, NumPy arrays and anything else with DLPack.

`mosaic.kernels` has ready-made operators, and `mosaic.operators` loads your own.
`mosaic.jax` and `mosaic.torch` make a kernel an operation of those libraries.
`mosaic.triton` checks Triton's kernels on the simulator. Import the one you need.
"""

from . import kernels, operators, profile
from ._errors import ArgumentError, CompileError, Error
from ._native import VERSION as __version__
from ._native import Function, Grid, Kernel, Parameter, Program, compile, load, synchronize
from ._tensor_map import TensorMap

__all__ = [
    "ArgumentError",
    "CompileError",
    "Error",
    "Function",
    "Grid",
    "Kernel",
    "Parameter",
    "Program",
    "TensorMap",
    "__version__",
    "compile",
    "kernels",
    "load",
    "operators",
    "profile",
    "synchronize",
]
