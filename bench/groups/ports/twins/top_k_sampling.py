# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import triton
import triton.language as tl


@triton.jit
def sample(x, u, y, vocabulary, scale, K: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    row, columns, ranks = tl.program_id(0), tl.arange(0, N)[None, :], tl.arange(0, M)[None, :]
    best = tl.full((1, M), -(1 << 62), tl.int64)
    for start in range(0, vocabulary, N):
        logits = tl.load(x + row * vocabulary + start + columns, start + columns < vocabulary, -float("inf"))
        # A key that orders as the float does, above the index: in 32 bits within a chunk, and in 64 between chunks.
        bits = logits.to(tl.int16, bitcast=True).to(tl.int32)
        top = tl.topk(((bits ^ ((bits >> 15) & 0x7FFF)) << 16) | (columns ^ 0xFFFF), M, dim=1)
        wide = ((top >> 16).to(tl.int64) << 32) | ((start + (~top & 0xFFFF)) ^ 0x7FFFFFFF).to(tl.int64)
        best = tl.maximum(tl.bitonic_merge(best), wide)
    best = tl.sort(best, dim=1, descending=True)
    keys, ids = (best >> 32).to(tl.int32), best.to(tl.int32) ^ 0x7FFFFFFF
    values = ((keys ^ ((keys >> 15) & 0x7FFF)) << 16).to(tl.float32, bitcast=True)
    sums = tl.cumsum(tl.where(ranks < K, tl.exp2((values - tl.max(values)) * scale), 0.0), 1)
    rank = tl.sum((sums < tl.max(sums) * tl.load(u + row)).to(tl.int32))
    tl.store(y + row, tl.sum(tl.where(ranks == rank, ids, 0)))
