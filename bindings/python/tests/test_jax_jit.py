"""`mosaic.jax.jit` against JAX's own results."""

import os
from functools import partial

import numpy as np
import pytest
from conftest import ON_GPU

import mosaic

jax = pytest.importorskip("jax")
jnp = jax.numpy

from jax_cases import CASES  # noqa: E402

import mosaic.jax  # noqa: E402


def assert_agrees(function, *args, tolerance=1e-4):
    """XLA computes the reference on the CPU, where products keep all their bits."""
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(function)(*args)
    got = mosaic.jax.jit(function)(*args)
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for at, (own, right) in enumerate(zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True)):
        assert (own.shape, own.dtype) == (right.shape, right.dtype)
        if jnp.issubdtype(right.dtype, jnp.floating):
            slack = max(tolerance, 4 * float(jnp.finfo(right.dtype).eps))
            own, right = np.asarray(own, np.float64), np.asarray(right, np.float64)
            scale = np.abs(right[np.isfinite(right)]).max(initial=0)
            np.testing.assert_allclose(own, right, slack, slack * scale, err_msg=f"result {at}")
        else:
            np.testing.assert_array_equal(own, right, f"result {at}")


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_jax(name):
    function, *makers = CASES[name]
    rng = np.random.default_rng(0)
    assert_agrees(function, *(make(rng) for make in makers))
