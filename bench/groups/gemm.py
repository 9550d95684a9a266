"""Matrix products of row-major matrices, in TFLOP/s, against cuBLAS as PyTorch calls it."""

from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch

from mosaic import kernels

from . import AtLeast, Result, Results, Row, isolated, overall
from .device import data_sets, normal, race, rates

SHAPES = [
    (1024, 1024, 1024),
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4096, 14336, 4096),
    (128, 8192, 8192),
    (4000, 5000, 3000),
]


def through(interface: str, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`call`, with PyTorch using that one of cuBLAS's two interfaces."""

    def chosen(data: Any) -> Any:
        torch.backends.cuda.preferred_blas_library(interface)
        return call(data)

    return chosen


def race_products(
    group: str,
    name: str,
    shape: tuple[int, int, int],
    make: Callable[[], Any],
    ours: Callable[[Any], Any],
    cublas: Callable[[Any], Any],
    reference: Callable[[Any], Any],
) -> Row:
    m, n, k = shape
    sets = data_sets(make, sum(tensor.nbytes for tensor in make()) + 2 * m * n)
    contestants = {"ours": ours} | {f"cublas/{name}": through(name, cublas) for name in ("cublas", "cublaslt")}
    seconds = race(contestants, sets, reference(sets[0]), 4e-3)
    return rates(group, f"{name}{m}x{n}x{k}", "TFLOP/s", 2e-12 * m * n * k, seconds)


def plain(group: str, m: int, n: int, k: int, *, is_b_transposed: bool = False) -> Row:
    return race_products(
        group,
        "" if group == "gemm" else "gemm, B transposed, " if is_b_transposed else "gemm ",
        (m, n, k),
        lambda: (normal(m, k), normal(n, k).T if is_b_transposed else normal(k, n)),
        lambda data: kernels.gemm(*data),
        lambda data: torch.mm(*data),
        lambda data: data[0].double() @ data[1].double(),
    )


def scaled_fp8(m: int, n: int, k: int) -> Row:
    scale = torch.full((), 0.5, device="cuda")
    return race_products(
        "extra",
        "gemm, fp8, ",
        (m, n, k),
        lambda: (normal(m, k).to(torch.float8_e4m3fn), normal(n, k).to(torch.float8_e4m3fn).T),
        lambda data: kernels.gemm(*data, a_scale=scale, b_scale=scale),
        lambda data: torch._scaled_mm(*data, scale, scale, out_dtype=torch.bfloat16),
        lambda data: data[0].double() @ data[1].double() / 4,
    )


def with_bias_and_gelu(m: int, n: int, k: int) -> Row:
    bias = normal(n)
    return race_products(
        "extra",
        "gemm, bias and GELU, ",
        (m, n, k),
        lambda: (normal(m, k), normal(n, k).T),
        lambda data: kernels.gemm(*data, bias=bias, activation="gelu_tanh"),
        lambda data: torch._addmm_activation(bias, *data, use_gelu=True),
        lambda data: torch.nn.functional.gelu(data[0].double() @ data[1].double() + bias, approximate="tanh"),
    )


def tuned(shape: tuple[int, int, int]) -> list[Result]:
    row = plain("gemm", *shape)
    return [(row, [AtLeast("ours / cublas", row.ratio, 0.90, 0.95)])]


def measure() -> Results:
    ratios = []
    for row, targets in isolated.in_turn({f"gemm {shape}": partial(tuned, shape) for shape in SHAPES}):
        yield row, targets
        ratios += [row.ratio] if row else []
    yield None, [overall("gemm: ours / cublas, the geometric mean", geometric_mean, ratios, len(SHAPES), (1.00, 1.05))]
