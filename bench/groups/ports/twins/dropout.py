# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import triton
import triton.language as tl


@triton.jit
def dropped(values, p, seed, N: tl.constexpr):
    a, b, c, d = tl.randint4x(seed, tl.program_id(0) * (N // 4) + tl.arange(0, N // 4))
    uniform = (tl.interleave(tl.interleave(a, c), tl.interleave(b, d)) >> 8).to(tl.float32) * (1.0 / 16777216)
    return tl.where(uniform >= p, values.to(tl.float32) * (1 / (1 - p)), 0.0)


@triton.jit
def dropout(x, y, count, p, seed, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    # A mask whose bound is no multiple of 16 rules out wide accesses, so only the last block has one.
    if (tl.program_id(0) + 1) * N <= count:
        tl.store(y + at, dropped(tl.load(x + at), p, seed, N))
    else:
        tl.store(y + at, dropped(tl.load(x + at, at < count), p, seed, N), at < count)
