# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import triton
import triton.language as tl


@triton.jit
def attend(q, k, v, pages, lengths, parts, lse, scale, most, group, N: tl.constexpr, D: tl.constexpr):
    part, head, sequence, heads = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(1)
    own, length = sequence * heads + head, tl.load(lengths + sequence)
    rows, columns = tl.arange(0, 16)[:, None], tl.arange(0, D)[None, :]
    queries = tl.load(q + (own * group + rows) * D + columns, rows < group, 0.0)
    span = tl.cdiv(length, tl.num_programs(0) * N) * N
    greatest, total = tl.full((16, 1), -1e30, tl.float32), tl.zeros((16, 1), tl.float32)
    sums = tl.zeros((16, D), tl.float32)
    for start in range(part * span, tl.minimum(length, part * span + span), N):
        positions = start + tl.arange(0, N)
        counts = positions < length
        slots = tl.load(pages + sequence * most + positions // 16, counts, 0) * 16 + positions % 16
        places = (slots[:, None] * heads + head) * D + columns
        scores = tl.dot(queries, tl.load(k + places, counts[:, None], 0.0).T)
        scores = tl.where(counts[None, :], scores * scale, -float("inf"))
        raised = tl.maximum(greatest, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp2(scores - raised), tl.exp2(greatest - raised)
        greatest, total = raised, total * decay + tl.sum(weights, 1, keep_dims=True)
        sums = tl.dot(weights.to(tl.bfloat16), tl.load(v + places, counts[:, None], 0.0), sums * decay)
    places = (own * tl.num_programs(0) + part) * group + rows
    tl.store(parts + places * D + columns, sums / tl.maximum(total, 1e-30), rows < group)
    tl.store(lse + places, greatest + tl.log2(total), rows < group)


@triton.jit
def join(parts, lse, out, split, D: tl.constexpr):
    own, query, group = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    rows, columns = tl.arange(0, 16)[:, None], tl.arange(0, D)
    places = (own * split + rows) * group + query
    logs = tl.load(lse + places, rows < split, -float("inf"))
    weights = tl.exp2(logs - tl.max(logs))
    sums = tl.sum(tl.load(parts + places * D + columns[None, :], rows < split, 0.0) * weights, 0)
    tl.store(out + (own * group + query) * D + columns, (sums / tl.sum(weights)).to(tl.bfloat16))
