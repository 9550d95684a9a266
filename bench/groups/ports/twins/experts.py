# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import triton
import triton.language as tl


@triton.jit
def experts(x, w, gates, slots, owners, y, rows, columns, depth, M: tl.constexpr, N: tl.constexpr, TOP: tl.constexpr):
    band, down = 8 * tl.cdiv(columns, N), rows // M
    top, within = tl.program_id(0) // band * 8, tl.program_id(0) % band
    height = tl.minimum(down - top, 8)
    row, column = (top + within % height) * M, within // height * N
    choices, expert = tl.load(slots + row + tl.arange(0, M))[:, None], tl.load(owners + row // M)
    steps, sums = tl.arange(0, 64)[None, :], tl.zeros((M, N), tl.float32)
    for k in range(0, depth, 64):
        tokens = tl.load(x + choices // TOP * depth + k + steps, (choices >= 0) & (k + steps < depth), 0.0)
        sums = tl.dot(tokens, w.load([expert, column, k]).reshape(N, 64).T, sums)
    own, sums = column + tl.arange(0, N)[None, :], sums * tl.load(gates + choices, choices >= 0)
    tl.store(y + choices * columns + own, sums.to(tl.bfloat16), (choices >= 0) & (own < columns))
