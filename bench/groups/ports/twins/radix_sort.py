# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import triton
import triton.language as tl


@triton.jit
def scan_tile(values, states, WINDOW: tl.constexpr):
    # A state's upper half is 1 with a block's own sum, and 2 with the sum up to its end. The window has a state for each thread.
    block, back, total = tl.program_id(0), tl.arange(0, WINDOW), tl.sum(values)
    tl.atomic_xchg(states + block, total.to(tl.uint32, bitcast=True).to(tl.int64) + (1 << 32), sem="relaxed")
    end, before = block, tl.zeros((), tl.int32)
    while end > 0:
        seen = tl.load(states + (end - 1 - back), back < end, 2 << 32, volatile=True)
        nearest = tl.min(tl.where(seen >> 32 == 2, back, WINDOW))
        if tl.min(tl.where(back < nearest, (seen >> 32).to(tl.int32), 1)) > 0:
            before += tl.sum(tl.where(back <= nearest, seen.to(tl.int32), 0))
            end = tl.where(nearest < WINDOW, 0, end - WINDOW)
    tl.atomic_xchg(states + block, (before + total).to(tl.uint32, bitcast=True).to(tl.int64) + (2 << 32), sem="relaxed")
    return tl.cumsum(values, 0) + before


@triton.jit
def scan(x, y, states, count, N: tl.constexpr, WINDOW: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    if (tl.program_id(0) + 1) * N <= count:
        tl.store(y + at, scan_tile(tl.load(x + at), states, WINDOW))
    else:
        tl.store(y + at, scan_tile(tl.load(x + at, at < count, 0), states, WINDOW), at < count)


@triton.jit
def histogram(keys, counts, count, N: tl.constexpr):
    byte, digits, total = tl.program_id(0), tl.arange(0, 256), tl.zeros((256,), tl.int32)
    for start in range(tl.program_id(1) * N, count, tl.num_programs(1) * N):
        at = start + tl.arange(0, N)
        total += tl.histogram((tl.load(keys + at, at < count, -1) >> (8 * byte)) & 255, 256)
    tl.atomic_add(counts + 256 * byte + digits, total, sem="relaxed")


@triton.jit
def digit_starts(counts, states, stride):
    own = tl.load(counts + 256 * tl.program_id(0) + tl.arange(0, 256))
    tl.store(states + stride * tl.program_id(0) + tl.arange(0, 256), (tl.cumsum(own, 0) - own) | (2 << 29))


@triton.jit(do_not_specialize=["shift"])
def onesweep(source, target, states, count, shift, N: tl.constexpr):
    # A state's bits from 29 on are 1 with a tile's own count, and 2 with the count up to its end.
    tile, i, digits = tl.program_id(0), tl.arange(0, N), tl.arange(0, 256)
    keys = tl.load(source + tile * N + i, tile * N + i < count, -1)
    own = tl.histogram((keys >> shift) & 255, 256)
    tl.atomic_xchg(states + (tile + 1) * 256 + digits, own | (1 << 29), sem="relaxed")
    # With its digit turned to the top, a key's lower bytes come next, so sorting keeps their order.
    keys, turn = keys.to(tl.uint32, bitcast=True), (24 - shift).to(tl.uint32)
    turned = tl.sort((keys << turn) | (keys >> 1 >> (31 - turn)))
    row, before = tl.zeros((256,), tl.int32) + tile, tl.zeros((256,), tl.int32)
    while tl.max(row) >= 0:
        seen = tl.load(states + row * 256 + digits, row >= 0, 0, volatile=True)
        before += seen & ((1 << 29) - 1)
        row = tl.where(seen >> 29 == 2, -1, row - (seen >> 29))
    tl.atomic_xchg(states + (tile + 1) * 256 + digits, (before + own) | (2 << 29), sem="relaxed")
    places = tl.gather(before + own - tl.cumsum(own, 0), (turned >> 24).to(tl.int32), 0) + i
    keys = (turned >> turn) | (turned << 1 << (31 - turn))
    tl.store(target + places, keys.to(tl.int32, bitcast=True), tile * N + i < count)
