"""The host's time for one launch of saxpy from Python, and for one call of an operator, on PyTorch tensors so small that the GPU keeps up."""

from collections.abc import Callable

import torch
from torch.nn import functional

import mosaic
from mosaic import kernels

from . import Results, Row, against, medians, timed
from .kernels import MLIR_SAXPY, triton_saxpy

ROUNDS = 41
LAUNCHES = 500
LENGTH = 1024


def microseconds_each(batch: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    return timed(batch) / LAUNCHES * 1e6


def repeated(call: Callable[[], object]) -> Callable[[], float]:
    def batch() -> None:
        for _ in range(LAUNCHES):
            call()

    return lambda: microseconds_each(batch)


def operators(requires_grad: bool) -> Results:
    """Each call makes its result. With `requires_grad`, it also adds a node to autograd's graph."""
    x, matrix, weight, q = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=requires_grad)
        for shape in [(16, 64), (64, 64), (64,), (1, 2, 16, 64)]
    )
    calls: dict[str, list[Callable[[], object]]] = {
        "softmax": [lambda: kernels.softmax(x), lambda: torch.softmax(x, -1)],
        "rms_norm": [lambda: kernels.rms_norm(x, weight), lambda: functional.rms_norm(x, (64,), weight, 1e-5)],
        "layer_norm": [
            lambda: kernels.layer_norm(x, weight, weight),
            lambda: functional.layer_norm(x, (64,), weight, weight),
        ],
        "gemm": [lambda: kernels.gemm(x, matrix), lambda: torch.matmul(x, matrix)],
        "attention": [lambda: kernels.attention(q, q, q), lambda: functional.scaled_dot_product_attention(q, q, q)],
    }
    for name, (ours, theirs) in calls.items():
        torch.testing.assert_close(ours(), theirs(), rtol=2e-2, atol=2e-2)
        times = medians(ROUNDS // 4, {"ours": repeated(ours), "torch": repeated(theirs)})
        row = Row("launch", name + " with autograd" * requires_grad, "us", times.pop("ours"), times)
        yield row, against(row, 1.0, "torch")


def measure() -> Results:
    x, y = torch.ones(LENGTH, device="cuda"), torch.zeros(LENGTH, device="cuda")
    saxpy, grid = mosaic.compile(MLIR_SAXPY, device="cuda").kernel("saxpy"), mosaic.Grid.covering(LENGTH, 256)
    blocks = (LENGTH // 256,)

    def ours() -> None:
        for _ in range(LAUNCHES):
            saxpy.launch(grid, 2.0, x, y)

    def triton() -> None:
        for _ in range(LAUNCHES):
            triton_saxpy[blocks](2.0, x, y, LENGTH, 256)

    times = medians(ROUNDS, {"ours": lambda: microseconds_each(ours), "triton": lambda: microseconds_each(triton)})
    assert torch.equal(y, x * 2 * 2 * LAUNCHES * (ROUNDS + 1)), "a launch was lost"
    row = Row("launch", "saxpy", "us", times.pop("ours"), times)
    yield row, against(row, 0.5, "triton")
    yield from operators(requires_grad=False)
    yield from operators(requires_grad=True)
