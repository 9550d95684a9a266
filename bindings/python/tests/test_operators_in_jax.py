"""What JAX does around an operator: `vmap`, `shard_map`, `scan` and export."""

import numpy as np
import pytest

import mosaic
from mosaic import kernels

jax = pytest.importorskip("jax", reason="JAX is not installed")
jnp, P = jax.numpy, jax.sharding.PartitionSpec


def normal(*shape):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape), "float32")


def block(x, weight):
    return kernels.softmax(kernels.rms_norm(x, weight))


def reference(x, weight):
    return jax.nn.softmax(x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight)


def gradients(function):
    return jax.value_and_grad(lambda *inputs: (function(*inputs) ** 2).sum(), (0, 1))


def assert_alike(transform, *inputs):
    got, expected = (jax.tree.leaves(transform(function)(*inputs)) for function in (block, reference))
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


TRANSFORMS = {
    "eager": gradients,
    "checkpoint": lambda f: jax.jit(gradients(jax.checkpoint(f))),
    "grad of vmap": lambda f: gradients(jax.vmap(f, (1, None))),
    "vmap of grad": lambda f: jax.vmap(gradients(f), (0, None)),
    "vmap of the weight": lambda f: lambda x, w: gradients(jax.vmap(f, (None, 0)))(x, jnp.stack([w, w * 2])),
    "scan": lambda f: gradients(lambda x, w: jax.lax.scan(lambda w, x: (f(x, w)[0], None), w, x)[0]),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(transform):
    assert_alike(TRANSFORMS[transform], normal(4, 3, 8), normal(8))


def test_vmap_makes_one_call_where_the_schema_allows():
    text = jax.jit(jax.vmap(jax.vmap(kernels.softmax), 1)).lower(normal(4, 3, 8)).as_text()
    assert text.count("@mosaic_operator") == 1 and "while" not in text


def test_shard_map_sums_the_gradient_of_what_is_not_split():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("rows",))

    def sharded(function):
        return jax.jit(gradients(jax.shard_map(function, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))))

    assert_alike(sharded, np.asarray(normal(8, 3, 8)), np.asarray(normal(8)))


def test_export_with_a_symbolic_size():
    types = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "float32") for shape in ("rows, 8", "8")]
    allowed = [jax.export.DisabledSafetyCheck.custom_call("mosaic_operator")]
    assert_alike(
        lambda f: jax.export.export(jax.jit(gradients(f)), disabled_checks=allowed)(*types).call,
        normal(5, 8),
        normal(8),
    )


def test_a_key_is_a_seed_in_both_passes():
    q, v = normal(1, 1, 16, 16).astype("float16"), jnp.eye(16, dtype="float16")[None, None]

    def attend(v, key):
        kept = kernels.attention(q, q / 4, v, dropout=0.5, seed=key)
        return kept[..., 0].sum(), kept

    gradients, kept = jax.vmap(jax.grad(attend, has_aux=True), (None, 0))(v, jax.random.split(jax.random.key(0)))
    np.testing.assert_allclose(gradients[..., 0], kept.sum(-2), rtol=1e-2, atol=1e-3)
    assert ((kept[0] == 0) != (kept[1] == 0)).any()


def test_scratch_memory_is_a_result_that_xla_plans():
    a, b = jnp.ones((64, 9), "bfloat16"), jnp.ones((9, 8), "bfloat16")
    compiled = jax.jit(kernels.gemm).lower(a, b).compile()
    assert compiled.memory_analysis().temp_size_in_bytes >= a.nbytes
    assert (compiled(a, b) == 9).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jax.jit(block)(normal(2, 8), normal(9)), r"`weight` has the shape \[9\]"),
        (
            lambda: jax.jit(lambda x, it: kernels.rms_norm(x, epsilon=it))(normal(8), 0.1),
            "`epsilon` decides the kernel",
        ),
        (lambda: jax.grad(lambda x: kernels.softmax_backward(x, x).sum())(normal(8)), "has no gradient"),
        (lambda: kernels.sample(normal(2, 8), temperature=0), "`jax_enable_x64` or another `out_dtype`"),
    ],
)
def test_a_mistake_is_found_while_tracing(call, message):
    with pytest.raises(mosaic.Error, match=message):
        call()
