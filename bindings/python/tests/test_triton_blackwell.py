"""The models of Blackwell's instructions, against the PTX that Triton and Gluon emit for them.

Each test also asserts that the PTX has the form that it is about, since docs/ptx.md lists those as confirmed.
"""

from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.experimental import gluon  # noqa: E402
from triton.experimental.gluon import language as gl  # noqa: E402
from triton.experimental.gluon.language.nvidia import blackwell  # noqa: E402
from triton.experimental.gluon.language.nvidia.blackwell import TensorMemoryLayout, mbarrier  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

import mosaic  # noqa: E402
from mosaic.triton import simulated  # noqa: E402

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def run(kernel, *args, forms, capability=100, **options):
    with simulated(capability):
        ptx = kernel[(1,)](*args, **options).asm["ptx"]
    assert [form for form in forms if form not in ptx] == []


def small(*shape):
    return torch.randint(-3, 4, shape).float()


@triton.jit
def tile(x, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return x + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def scaled(a, a_scales, b, b_scales, c, A: tl.constexpr, B: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr):
    left, right = tl.load(tile(a, 128, 128 if A == "e2m1" else 256)), tl.load(tile(b, N, 128 if B == "e2m1" else 256))
    of_rows, of_columns = tl.load(tile(a_scales, 128, 256 // BLOCK)), tl.load(tile(b_scales, N, 256 // BLOCK))
    tl.store(tile(c, 128, N), tl.dot_scaled(left, of_rows, A, right.T, of_columns, B))


def scaled_operand(rows, name, block):
    """Its elements and its scales as the kernel takes them, and its values."""
    if name == "e2m1":
        codes = torch.randint(16, (rows, 256), dtype=torch.uint8)
        stored, values = codes[:, ::2] | codes[:, 1::2] << 4, E2M1[codes.long()]
    else:
        values = small(rows, 256)
        stored = values.to(torch.float8_e4m3fn if name == "e4m3" else torch.float8_e5m2)
    steps = torch.randint(-2, 3, (rows, 256 // block))
    factors = 2.0**steps if block == 32 else 1 + steps / 4
    scales = (steps + 127).to(torch.uint8) if block == 32 else factors.to(torch.float8_e4m3fn)
    return stored, scales, values * factors.repeat_interleave(block, 1)


@pytest.mark.parametrize(
    ("capability", "a", "b", "n", "block", "form"),
    [
        (100, "e4m3", "e5m2", 128, 32, "tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale"),
        (100, "e4m3", "e4m3", 256, 32, "tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale"),
        (100, "e4m3", "e2m1", 128, 32, "tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale"),
        (100, "e2m1", "e2m1", 128, 32, "tcgen05.mma.cta_group::1.kind::mxf4.block_scale"),
        (100, "e2m1", "e2m1", 256, 16, "tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale"),
        (120, "e4m3", "e4m3", 32, 32, "kind::mxf8f6f4.block_scale"),
        (120, "e2m1", "e2m1", 32, 32, "block_scale.scale_vec::2X"),
        (120, "e2m1", "e2m1", 32, 16, "kind::mxf4nvf4.block_scale.scale_vec::4X"),
    ],
)
def test_block_scales(capability, a, b, n, block, form):
    (*left, a_values), (*right, b_values), c = scaled_operand(128, a, block), scaled_operand(n, b, block), small(128, n)
    run(scaled, *left, *right, c, a, b, n, block, forms=[form], capability=capability)
    assert torch.equal(c, a_values @ b_values.T)


@triton.jit
def scales_by_copies(a, a_scales, b, b_scales, c, steps):
    sums = tl.zeros((128, 128), tl.float32)
    for step in range(steps):
        of_rows = a_scales.load([0, 0, step, 0, 0]).reshape(1, 1, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(128, 4)
        of_columns = b_scales.load([0, 0, step, 0, 0]).reshape(1, 1, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(128, 4)
        left, right = a.load([0, 128 * step]), b.load([0, 128 * step])
        sums = tl.dot_scaled(left, of_rows, "e4m3", right.T, of_columns, "e4m3", sums)
    tl.store(tile(c, 128, 128), sums)


def test_scales_that_are_copied_from_shared_memory():
    arguments, values, c = [], [], small(128, 128)
    for _ in "ab":
        stored, scales, own = scaled_operand(128, "e4m3", 32)
        packed = scales.view(4, 32, 2, 4).permute(2, 1, 0, 3).reshape(1, 1, 2, 2, 256)
        arguments += (
            TensorDescriptor.from_tensor(stored, [128, 128]),
            TensorDescriptor.from_tensor(packed, [1, 1, 1, 2, 256]),
        )
        values.append(own)
    run(scales_by_copies, *arguments, c, 2, forms=["tcgen05.cp.cta_group::1.warpx4.32x128b"])
    assert torch.equal(c, values[0] @ values[1].T)


@triton.jit
def chain(a, b, c, M: tl.constexpr):
    left, right = tl.load(tile(a, M, 64)), tl.load(tile(b, 64, 64))
    tl.store(tile(c, M, 64), tl.dot(tl.dot(left, right).to(left.dtype), right))


@pytest.mark.parametrize("m", [64, 128])
def test_a_left_operand_in_tensor_memory(m):
    a, b, c = small(m, 64), small(64, 64), small(m, 64)
    run(chain, a.half(), b.half(), c, m, forms=["+ 0 ], [ %r"])
    assert torch.equal(c, a @ b @ b)


@triton.jit
def move_rows(source, target, rows):
    indices = tl.load(rows + tl.arange(0, 32))
    target.scatter(source.gather(indices, 0), 63 - indices, 0)


def test_gather_and_scatter():
    x, y, rows = small(64, 32), torch.zeros(64, 32), torch.randperm(64)[:32]
    run(
        move_rows,
        *(TensorDescriptor.from_tensor(it, [1, 32]) for it in (x, y)),
        rows.int(),
        forms=["gather4", "scatter4"],
    )
    assert torch.equal(y, torch.zeros(64, 32).index_copy(0, 63 - rows, x[rows]))


@gluon.jit
def places(x, ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr):
    rows, columns = gl.arange(0, ROWS, gl.SliceLayout(1, layout)), gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))
    return x + rows[:, None] * COLUMNS + columns[None, :]


@gluon.jit
def reshuffle(x, y, memory: gl.constexpr, stored: gl.constexpr, loaded: gl.constexpr):
    dtype: gl.constexpr = x.dtype.element_ty
    first: gl.constexpr = blackwell.get_tmem_reg_layout(dtype, (128, 64), memory, 4, stored)
    second: gl.constexpr = blackwell.get_tmem_reg_layout(dtype, (128, 64), memory, 4, loaded)
    held = blackwell.allocate_tensor_memory(dtype, [128, 64], memory)
    held.store(gl.load(places(x, 128, 64, first)))
    gl.store(places(y, 128, 64, second), held.load(second))


@pytest.mark.parametrize(
    ("dtype", "stride", "stored", "loaded", "extra"),
    [
        (torch.float32, 1, "32x32b", "16x64b", []),
        (torch.float32, 1, "16x128b", "32x32b", []),
        (torch.float32, 1, "32x32b", "16x256b", []),
        (torch.float16, 2, "16x256b", "32x32b", [".unpack::16b", ".pack::16b"]),
    ],
)
def test_each_shape_of_access_agrees_with_the_plain_one(dtype, stride, stored, loaded, extra):
    x, y = torch.randn(2, 128, 64).to(dtype)
    forms = [f"tcgen05.st.sync.aligned.{stored}", f"tcgen05.ld.sync.aligned.{loaded}", *extra]
    run(reshuffle, x, y, TensorMemoryLayout((128, 64), stride), stored, loaded, forms=forms)
    assert torch.equal(x, y)


@gluon.constexpr_function
def layouts(memory, *basis):
    """In registers and in shared memory, for an operand that the blocks of a pair split along this basis."""
    split = [list(basis)] if memory.two_ctas else []
    return SimpleNamespace(
        registers=gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0], cga_layout=split),
        shared=gl.NVMMASharedLayout(128, 16, cga_layout=split),
        split=split,
        barrier=mbarrier.MBarrierLayout(cga_layout=[[0]] * len(split)),
    )


@gluon.jit
def explicit(a, b, c, M: gl.constexpr, memory: gl.constexpr, WITHOUT: gl.constexpr):
    by_rows: gl.constexpr = layouts(memory, 1, 0)
    by_columns: gl.constexpr = layouts(memory, 0, 1)
    left = gl.allocate_shared_memory(
        gl.float16, [M, 64], by_rows.shared, gl.load(places(a, M, 64, gl.constexpr(by_rows.registers)))
    )
    right = gl.load(places(b, 64, 128, gl.constexpr(by_columns.registers)))
    right = gl.allocate_shared_memory(gl.float16, [64, 128], by_columns.shared, right)
    done = gl.allocate_shared_memory(gl.int64, [1], by_rows.barrier)
    mbarrier.init(done, 1)
    if WITHOUT != "fence":
        blackwell.fence_async_shared(cluster=memory.two_ctas)
    gl.thread_barrier()
    sums = blackwell.allocate_tensor_memory(gl.float32, [M, 128], memory)
    blackwell.tcgen05_mma(left, right, sums, use_acc=WITHOUT == "zeros", mbarriers=[done])
    if WITHOUT != "wait":
        mbarrier.wait(done, 0)
    layout: gl.constexpr = blackwell.get_tmem_reg_layout(gl.float32, (M, 128), memory, 4, cga_layout=by_rows.split)
    gl.store(places(c, M, 128, layout), sums.load(layout))


@pytest.mark.parametrize("m", [128, 256])
def test_a_pair_of_blocks(m):
    a, b, c = small(m, 64), small(64, 128), small(m, 128)
    memory = TensorMemoryLayout((m // 2, 128), 1, (2, 1), True)
    run(explicit, a.half(), b.half(), c, m, memory, "", num_ctas=2, forms=["tcgen05.mma.cta_group::2"])
    assert torch.equal(c, a @ b)


@pytest.mark.parametrize(
    ("without", "finding"),
    [
        ("wait", "data race on lane \\d+, column 0 of tensor memory"),
        ("fence", "no proxy fence orders this asynchronous read"),
        ("zeros", "uninitialised tensor memory"),
    ],
)
def test_mistakes_with_tensor_memory_are_found(without, finding):
    a, b, c = small(128, 64), small(64, 128), small(128, 128)
    arguments = a.half(), b.half(), c, 128, TensorMemoryLayout((128, 128), 1)
    run(explicit, *arguments, "", forms=["tcgen05.commit"])
    assert torch.equal(c, a @ b)
    with pytest.raises(mosaic.Error, match=finding):
        run(explicit, *arguments, without, forms=[])


@gluon.jit
def through_a_copy(x, y, N: gl.constexpr, SWIZZLE: gl.constexpr):
    memory: gl.constexpr = TensorMemoryLayout((128, N), 1)
    layout: gl.constexpr = blackwell.get_tmem_reg_layout(gl.float32, (128, N), memory, 4)
    values = gl.load(places(x, 128, N, layout))
    staged = gl.allocate_shared_memory(gl.float32, [128, N], gl.NVMMASharedLayout(SWIZZLE, 32), values)
    done = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(done, 1)
    blackwell.fence_async_shared()
    held = blackwell.allocate_tensor_memory(gl.float32, [128, N], memory)
    blackwell.tcgen05_copy(staged, held)
    blackwell.tcgen05_commit(done)
    mbarrier.wait(done, 0)
    gl.store(places(y, 128, N, layout), held.load(layout))


@pytest.mark.parametrize("swizzle", [32, 128])
def test_a_copy_from_shared_memory(swizzle):
    x, y = torch.randn(2, 128, 64)
    run(through_a_copy, x, y, 64, swizzle, forms=["tcgen05.cp.cta_group::1.128x256b"])
    assert torch.equal(x, y)


@triton.jit
def oriented(a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, K_MAJOR: tl.constexpr):
    sums = tl.dot(a.load([0, 0]), b.load([0, 0]).T) if K_MAJOR else tl.dot(a.load([0, 0]).T, b.load([0, 0]))
    tl.store(tile(c, M, N), sums)


@pytest.mark.parametrize("m", [64, 128])
@pytest.mark.parametrize("swizzle", [32, 64, 128])
@pytest.mark.parametrize("k_major", [False, True])
def test_each_swizzle_in_each_orientation(m, swizzle, k_major):
    n = k = swizzle // 2
    a, b, c = small(m, k), small(k, n), small(m, n)
    stored = [it.half().contiguous() for it in ((a, b.T) if k_major else (a.T, b))]
    with simulated(100):
        code = oriented[(1,)](*(TensorDescriptor.from_tensor(it, list(it.shape)) for it in stored), c, m, n, k, k_major)
    assert "tcgen05.mma" in code.asm["ptx"] and f"swizzlingByteWidth = {swizzle}" in code.asm["ttgir"]
    assert torch.equal(c, a @ b)
