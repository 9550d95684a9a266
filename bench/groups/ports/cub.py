"""CUB's scan and sort of `u32`, which nvcc builds for this GPU."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch


def build() -> ctypes.CDLL:
    nvcc = shutil.which("nvcc") or f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin/nvcc"
    options = ["-O3", "-std=c++17", "-arch=native", "-shared", "-Xcompiler=-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([nvcc, *options, "-o", f"{folder}/libcub.so", Path(__file__).with_suffix(".cu")], check=True)
        return ctypes.CDLL(f"{folder}/libcub.so")


class Algorithm:
    """`cub_scan` or `cub_sort`, with scratch memory for `count` elements. It runs on the current stream."""

    def __init__(self, function: Any, count: int) -> None:
        self.function, self.count, self.bytes = function, count, ctypes.c_size_t()
        self._call(None, None, None)
        self.scratch = torch.empty(self.bytes.value, dtype=torch.uint8, device="cuda")

    def _call(self, *addresses: int | None) -> None:
        scratch, source, target, stream = map(ctypes.c_void_p, (*addresses, torch.cuda.current_stream().cuda_stream))
        if status := self.function(scratch, ctypes.byref(self.bytes), source, target, self.count, stream):
            raise RuntimeError(f"{self.function.__name__} failed with the CUDA status {status}")

    def __call__(self, data: Any) -> Any:
        self._call(self.scratch.data_ptr(), data[0].data_ptr(), data[1].data_ptr())
        return data[1]
