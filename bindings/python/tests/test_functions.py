"""Host functions whose results stay on the device."""

from pathlib import Path

import numpy as np
import pytest
from conftest import ON_GPU, capture, needs_gpu

import mosaic

SOURCE = Path(__file__).with_name("tensors.mlir").read_text()
PROGRAM, SIMULATED = mosaic.compile(SOURCE), mosaic.compile(SOURCE, device="sim")
DEVICE = "cuda" if ON_GPU else "cpu"
X = np.array([1, 2, 3], np.float32)


def test_results_are_new_tensors_of_the_arguments_library():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, device=DEVICE)
    for y in (x, x[:0]):
        both, count, narrow = PROGRAM.function("join").submit(x, y)
        assert torch.equal(both, torch.cat([x, y])) and count == 3 + len(y) and torch.equal(narrow, y.bfloat16())


def test_numpy_arguments_may_be_read_only():
    x = X.copy()
    x.flags.writeable = False
    np.testing.assert_array_equal(SIMULATED.function("squares").submit(x, 2), -(X**4))


def test_results_go_into_out():
    squares, out = SIMULATED.function("squares"), np.zeros(3, np.float32)
    assert squares.submit(X, 1, out=out) is out and squares.submit(X, 0, out=[out]) is out
    np.testing.assert_array_equal(out, -X)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.zeros(4, np.float32), r"result 0 has the shape \[3\], and its memory \[4\]"),
        (np.zeros(3), "result 0: expected f32, and got f64"),
        (np.zeros(6, np.float32)[::2], "must be contiguous"),
        (np.broadcast_to(np.float32(0), 3), "read-only"),
        (X, "overlaps an argument"),
        ([], "returns 1 tensors, and got memory for 0"),
        ("text", r"`out\[0\]`: expected a tensor"),
    ],
)
def test_a_wrong_out_is_refused(out, message):
    with pytest.raises(mosaic.ArgumentError, match=message):
        SIMULATED.function("squares").submit(X, 1, out=out)


def test_a_backward_pass_that_reaches_a_result_raises():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, device=DEVICE, requires_grad=True)
    for out in (None, torch.empty(3, device=DEVICE)):
        with pytest.raises(mosaic.Error, match="`squares` has no gradient"):
            (PROGRAM.function("squares").submit(x, 1, out=out) * x).sum().backward()


@needs_gpu
def test_pytorch_captures_it():
    torch = pytest.importorskip("torch")
    x, graph, squares = torch.tensor(X, device=DEVICE), torch.cuda.CUDAGraph(), PROGRAM.function("squares")
    with capture(graph):
        y = squares.submit(x, 3)
    x -= 1
    graph.replay()
    assert y.tolist() == [0, -1, -256]
    assert squares.submit(x, 2, stream=torch.cuda.Stream()).tolist() == [0, -1, -16]


def test_jax_calls_it_with_constant_and_traced_scalars():
    jax, entry = pytest.importorskip("jax"), pytest.importorskip("mosaic.jax").entry
    squares = entry(PROGRAM.function("squares"), lambda x, rounds: [x.shape])
    np.testing.assert_array_equal(jax.jit(lambda x, rounds: squares(squares(x, 1), rounds))(X, 2), -(X**8))
    with pytest.raises(mosaic.ArgumentError, match=r"argument 0: expected float32\[\?\], and got int32"):
        squares(np.arange(3), 1)
    with pytest.raises(mosaic.ArgumentError, match="give the shapes in `results`"):
        entry(PROGRAM.function("squares"))
    with pytest.raises(mosaic.ArgumentError, match="tensors and nothing else"):
        entry(PROGRAM.function("join"))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"has the shape \[3\], and its memory \[2\]"):
        entry(PROGRAM.function("squares"), [(2,)])(X, 1).block_until_ready()
