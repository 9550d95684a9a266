"""`mosaic.triton`: what it finds, and the kinds of launch that it takes."""

import inspect

import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

import mosaic  # noqa: E402
from mosaic.triton import check, simulated  # noqa: E402


def line_of(kernel, text):
    lines, first = inspect.getsourcelines(kernel.fn)
    return f"test_triton.py:{first + next(at for at, line in enumerate(lines) if text in line)}:"


@triton.jit
def scale(x, y, count, factor, N: tl.constexpr, MASKED: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(y + at, factor * tl.load(x + at, at < count), at < count if MASKED else None)


def test_a_missing_mask_is_found_at_its_line():
    x, y = torch.randn(1000), torch.zeros(1000)
    check(scale, (4,), x, y, 1000, 2.5, N=256, MASKED=True)
    assert torch.equal(y, 2.5 * x)
    with pytest.raises(mosaic.Error, match=line_of(scale, "tl.store") + ".*out of bounds.* 4000 bytes"):
        check(scale, (4,), x, y, 1000, 2.5, N=256, MASKED=False)


@triton.jit
def total(x, result, N: tl.constexpr, ATOMIC: tl.constexpr):
    own = tl.sum(tl.load(x + tl.program_id(0) * N + tl.arange(0, N)))
    if ATOMIC:
        tl.atomic_add(result, own)
    else:
        tl.store(result, tl.load(result) + own)


def test_a_race_between_programs_is_found():
    x, result = torch.arange(512.0), torch.zeros(1)
    check(total, (4,), x, result, 128, True)
    assert result.item() == x.sum()
    with pytest.raises(mosaic.Error, match=line_of(total, "tl.store") + ".*data race"):
        check(total, (4,), x, result, 128, False)


@triton.jit
def normalize(x, N: tl.constexpr):
    at = x + tl.program_id(0) * N + tl.arange(0, N)
    values = tl.load(at)
    tl.store(at, values / tl.sum(values))


def test_threads_with_no_element_of_their_own_do_not_race_with_a_store_in_place():
    x = torch.ones(3, 16)
    check(scale, (3,), x, x, 48, 2.0, 16, True)
    assert (x == 2).all()
    check(normalize, (3,), x, 16)
    assert (x == 1 / 16).all()


@triton.jit
def add_under_lock(x, sums, lock, N: tl.constexpr):
    at = tl.arange(0, N)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(sums + at, tl.load(sums + at) + tl.load(x + tl.program_id(0) * N + at))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_a_lock_orders_programs():
    x, sums = torch.randint(9, (5, 256)), torch.zeros(256, dtype=torch.int64)
    check(add_under_lock, (5,), x, sums, torch.zeros(1, dtype=torch.int32), 256)
    assert torch.equal(sums, x.sum(0))


@triton.jit
def talk(x):
    value = tl.load(x)
    tl.device_print("value", value)
    tl.device_assert(value > 0, "it must be positive")


def test_prints_and_assertions(capfd):
    check(talk, (1,), torch.tensor([7]), num_warps=1, debug=True)
    assert "value: 7" in capfd.readouterr().out
    with pytest.raises(mosaic.Error, match="assertion failed: it must be positive"):
        check(talk, (1,), torch.tensor([-7]), num_warps=1, debug=True)


@triton.jit
def functions(x, y, N: tl.constexpr):
    at = tl.arange(0, N)
    v = tl.load(x + at)
    results = libdevice.sin(1e5 * v), libdevice.erf(v), libdevice.pow(v, v), libdevice.lgamma(v), tl.sqrt_rn(v), v % 0.3
    for row in tl.static_range(6):
        tl.store(y + row * N + at, results[row])


def test_libdevice():
    x, y = 4 * torch.rand(128), torch.zeros(6, 128)
    check(functions, (1,), x, y, 128)
    torch.testing.assert_close(y, torch.stack([(1e5 * x).sin(), x.erf(), x**x, x.lgamma(), x.sqrt(), x.fmod(0.3)]))


@triton.jit
def product(a, b, c, depth, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TRANSPOSED: tl.constexpr):
    rows, columns, steps = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    sums = tl.zeros((M, N), c.dtype.element_ty)
    for k in range(0, depth, K):
        if TRANSPOSED:
            left, right = a + (k + steps[None, :]) * M + rows, b + columns * depth + k + steps[:, None]
        else:
            left, right = a + rows * depth + k + steps[None, :], b + (k + steps[:, None]) * N + columns
        sums = tl.dot(tl.load(left), tl.load(right), sums, out_dtype=c.dtype.element_ty)
    tl.store(c + rows * N + columns, sums)


F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
E4M3, E5M2, I8, I32 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.int32


@pytest.mark.parametrize(
    ("capability", "inputs", "output", "shape", "transposed", "options"),
    [
        (75, F16, F32, (32, 32, 32), False, {}),
        (80, BF16, F32, (64, 32, 32), True, {}),
        (80, F32, F32, (32, 32, 32), False, {}),
        (80, F64, F64, (32, 32, 32), False, {}),
        (80, I8, I32, (32, 32, 64), False, {}),
        (89, E4M3, F32, (32, 32, 64), True, {}),
        (90, F16, F16, (64, 64, 32), True, {}),
        (90, F32, F32, (64, 32, 32), False, {}),
        (90, E5M2, F32, (64, 64, 64), False, {}),
        (90, I8, I32, (64, 64, 64), True, {}),
        (90, F16, F32, (128, 64, 64), False, {"num_ctas": 2}),
        (100, F16, F32, (128, 256, 64), False, {"num_warps": 8}),
        (100, BF16, F32, (64, 64, 32), True, {}),
        (100, F16, F16, (128, 32, 16), False, {}),
        (100, F16, F32, (64, 128, 64), False, {"num_warps": 8}),
        (100, F32, F32, (128, 64, 32), True, {}),
        (100, E4M3, F32, (128, 128, 64), False, {}),
        (100, E5M2, F32, (128, 64, 128), True, {}),
        (100, I8, I32, (128, 64, 64), False, {}),
        (100, E4M3, F32, (32, 32, 64), False, {}),
        (120, E4M3, F32, (32, 32, 64), False, {}),
    ],
)
def test_products_are_exact_on_each_architecture(capability, inputs, output, shape, transposed, options):
    (m, n, k), depth = shape, 3 * shape[2]
    a, b, c = torch.randint(-3, 4, (m, depth)), torch.randint(-3, 4, (depth, n)), torch.zeros(m, n, dtype=output)
    operands = [(it.T if transposed else it).contiguous().to(inputs) for it in (a, b)]
    check(product, (1,), *operands, c, depth, m, n, k, transposed, capability=capability, **options)
    assert torch.equal(c.long(), a @ b)


@triton.jit
def described_product(a, b, c, m, n, k, SPECIALIZED: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [128, 64])
    right = tl.make_tensor_descriptor(b, [k, n], [n, 1], [64, 128])
    result = tl.make_tensor_descriptor(c, [m, n], [n, 1], [128, 128])
    row, sums = tl.program_id(0) * 128, tl.zeros((128, 128), tl.float32)
    for step in tl.range(0, k, 64, warp_specialize=SPECIALIZED):
        sums = tl.dot(left.load([row, step]), right.load([step, 0]), sums)
    result.store([row, 0], sums.to(tl.float16))


@pytest.mark.parametrize(
    ("capability", "specialized"), [(80, False), (90, False), (90, True), (100, False), (100, True)]
)
def test_descriptors_that_the_kernel_builds(capability, specialized):
    a, b, c = torch.randint(-3, 4, (200, 328)), torch.randint(-3, 4, (328, 120)), torch.zeros(200, 120, dtype=F16)
    check(described_product, (2,), a.half(), b.half(), c, 200, 120, 328, specialized, capability=capability)
    assert torch.equal(c.long(), a @ b)


@triton.jit
def accumulate(source, target):
    target.atomic_add([0, 0], source.load([16 * tl.program_id(0), 0]))


@pytest.mark.parametrize("capability", [90, 100])
def test_descriptors_from_the_host(capability):
    x, y = torch.randint(9, (64, 32)).float(), torch.zeros(16, 32)
    check(accumulate, (4,), *(TensorDescriptor.from_tensor(it, [16, 32]) for it in (x, y)), capability=capability)
    assert torch.equal(y, x.view(4, 16, 32).sum(0))


@triton.jit
def through_table(table, shape, y):
    x = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(y, tl.load(x + shape[0] * shape[1]))


def test_a_tensor_behind_a_table_must_be_named():
    x, y = torch.arange(9.0), torch.zeros(1)
    arguments = torch.tensor([x.data_ptr()]), (2, 3), y
    check(through_table, (1,), *arguments, reach=[x])
    assert y.item() == 6
    with pytest.raises(mosaic.Error, match="out of bounds"):
        check(through_table, (1,), *arguments)


def test_a_tuner_checks_every_configuration_and_keeps_no_choice():
    def tuned(*masked):
        return triton.autotune([triton.Config({"N": 256, "MASKED": it}) for it in masked], key=["count"])(scale)

    x, y, sound = torch.randn(1000), torch.zeros(1000), tuned(True, 1)
    with simulated():
        sound[lambda meta: (triton.cdiv(1000, meta["N"]),)](x, y, 1000, 3.0)
        with pytest.raises(mosaic.Error, match="out of bounds"):
            tuned(True, False)[(4,)](x, y, 1000, 3.0)
    assert torch.equal(y, 3 * x)
    assert not sound.cache
