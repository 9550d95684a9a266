from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self, final

__all__ = [
    "VERSION",
    "Function",
    "Grid",
    "Kernel",
    "Operator",
    "Parameter",
    "Profile",
    "Profiler",
    "Program",
    "Trial",
    "XlaPromise",
    "act_as_worker",
    "compile",
    "library_operators",
    "load",
    "load_cupti",
    "load_operators",
    "measure",
    "pop_range",
    "program_count",
    "push_range",
    "set_context_name",
    "set_device_name",
    "set_stream_name",
    "set_warming_up",
    "synchronize",
    "xla_artifact",
    "xla_call",
    "xla_counts",
    "xla_handler",
    "xla_launch",
    "xla_operator_handler",
    "xla_platform",
]

VERSION: str

@final
class Grid:
    """The configuration of a launch. A size is a number, or up to three for x, y and z."""

    def __new__(
        cls,
        blocks: int | Sequence[int],
        threads: int | Sequence[int],
        cluster: int | Sequence[int] | None = None,
        shared_bytes: int = 0,
        cooperative: bool = False,
        programmatic: bool = False,
    ) -> Self: ...
    @staticmethod
    def covering(items: int | Sequence[int], threads: int | Sequence[int]) -> Grid:
        """The fewest blocks of `threads` threads that give each of `items` a thread."""
    @property
    def blocks(self) -> tuple[int, int, int]: ...
    @property
    def threads(self) -> tuple[int, int, int]: ...

@final
class Parameter:
    """What a kernel demands of one argument."""

    @property
    def name(self) -> str | None:
        """From the attribute `mosaic.name`."""
    @property
    def dtype(self) -> str | None:
        """NumPy's name of its type, or of its elements. None if it is neither a scalar nor a memref."""
    @property
    def shape(self) -> list[int | None] | None:
        """For a memref, the size of each axis, or None where any will do."""
    @property
    def access(self) -> Literal["read", "write"] | None:
        """From the attribute `mosaic.access`."""

@final
class Kernel:
    """A kernel, which keeps its program loaded. Any thread may launch it."""

    @property
    def name(self) -> str: ...
    @property
    def program(self) -> Program: ...
    @property
    def parameters(self) -> list[Parameter]: ...
    def launch(self, grid: Grid, /, *args: object, stream: object = None, reach: Sequence[object] = ...) -> None:
        """Launches it where the tensors are, on `stream` or else on the current stream of their library.

        On a GPU it does not wait. Each argument is checked against its parameter, but the loads and stores of
        hand-written MLIR are checked only on the simulator. `reach` lists the tensors that the kernel finds through
        addresses in memory.
        """

@final
class Function:
    """A host function of a program."""

    @property
    def name(self) -> str: ...
    @property
    def program(self) -> Program: ...
    @property
    def parameters(self) -> list[Parameter]: ...
    @property
    def results(self) -> list[Parameter]: ...
    def __call__(self, *args: object, stream: object = None) -> Any:
        """Calls it with arguments as for `Kernel.launch`. Gives None, one result or a tuple; a memref is a NumPy copy."""
    def submit(self, *args: object, out: object = None, stream: object = None) -> Any:
        """Like a call, but its tensors stay on the device, so it does not wait and can be captured.

        They go into `out`, a tensor or one for each, or else into new tensors of the arguments' library.
        """

@final
class Program:
    """Compiled code. It is loaded on a GPU when it first runs there."""

    @property
    def device(self) -> str:
        """`sim`, or the GPU that it was compiled for, where it runs if it is given no tensor."""
    @property
    def kernels(self) -> list[str]: ...
    @property
    def functions(self) -> list[str]: ...
    @property
    def ptx(self) -> str: ...
    def to_bytes(self) -> bytes:
        """The contents of an artifact file, for `load`."""
    def kernel(self, name: str) -> Kernel:
        """The kernel of this name. Where several modules have one, write `module::name`."""
    def function(self, name: str) -> Function:
        """The public host function of this name."""

def compile(
    text: str | bytes,
    *,
    name: str = "kernel.mlir",
    device: str | None = None,
    cache: Literal["all", "disk", "none"] = "all",
    opt_level: int = 3,
    fast_math: bool = False,
    line_info: bool = False,
    regions: bool = False,
    through_ptx: bool = False,
    any_view: bool = False,
    time_limit: float | None = None,
    memory_limit: int | None = None,
    passes: str | None = None,
) -> Program:
    """Compiles MLIR for `cuda`, `cuda:N`, `sim` or `auto`; the default is `MOSAIC_DEVICE`. Errors call the text `name`."""

def load(file: bytes | str | PathLike[str], *, device: str | None = None) -> Program:
    """Opens an artifact file, or its contents, and takes the code that suits `device` best. It holds machine code."""

def synchronize() -> None:
    """Waits for every device that Mosaic has used, and raises if a check has failed in any kernel there."""

def program_count() -> int: ...
def xla_platform(name: str) -> str: ...
def xla_handler(platform: str, blocking: bool) -> object: ...
def xla_artifact(program: Program) -> bytes: ...
def xla_call(function: Function, sources: Sequence[tuple[str, object]]) -> tuple[list[int], bool]: ...
def xla_counts() -> tuple[int, int]: ...
def xla_launch(kernel: Kernel, grid: Grid, sources: Sequence[tuple[str, object]]) -> list[int]: ...
def xla_operator_handler(platform: str) -> object: ...
def library_operators() -> list[Operator]: ...
def load_operators(path: str | PathLike[str]) -> list[Operator]: ...
def set_warming_up(is_on: bool) -> bool: ...

@final
class Trial:
    """In its `with` block, this thread's calls take the configurations of one rank."""

    def __new__(cls, rank: int) -> Trial: ...
    def candidates(self) -> list[str]: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *_failure: object) -> None: ...

@final
class XlaPromise:
    """A program that XLA can compile a call of before it exists."""

    @property
    def ticket(self) -> bytes: ...
    def keep(self, program: Program, launch: Sequence[int]) -> None: ...
    def abandon(self) -> None: ...

@final
class Operator:
    """`values` has an item for each parameter, results included, and `None` takes the default. Each bit of `save` asks
    for one of the saved tensors."""

    @property
    def namespace(self) -> str: ...
    def schema(self) -> str:
        """As JSON."""
    def gradient(self) -> str:
        """As JSON: null, or the backward operator, the sources of its values, and those of the gradients."""
    def run(self, values: tuple[Any, ...], save: int, stream: object) -> list[Any]:
        """Each result in its parameter's place."""
    def quick(self, values: tuple[Any, ...], stream: object, owner: object) -> Any:
        """What the function returns, if the tensors are PyTorch's and at most autograd must hear of this. Otherwise
        `NotImplemented`."""
    def xla_call(self, values: tuple[Any, ...]) -> str:
        """The custom call's attribute. A tensor is its buffer, the one that it starts as, and whether it is a seed."""
    # In the rest, a tensor is its type's name, its shape and its strides, which may be symbolic.
    def results(self, values: tuple[Any, ...], save: int) -> list[tuple[str, list[Any], list[Any], bool] | None]: ...
    def splits(self, values: tuple[Any, ...], save: int) -> list[list[int | None]]: ...
    def batching(
        self, values: tuple[Any, ...], save: int, is_batched: Sequence[bool]
    ) -> tuple[list[int | None], bool] | None: ...
    def scratch_bytes(self, values: tuple[Any, ...], gpu: int | None) -> int: ...

# `mosaic.profile` wraps and documents the rest.
@final
class Profiler:
    def __new__(cls, device: str | None, limits: Sequence[int | None]) -> Self: ...
    def finish(self) -> Profile: ...

@final
class Profile:
    def text(self) -> str: ...
    def chrome_trace(self) -> str: ...
    def html(self) -> str: ...
    @staticmethod
    def write(path: str | PathLike[str], text: str) -> None: ...
    def facts(self) -> tuple[bool, int, int, list[str]]: ...
    def kernels(self) -> list[tuple[Any, ...]]: ...
    def regions(self) -> list[tuple[Any, ...]]: ...
    def activities(self) -> list[tuple[Any, ...]]: ...
    def accesses(self) -> list[tuple[Any, ...]]: ...

def measure(
    work: Callable[[], object], device: str | None, stream: object
) -> tuple[float, Literal["cupti", "events", "simulator"]]: ...
def push_range(name: str) -> None: ...
def pop_range() -> None: ...
def set_stream_name(name: str, device: str | None, stream: object) -> None: ...
def set_device_name(name: str, device: str | None) -> None: ...
def set_context_name(name: str, device: str | None) -> None: ...
def load_cupti(path: str | PathLike[str] | None) -> Path: ...
def act_as_worker(build: str | None) -> str: ...
