"""The configurations that `bench/peers.py --sweep` times. `MOSAIC_TEST_TRIALS` says how many of each call's are checked."""

import os
import re

import pytest
import torch
from torch.nn import functional

from mosaic import _native, kernels

DEVICE = "cuda" if os.environ.get("MOSAIC_DEVICE", "").startswith("cuda") else "cpu"
MOST = int(os.environ.get("MOSAIC_TEST_TRIALS", "2"))


def normal(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


def product():
    x, weight = normal(70, 600), normal(136, 600)
    return lambda: kernels.linear(x, weight), x.double() @ weight.double().T


def attention(head_dim):
    inputs = [normal(1, 1, length, head_dim) for length in (200, 230, 230)]
    reference = functional.scaled_dot_product_attention(*(it.double() for it in inputs))
    return lambda: kernels.attention(*inputs), reference


def norm(rows, width):
    x, (weight, bias) = normal(rows, width), normal(2, width)
    reference = functional.layer_norm(x.double(), [width], weight.double(), bias.double())
    return lambda: kernels.layer_norm(x, weight, bias), reference


def softmax():
    x = normal(3, 9001)
    return lambda: kernels.softmax(x), x.double().softmax(-1)


def four_bits():
    x, weight = normal(70, 1024), torch.randint(-7, 8, (136, 1024), device=DEVICE).bfloat16()
    weight[:, ::128] = -8
    packed = kernels.quantize_int4(weight)
    return lambda: kernels.linear_int4(x, *packed), x.double() @ weight.double().T


def fp8(rows):
    x, weight = (normal(count, 512).to(torch.float8_e4m3fn) for count in (rows, 264))
    scales = [torch.ones(shape, device=DEVICE) for shape in [(rows, 4), (3, 4)]]
    return lambda: kernels.linear_fp8(x, scales[0], weight, scales[1]), x.double() @ weight.double().T


def grouped(*sizes):
    x, weights = normal(sum(sizes), 128), normal(len(sizes), 264, 128)
    reference = torch.cat([rows.double() @ it.double().T for rows, it in zip(x.split(sizes), weights, strict=True)])
    return lambda: kernels.grouped_linear(x, weights, torch.tensor(sizes, device=DEVICE)), reference


def few_tokens():
    x, weight = normal(1, 4096), normal(20, 4096)
    return lambda: kernels.decode_linear(x, weight), x.double() @ weight.double().T


CASES = [(product,), (attention, 96), (norm, 9, 222), (softmax,), (four_bits,), (fp8, 3), (grouped, 150, 0, 70)]
CASES += [(few_tokens,)]
if MOST > 2:
    CASES += [(attention, 64), (attention, 128), (attention, 256), (norm, 2, 5120), (fp8, 130), (grouped, 3, 0, 9)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join([case[0].__name__, *map(str, case[1:])]))
def test_every_candidate_is_right(case):
    torch.manual_seed(0)
    call, reference = case[0](*case[1:])
    with (first := _native.Trial(0)):
        assert torch.equal(call(), call())
    candidates = first.candidates()
    assert len(set(candidates)) == len(candidates) > 1
    # From the last, which differs most from the operator's own choice.
    for rank in range(len(candidates) - 1, -1, -len(candidates) // MOST):
        with _native.Trial(rank):
            assert (call().double() - reference).norm() <= 6e-3 * reference.norm(), candidates[rank]


def test_other_parts_of_k_round_differently():
    x, weight, sums = normal(8, 4096), normal(4096, 64), set()
    for rank in range(4):
        with _native.Trial(rank):
            sums.add(tuple(kernels.gemm(x, weight, out_dtype=torch.float32).flatten().tolist()))
    assert len(sums) > 1


@pytest.mark.parametrize(
    ("layouts", "pattern"),
    [
        ("NT", r"is_swapped: false, tile: \[192, 176\].*cluster: \[1, 2\].*rounds: One, is_split: false"),
        ("NT", r"is_swapped: false, tile: \[64, 40\].*rounds: Shared"),
        ("NT", r"is_swapped: true, tile: \[192, 128\], widths: 4"),
        ("TN", r"is_swapped: true, tile: \[128, 96\].*cluster: \[2, 1\]"),
        ("TT", r"is_swapped: false, tile: \[64, 96\].*cluster: \[1, 2\]"),
        ("NN", r"is_swapped: false, tile: \[192, 160\]"),
    ],
)
def test_tall_tiles_and_narrow_ones(layouts, pattern):
    torch.manual_seed(0)
    a, b = (
        normal(*shape) if it == "N" else normal(*shape[::-1]).T
        for it, shape in zip(layouts, [(200, 264), (264, 216)], strict=True)
    )
    with (first := _native.Trial(0)):
        kernels.gemm(a, b)
    with _native.Trial(next(rank for rank, it in enumerate(first.candidates()) if re.search(pattern, it))):
        torch.testing.assert_close(kernels.gemm(a, b), (a.double() @ b.double()).bfloat16(), rtol=1e-2, atol=1e-2)
