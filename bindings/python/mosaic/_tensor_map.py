from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class TensorMap:
    """The argument for a TMA descriptor: a tensor, and the box that one copy moves, outermost axis first."""

    tensor: object
    box: Sequence[int]
    swizzle: int = 0
    """The span of the swizzle in bytes: 0, 32, 64 or 128."""
    nan_fill: bool = False
    """Whether elements outside the tensor read as NaN, not zero."""
