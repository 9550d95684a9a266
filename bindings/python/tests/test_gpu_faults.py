"""Faults that show only on a Hopper GPU. Each runs in a process of its own, since some would lose the CUDA context."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import needs_gpu

import mosaic
from mosaic import Grid, kernels

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
SOURCES = Path(__file__).with_name("gpu")


def kernel(file, name):
    return mosaic.compile((SOURCES / file).read_text(), device="cuda").kernel(name)


def reused_stage():
    """TMA must not overwrite a stage that the consumers still read."""
    copy, blocks, steps = kernel("war.mlir", "copy"), 528, 64
    x = torch.randn(blocks * steps * 64, 64, device="cuda")
    for _ in range(200):
        y = torch.zeros_like(x)
        copy.launch(Grid(blocks, 256), x, y, steps)
        assert torch.equal(x, y), f"{(x != y).sum()} elements differ"


def check_in_a_cluster():
    counts, y = torch.tensor([-1, 20], dtype=torch.int32, device="cuda"), torch.zeros(2, device="cuda")
    with pytest.raises(mosaic.Error, match="hi < lo"):
        kernel("cluster_fault.mlir", "sum").launch(Grid(2, 32, cluster=2), counts, y)
        mosaic.synchronize()
    assert torch.ones(4, device="cuda").sum() == 4, "the context lives"


def assert_reads_after_slow(reader):
    """A programmatic launch sees what the kernel ahead wrote, or is refused."""
    slow = kernel("pdl.mlir", "slow")
    for _ in range(3):
        x, y = (torch.zeros(32, dtype=torch.int32, device="cuda") for _ in range(2))
        slow.launch(Grid(1, 32), x)
        try:
            reader.launch(Grid(1, 32, programmatic=True), x, y)
        except mosaic.Error as error:
            assert "programmatic" in str(error)
        else:
            assert (y == 7).all(), "it read stale data"


def programmatic_without_wait():
    text = (SOURCES / "pdl_reader.mlir").read_text().replace("nvvm.griddepcontrol wait {mosaic.optional}", "")
    assert_reads_after_slow(mosaic.compile(text, device="cuda").kernel("copy"))


def programmatic_from_sm_80():
    command = ["mosaic-cli", "compile", SOURCES / "pdl_reader.mlir", "--arch", "sm_80", "--emit", "artifact", "-o", "-"]
    artifact = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    assert_reads_after_slow(mosaic.load(artifact, device="cuda").kernel("copy"))


def check_in_a_graph():
    logits, labels = torch.randn(4, 100, device="cuda"), torch.zeros(4, dtype=torch.int64, device="cuda")
    kernels.cross_entropy(logits, labels)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = kernels.cross_entropy(logits, labels)
    graph.replay()
    labels[2] = 100
    graph.replay()
    assert not loss[2].isfinite(), f"the loss of a bad label is {loss[2].item()}"


def other_stream():
    side, x = torch.cuda.Stream(), torch.zeros(64, 1024, device="cuda")
    kernels.rms_norm(x, stream=side)
    torch.cuda.synchronize()
    torch.cuda._sleep(10**8)
    y = kernels.rms_norm(x.fill_(1), stream=side)
    torch.cuda.synchronize()
    assert y.min() > 0.99, "it read stale input"
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
    kernels.rms_norm(x, stream=side)
    bystander = torch.full_like(x, 5)
    torch.cuda.synchronize()
    assert (bystander == 5).all(), "it overwrote another tensor"
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
    assert kernels.rms_norm(-x, stream=side).max() < -0.99, "the current stream did not wait for it"


def other_stream_in_a_graph():
    """The operands are copied to scratch memory first."""
    side, a = torch.cuda.Stream(), torch.zeros(255, 255, device="cuda", dtype=torch.float16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = kernels.gemm(a + 1, a, stream=side) + 1
    for value in (1, 2):
        a.fill_(value)
        graph.replay()
        assert (result == 255 * (value + 1) * value + 1).all()


def scratch_is_given_back():
    a = torch.randn(8191, 8191, device="cuda", dtype=torch.bfloat16)
    kernels.gemm(a, a)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before = torch.cuda.mem_get_info()[0]
    for _ in range(8):
        with torch.cuda.stream(torch.cuda.Stream()):
            kernels.gemm(a, a)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert (kept := (before - torch.cuda.mem_get_info()[0]) >> 20) < 300, f"{kept} MiB are kept"


def scratch_comes_from_pytorch():
    a = torch.ones(4095, 4095, device="cuda", dtype=torch.bfloat16)
    out, before = torch.empty_like(a), torch.cuda.memory_allocated()
    kernels.gemm(a, a, out=out)
    assert torch.cuda.max_memory_allocated() >= before + 2 * a.nbytes
    assert torch.cuda.memory_allocated() == before
    assert (out == 4096).all(), "4095 is rounded"


def jax_input_lives():
    import jax.numpy as jnp

    y, side = torch.empty(4096, 1024, device="cuda"), torch.cuda.Stream()
    kernels.rms_norm(jnp.ones(y.shape).block_until_ready(), out=y, stream=side)
    jnp.full(y.shape, -1.0).block_until_ready()
    torch.cuda.synchronize()
    x = jnp.ones(y.shape).block_until_ready()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
    kernels.rms_norm(x, out=y, stream=side)
    device = x.device
    del x
    others = [jnp.full(y.shape, -1.0).block_until_ready() for _ in range(4)]
    torch.cuda.synchronize()
    assert y.min() > 0.99, f"it read one of {len(others)} later arrays"
    del others
    for _ in range(3000):
        if device.memory_stats()["bytes_in_use"] < y.nbytes:
            return
        time.sleep(0.01)
    pytest.fail("the input is kept after its kernel has ended")


def check_with_a_jax_input():
    """The thread that lets go of the input must not take the report."""
    import jax.numpy as jnp

    kernels.cross_entropy(jnp.ones((1, 4)), jnp.array([4]), out=torch.empty(1, device="cuda"))
    torch.cuda.synchronize()
    time.sleep(0.1)
    with pytest.raises(mosaic.Error, match="has the label 4"):
        mosaic.synchronize()


CASES = [
    reused_stage,
    check_in_a_cluster,
    programmatic_without_wait,
    programmatic_from_sm_80,
    check_in_a_graph,
    other_stream,
    other_stream_in_a_graph,
    scratch_is_given_back,
    scratch_comes_from_pytorch,
    jax_input_lives,
    check_with_a_jax_input,
]


@needs_gpu
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_in_a_process_of_its_own(case):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs sm_90 or later")
    if case is programmatic_from_sm_80 and not shutil.which("mosaic-cli"):
        pytest.skip("needs mosaic-cli on PATH")
    command = [sys.executable, __file__, case.__name__]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180, check=False)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()
