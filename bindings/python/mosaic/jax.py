"""Mosaic in JAX: `jit` compiles a whole function, and `function` and `entry` call code that is compiled already."""

from ._jax_calls import LaunchCounts, entry, function, launch_counts, register
from ._jax_jit import jit
from ._jax_lowering import to_linalg

__all__ = ["LaunchCounts", "entry", "function", "jit", "launch_counts", "register", "to_linalg"]
