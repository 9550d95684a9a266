# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import triton
import triton.language as tl


@triton.jit
def linear(x, w, bias, y, rows, columns, depth, M: tl.constexpr, N: tl.constexpr):
    down, across = tl.cdiv(rows, M), tl.cdiv(columns, N)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        top, within = tile // (8 * across) * 8, tile % (8 * across)
        height = tl.minimum(down - top, 8)
        row, column = (top + within % height) * M, within // height * N
        sums = tl.zeros((M, N), tl.float32)
        for k in range(0, depth, 64):
            sums = tl.dot(x.load([row, k]), w.load([column, k]).T, sums)
        own = column + tl.arange(0, N)
        sums += tl.load(bias + own, own < columns)[None, :]
        y.store([row, column], tl.fdiv(sums, 1 + tl.exp(-sums)).to(tl.bfloat16))
