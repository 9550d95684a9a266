# mypy: disable-error-code="no-untyped-def, untyped-decorator"
import triton
import triton.language as tl


@triton.jit
def forward(x, weight, bias, y, moments, epsilon, WIDTH: tl.constexpr, N: tl.constexpr):
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, N)
    values = tl.load(x + row * WIDTH + i, i < WIDTH, 0.0).to(tl.float32)
    mean = tl.sum(values) * (1.0 / WIDTH)
    centred = tl.where(i < WIDTH, values - mean, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) * (1.0 / WIDTH) + epsilon)
    weights, biases = tl.load(weight + i, i < WIDTH).to(tl.float32), tl.load(bias + i, i < WIDTH).to(tl.float32)
    tl.store(y + row * WIDTH + i, centred * scale * weights + biases, i < WIDTH)
    tl.store(moments + 2 * row, mean)
    tl.store(moments + 2 * row + 1, scale)


@triton.jit
def backward(x, dy, weight, moments, dx, parts, rows, WIDTH: tl.constexpr, N: tl.constexpr, STAGES: tl.constexpr):
    i = tl.arange(0, N)
    weights = tl.load(weight + i, i < WIDTH, 0.0).to(tl.float32)
    dw, db = tl.zeros((N,), tl.float32), tl.zeros((N,), tl.float32)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=STAGES):
        values = tl.load(x + row * WIDTH + i, i < WIDTH, 0.0).to(tl.float32)
        slopes = tl.load(dy + row * WIDTH + i, i < WIDTH, 0.0).to(tl.float32)
        mean, scale = tl.load(moments + 2 * row), tl.load(moments + 2 * row + 1)
        normal, weighted = (values - mean) * scale, slopes * weights
        dw, db = dw + normal * slopes, db + slopes
        shift = normal * tl.sum(normal * weighted) + tl.sum(weighted)
        tl.store(dx + row * WIDTH + i, (weighted - shift * (1.0 / WIDTH)) * scale, i < WIDTH)
    tl.store(parts + 2 * tl.program_id(0) * WIDTH + i, dw, i < WIDTH)
    tl.store(parts + (2 * tl.program_id(0) + 1) * WIDTH + i, db, i < WIDTH)


@triton.jit
def sum_columns(parts, sums, height, WIDTH: tl.constexpr):
    columns, total = tl.program_id(0) * 32 + tl.arange(0, 32), tl.zeros((256, 32), tl.float32)
    for row in range(0, height, 256):
        rows = row + tl.arange(0, 256)[:, None]
        total += tl.load(parts + rows * WIDTH + columns[None, :], (rows < height) & (columns[None, :] < WIDTH), 0.0)
    tl.store(sums + columns, tl.sum(total, 0), columns < WIDTH)
