# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import triton
import triton.language as tl


@triton.jit
def matmul(a, b, c, rows, columns, depth, M: tl.constexpr, N: tl.constexpr):
    band, down = 8 * tl.cdiv(columns, N), tl.cdiv(rows, M)
    top, within = tl.program_id(0) // band * 8, tl.program_id(0) % band
    height = tl.minimum(down - top, 8)
    row, column = (top + within % height) * M, within // height * N
    sums = tl.zeros((M, N), tl.float32)
    for k in range(0, depth, 64):
        sums = tl.dot(a.load([row, k]), b.load([k, column]), sums)
    c.store([row, column], sums.to(tl.bfloat16))
