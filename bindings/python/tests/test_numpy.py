import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import PROGRAM, SOURCE, needs_gpu

import mosaic
from mosaic import Grid

ONES = np.ones(8, np.float32)


def test_a_launch_changes_the_array(simulated):
    x, y = np.arange(1000, dtype=np.float32), np.ones(1000, np.float32)
    simulated.kernel("saxpy").launch(Grid.covering(1000, 256), 2, x, y)
    np.testing.assert_array_equal(y, 2 * x + 1)


def test_views_keep_their_strides(simulated):
    source, target = np.arange(60, dtype=np.float32).reshape(6, 10), np.zeros((7, 4), np.float32)
    for view in (source[::-2, 1::2], np.broadcast_to(source[1, :5], (3, 5))):
        simulated.kernel("transpose").launch(Grid(3, 5), view, target[1:6, :3])
        np.testing.assert_array_equal(target, np.pad(view.T, ((1, 1), (0, 1))))


def test_empty_arrays_launch_nothing(simulated):
    empty = np.zeros(0, np.float32)
    assert simulated.kernel("saxpy").launch(Grid.covering(0, 32), 1.0, empty, empty) is None


def test_scalars_of_each_kind(simulated):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    integers, halves, kernel = np.zeros(3, np.int32), np.zeros(1, bfloat16), simulated.kernel("scalars")
    kernel.launch(Grid(1, 1), True, np.int8(-128), -5 << 32, 1.5, integers, halves)
    assert (integers.tolist(), float(halves[0])) == ([1, -128, -5], 1.5)
    for wrong in (256, -129, 1.0, "1"):
        with pytest.raises(mosaic.ArgumentError, match="argument 1: expected i8"):
            kernel.launch(Grid(1, 1), True, wrong, 0, 0.0, integers, halves)


class OnAnotherDevice:
    def __dlpack_device__(self):
        return 2, 0


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.ones(8), ONES, r"\(`x`\): expected f32\[\?\], and got f64\[8\]"),
        (np.ones(8, np.complex64), ONES, r"\(`x`\): no kernel takes its element type"),
        (np.ones(8, ">f4"), ONES, r"\(`x`\): .*byte order"),
        (np.ones((2, 4), np.float32), ONES, r"\(`x`\): expected f32\[\?\], and got f32\[2, 4\]"),
        (np.ones(16, np.float32)[::2], ONES, r"\(`x`\): the tensor must be contiguous"),
        ([1.0] * 8, ONES, r"\(`x`\): expected f32\[\?\], and got a `list`"),
        (OnAnotherDevice(), ONES, r"\(`x`\): it is on cuda:0, and the program is for the simulator"),
        (ONES, OnAnotherDevice(), r"\(`y`\): it is on cuda:0, and argument 1 \(`x`\) is on the CPU"),
        (ONES, np.frombuffer(bytes(32), np.float32), r"\(`y`\): it is read-only"),
        (ONES, ONES, r"\(`y`\) is written, and overlaps argument 1"),
    ],
)
def test_a_wrong_argument_is_named(simulated, x, y, message):
    with pytest.raises(mosaic.ArgumentError, match=message) as raised:
        simulated.kernel("saxpy").launch(Grid(1, 8), 1.0, x, y)
    assert (raised.value.kernel, raised.value.status_name) == ("saxpy", "MOSAIC_ERROR_INVALID_ARGUMENT")
    assert ONES.tolist() == [1] * 8


def test_other_mistakes(simulated):
    with pytest.raises(TypeError, match=r"takes 3 arguments \(f32, f32\[\?\], f32\[\?\]\), and got 1"):
        simulated.kernel("saxpy").launch(Grid(1, 1), 1.0)
    with pytest.raises(ValueError, match="`blocks` must be"):
        Grid(-1, 1)
    with pytest.raises(mosaic.Error, match=r"no kernel `daxpy`; it has \[kernels::saxpy"):
        simulated.kernel("daxpy")
    with pytest.raises(mosaic.ArgumentError, match="unknown device `tpu`"):
        mosaic.compile("", device="tpu")
    with pytest.raises(mosaic.CompileError, match=r"mine\.mlir:2:1"):
        mosaic.compile("\nnonsense", name="mine.mlir", device="sim")


def test_failures_raise_and_the_next_launch_works(simulated):
    saxpy, y = simulated.kernel("saxpy"), np.zeros(8, np.float32)
    with pytest.raises(mosaic.Error, match="2048 threads") as raised:
        saxpy.launch(Grid(1, 2048), 1.0, ONES, y)
    assert pickle.loads(pickle.dumps(raised.value)).status_name == "CUDA_ERROR_INVALID_VALUE"
    with pytest.raises(mosaic.Error, match=r"kernels\.mlir:16:.*x is shorter than y"):
        saxpy.launch(Grid(1, 8), 0.0, ONES[:4], y)
    with pytest.raises(mosaic.Error, match="CUDA_ERROR_ILLEGAL_ADDRESS"):
        simulated.kernel("transpose").launch(Grid(3, 4), ONES.reshape(2, 4), np.zeros((4, 3), np.float32))
    saxpy.launch(Grid(1, 8), 3.0, ONES, y)
    assert y.tolist() == [3] * 8


def test_threads_share_an_input(simulated):
    def scaled(a):
        y = np.zeros(8, np.float32)
        simulated.kernel("saxpy").launch(Grid(1, 8), a, ONES, y)
        return y.sum()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(scaled, range(40))) == [8 * a for a in range(40)]


def test_a_host_function_gives_its_results(simulated):
    length, copy = simulated.function("add_twice")(ONES, np.ones(8, np.float32))
    assert (length, copy.tolist()) == (8, [3] * 8)


def test_an_artifact_file_loads(simulated, tmp_path):
    contents, file = simulated.to_bytes(), tmp_path / "kernels.mosaic"
    file.write_bytes(contents)
    y = np.zeros(8, np.float32)
    for source in (contents, file, str(file)):
        mosaic.load(source, device="sim").kernel("saxpy").launch(Grid(1, 8), 1.0, ONES, y)
    assert y.tolist() == [3] * 8
    with pytest.raises(mosaic.Error) as raised:
        mosaic.load(contents[:-1], device="sim")
    assert raised.value.status_name == "MOSAIC_ERROR_INVALID_ARTIFACT"
    with pytest.raises(FileNotFoundError):
        mosaic.load(tmp_path / "missing")


def test_the_disk_cache_is_used_unless_it_is_turned_off(tmp_path, monkeypatch):
    monkeypatch.setenv("MOSAIC_CACHE_DIR", str(tmp_path / "cache"))

    def entries_after(cache):
        mosaic.compile(SOURCE, device="sim", cache=cache)
        return [file.stat().st_ino for file in tmp_path.rglob("*") if file.is_file() and file.stat().st_size > 1000]

    assert entries_after("none") == []
    written = entries_after("disk")
    assert len(written) == 1 and entries_after("disk") == written


def test_the_example_gemm():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    text = (Path(__file__).parents[3] / "examples/gemm.mlir").read_text()
    a, b = (np.random.default_rng(0).integers(-2, 3, shape).astype(bfloat16) for shape in [(40, 72), (72, 24)])
    c = np.zeros((40, 24), bfloat16)
    mosaic.compile(text, device="sim").kernel("gemm").launch(Grid(1, 384), a, b, c)
    np.testing.assert_array_equal(c.astype(int), a.astype(int) @ b.astype(int))


@needs_gpu
def test_a_gpu_program_refuses_numpy():
    with pytest.raises(mosaic.ArgumentError, match=r"\(`x`\): it is on the CPU, and the program is for GPUs"):
        PROGRAM.kernel("saxpy").launch(Grid(1, 8), 1.0, ONES, ONES.copy())


@needs_gpu
def test_cupy_on_its_current_stream():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, y = cupy.asarray(ONES), cupy.asarray(ONES)
        stream.begin_capture()
        PROGRAM.kernel("saxpy").launch(Grid(1, 8), 2.0, x, y)
        graph = stream.end_capture()
        assert y.get().tolist() == [1] * 8
        graph.launch(stream)
        assert y.get().tolist() == [3] * 8


def test_options_reach_the_compiler_and_bytes_are_decoded():
    assert ".loc" not in mosaic.compile(SOURCE, device="sim").ptx
    assert ".loc" in mosaic.compile(SOURCE.encode("utf-16"), device="sim", line_info=True).ptx
    with pytest.raises(mosaic.ArgumentError, match="`opt_level` is 4"):
        mosaic.compile(SOURCE, device="sim", opt_level=4)


def test_passes_run_first():
    with pytest.raises(mosaic.CompileError, match="no-such-pass"):
        mosaic.compile(SOURCE, device="sim", passes="cse,no-such-pass")


def test_a_compile_with_limits():
    limited = mosaic.compile(
        SOURCE, name="kernels.mlir", device="sim", cache="none", time_limit=60, memory_limit=1 << 30
    )
    assert limited.to_bytes() == mosaic.compile(SOURCE, name="kernels.mlir", device="sim").to_bytes()
    with pytest.raises(mosaic.CompileError, match="time limit of 1µs"):
        mosaic.compile(SOURCE, device="sim", cache="none", time_limit=1e-6)
