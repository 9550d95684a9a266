"""PTX from NVIDIA's compiler: the language, CUB, and kernels with one piece taken out."""

import functools
import math
import sys
from pathlib import Path

import numpy as np
import pytest

import mosaic

pytest.importorskip("cuda.bindings.nvrtc")
HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[2] / "scripts/cuda"))

import mutants  # noqa: E402
from nvrtc import to_ptx  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*the assembler says")
T = np.arange(128)
X = ((T - 40) / 16).astype(np.float32)


@functools.cache
def compiled(path, arch="90a", options=()):
    return mosaic.compile(to_ptx(path.read_text(), path.name, arch, options), name="program.ptx", device="sim")


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def jump_table(t):
    differences = sum(abs(t - byte) for byte in (0, 255, 10, 128))
    cases = t.bit_count(), 32 - t.bit_length(), int(f"{t:08b}"[::-1], 2), 0x500 + t, differences, 7 - 3 * t, 16 * t + 15
    return (*cases, (t << 100) // 12345 >> 64)[t % 8]


def maths(v):
    first = math.sin(1e9 * v) + math.exp(v) + math.log1p(v * v) + math.cbrt(v) + math.erfc(v)
    return first + math.atan2(v, 2) + 1 / math.sqrt(2 + v * v) + math.gamma(5 + v)


def narrow_floats():
    kinds = pytest.importorskip("ml_dtypes")
    return 2 * X + 0.25 + (3 * X).astype(kinds.bfloat16).astype(float) + X.astype(kinds.float8_e4m3fn).astype(float)


OPERAND = (np.arange(256) % 7).reshape(16, 16)
EXPECTED = {
    "recursion": lambda: [fibonacci(t % 12) for t in T],
    "virtual_calls": lambda: np.where(T % 2, T * T, 3 * T),
    "structs_by_value": lambda: (T % 3 + 1 + 100 * (T % 3 == T % 5)) / 2,
    "variables": lambda: np.take([2, 3, 5, 7, 11, 0], T % 6) + np.take([100.5, 120.5, 101.5, 118], T % 4) + 2.5,
    "generic_addresses": lambda: 11 * (T % 4 + 1),
    "early_exit": lambda: np.where(T % 64 < 40, T // 64 * 64 + 39 - T % 64 + 20, 0),
    "jump_table": lambda: [jump_table(t) for t in range(128)],
    "maths": lambda: [maths(v) for v in X.tolist()],
    "narrow_floats": narrow_floats,
    "atomics": lambda: [127, 64 * T.sum()] + [0] * 126,
    "groups": lambda: T // 8 * 64 + 28 + (T % 3 == 0) * np.repeat((T % 3 == 0).reshape(4, 32).sum(1), 32),
    "grid_barrier": lambda: 127 - T,
    "library_barrier": lambda: X[T ^ 63],
    "fragments": lambda: (OPERAND @ OPERAND.T + 1).flatten()[:128],
}


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize(("arch", "options"), [("75", ()), ("90a", ()), ("80", ("-G",))], ids=["75", "90a", "debug"])
def test_the_language(arch, options, name):
    y, grid = np.zeros(128), mosaic.Grid(2, 64, cooperative=name == "grid_barrier")
    compiled(HERE / "language.cu", arch, options).kernel(name).launch(grid, X.copy(), y)
    np.testing.assert_allclose(y, EXPECTED[name](), rtol=1e-12)


def test_printf_and_assert(capfd):
    talk, y = compiled(HERE / "language.cu").kernel("talk"), np.zeros(1)
    talk.launch(mosaic.Grid(1, 32), np.float32([1.5]), y)
    assert capfd.readouterr().out == "even 3 1.50 -1099511627776\n"
    with pytest.raises(mosaic.Error, match=r"language.cu:\d+:.*assertion failed: x\[0\] > 0"):
        talk.launch(mosaic.Grid(1, 1), np.float32([-1]), y)


def test_a_struct_is_passed_as_a_tuple():
    kernel, y = compiled(HERE / "language.cu").kernel("settings"), np.zeros(32)
    kernel.launch(mosaic.Grid(1, 32), (np.int8(2), X.copy(), *np.int32([10, 20, 30])), y)
    np.testing.assert_equal(y, X[:64:2] + 10 * (T[:32] % 3 + 1))
    with pytest.raises(mosaic.Error, match="expected a struct of 32 bytes, and the fields take 1"):
        kernel.launch(mosaic.Grid(1, 32), (np.int8(2),), y)


@pytest.mark.parametrize("arch", ["80", "90"])
def test_cubs_scan(arch):
    source = """
        #include <cub/device/dispatch/kernels/scan.cuh>
        using namespace cub::detail::scan;
        using Sum = cuda::std::plus<>;
        using State = cub::ScanTileState<unsigned>;
        // CUB's own table of these is host code.
        struct Policy {
            using ActivePolicy = Policy;
            using ScanPolicyT = cub::AgentScanPolicy<128, 15, unsigned, cub::BLOCK_LOAD_WARP_TRANSPOSE, cub::LOAD_DEFAULT,
                cub::BLOCK_STORE_WARP_TRANSPOSE, cub::BLOCK_SCAN_WARP_SCANS>;
        };
    """
    scan = (
        "DeviceScanKernel<Policy, const unsigned *, unsigned *, State, Sum, cub::NullType, unsigned, unsigned, false>"
    )
    ptx = to_ptx(source, "scan.cu", arch, names=["DeviceScanInitKernel<State>", scan])
    program = mosaic.compile(ptx, name="scan.ptx", device="sim")
    start, run = (next(program.kernel(it) for it in program.kernels if part in it) for part in ("Init", "ScanKernel"))
    x = np.random.default_rng(0).integers(2**32, size=150_001, dtype=np.uint32)
    y, blocks = np.zeros_like(x), math.ceil(len(x) / 128 / 15)
    states = np.ones(blocks + 32, np.uint64)
    start.launch(mosaic.Grid.covering(blocks, 128), (states,), blocks)
    run.launch(mosaic.Grid(blocks, 128), x, y, (states,), 0, (), (), len(x))
    np.testing.assert_equal(y, x.cumsum(dtype=np.uint32))


def test_cubs_sort_of_a_block():
    source = """
        #include <cub/block/block_load.cuh>
        #include <cub/block/block_radix_sort.cuh>
        #include <cub/block/block_reduce.cuh>
        extern "C" __global__ void sort(float *x, int count, float *total) {
            using Load = cub::BlockLoad<float, 128, 4, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
            using Sort = cub::BlockRadixSort<float, 128, 4>;
            using Reduce = cub::BlockReduce<float, 128>;
            __shared__ union { Load::TempStorage load; Sort::TempStorage sort; Reduce::TempStorage reduce; } memory;
            float keys[4];
            Load(memory.load).Load(x, keys, count, 1e9f);
            __syncthreads();
            Sort(memory.sort).Sort(keys);
            __syncthreads();
            for (int i = 0; i < 4; i++) if (4 * threadIdx.x + i < count) x[4 * threadIdx.x + i] = keys[i];
            float sum = Reduce(memory.reduce).Sum(keys[0], 50);
            if (threadIdx.x == 0) *total = sum;
        }
    """
    x, total = np.random.default_rng(0).integers(-999, 999, 500).astype(np.float32), np.zeros(1, np.float32)
    expected = np.sort(x)
    mosaic.compile(to_ptx(source, "sort.cu"), device="sim").kernel("sort").launch(mosaic.Grid(1, 128), x, 500, total)
    np.testing.assert_equal(x, expected)
    assert total == expected[:200:4].sum()


@pytest.mark.parametrize("mutant", mutants.mutants(), ids=lambda it: f"{it.kernel}-{it.kind}-{it.line}")
def test_each_piece_that_is_taken_out_is_missed(mutant):
    grid = mosaic.Grid(mutant.blocks, mutant.threads, cluster=mutant.cluster if mutant.cluster > 1 else None)
    arguments = (
        mutant.line,
        np.zeros(mutants.COUNT, np.float32),
        np.zeros(mutants.COUNT, np.float32),
        np.zeros(64, np.uint32),
    )
    launch = functools.partial(compiled(mutants.SOURCE).kernel(mutant.kernel).launch, grid, *arguments)
    if mutant.kind == "nothing":
        launch()
        return
    with pytest.raises(
        mosaic.Error, match=r"mutants.cu:\d+.*" + ("out of bounds" if mutant.kind == "bound" else "data race")
    ):
        launch()
