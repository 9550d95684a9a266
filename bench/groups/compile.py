"""The time from a kernel's source to its first result, in a process that has compiled before.

A cold compile finds nothing in any cache. Triton keeps only its launcher, which it would otherwise build with a C
compiler. Mosaic GPU's cache cannot be turned off, so each round gives it a new size. NVRTC's time ends at the cubin.
"""

import ctypes
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import triton
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu
from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu

import mosaic

from . import AtMost, Results, Row, against, medians, timed
from .kernels import CUDA_SAXPY, MLIR_GEMM, MLIR_SAXPY, triton_gemm, triton_saxpy

ROUNDS = 5
SIZE = 512
fresh = itertools.count(4)


def first_result(run: Callable[[], object], result: Any, expected: Any) -> float:
    """Milliseconds until `run` has turned the zeros in `result` into `expected`."""
    result.zero_()
    torch.cuda.synchronize()
    seconds = timed(run) + timed(torch.cuda.synchronize)
    assert torch.equal(result, expected), "the answer is wrong"
    return seconds * 1e3


def first_jax_result(function: Callable[..., Any], expected: float, *shapes: tuple[int, ...], dtype: Any) -> float:
    """The same for a JAX function of arrays of ones."""
    args, results = jax.block_until_ready([jax.device_put(np.ones(shape, dtype)) for shape in shapes]), []
    seconds = timed(lambda: results.append(jax.jit(function)(*args).block_until_ready()))
    assert (np.asarray(results[0]) == expected).all(), "the answer is wrong"
    return seconds * 1e3


def own_kernel(text: str, name: str, cache: bool) -> mosaic.Kernel:
    return mosaic.compile(text, device="cuda", cache="disk" if cache else "none").kernel(name)


def with_triton(kernel: Any, grid: tuple[int, ...], *args: Any, cache: bool, **options: int) -> None:
    kernel.device_caches.clear()
    triton.knobs.compilation.always_compile = not cache
    kernel[grid](*args, **options)


def mosaic_gpu_saxpy() -> float:
    def body(x: Any, y: Any, out: Any) -> None:
        own = pallas.ds(jax.lax.axis_index("block") * 128, 128)
        out[own] = 2 * x[own] + y[own]

    blocks = next(fresh)
    shape = (blocks * 128,)
    kernel = mosaic_gpu.kernel(
        body, out_type=jax.ShapeDtypeStruct(shape, jnp.float32), grid=(blocks,), grid_names=("block",)
    )
    return first_jax_result(kernel, 3, shape, shape, dtype=jnp.float32)


def mosaic_gpu_gemm() -> float:
    config = hopper_matmul_mgpu.TuningConfig(tile_m=128, tile_n=128, tile_k=64, max_concurrent_steps=4)
    depth = next(fresh) * 64
    shapes = (SIZE, depth), (depth, SIZE)
    return first_jax_result(
        lambda a, b: hopper_matmul_mgpu.matmul(a, b, None, config), depth, *shapes, dtype=jnp.bfloat16
    )


def nvrtc_saxpy() -> float:
    # PyTorch has loaded it.
    nvrtc, program = ctypes.CDLL(f"libnvrtc.so.{str(torch.version.cuda).split('.')[0]}"), ctypes.c_void_p()
    options = (ctypes.c_char_p * 1)(b"--gpu-architecture=sm_90a")

    def build() -> None:
        created = nvrtc.nvrtcCreateProgram(ctypes.byref(program), CUDA_SAXPY, b"saxpy.cu", 0, None, None)
        compiled = nvrtc.nvrtcCompileProgram(program, 1, options)
        assert (created, compiled, nvrtc.nvrtcDestroyProgram(ctypes.byref(program))) == (0, 0, 0)

    return timed(build) * 1e3


def case(
    name: str,
    ours: Callable[[bool], None],
    theirs: Callable[[bool], None],
    answer: tuple[Any, Any],
    others: dict[str, Callable[[], float]],
) -> Results:
    """`ours` and `theirs`, which is Triton's, compile and launch. They are told whether to use the disk cache."""

    def both(cache: bool) -> dict[str, Callable[[], float]]:
        return {
            "ours": lambda: first_result(lambda: ours(cache), *answer),
            "triton": lambda: first_result(lambda: theirs(cache), *answer),
        }

    times = medians(ROUNDS, both(cache=False) | others)
    cold = Row("compile", name, "ms", times.pop("ours"), times)
    yield cold, against(cold, 0.5, "triton", "mosaic-gpu")
    times = medians(4 * ROUNDS, both(cache=True))
    hit = Row("compile", f"{name}, disk-cache hit", "ms", times.pop("ours"), times)
    yield hit, [AtMost("hit / cold", hit.ours / cold.ours, 0.1)]


def measure() -> Results:
    x, y = torch.ones(SIZE, device="cuda"), torch.zeros(SIZE, device="cuda")
    grid = mosaic.Grid.covering(SIZE, 256)
    yield from case(
        "saxpy",
        lambda cache: own_kernel(MLIR_SAXPY, "saxpy", cache).launch(grid, 2.0, x, y),
        lambda cache: with_triton(triton_saxpy, (SIZE // 256,), 2.0, x, y, SIZE, 256, cache=cache),
        (y, 2 * x),
        {"mosaic-gpu": mosaic_gpu_saxpy, "nvrtc": nvrtc_saxpy},
    )
    # Small integers, so that every sum is exact.
    a, b, c = (torch.randint(-1, 2, (SIZE, SIZE), device="cuda").bfloat16() for _ in range(3))
    tiles = (SIZE // 128, SIZE // 256)
    yield from case(
        "gemm",
        lambda cache: own_kernel(MLIR_GEMM, "gemm", cache).launch(mosaic.Grid(tiles, 384), a, b, c),
        lambda cache: with_triton(
            triton_gemm, tiles, a, b, c, SIZE, SIZE, SIZE, cache=cache, num_warps=8, num_stages=4
        ),
        (c, (a.float() @ b.float()).bfloat16()),
        {"mosaic-gpu": mosaic_gpu_gemm},
    )
