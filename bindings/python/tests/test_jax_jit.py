"""`mosaic.jax.jit` against JAX's own results."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import numpy as np
import pytest
from conftest import needs_gpu

import mosaic

jax = pytest.importorskip("jax")
jnp = jax.numpy

from jax_cases import CASES  # noqa: E402
from jax_graphs import graph  # noqa: E402

import mosaic.jax  # noqa: E402

FIRST_SEED, SCALE = int(os.environ.get("MOSAIC_FUZZ_SEED", 0)), int(os.environ.get("MOSAIC_FUZZ_SCALE", 1))
X = np.arange(12, dtype=np.float32).reshape(3, 4)


def assert_agrees(function, *args, tolerance=1e-4):
    """XLA computes the reference on the CPU, where products keep all their bits."""
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(function)(*args)
    got = mosaic.jax.jit(function)(*args)
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for at, (own, right) in enumerate(zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True)):
        assert (own.shape, own.dtype) == (right.shape, right.dtype)
        if jnp.issubdtype(right.dtype, jnp.floating):
            slack = max(tolerance, 4 * float(jnp.finfo(right.dtype).eps))
            own, right = np.asarray(own, np.float64), np.asarray(right, np.float64)
            scale = np.abs(right[np.isfinite(right)]).max(initial=0)
            np.testing.assert_allclose(own, right, slack, slack * scale, err_msg=f"result {at}")
        else:
            np.testing.assert_array_equal(own, right, f"result {at}")


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_jax(name):
    function, *makers = CASES[name]
    rng = np.random.default_rng(0)
    assert_agrees(function, *(make(rng) for make in makers))


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + 12 * SCALE))
def test_a_random_graph_agrees_with_jax(seed):
    function, args = graph(seed)
    assert_agrees(function, *args, tolerance=1e-3)


def test_it_compiles_once_for_each_signature(monkeypatch):
    texts, compile = [], mosaic._native.compile
    monkeypatch.setattr(
        mosaic._native, "compile", lambda text, **options: compile(texts.append(text) or text, **options)
    )

    @mosaic.jax.jit(static_argnames="power", fast_math=True)
    def raised(tree, scale=1.0, *, power):
        """Its own words."""
        return {"y": tree["x"] ** power * scale, "none": None}

    for x, scale, power, compiles in [(X, 2.0, 2, 1), (X + 1, 3.0, 2, 1), (X, 3.0, 3, 2), (X[1:], 3.0, 3, 3)]:
        result = raised({"x": x}, scale, power=power)
        assert isinstance(result["y"], jax.Array) and result["none"] is None and len(texts) == compiles
        np.testing.assert_allclose(result["y"], x**power * scale, 1e-6)
    assert (raised.__name__, raised.__doc__) == ("raised", "Its own words.")


def before_each_compile(monkeypatch, action):
    compile = mosaic._native.compile
    monkeypatch.setattr(mosaic._native, "compile", lambda text, **options: (action(), compile(text, **options))[1])


def test_xla_compiles_an_eager_call_once_and_meanwhile(monkeypatch):
    compiled = threading.Semaphore(0)

    def listen(event, *_, **__):
        if event == "/jax/core/compile/backend_compile_duration":
            compiled.release()

    def wait_for_xla():
        assert compiled.acquire(timeout=60)

    before_each_compile(monkeypatch, wait_for_xla)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        doubled = mosaic.jax.jit(lambda x: 2 * x)
        results = [doubled(X), doubled(X)]
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled.acquire(blocking=False)
    np.testing.assert_array_equal(results, [2 * X] * 2)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, mosaic.CompileError])
def test_a_call_after_a_failed_compile_compiles_again(monkeypatch, failure):
    def fail():
        if failure is KeyboardInterrupt:
            raise KeyboardInterrupt
        original("this is no program")

    original, doubled = mosaic._native.compile, mosaic.jax.jit(lambda x: 2 * x)
    with monkeypatch.context() as patch:
        before_each_compile(patch, fail)
        for _ in range(2):
            with pytest.raises(failure):
                doubled(X)
    np.testing.assert_array_equal(doubled(X), 2 * X)


def test_a_call_waits_for_the_compile_of_another_thread(monkeypatch):
    doubled, others = mosaic.jax.jit(lambda x: 2 * x), []
    with ThreadPoolExecutor(1) as pool:

        def call_meanwhile():
            others.append(pool.submit(lambda: np.asarray(doubled(X + 1))))
            assert not wait(others, timeout=0.5).done

        before_each_compile(monkeypatch, call_meanwhile)
        np.testing.assert_array_equal(doubled(X), 2 * X)
        np.testing.assert_array_equal([it.result() for it in others], [2 * X + 2])


def test_a_program_lasts_as_long_as_jax_keeps_its_trace():
    def programs():
        gc.collect()
        return mosaic._native.program_count()

    jax.clear_caches()
    before, doubled = programs(), mosaic.jax.jit(lambda x: 2 * x)
    np.testing.assert_array_equal(doubled(X), 2 * X)
    assert programs() == before + 1
    np.testing.assert_array_equal(doubled(jax.device_put(X, jax.devices()[-1])), 2 * X)
    jax.clear_caches()
    assert programs() == before
    np.testing.assert_array_equal(doubled(X), 2 * X)


def test_what_is_lowered_holds_the_program_even_after_an_eager_call():
    doubled = mosaic.jax.jit(lambda x: 2 * x)
    doubled(X)
    checks = [jax.export.DisabledSafetyCheck.custom_call("mosaic_launch")]
    exported = jax.export.export(doubled, disabled_checks=checks)(X)
    doubled.clear_cache()
    assert "promise" not in exported.mlir_module() + jax.jit(doubled).lower(X).as_text()
    np.testing.assert_array_equal(exported.call(X), 2 * X)


def test_it_is_a_method_too_and_runs_with_jit_disabled():
    class Scale:
        factor = 3

        @mosaic.jax.jit(static_argnums=0)
        def of(self, x):
            return self.factor * x

    np.testing.assert_array_equal(Scale().of(X), 3 * X)
    with jax.disable_jit():
        np.testing.assert_array_equal(Scale().of(X), 3 * X)


def test_it_uses_arrays_and_tracers_from_outside():
    table = jnp.arange(4.0)

    @jax.jit
    def outer(x, y):
        return jnp.fft.fft(mosaic.jax.jit(lambda z: z * y + table)(x + 1)).real

    before = sum(mosaic.jax.launch_counts())
    np.testing.assert_allclose(outer(X, 2.0), np.fft.fft((X + 1) * 2 + np.arange(4)).real, atol=1e-4)
    assert sum(mosaic.jax.launch_counts()) == before + 1


def test_transformations_from_outside():
    def loss(x, at):
        return jnp.sin(x[at]).sum(), at + 1

    at, ours = np.array([2, 0, 2]), mosaic.jax.jit(loss)
    for transform in (partial(jax.grad, has_aux=True), partial(jax.vmap, in_axes=(1, None))):
        jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), transform(ours)(X, at), transform(loss)(X, at))


def test_the_gradient_of_an_integer_is_void():
    ours = mosaic.jax.jit(jax.grad(lambda x, at: x[at].sum(), (0, 1), allow_int=True))(X, 1)
    assert ours[0].sum(1).tolist() == [0, 4, 0] and ours[1].dtype == jax.dtypes.float0


def test_under_shard_map():
    mesh, rows = jax.make_mesh((jax.device_count(),), ("i",)), jax.P("i")
    x = jax.device_put(np.arange(8.0 * jax.device_count(), dtype=np.float32), jax.NamedSharding(mesh, rows))
    own = mosaic.jax.jit(lambda y, scale: scale * (y - y.mean()))
    centered = jax.shard_map(own, mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows)
    np.testing.assert_array_equal(jax.jit(centered)(x, 2.0), np.tile(2 * np.arange(8) - 7, jax.device_count()))
    with jax.set_mesh(mesh):
        assert jax.grad(lambda scale: (centered(x, scale) ** 2).sum())(1.0) == 84 * jax.device_count()


def test_random_keys_go_in_and_out():
    key = jax.random.key(3)
    assert (mosaic.jax.jit(jax.random.split)(key) == jax.random.split(key)).all()


def test_functions_with_no_arguments_or_no_results():
    np.testing.assert_array_equal(mosaic.jax.jit(lambda: jnp.arange(3))(), [0, 1, 2])
    assert mosaic.jax.jit(lambda x: ())(X) == ()


def test_types_of_64_bits():
    with jax.enable_x64(True):
        at = np.array([2, 2**40, 0, 2])
        assert_agrees(lambda x, at: (x.at[at].add(1e-12), at.cumsum()), X.astype(np.float64), at, tolerance=1e-15)


def test_only_a_loop_that_the_host_cannot_count_stays_out_of_graphs():
    def target(function, *args):
        return mosaic.jax.jit(function).lower(*args).as_text().split("custom_call @")[1].split("(")[0]

    def halve(x, count):
        return jax.lax.fori_loop(0, count, lambda i, y: y / 2 + i, x)

    assert target(lambda x: halve(x, 5) + np.arange(4.0), X) == "mosaic_launch"
    assert target(halve, X, 5) == "mosaic_launch_blocking"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jnp.fft.fft(x).real, r"test_jax_jit.py:\d+:\d+: `stablehlo.fft` has no lowering"),
        (lambda x: jax.pure_callback(np.sin, x, x), "`pure_callback` has no lowering"),
        (lambda x: jax.ffi.ffi_call("mine", x)(x), '`stablehlo.custom_call` of "mine" has no lowering'),
        (lambda x: jax.lax.map(partial(jax.debug.print, "{}"), x), "`debug_print` has no lowering"),
        (lambda x: x.at[np.array([0, 2])].apply(jnp.sin), "`scatter` with a function of its own"),
        (lambda x: x * 1j, "is complex64; pass its real and imaginary parts"),
    ],
)
def test_a_refusal_names_the_op(function, message):
    with pytest.raises(mosaic.CompileError, match=message):
        mosaic.jax.jit(function)(X)


@needs_gpu
def test_temporaries_come_from_xla():
    """Each call allocates its result and the first product, and gives the product back."""
    x, device = jnp.ones((4096, 4096), jnp.bfloat16), jax.devices()[0]
    total = mosaic.jax.jit(lambda x: jnp.sum((x @ x) @ x, dtype=jnp.float32))
    assert total(x) == 2.0**48
    before = device.memory_stats()
    results = jax.block_until_ready([total(x) for _ in range(3)])
    after = device.memory_stats()
    assert after["num_allocs"] - before["num_allocs"] >= 2 * len(results)
    assert after["bytes_in_use"] < before["bytes_in_use"] + x.nbytes


def test_subnormals_are_kept_although_xla_flushes_its_own():
    least = np.array([1, 2], np.int32)
    doubled = mosaic.jax.jit(lambda x: (x.view(np.float32) * 2).view(np.int32))(least)
    assert doubled.tolist() == [2, 4]
