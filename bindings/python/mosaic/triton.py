"""Runs Triton kernels on the simulator, on CPU tensors and with no GPU.

Triton compiles a kernel as it would for a GPU, and the simulator runs the PTX. A race, an access out of bounds or a
deadlock raises `mosaic.Error`, with the line of the kernel's source.
"""

import copy
import ctypes
import functools
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import Autotuner, driver
from triton.runtime.cache import get_cache_manager

from ._native import Grid, Kernel, compile
from ._tensor_map import TensorMap

__all__ = ["check", "simulated"]

# The most shared memory of a block, for each compute capability that Triton can be asked for.
_SHARED_BYTES = {75: 65536, 80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 103: 232448, 120: 101376}


def check(
    kernel: Any, grid: Any, /, *args: object, capability: int = 90, reach: Sequence[Any] = (), **kwargs: object
) -> None:
    """Runs `kernel[grid](*args, **kwargs)` on the simulator. The results are in the tensors afterwards.

    `capability` is that of the GPU to compile for, such as 80, 90 or 100. The kernel may touch the elements of its
    arguments, and those of the tensors in `reach`.
    """
    with simulated(capability, reach):
        kernel[grid](*args, **kwargs)


@contextmanager
def simulated(capability: int = 90, reach: Sequence[Any] = ()) -> Iterator[None]:
    """Sends every Triton launch inside it to the simulator, as `check` does with one. It holds for all threads."""
    if capability not in _SHARED_BYTES:
        raise ValueError(f"`capability` is {capability!r}, and must be one of {list(_SHARED_BYTES)}")
    tune = Autotuner.run
    twins: dict[Any, Any] = {}

    # A tuner tries each configuration once, in a copy, so that it keeps no choice for a GPU.
    def try_all(tuner: Any, *args: object, **kwargs: object) -> Any:
        if tuner not in twins:
            twin = twins[tuner] = copy.copy(tuner)
            twin.cache, twin.cache_results, twin.do_bench = {}, False, _run_once
        return tune(twins[tuner], *args, **kwargs)

    with mock.patch.object(driver, "_active", _Driver(capability, reach)), mock.patch.object(Autotuner, "run", try_all):
        yield


def _run_once(run: Callable[[], object], **_: object) -> list[float]:
    run()
    return [1.0] * 3


class _Driver:
    """What Triton asks of the driver of a GPU."""

    def __init__(self, capability: int, reach: Sequence[Any]) -> None:
        self.capability, self.reach, self.launcher_cls = capability, reach, _Launcher
        properties = {"max_shared_mem": _SHARED_BYTES[capability], "multiprocessor_count": 132, "warpSize": 32}
        self.utils = SimpleNamespace(
            get_device_properties=lambda _: {**properties, "max_num_regs": 65536},
            load_binary=lambda name, *_: (name, name, 32, 0, 1024),
            set_printf_fifo_size=lambda _: None,
        )

    def get_current_device(self) -> str:
        # Triton keeps each device's kernels apart.
        return f"simulated sm_{self.capability}"

    def get_current_stream(self, _: object = None) -> int:
        return 0

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.capability, 32)

    def get_active_torch_device(self) -> Any:
        return torch.device("cpu")


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self.source, self.metadata = source, metadata

    @functools.cached_property
    def kernel(self) -> Kernel:
        name = self.source.name[:150]
        path = Path(get_cache_manager(self.metadata.hash).get_group(f"{name}.json")[f"{name}.ptx"])
        # What the assembler says of speed is Triton's to report.
        with warnings.catch_warnings(action="ignore"):
            return compile(path.read_bytes(), name=str(path), device="sim").kernel(self.metadata.name)

    def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
        # The stream, the function, two kinds of metadata and two hooks come before the arguments.
        metadata, arguments = self.metadata, rest[6:]
        maps = iter(getattr(metadata, "tensordesc_meta", None) or ())
        words = list(_flatten(tuple(self.source.signature.values()), arguments, maps))
        blocks = (x * metadata.num_ctas, y, z)
        for name in ("global", "profile"):
            size, align = (getattr(metadata, f"{name}_scratch_{field}") for field in ("size", "align"))
            words.append(_scratch(size * blocks[0] * y * z, align))
        grid = Grid(
            blocks,
            32 * metadata.num_warps,
            cluster=metadata.num_ctas if metadata.num_ctas > 1 else None,
            shared_bytes=metadata.shared,
            cooperative=metadata.launch_cooperative_grid,
        )
        words = [_fit(word, parameter.dtype) for word, parameter in zip(words, self.kernel.parameters, strict=True)]
        self.kernel.launch(grid, *words, reach=[_memory(tensor) for tensor in driver.active.reach])


def _flatten(kind: Any, value: Any, maps: Iterator[Any]) -> Iterator[object]:
    """The parameters of the PTX that stand for an argument of this type. A float comes as its bytes."""
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _flatten(*pair, maps)
    elif kind.startswith("tensordesc"):
        yield from _descriptor(value, next(maps, None))
    elif kind.startswith("*"):
        yield _memory(value) if hasattr(value, "data_ptr") else value or 0
    elif kind == "bf16":
        yield struct.pack("f", value)[2:]
    elif kind.startswith(("fp", "f32")):
        yield struct.pack({"16": "e", "32": "f", "64": "d"}[kind[-2:]], value)
    elif kind != "constexpr":
        yield int(value)


def _fit(word: object, dtype: str | None) -> object:
    """A float's bytes as the parameter's type, which may be that of its bits."""
    return np.frombuffer(word, dtype or "uint64").item() if isinstance(word, bytes) else word


def _descriptor(descriptor: Any, meta: Any) -> list[object]:
    sizes, is_nan = [*descriptor.shape, *descriptor.strides], descriptor.padding == "nan"
    base = _on_cpu(descriptor.base)
    if meta is None:
        # Without TMA, Triton passes the tensor's fields.
        return [_memory(base), *sizes, int(is_nan), *sizes]
    if meta["fp4_padded"]:
        raise NotImplementedError("the simulator has no model of a tensor map that pads 4-bit elements")
    tensor = base.detach().as_strided(descriptor.shape, descriptor.strides)
    tensor = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    return [TensorMap(tensor, meta["block_size"], [0, 32, 64, 128][meta["swizzle"]], is_nan), *sizes]


def _on_cpu(tensor: Any) -> Any:
    # `triton.reinterpret` wraps a tensor.
    tensor = tensor if isinstance(tensor, torch.Tensor) else tensor.base
    if tensor.device.type != "cpu":
        raise ValueError(f"the simulator takes tensors on the CPU, and this one is on {tensor.device}")
    return tensor


def _memory(tensor: Any) -> object:
    """The bytes from a tensor's first element to its last."""
    tensor = _on_cpu(tensor)
    if tensor.numel() == 0:
        return np.empty(0, np.uint8)
    elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return np.ctypeslib.as_array((ctypes.c_uint8 * (elements * tensor.element_size())).from_address(tensor.data_ptr()))


def _scratch(size: int, align: int) -> object:
    if size == 0:
        return 0
    memory = np.zeros(size + align, np.uint8)
    return memory[-memory.ctypes.data % align :][:size]
