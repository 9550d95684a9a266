import gc
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import ON_GPU, PROGRAM, SOURCE, covering_y, needs_gpu, transposing
from jax.sharding import Mesh, PartitionSpec

import mosaic
import mosaic.jax

saxpy = mosaic.jax.function(PROGRAM.kernel("saxpy"), covering_y)
transpose = mosaic.jax.function(PROGRAM.kernel("transpose"), **transposing())
X = np.arange(256, dtype=np.float32)


def test_eager_and_jit_leave_the_inputs_alone():
    x = jnp.asarray(X)
    np.testing.assert_array_equal(saxpy(2.0, x, x), 3 * X)
    np.testing.assert_array_equal(jax.jit(lambda x: saxpy(2.0, x, saxpy(1.0, x, x + 1)) - x)(x), 3 * X + 1)
    np.testing.assert_array_equal(x, X)


def test_an_output_has_its_own_shape():
    matrix = X.reshape(8, 32)
    np.testing.assert_array_equal(jax.jit(lambda m: transpose(m.T * 2))(matrix), 2 * matrix)


def test_several_results_and_scalars():
    scalars = mosaic.jax.function(PROGRAM.kernel("scalars"), mosaic.Grid(1, 1), outputs={4: [3], 5: [1]})
    integers, halves = jax.jit(lambda: scalars(True, -7, 9 << 32, 0.25))()
    assert (integers.tolist(), halves.dtype, halves.tolist()) == ([1, -7, 9], jnp.bfloat16, [0.25])


def test_traced_scalars():
    step = jax.jit(saxpy)
    for a in (2.0, -0.5, 3):
        np.testing.assert_array_equal(step(a, X, X), (a + 1) * X)
    np.testing.assert_array_equal(jax.lax.fori_loop(0, 5, lambda i, y: saxpy(i, X, y), X), 11 * X)
    np.testing.assert_array_equal(jax.vmap(lambda a: saxpy(a, X, X))(X[:3]), np.outer([1, 2, 3], X))

    scalars = jax.jit(mosaic.jax.function(PROGRAM.kernel("scalars"), mosaic.Grid(1, 1), outputs={4: [3], 5: [1]}))
    assert [result.tolist() for result in scalars(True, -7, -1, 0.25)] == [[1, -7, -1], [0.25]]
    with pytest.raises(Exception, match="argument 1: expected i8, and got the i32 300"):
        jax.block_until_ready(scalars(True, 300, 0, 0.25))
    with pytest.raises(mosaic.ArgumentError, match="argument 1: expected int8, and got float32"):
        scalars(True, 1.5, 0, 0.25)


def test_a_program_is_unloaded_with_its_last_executable():
    def count_settles_at(most):
        # XLA may let go of an executable on another thread.
        for _ in range(3000):
            jax.clear_caches()
            gc.collect()
            if mosaic._native.program_count() <= most:
                return True
            time.sleep(0.01)
        return False

    jax.clear_caches()
    gc.collect()
    before = mosaic._native.program_count()
    once = mosaic.jax.function(mosaic.compile(SOURCE, name="once.mlir").kernel("saxpy"), covering_y)
    compiled = jax.jit(once, static_argnums=0).lower(2.0, X, X).compile()
    del once
    assert count_settles_at(before + 1)
    np.testing.assert_array_equal(compiled(X, X), 3 * X)
    del compiled
    assert count_settles_at(before)


def test_vmap_and_scan():
    rows = X.reshape(4, 64)
    np.testing.assert_array_equal(jax.vmap(lambda row: saxpy(2.0, row, row))(rows), 3 * rows)
    total, _ = jax.lax.scan(lambda total, row: (saxpy(1.0, row, total), None), jnp.zeros(64), rows)
    np.testing.assert_array_equal(total, rows.sum(0))


def test_an_update_is_right_even_if_xla_does_not_alias_it(monkeypatch):
    real = jax.ffi.ffi_call
    monkeypatch.setattr(jax.ffi, "ffi_call", lambda *args, **named: real(*args, **named | {"input_output_aliases": {}}))
    np.testing.assert_array_equal(saxpy(2.0, X, X + 1), 3 * X + 1)


def test_shard_map_runs_on_every_device():
    mesh, split, whole = Mesh(jax.devices(), ("rows",)), PartitionSpec("rows"), PartitionSpec()
    count = len(jax.devices())
    assert ON_GPU or count == 4
    # The update starts the same on every device, and ends different.
    mixed = jax.shard_map(lambda x, y: saxpy(2.0, x, y), mesh=mesh, in_specs=(split, whole), out_specs=split)
    np.testing.assert_array_equal(jax.jit(mixed)(X, X[: 256 // count]), 2 * X + np.tile(X[: 256 // count], count))
    turned = jax.shard_map(transpose, mesh=mesh, in_specs=split, out_specs=PartitionSpec(None, "rows"))
    np.testing.assert_array_equal(jax.jit(turned)(X.reshape(8, 32)), X.reshape(8, 32).T)


def test_a_failed_launch_is_an_xla_error_and_the_next_call_works():
    too_wide = mosaic.jax.function(PROGRAM.kernel("saxpy"), mosaic.Grid(1, 2048))
    with pytest.raises(Exception, match=r"(?s)INVALID_ARGUMENT.*kernel `saxpy`.*CUDA_ERROR_INVALID_VALUE"):
        jax.jit(lambda x: too_wide(1.0, x, x))(X).block_until_ready()
    np.testing.assert_array_equal(saxpy(1.0, X, X), 2 * X)


def test_a_failed_check_is_raised_once():
    with pytest.raises(Exception, match="x is shorter than y"):
        saxpy(1.0, X[:4], X).block_until_ready()
        # A GPU has not run the kernel when the handler returns, so there the next call reports it.
        saxpy(1.0, X, X).block_until_ready()
    np.testing.assert_array_equal(saxpy(1.0, X, X), 2 * X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: saxpy(1.0, x.astype(jnp.int32), x), r"\(`x`\): expected float32\[\?\], and got int32\[256\]"),
        (lambda x: saxpy(1.0, x, x[None]), r"\(`y`\): expected float32\[\?\], and got float32\[1, 256\]"),
        (lambda x: saxpy(x[:2], x, x), r"\(`a`\): expected float32, and got float32\[2\]"),
        (lambda x: saxpy("one", x, x), r"\(`a`\): expected f32"),
        (lambda x: saxpy(x, x), "takes 3 inputs, and got 2"),
        (lambda x: mosaic.jax.function(PROGRAM.kernel("transpose"), covering_y), "it writes nothing"),
        (lambda x: mosaic.jax.function(PROGRAM.kernel("saxpy"), covering_y, updates=["z"]), "'z' is no parameter"),
        (lambda x: mosaic.jax.function(PROGRAM.kernel("saxpy"), covering_y, updates=["x"]), "no tensor that"),
        (lambda x: mosaic.jax.register("rocm"), "unknown platform `rocm`"),
    ],
)
def test_mistakes_are_found_while_tracing(call, message):
    with pytest.raises(mosaic.ArgumentError, match=message):
        jax.make_jaxpr(call)(X)


def test_a_damaged_custom_call_is_an_error():
    call = jax.ffi.ffi_call("mosaic_launch", jax.ShapeDtypeStruct((1,), jnp.float32))
    with pytest.raises(Exception, match="the custom call has no"):
        call().block_until_ready()
    with pytest.raises(Exception, match="cut short"):
        call(artifact=PROGRAM.to_bytes()[:20]).block_until_ready()


@needs_gpu
def test_the_cpu_back_end_beside_a_gpu(simulated):
    on_cpu = mosaic.jax.function(simulated.kernel("saxpy"), covering_y)
    x = jax.device_put(X, jax.devices("cpu")[0])
    np.testing.assert_array_equal(on_cpu(2.0, x, x), 3 * X)


UNMARKED = """
gpu.module @k {
  gpu.func @double_both(%x: memref<4xf32>, %y: memref<4xf32>) kernel {
    %t = gpu.thread_id x
    %old = memref.load %x[%t] : memref<4xf32>
    %new = arith.addf %old, %old : f32
    memref.store %new, %x[%t] : memref<4xf32>
    memref.store %new, %y[%t] : memref<4xf32>
    gpu.return
  }
}"""


def test_an_unmarked_operand_is_never_written():
    double = mosaic.jax.function(mosaic.compile(UNMARKED).kernel("double_both"), mosaic.Grid(1, 4), outputs={1: [4]})
    x = jnp.ones(4)
    for function in (double, jax.jit(double), jax.jit(lambda x: double(y := x + 0) * y)):
        assert (function(x).tolist(), (x + 0).tolist()) == ([2] * 4, [1] * 4)


def test_no_direct_call_writes_an_array():
    x, y = jnp.ones(4), jnp.zeros(4)
    with pytest.raises(mosaic.ArgumentError, match="`out` is read-only"):
        mosaic.kernels.softmax(x, out=y)
    with pytest.raises(mosaic.ArgumentError, match=r"\(`y`\): it is read-only"):
        PROGRAM.kernel("saxpy").launch(mosaic.Grid(1, 4), 1.0, x, y)
    with pytest.raises(mosaic.ArgumentError, match="argument 0: it is read-only"):
        mosaic.compile(UNMARKED).kernel("double_both").launch(mosaic.Grid(1, 4), x, y)
    with pytest.raises(mosaic.ArgumentError, match="argument 0: it is read-only"):
        PROGRAM.function("add_twice")(x, y)
    with pytest.raises(mosaic.ArgumentError, match="XLA chooses the stream"):
        mosaic.kernels.softmax(x, stream=0)
    assert mosaic.kernels.softmax(x).tolist() == [0.25] * 4
    assert (x.tolist(), y.tolist()) == ([1] * 4, [0] * 4)


def test_read_only_numpy_memory_is_not_written_through_an_array(simulated):
    memory = np.zeros(256 + 16, np.float32)
    source = memory[-memory.ctypes.data % 64 // 4 :][:256]
    source.flags.writeable = False
    shared = jax.device_put(source, jax.devices("cpu")[0])
    with pytest.raises(mosaic.ArgumentError, match="`out` is read-only"):
        mosaic.kernels.softmax(X, out=shared)
    np.testing.assert_array_equal(mosaic.jax.function(simulated.kernel("saxpy"), covering_y)(1.0, X, shared), X)
    np.testing.assert_array_equal(mosaic.kernels.softmax(shared, out=np.empty_like(X)), 1 / 256)
    assert not memory.any()


def test_a_derivative_is_refused():
    for derive in (jax.grad, jax.jacfwd):
        with pytest.raises(ValueError, match="cannot be differentiated"):
            derive(lambda x: saxpy(1.0, x, x).sum())(X)
