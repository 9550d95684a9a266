"""`mosaic.kernels`. The Rust tests go through the shapes; these check what Python adds."""

import math
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from conftest import capture, needs_gpu

import mosaic
from mosaic import kernels


def normal(*shape, dtype=np.float16):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def softmax(x):
    weights = np.exp(x.astype(np.float64))
    return weights / weights.sum(-1, keepdims=True)


def assert_close(got, expected, tolerance=1e-3):
    assert got.shape == expected.shape
    np.testing.assert_allclose(got.astype(np.float64), expected, rtol=tolerance, atol=tolerance / 8)


@pytest.mark.parametrize(("dtype", "tolerance"), [(ml_dtypes.bfloat16, 4e-3), (np.float16, 5e-4), (np.float32, 1e-5)])
@pytest.mark.parametrize("shape", [(40,), (2, 1, 3, 40), (0, 40)])
def test_softmax_works_along_the_last_axis(dtype, tolerance, shape):
    x = normal(*shape, dtype=dtype)
    y = kernels.softmax(x)
    assert y.dtype == dtype
    assert_close(y, softmax(x), tolerance)


ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: x.clip(0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gemm_with_an_epilogue(activation):
    a, b, bias, residual = normal(2, 3, 9, 8), normal(40, 8).T, normal(40), normal(2, 3, 9, 40)
    out = kernels.gemm(a, b, bias=bias, activation=activation, residual=residual)
    assert_close(out, ACTIVATIONS[activation](a.astype(np.float64) @ b + bias) + residual)


def test_gemm_of_scaled_8_bit_floats():
    a, b = normal(20, 48, dtype=ml_dtypes.float8_e4m3fn), normal(48, 24, dtype=ml_dtypes.float8_e5m2)
    a_scale, b_scale = normal(20, 1, dtype=np.float32), np.array(0.5, np.float32)
    out = kernels.gemm(a, b, a_scale=a_scale, b_scale=b_scale)
    assert out.dtype == ml_dtypes.bfloat16
    assert_close(out, a.astype(np.float64) @ b.astype(np.float64) * a_scale * 0.5, 4e-3)


@pytest.mark.parametrize(
    ("argument", "changes"),
    [
        ("b", {"b": normal(3, 2, 8, 5)}),
        ("b", {"b": normal(9, 5)}),
        ("b", {"b": normal(8, 5, dtype=np.float32)}),
        ("a", {"a": normal(8)}),
        ("bias", {"bias": normal(4)}),
        ("residual", {"residual": normal(4, 5)}),
        ("a_scale", {"a_scale": normal(3, dtype=np.float32)}),
        ("a_scale", {"a_scale": normal(1, 4, dtype=np.float32)}),
        ("a_scale", {"a": normal(4, 4, 8), "a_scale": normal(4, 1, 1, dtype=np.float32)}),
        ("b_scale", {"b_scale": normal(5, 1, dtype=np.float32)}),
        ("out", {"out": normal(3, 2, 4, 5)}),
        ("activation", {"activation": "swish"}),
    ],
)
def test_gemm_names_a_wrong_argument(argument, changes):
    with pytest.raises(mosaic.ArgumentError, match=f"`{argument}`"):
        kernels.gemm(**{"a": normal(2, 3, 4, 8), "b": normal(8, 5)} | changes)


@pytest.mark.parametrize(
    "batches",
    [((1, 1), (3,)), ((3,), (1, 1)), ((3,), (1, 3)), ((1, 1, 1), (2, 1)), ((), (1,)), ((1, 1), (0,)), ((2, 1), (1, 2))],
)
def test_a_batch_is_broadcast_as_numpy_does(batches):
    a, b = normal(*batches[0], 4, 8), normal(*batches[1], 8, 8)
    assert_close(kernels.gemm(a, b), a.astype(np.float64) @ b)


def test_a_scale_may_be_a_row_or_a_column_of_the_result():
    a, b = normal(2, 8, 16), normal(16, 8)
    a_scale, b_scale = normal(1, 8, 1, dtype=np.float32), normal(1, 8, dtype=np.float32)
    assert_close(kernels.gemm(a, b, a_scale=a_scale, b_scale=b_scale), a.astype(np.float64) @ b * a_scale * b_scale)


def test_gemm_does_not_blame_the_other_operand_for_an_overlap():
    a, b = normal(2, 8, 8)
    with pytest.raises(mosaic.ArgumentError, match="`out` is written, and overlaps `a`"):
        kernels.gemm(a, b, out=a)


def test_attention():
    q, (k, v), sums = normal(1, 2, 30, 64), normal(2, 1, 1, 50, 64), np.empty((1, 2, 30), np.float32)
    out = kernels.attention(q, k, v, causal=True, scale=0.1, log_sum_exp=sums)
    scores = np.where(np.tri(30, 50, 20), 0.1 * q.astype(np.float64) @ k[0, 0].T, -np.inf)
    assert_close(out, softmax(scores) @ v[0, 0], 4e-3)
    assert_close(sums, np.log(np.exp(scores).sum(-1)), 1e-5)


def test_attention_with_huge_scores_and_a_masked_infinity():
    q, v = (normal(1, 1, 64, 64, dtype=np.float32) * 3e4).clip(-6e4, 6e4).astype(np.float16), np.ones((1, 1, 64, 64))
    v[:, :, -1] = np.inf
    assert_close(kernels.attention(q, q, v.astype(np.float16), causal=True)[:, :, :-1], v[:, :, :-1])


def test_the_norms():
    x, (weight, bias) = normal(2, 3, 80)[..., ::2], normal(2, 40)
    wide, out = x.astype(np.float64), np.empty(x.shape, np.float16)
    assert kernels.rms_norm(x, weight, epsilon=0.5, out=out) is out
    assert_close(out, wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 0.5) * weight)
    standard = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-5)
    assert_close(kernels.layer_norm(x, weight, bias), standard * weight + bias)
    assert_close(kernels.layer_norm(x), standard)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_cross_entropy(dtype):
    logits, labels = normal(2, 2, 40), np.array([[0, 39], [-100, 7]], dtype)
    expected = -np.log(np.take_along_axis(softmax(logits), labels.clip(0)[..., None], -1)[..., 0]) * (labels >= 0)
    assert_close(kernels.cross_entropy(logits, labels), expected, 1e-5)
    with pytest.raises(mosaic.Error, match="has the label 40"):
        kernels.cross_entropy(logits, labels + 1)


def test_any_negative_label_is_ignored():
    assert kernels.cross_entropy(normal(2, 4), np.array([-1, -100])).tolist() == [0, 0]


def test_plain_and_four_bit_products():
    weights, x = normal(5, 128), normal(128)
    assert_close(kernels.gemv(weights, x), weights.astype(np.float64) @ x)
    packed, scales = kernels.quantize_int4(weights, 64)
    k = np.arange(128)
    levels = (packed[:, k // 32 * 4 + k // 2 % 4] >> 16 * (k % 2) + 4 * (k // 8 % 4) & 15) - 8
    rounded = levels * scales.astype(np.float64).repeat(64, 1)
    assert abs(rounded - weights).max() < 0.51 * scales.max()
    assert_close(kernels.gemv_int4(packed, scales, x), rounded @ x)


def test_decode_attention():
    q, (k, v) = normal(1, 4, 64), normal(2, 1, 1, 90, 64)
    out = kernels.decode_attention(q, k, v, np.array([70], np.int32), scale=0.2)
    assert_close(out, softmax(0.2 * q.astype(np.float64) @ k[0, 0, :70].T) @ v[0, 0, :70], 4e-3)


X = normal(4, 2, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.softmax([1.0]), "`x`: expected a tensor, and got a `list`"),
        (lambda: kernels.softmax(X.astype(np.float64)), "`x` holds f64, and must hold bf16 or f16 or f32"),
        (lambda: kernels.softmax(X[0, 0, 0, ...]), r"`x` has the shape \[\], and must have \[\.\.\., n\]"),
        (lambda: kernels.softmax(X, out=(X, X)), "`out` has 2 tensors"),
        (lambda: kernels.rms_norm(X, epsilon="small"), "`epsilon`: expected a number, and got a `str`"),
        (lambda: kernels.softmax(X, out=X), "overlaps"),
        (lambda: kernels.softmax(X, out=normal(2, 4, 8)), r"`out` has the shape \[2, 4, 8\]"),
        (lambda: kernels.softmax(X, out=np.broadcast_to(X[0], X.shape)[..., :]), "`out`"),
        (lambda: kernels.rms_norm(X, normal(8, dtype=np.float32)), "`weight` holds f32, and must hold f16"),
        (lambda: kernels.rms_norm(X, normal(9)), r"`weight` has the shape \[9\], and must have \[n\], where n is 8"),
        (lambda: kernels.rms_norm(X, 1.0), "`weight`: expected a tensor"),
        (lambda: kernels.gemv(X, normal(8)), r"`weights` has the shape \[4, 2, 8\], and must have \[n, k\]"),
        (lambda: kernels.quantize_int4(normal(2, 64), 48), "`group_size` must make .* 64 / 48"),
    ],
)
def test_a_mistake_names_its_argument(call, message):
    with pytest.raises(mosaic.ArgumentError, match=message):
        call()


@needs_gpu
def test_tensors_must_be_on_one_device():
    torch = pytest.importorskip("torch")
    with pytest.raises(mosaic.ArgumentError, match="`weight`: it is on the CPU, and `x` is on cuda:0"):
        kernels.rms_norm(torch.ones(2, 8, device="cuda"), torch.ones(8))


@needs_gpu
def test_a_cuda_graph_owns_its_scratch_memory():
    """The first call is the captured one, so it also compiles and allocates under the capture."""
    torch = pytest.importorskip("torch")
    q, k, v = (torch.randn(2, 4, *rest, 256, device="cuda", dtype=torch.float16) for rest in [(), (999,), (999,)])
    graph = torch.cuda.CUDAGraph()
    with capture(graph):
        out = kernels.softmax(kernels.decode_attention(kernels.decode_attention(q, k, v), k, v))

    def attend(query):
        return torch.nn.functional.scaled_dot_product_attention(query[:, :, None], k, v)[:, :, 0]

    for _ in range(2):
        q.normal_(std=4)
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            eager = kernels.decode_attention(q, k, v)
        graph.replay()
        torch.cuda.synchronize()
        torch.testing.assert_close(eager, attend(q), rtol=4e-3, atol=4e-3)
        torch.testing.assert_close(out, attend(attend(q)).softmax(-1), rtol=4e-3, atol=0)


@needs_gpu
def test_scratch_memory_goes_with_its_graph():
    torch = pytest.importorskip("torch")
    q, k = (torch.randn(4096, *rest, 128, device="cuda", dtype=torch.float16) for rest in [(128,), (1, 8)])
    out, free = kernels.decode_attention(q, k, k), []
    for _ in range(12):
        graph = torch.cuda.CUDAGraph()
        with capture(graph):
            kernels.decode_attention(q, k, k, out=out)
        graph.replay()
        del graph
        torch.cuda.synchronize()
        kernels.decode_attention(q, k, k, out=out)
        free.append(torch.cuda.mem_get_info()[0])
    # Each graph has 320 MiB.
    assert free[0] - free[-1] < 1 << 30


def test_after_warming_up_a_layer_compiles_nothing_for_other_rows(tmp_path):
    script = """
import os, numpy as np
from pathlib import Path
from mosaic import kernels
count = lambda: sum(it.is_file() for it in Path(os.environ["MOSAIC_CACHE_DIR"]).rglob("*"))
layer = lambda rows: kernels.linear(np.ones((rows, 32), np.float32), np.ones((1024, 32), np.float32))
with kernels.warming_up():
    assert (layer(1) == 32).all()
warm = count()
assert warm > 2 and (layer(700) == 32).all() and count() == warm
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"MOSAIC_CACHE_DIR": str(tmp_path)}, check=True)
