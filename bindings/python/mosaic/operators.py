"""Your own operators, from a Rust crate that uses `mosaic::operator::export!`."""

from functools import cache
from os import PathLike
from pathlib import Path
from types import ModuleType

from . import _native, _operator

__all__ = ["load"]


def load(path: str | PathLike[str]) -> ModuleType:
    """Loads the crate's shared library for good, and gives a module with a function for each operator.

    The functions work as those of `mosaic.kernels` do. In PyTorch they are also `torch.ops.<namespace>.*`. Loading a
    library runs its code, so trust it as you would an extension module.
    """
    return _load(Path(path).resolve())


@cache
def _load(path: Path) -> ModuleType:
    natives = _native.load_operators(path)
    module = ModuleType(natives[0].namespace if natives else path.stem)
    for name, function in _operator.adopt(natives).items():
        function.__module__ = module.__name__
        setattr(module, name, function)
    return module
