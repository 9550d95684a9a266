# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import triton
import triton.language as tl


@triton.jit
def retention(q, k, v, rates, out, length, N: tl.constexpr, D: tl.constexpr, W: tl.constexpr):
    head, column = tl.program_id(1), tl.program_id(0) * W
    rate, steps = tl.load(rates + head), tl.arange(0, N)[:, None]
    gaps, state = steps - steps.T, tl.zeros((D, W), tl.float32)
    within = tl.where(gaps >= 0, tl.exp2(gaps * rate), 0.0)
    since, until = tl.exp2((steps + 1) * rate), tl.exp2((N - 1 - steps) * rate)
    for start in range(0, length, N):
        queries, keys = q.load([head, start, 0]).reshape(N, D), k.load([head, start, 0]).reshape(N, D)
        values = v.load([head, start, column]).reshape(N, W)
        scores, earlier = tl.dot(queries, keys.T), tl.dot(queries, state.to(tl.bfloat16))
        state = tl.dot(keys.T, (values * until).to(tl.bfloat16), state * tl.exp2(rate * N))
        sums = tl.dot((scores * within).to(tl.bfloat16), values, earlier * since)
        out.store([head, start, column], sums.to(tl.bfloat16).reshape(1, N, W))
