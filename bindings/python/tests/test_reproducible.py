"""Results that are the same in every run, and whatever else is in the batch."""

import pytest
from conftest import ON_GPU, needs_gpu

from mosaic import kernels

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
DEVICE = "cuda" if ON_GPU else "cpu"


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def check_rows(function, x, parts):
    whole = function(x)
    for part in parts:
        assert torch.equal(function(x[part].clone()), whole[part]), part


def test_a_long_row_of_an_odd_length_does_not_depend_on_its_place():
    x, parts = normal(3, 9001, dtype=torch.float32), [slice(1, 2), slice(1, 3)]
    check_rows(lambda x: kernels.softmax(x, batch_invariant=True), x, parts)
    check_rows(lambda x: kernels.cross_entropy(x, x.argmin(1), batch_invariant=True), x, parts)
    check_rows(lambda x: kernels.layer_norm(x, batch_invariant=True), normal(600, 2049, dtype=torch.float32), parts)


def test_a_products_row_does_not_depend_on_how_many_there_are():
    """With few rows, the default splits K."""
    rows, k, n = (4100, 8192, 1024) if ON_GPU else (130, 4096, 16)
    weight, parts = normal(k, n), [slice(7, 8), slice(3, 40), slice(1, 130)]
    check_rows(lambda x: kernels.gemm(x, weight, out_dtype=torch.float32, batch_invariant=True), normal(rows, k), parts)


@needs_gpu
def test_a_layers_row_does_not_depend_on_how_many_there_are():
    x, parts = normal(4100, 2048) / 8, [slice(7, 8), slice(3, 40), slice(100, 700)]
    gate, up, down = normal(8192, 2048), normal(8192, 2048).flip(0), normal(2048, 8192)
    check_rows(lambda x: kernels.linear(x, gate, activation="gelu", batch_invariant=True), x, parts)
    check_rows(lambda x: kernels.gated_mlp(x, gate, up, down, residual=x, batch_invariant=True), x, parts)


@needs_gpu
def test_gradients_are_the_same_in_every_run():
    """Most tokens share an id with many others. On the simulator the order is always the same."""
    ids = (normal(9000).float().abs() * 300).long()
    weights = [normal(5000, 1024), normal(1024), normal(4096, 1024) / 32, normal(1024, 4096) / 64]
    table, vector, up, down = (weight.requires_grad_() for weight in weights)

    def gradients():
        x = kernels.embedding(ids, table)
        y, x = kernels.add_layer_norm(kernels.linear(x, up[:1024], vector, activation="silu"), x, vector, vector)
        x = kernels.rms_norm(kernels.gated_mlp(y, up, up, down, residual=x), vector)
        return torch.autograd.grad(kernels.linear_cross_entropy(x, table, ids.flip(0)), weights)

    first = gradients()
    assert all(it.isfinite().all() and it.any() for it in first)
    assert all(torch.equal(*pair) for _ in range(5) for pair in zip(first, gradients(), strict=True))
