"""JAX and PyTorch are tested on the device that MOSAIC_DEVICE chooses, and NumPy always on the simulator."""

import gc
import os
import tempfile
from pathlib import Path

import pytest

import mosaic

CACHE = tempfile.TemporaryDirectory()
os.environ["MOSAIC_CACHE_DIR"] = CACHE.name

SOURCE = Path(__file__).with_name("kernels.mlir").read_text()
PROGRAM = mosaic.compile(SOURCE, name="kernels.mlir")
ON_GPU = PROGRAM.device != "sim"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")

os.environ["JAX_PLATFORMS"] = "cuda,cpu" if ON_GPU else "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def capture(graph):
    """PyTorch's capture, kept safe from JAX, which polls its streams on a thread and frees memory with its garbage."""
    gc.collect()
    return pytest.importorskip("torch").cuda.graph(graph, capture_error_mode="thread_local")


def covering_y(a, x, y):
    return mosaic.Grid.covering(y.shape[0], 64)


def transposing():
    """The grid and the outputs of the kernel `transpose`."""
    return {"grid": lambda m: mosaic.Grid(*m.shape), "outputs": {"to": lambda m: (m.shape[1], m.shape[0])}}


@pytest.fixture(scope="session")
def simulated():
    return mosaic.compile(SOURCE, name="kernels.mlir", device="sim")
