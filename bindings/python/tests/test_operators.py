"""Every operator of the library, on the samples in `samples/`."""

import functools

import pytest

from mosaic import kernels

pytest.importorskip("torch", reason="PyTorch is not installed")
checks = pytest.importorskip("operator_checks", reason="JAX is not installed")
SAMPLES = pytest.importorskip("samples").collect()

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
every_operator = pytest.mark.parametrize("name", SAMPLES)


@functools.cache
def case(name, index=0):
    return checks.Case(getattr(kernels, name), SAMPLES[name][index])


def test_every_operator_has_samples():
    gradients = (case(name).operator.gradient for name in SAMPLES if SAMPLES[name])
    assert {*SAMPLES, *(gradient.backward.name for gradient in gradients if gradient)} == set(kernels.__all__)


@pytest.mark.parametrize(("name", "index"), [(name, index) for name in SAMPLES for index in range(len(SAMPLES[name]))])
def test_results_and_gradients_match_float64(name, index):
    case(name, index).check_eager()


@every_operator
def test_opcheck(name):
    case(name).check_registration()


@every_operator
def test_one_graph_with_symbolic_sizes(name):
    case(name).check_compiled()


@every_operator
def test_the_sharding_rules_hold(name):
    case(name).check_splits()


@every_operator
def test_vmap(name):
    case(name).check_vmap()


@every_operator
def test_jax_under_jit_and_grad(name):
    case(name).check_jax()
