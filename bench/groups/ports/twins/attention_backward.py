# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import triton
import triton.language as tl


@triton.jit
def of_queries(q, k, v, out, d_out, lse, delta, d_q, length, scale, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr):
    head, row = tl.program_id(1), (tl.num_programs(0) - 1 - tl.program_id(0)) * M
    queries, d_outputs = q.load([head, row, 0]).reshape(M, D), d_out.load([head, row, 0]).reshape(M, D)
    deltas, rows = tl.sum(out.load([head, row, 0]).reshape(M, D).to(tl.float32) * d_outputs, 1), row + tl.arange(0, M)
    tl.store(delta + head * length + rows, deltas, rows < length)
    logs, sums = tl.load(lse + head * length + rows, rows < length, 0.0), tl.zeros((M, D), tl.float32)
    for masked in tl.static_range(2):
        for start in range(row if masked else 0, tl.minimum(row + M, length) if masked else row, N):
            keys, values = k.load([head, start, 0]).reshape(N, D), v.load([head, start, 0]).reshape(N, D)
            scores, d_weights = tl.dot(queries, keys.T), tl.dot(d_outputs, values.T)
            weights = tl.exp2(scores * scale - logs[:, None])
            if masked:
                weights = tl.where(start + tl.arange(0, N)[None, :] <= rows[:, None], weights, 0.0)
            sums = tl.dot((weights * (d_weights - deltas[:, None])).to(tl.bfloat16), keys, sums)
    d_q.store([head, row, 0], (sums * (scale * 0.6931471805599453)).to(tl.bfloat16).reshape(1, M, D))


@triton.jit
def of_keys(q, k, v, d_out, lse, delta, d_k, d_v, length, scale, M: tl.constexpr, N: tl.constexpr, D: tl.constexpr):
    head, row = tl.program_id(1), tl.program_id(0) * M
    keys, values = k.load([head, row, 0]).reshape(M, D), v.load([head, row, 0]).reshape(M, D)
    d_keys, d_values = tl.zeros((M, D), tl.float32), tl.zeros((M, D), tl.float32)
    for whole in tl.static_range(2):
        for start in range(row + M if whole else row, length if whole else tl.minimum(row + M, length), N):
            queries, d_outputs = q.load([head, start, 0]).reshape(N, D), d_out.load([head, start, 0]).reshape(N, D)
            columns = start + tl.arange(0, N)
            logs = tl.load(lse + head * length + columns, columns < length, 0.0)
            deltas = tl.load(delta + head * length + columns, columns < length, 0.0)
            scores, d_weights = tl.dot(keys, queries.T), tl.dot(values, d_outputs.T)
            weights = tl.exp2(scores * scale - logs[None, :])
            if not whole:
                weights = tl.where(columns[None, :] >= row + tl.arange(0, M)[:, None], weights, 0.0)
            d_values = tl.dot(weights.to(tl.bfloat16), d_outputs, d_values)
            d_keys = tl.dot((weights * (d_weights - deltas[None, :])).to(tl.bfloat16), queries, d_keys)
    d_k.store([head, row, 0], (d_keys * (scale * 0.6931471805599453)).to(tl.bfloat16).reshape(1, M, D))
    d_v.store([head, row, 0], d_values.to(tl.bfloat16).reshape(1, M, D))
