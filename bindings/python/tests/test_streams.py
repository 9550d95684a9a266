"""The driver calls around a launch on a GPU, with the test double of the driver, and stand-ins for CuPy and JAX."""

import ctypes
import os
import subprocess
import sys
import time
import weakref
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mosaic

DRIVER = os.environ.get("MOSAIC_FAKE_DRIVER")
RECORD, WAIT, LAUNCH = "cuEventRecord", "cuStreamWaitEvent", "cuLaunchKernelEx"
CUDA = 2


class OnGpu:
    """A NumPy array that says it is on the first GPU, as the double's memory is the host's."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __dlpack_device__(self):
        return CUDA, 0

    def __dlpack__(self, stream=None):
        capsule, pointer = self.array.__dlpack__(), ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_size_t, [ctypes.py_object, ctypes.c_char_p]
        ctypes.c_int32.from_address(pointer(capsule, b"dltensor") + 8).value = CUDA
        return capsule


class CupyArray(OnGpu):
    device = nullcontext()


class Gpu:
    def __init__(self):
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.driver.fake_report.restype = ctypes.c_char_p
        self.saxpy = mosaic.compile(Path(__file__).with_name("kernels.mlir").read_text()).kernel("saxpy")
        self.driver.cuDevicePrimaryCtxRetain(ctypes.byref(context := ctypes.c_size_t()))
        self.driver.cuCtxPushCurrent_v2(context)
        self.current, self.side = self.stream(), self.stream()
        cuda = SimpleNamespace(get_current_stream=lambda ordinal: SimpleNamespace(ptr=self.current))
        self.cupy = sys.modules["cupy"] = SimpleNamespace(ndarray=CupyArray, cuda=cuda)

    def stream(self):
        self.driver.cuStreamCreate(ctypes.byref(stream := ctypes.c_size_t()))
        return stream.value

    def launch(self, x, **options):
        self.saxpy.launch(mosaic.Grid(1, 8), 1.0, x, CupyArray(np.ones(8, np.float32)), **options)

    def calls(self):
        """It can be asked only once."""
        lines = self.driver.fake_report().decode().splitlines()
        return [line[5:] for line in lines if line[5:] in (RECORD, WAIT, LAUNCH) and line.startswith("call ")]


def only_another_stream_is_ordered_both_ways(gpu):
    for stream in (None, gpu.current, gpu.side):
        gpu.launch(CupyArray(np.ones(8, np.float32)), stream=stream)
    assert gpu.calls() == [LAUNCH, LAUNCH, RECORD, WAIT, LAUNCH, RECORD, WAIT]


def a_refused_launch_gives_the_stream_back(gpu):
    with pytest.raises(mosaic.ArgumentError, match="got f64"):
        gpu.launch(CupyArray(np.ones(8)), stream=gpu.side)
    assert gpu.calls() == [RECORD, WAIT, RECORD, WAIT]


def an_input_lives_as_long_as_its_kernel(gpu):
    os.environ["FAKE_DRIVER_IS_BUSY"] = "1"
    x = np.ones(8, np.float32)
    gpu.launch(OnGpu(x), stream=gpu.current)
    x = weakref.ref(x)
    time.sleep(0.05)
    assert x() is not None
    del os.environ["FAKE_DRIVER_IS_BUSY"]
    for _ in range(3000):
        if x() is None:
            return
        time.sleep(0.01)
    pytest.fail("it is kept after its kernel has ended")


def scratch_memory_is_the_librarys(gpu):
    lent = []

    class Memory:
        def __init__(self, size):
            self.bytes = np.empty(size + 256, np.uint8)
            self.ptr = -(-self.bytes.ctypes.data // 256) * 256
            lent.append(weakref.ref(self))

    def no_memory(size):
        raise MemoryError("the pool is full")

    q, out = (CupyArray(np.ones((1, 1, 64), np.float16)) for _ in range(2))
    k = CupyArray(np.ones((1, 1, 8, 64), np.float16))
    gpu.cupy.cuda.alloc = Memory
    mosaic.kernels.decode_attention(q, k, k, out=out, stream=gpu.side)
    assert [memory() for memory in lent] == [None]
    gpu.cupy.cuda.alloc = no_memory
    with pytest.raises(mosaic.Error, match="the pool is full") as raised:
        mosaic.kernels.decode_attention(q, k, k, out=out)
    assert raised.value.status_name == "CUDA_ERROR_OUT_OF_MEMORY"
    assert gpu.calls() == [RECORD, WAIT, RECORD, WAIT, LAUNCH, LAUNCH, RECORD, WAIT]


def a_host_function_neither_copies_nor_waits(gpu):
    lent, most = [], []

    class Memory:
        def __init__(self, size):
            self.bytes = np.empty(size + 256, np.uint8)
            self.ptr = -(-self.bytes.ctypes.data // 256) * 256
            lent.append(weakref.ref(self))
            most.append(sum(memory() is not None for memory in lent))

    def empty(shape, dtype):
        made = CupyArray(np.empty(shape, dtype))
        made.data = SimpleNamespace(ptr=made.array.ctypes.data)
        return made

    gpu.cupy.cuda.alloc, gpu.cupy.empty = Memory, empty
    squares = mosaic.compile(Path(__file__).with_name("tensors.mlir").read_text()).function("squares")
    result = squares.submit(CupyArray(np.ones(7, np.float32)), 20)
    assert (result.shape, result.array.dtype) == ((7,), np.float32)
    assert (len(lent), max(most), [memory() for memory in lent]) == (20, 2, [None] * 20)
    calls = [line[5:] for line in gpu.driver.fake_report().decode().splitlines() if line.startswith("call ")]
    assert calls[calls.index(LAUNCH) :].count(LAUNCH) == 21
    assert not [call for call in calls[calls.index(LAUNCH) :] if "Synchronize" in call or "Memcpy" in call]


def a_driver_before_580_needs_no_option(gpu):
    os.environ["FAKE_DRIVER_IS_OLD"] = "1"
    gpu.launch(CupyArray(np.ones(8, np.float32)))
    mosaic.kernels.softmax(CupyArray(np.ones(8, np.float32)), out=CupyArray(np.ones(8, np.float32)))
    assert gpu.calls() == [LAUNCH, LAUNCH]


CASES = [
    only_another_stream_is_ordered_both_ways,
    a_refused_launch_gives_the_stream_back,
    an_input_lives_as_long_as_its_kernel,
    scratch_memory_is_the_librarys,
    a_host_function_neither_copies_nor_waits,
    a_driver_before_580_needs_no_option,
]


@pytest.mark.skipif(not DRIVER, reason="MOSAIC_FAKE_DRIVER does not name the driver's test double")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_with_the_fake_driver(case, tmp_path):
    (tmp_path / "libcuda.so.1").symlink_to(Path(DRIVER).resolve())
    search = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    environment = os.environ | {"LD_LIBRARY_PATH": search, "MOSAIC_DEVICE": "cuda"}
    command = [sys.executable, __file__, case.__name__]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]](Gpu())
