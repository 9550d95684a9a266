"""The guide's crate of operators, which `make python-test` builds with no compiler in it."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import mosaic

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
checks = pytest.importorskip("operator_checks", reason="JAX is not installed")
samples = pytest.importorskip("samples")

ROOT, LIBRARY = Path(__file__).parents[3], os.environ.get("MOSAIC_OPERATORS_LIBRARY", "")
GUIDE = (ROOT / "docs/own-operators.md").read_text()
pytestmark = [
    pytest.mark.skipif(not LIBRARY, reason="MOSAIC_OPERATORS_LIBRARY does not name the built examples/operators"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]


def snake(x, a=1.0, threads=None):
    return x + (a * x).sin() ** 2 / a


@pytest.fixture(scope="module")
def mine():
    return mosaic.operators.load(LIBRARY)


@pytest.fixture
def untuned(mine):
    yield mine
    for function in (mine.snake, mine.snake_backward):
        checks.operator_of(function).tuner = None


def test_the_guide_has_the_crates_source_and_its_samples_run(untuned):
    assert f"```rust\n{(ROOT / 'examples/operators/src/lib.rs').read_text()}```" in GUIDE
    code = "".join(re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL))
    assert "gradcheck" in code
    exec(code.replace("target/release/libsnake.so", LIBRARY), {})


@pytest.mark.parametrize("check", ["eager", "registration", "compiled", "splits", "vmap", "jax"])
def test_it_gets_all_that_the_librarys_operators_do(mine, check):
    sample = samples.Sample({"x": samples.normal(3, 5, 2).transpose(0, 1), "a": 0.5, "threads": 32}, snake)
    getattr(checks.Case(mine.snake, sample), f"check_{check}")()


def test_a_scalar_decides_the_kernel(mine):
    x = np.ones(100, np.float32)
    with mosaic.profile.Profiler(device="sim") as profiler:
        for threads in (32, 64):
            mine.snake(x, threads=threads)
    assert sorted(kernel.threads for kernel in profiler.finish().kernels) == [32, 64]


@pytest.mark.parametrize("check", ["eager", "compiled", "jax"])
def test_autotuning_chooses_once_among_the_candidates_that_work(untuned, check):
    tuners = [function.autotune(threads=[0, 32, 64]) for function in (untuned.snake, untuned.snake_backward)]
    case = checks.Case(untuned.snake, samples.Sample({"x": samples.normal(40)}, snake))
    for _ in range(2):
        getattr(case, f"check_{check}")()
        assert all([choice["threads"] in (32, 64) for choice in tuner.choices.values()] == [True] for tuner in tuners)


def test_mistakes(untuned):
    x = np.ones(4, np.float32)
    with pytest.raises(mosaic.ArgumentError, match="snake: `threads` is 0, and must be 1 to 1024"):
        untuned.snake(x, threads=0)
    with pytest.raises(mosaic.ArgumentError, match="`a` needs candidates, and must be an optional scalar"):
        untuned.snake.autotune(a=[1.0])
    untuned.snake.autotune(threads=[0])
    with pytest.raises(mosaic.ArgumentError, match="`threads` is 0"):
        untuned.snake(x)
    with pytest.raises(mosaic.Error, match=r"does not use `mosaic::operator::export!`"):
        mosaic.operators.load(mosaic._native.__file__)
    with pytest.raises(mosaic.Error, match=r"cannot load operators from .*Cargo\.toml"):
        mosaic.operators.load(ROOT / "Cargo.toml")


def test_candidates_that_disagree_are_an_error():
    operator = checks.operator_of(mosaic.kernels.gemm)
    mosaic.kernels.gemm.autotune(activation=["relu", "silu"])
    try:
        with pytest.raises(mosaic.ArgumentError, match="disagree"):
            mosaic.kernels.gemm(np.eye(8, dtype=np.float16), -np.eye(8, dtype=np.float16))
    finally:
        operator.tuner = None
