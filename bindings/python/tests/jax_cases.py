"""JAX functions that reach each rewrite, and the ops that models use, with what makes their arguments."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def normal(*shape, dtype=np.float32):
    return lambda rng: rng.standard_normal(shape).astype(dtype)


def integers(low, high, *shape, dtype=np.int32):
    return lambda rng: rng.integers(low, high, shape).astype(dtype)


def with_ties(*shape):
    return lambda rng: rng.choice(np.array([np.nan, -np.inf, -1, -0.0, 0, 1, 2, np.inf], np.float32), shape)


def gradient(function):
    return jax.grad(lambda *args: jnp.sin(function(*args)).sum())


def pool(x, start, combine):
    return lax.reduce_window(x, start, combine, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def convolve(x, w, strides=(1, 1), padding="SAME", **options):
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options)


def recur(h, xs, w):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), h.sum()), h, xs)


def windows(mode, x, starts, updates):
    return lax.scatter_add(x, starts, updates, lax.ScatterDimensionNumbers((1, 2), (), (1, 0)), mode=mode)


def collatz(n):
    step = lambda it: (jnp.where(it[0] % 2, 3 * it[0] + 1, it[0] // 2), it[1] + 1)  # noqa: E731
    return lax.while_loop(lambda it: it[0] != 1, step, (n, 0))


def all_scatters(x, at, y):
    return [getattr(x.at[at], how)(y) for how in ("add", "subtract", "multiply", "min", "max")]


def all_scans(x):
    return [scan(x, 1) for scan in (lax.cumsum, lax.cummax, lax.cummin, lax.cumlogsumexp)], jnp.cumprod(1 + x / 9, 0)


def dropout(seed, x):
    key, own = jax.random.split(jax.random.key(seed))
    return jnp.where(jax.random.bernoulli(own, 0.7, x.shape), x, jax.random.normal(key, x.shape))


def integer_ops(a, b):
    return a // b, a % b, a >> b, a << b, a < b, jnp.maximum(a, b), a.astype(jnp.float32), a.max(), a.sum(), a @ b


IMAGE, MATRIX = normal(2, 7, 9, 4), normal(5, 37)
CASES = {
    "embedding's gradient": (gradient(lambda table, at: table[at]), normal(11, 7), integers(-11, 11, 3, 5)),
    "a long embedding's gradient": (gradient(lambda table, at: table[at]), normal(71, 3), integers(0, 71, 2, 45)),
    "take_along_axis's gradient": (gradient(partial(jnp.take_along_axis, axis=1)), MATRIX, integers(0, 37, 5, 3)),
    "scatters": (all_scatters, normal(9, 3), integers(-12, 12, 13), normal(13, 3)),
    "sorted scatters": (all_scatters, normal(67), integers(-70, 70, 131), normal(131)),
    "a permutation": (lambda x, y: x.at[y.argsort()].set(y), normal(75), normal(75)),
    "slices that are set": (lambda x, y: x.at[1:3, 4:9].set(y).at[4].add(1).at[:, ::3].mul(2), MATRIX, normal(2, 5)),
    "windows that are dropped": (partial(windows, "drop"), MATRIX, integers(-2, 6, 7, 2), normal(7, 2, 3)),
    "windows that are clipped": (partial(windows, "clip"), MATRIX, integers(-2, 40, 17, 2), normal(17, 2, 3)),
    "a batch of scatters": (jax.vmap(lambda x, at: x.at[at].add(1), (1, 0), 1), MATRIX, integers(0, 5, 37, 4)),
    "bincount": (partial(jnp.bincount, length=7), integers(0, 9, 300, dtype=np.uint8)),
    "scans": (all_scans, normal(3, 70)),
    "a long scan": (partial(lax.cumsum, reverse=True), integers(-9, 9, 1100)),
    "sorts": (lambda x: (jnp.sort(x), jnp.argsort(x, 0), jnp.argsort(x, descending=True)), with_ties(3, 21)),
    "two keys": (lambda *keys: lax.sort(keys, num_keys=2), integers(0, 3, 19, dtype=np.uint32), normal(19)),
    "top_k": (lambda x, y: (lax.top_k(x, 4), lax.top_k(y, 2)), with_ties(3, 13), integers(-3, 3, 9)),
    "pools": (lambda x: (pool(x, -np.inf, lax.max), pool(x, 0.0, lax.add)), IMAGE),
    "pools' gradients": (gradient(lambda x: pool(x, -np.inf, lax.max) + pool(x, 0.0, lax.add)), IMAGE),
    "a strided convolution": (partial(convolve, strides=(2, 3), rhs_dilation=(2, 1)), IMAGE, normal(3, 2, 4, 5)),
    "grouped convolutions": (partial(convolve, feature_group_count=2), IMAGE, normal(3, 3, 2, 6)),
    "a depthwise convolution": (partial(convolve, feature_group_count=4), IMAGE, normal(3, 3, 1, 4)),
    "a convolution's gradient": (
        gradient(lambda both: convolve(*both, (2, 2))),
        lambda rng: (IMAGE(rng), normal(3, 3, 4, 5)(rng)),
    ),
    "scan": (recur, normal(2, 5), normal(3, 2, 5), normal(5, 5)),
    "scan's gradient": (gradient(lambda w, h, xs: recur(h, xs, w)[0]), normal(5, 5), normal(2, 5), normal(3, 2, 5)),
    "fori_loop": (lambda x, n: lax.fori_loop(2, n, lambda i, y: y + i * x[i], x), MATRIX, integers(4, 5)),
    "while_loop": (collatz, integers(6, 7, dtype=np.uint32)),
    "cond": (lambda x: [lax.cond(x.sum() > it, jnp.sin, lambda y: y, x) for it in (-99, 99)], MATRIX),
    "switch": (
        lambda x, n: [lax.switch(n + it, [jnp.sin, jnp.abs, jnp.exp], x) for it in (-2, 0, 5)],
        MATRIX,
        integers(1, 2),
    ),
    "dynamic slices": (
        lambda x, at: lax.dynamic_update_slice(x, lax.dynamic_slice(x, at, (2, 5)), at[::-1]),
        MATRIX,
        integers(5, 30, 2),
    ),
    "checkpoint": (gradient(jax.checkpoint(jnp.tanh)), MATRIX),
    "random numbers": (dropout, integers(0, 99), MATRIX),
    "special functions": (
        lambda x: (lax.erf(x), lax.erfc(x), lax.lgamma(x * x + 1), jnp.arcsinh(x), jnp.tan(x / 4)),
        MATRIX,
    ),
    "rounding": (lambda x: (jnp.round(x), lax.round(x), jnp.sign(x), x % 0.7, jnp.clip(x, -1, 1), jnp.cbrt(x)), MATRIX),
    "powers": (lambda x, n: (x**3, (x * x + 1) ** x, x**n, n**n, jnp.arctan2(x, x + 1)), MATRIX, integers(0, 5, 5, 37)),
    "extremes": (
        lambda x: (x.argmax(1), x.argmin(0), x.max(1), jnp.isfinite(x).all(1), jnp.nansum(x, 0)),
        with_ties(5, 7),
    ),
    "casts": (lambda x: [(x * 3e9).astype(it) for it in ("int32", "uint32", "int8", "bool", "float16")], with_ties(19)),
    "signed integers": (integer_ops, integers(-99, 99, 33), integers(-3, 40, 33)),
    "unsigned integers": (integer_ops, integers(0, 256, 33, dtype=np.uint8), integers(0, 12, 33, dtype=np.uint8)),
    "widening products": (
        partial(jnp.matmul, preferred_element_type=jnp.int32),
        integers(0, 256, 5, 33, dtype=np.uint8),
        integers(0, 256, 33, 3, dtype=np.uint8),
    ),
    "booleans": (lambda x: ((x > 0) > (x < 1), (x > 0).sum(0), (x > 1).max(1), (x > 0) @ (x > 1).T), MATRIX),
    "bits": (
        lambda x: (x.view(jnp.uint8), lax.clz(x), lax.population_count(x), (x << 23).view(jnp.float32) > 0),
        integers(-99, 99, 3, 5),
    ),
    "complex numbers inside": (lambda x: jnp.abs(jnp.exp(1j * x) * (x + 2j)), MATRIX),
    "layouts": (
        lambda x: (jnp.roll(x, 3, 1)[::-1, 1::4], jnp.pad(x, 2, "reflect"), jnp.tile(x, 2), jnp.diag(x)),
        MATRIX,
    ),
    "constants": (lambda x: (x + np.arange(37.0), jnp.ones(3), x, jnp.eye(3)[np.array([2, 0])]), MATRIX),
    "no axes": (lambda x: (x.sum(()), x[0, 0].max(), jnp.unique(x > 0, size=2)), MATRIX),
    "no elements": (lambda x, y: (x.sum(0), x + 1, x.T @ x, jnp.concatenate([x, y])), normal(0, 37), MATRIX),
    "attention": (
        partial(jax.nn.dot_product_attention, is_causal=True),
        *[normal(1, 19, heads, 16, dtype=jnp.bfloat16) for heads in (4, 2, 2)],
    ),
}
