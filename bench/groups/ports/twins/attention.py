# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import triton
import triton.language as tl


@triton.jit
def attention(
    q, k, v, out, lse, length, scale, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr, CAUSAL: tl.constexpr
):
    head, row = tl.program_id(1), (tl.num_programs(0) - 1 - tl.program_id(0)) * M
    queries, rows = q.load([head, row, 0]).reshape(M, D), row + tl.arange(0, M)
    greatest, total = tl.full((M,), -1e30, tl.float32), tl.zeros((M,), tl.float32)
    sums = tl.zeros((M, D), tl.float32)
    whole, end = (row if CAUSAL else length) // N * N, tl.minimum(row + M, length) if CAUSAL else length
    for masked in tl.static_range(2):
        for start in range(whole if masked else 0, end if masked else whole, N):
            scores = tl.dot(queries, k.load([head, start, 0]).reshape(N, D).T)
            if masked:
                keys = start + tl.arange(0, N)[None, :]
                scores = tl.where(keys <= rows[:, None] if CAUSAL else keys < length, scores, -float("inf"))
            raised = tl.maximum(greatest, tl.max(scores, 1) * scale)
            weights, decay = tl.exp2(scores * scale - raised[:, None]), tl.exp2(greatest - raised)
            greatest, total = raised, total * decay + tl.sum(weights, 1)
            sums = tl.dot(weights.to(tl.bfloat16), v.load([head, start, 0]).reshape(N, D), sums * decay[:, None])
    out.store([head, row, 0], (sums / total[:, None]).to(tl.bfloat16).reshape(1, M, D))
    tl.store(lse + head * length + rows, greatest + tl.log2(total), rows < length)
