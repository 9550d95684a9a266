# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The same kernels in each contestant's language."""

from pathlib import Path

import triton
import triton.language as tl

MLIR_GEMM = (Path(__file__).parents[2] / "examples/gemm.mlir").read_text()
# The kernel alone, without the host code that checks it.
MLIR_GEMM = MLIR_GEMM[: MLIR_GEMM.index("func.func")] + "}\n"

MLIR_SAXPY = """
gpu.module @kernels {
  gpu.func @saxpy(%a: f32, %x: memref<?xf32> {mosaic.access = "read"}, %y: memref<?xf32> {mosaic.access = "write"}) kernel {
    %c0 = arith.constant 0 : index
    %i = gpu.global_id x
    %n = memref.dim %y, %c0 : memref<?xf32>
    %inside = arith.cmpi ult, %i, %n : index
    scf.if %inside {
      %xi = memref.load %x[%i] : memref<?xf32>
      %yi = memref.load %y[%i] : memref<?xf32>
      %sum = math.fma %a, %xi, %yi : f32
      memref.store %sum, %y[%i] : memref<?xf32>
    }
    gpu.return
  }
}
"""

CUDA_SAXPY = b"""
extern "C" __global__ void saxpy(float a, const float *x, float *y, size_t n) {
    size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = a * x[i] + y[i];
}
"""


@triton.jit
def triton_saxpy(a, x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, a * tl.load(x + i, mask=i < n) + tl.load(y + i, mask=i < n), mask=i < n)


@triton.jit
def triton_gemm(a, b, c, m, n, k):
    """Tiles of 128x256x64, as in `examples/gemm.mlir`."""
    rows = (tl.program_id(0) * 128 + tl.arange(0, 128))[:, None]
    columns = (tl.program_id(1) * 256 + tl.arange(0, 256))[None, :]
    sums = tl.zeros((128, 256), tl.float32)
    for start in range(0, k, 64):
        depth = start + tl.arange(0, 64)
        left = tl.load(a + rows * k + depth[None, :], mask=(rows < m) & (depth[None, :] < k), other=0.0)
        right = tl.load(b + depth[:, None] * n + columns, mask=(depth[:, None] < k) & (columns < n), other=0.0)
        sums = tl.dot(left, right, sums)
    tl.store(c + rows * n + columns, sums.to(tl.bfloat16), mask=(rows < m) & (columns < n))
