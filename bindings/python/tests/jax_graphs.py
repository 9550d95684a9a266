"""Seeded random JAX functions, at odd sizes.

An op that jumps, such as a comparison or a sort, sees only the arguments, so rounding cannot change which way it goes.
"""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SIZES = (1, 2, 3, 5, 7, 9, 17, 33, 67, 130)
MOST_ELEMENTS = 6000


class Graph:
    """One trace. Its public methods are its steps: each takes a value, and gives one with at least one axis."""

    def __init__(self, seed, numbers, integers):
        self._rng, self._numbers, self._integers = random.Random(seed), numbers, integers
        self._values = [self._fresh(self._shape())]

    def _shape(self):
        while math.prod(shape := self._rng.choices(SIZES, k=self._rng.randint(1, 4))) > MOST_ELEMENTS // 2:
            pass
        return shape

    def _part(self, source, shape):
        return jnp.resize(source[self._rng.randrange(50) :], tuple(shape)) if shape else source[self._rng.randrange(50)]

    def _fresh(self, shape):
        return self._part(self._numbers, shape)

    def _indices(self, shape, size):
        return self._part(self._integers, shape) % size

    def _axis(self, x):
        return self._rng.randrange(x.ndim)

    def _like(self, x):
        """An earlier value or a new one, which broadcasts to the shape of `x`."""
        fits = [it for it in self._values if it.shape == x.shape and it is not x]
        if fits and self._rng.random() < 0.7:
            return self._rng.choice(fits)
        return self._fresh([self._rng.choice([size, size, 1]) for size in x.shape[self._rng.randint(0, x.ndim) :]])

    def _run(self, count):
        steps = [name for name in dir(self) if not name.startswith("_")] + ["unary", "binary", "reduce", "product"] * 2
        while len(self._values) <= count:
            value = getattr(self, self._rng.choice(steps))(self._rng.choice(self._values[-2:]))
            if 0 < value.size <= MOST_ELEMENTS and value.ndim <= 5:
                self._values.append(value)
        return self._values[-1], self._rng.choice(self._values)

    def unary(self, x):
        return self._rng.choice([jnp.tanh, jnp.sin, jax.nn.gelu, jax.nn.silu, jax.nn.softplus, jax.nn.elu])(x)

    def binary(self, x):
        divide = lambda a, b: a / (1 + b * b)  # noqa: E731
        return self._rng.choice([jnp.add, jnp.subtract, jnp.multiply, divide, jnp.logaddexp])(x, self._like(x))

    def where(self, x):
        return jnp.where(self._fresh(x.shape[-2:]) > 0, x, self._like(x))

    def triangle(self, x):
        return jnp.tril(x, self._rng.randint(-1, 2)) if x.ndim > 1 else x

    def reduce(self, x):
        axes = tuple({self._axis(x) for _ in range(2)})
        how = self._rng.choice([jnp.mean, jnp.var, jax.nn.logsumexp, jnp.sum])
        return jnp.atleast_1d(jnp.tanh(how(x, axis=axes, keepdims=self._rng.random() < 0.5)))

    def normalize(self, x):
        axis = self._axis(x)
        norm = x * lax.rsqrt(jnp.mean(x * x, axis, keepdims=True) + 0.1)
        return self._rng.choice([norm, jax.nn.softmax(x, axis), jax.nn.log_softmax(x, axis)])

    def product(self, x):
        axis = self._axis(x)
        batch = [it for it in range(x.ndim) if it != axis and self._rng.random() < 0.3]
        shape = [*(x.shape[it] for it in batch), x.shape[axis], self._rng.choice(SIZES)]
        order = self._rng.sample(range(len(shape)), len(shape))
        other, at = self._fresh([shape[it] for it in order]), [order.index(it) for it in range(len(batch) + 1)]
        if self._rng.random() < 0.5:
            # Both are exact in bf16.
            left, other = (jnp.round(4 * it).astype(jnp.bfloat16) / 4 for it in (self._fresh(x.shape), other))
            y = lax.dot_general(left, other, (([axis], at[-1:]), (batch, at[:-1])), None, jnp.float32)
            return jnp.tanh(y / 9) + x.mean()
        return lax.dot_general(x, other, (([axis], at[-1:]), (batch, at[:-1]))) / math.sqrt(x.shape[axis])

    def attend(self, x):
        if x.ndim < 2:
            return x
        length = self._rng.choice(SIZES)
        k, v = (self._fresh([*x.shape[:-2], length, width]) for width in (x.shape[-1], 5))
        return jax.nn.softmax(x @ k.mT / x.shape[-1]) @ v

    def convolve(self, x):
        if x.ndim < 3:
            return x
        spatial, pick = range(x.ndim - 2), self._rng.randint
        groups = self._rng.choice([1, 1, x.shape[1]])
        filters = self._fresh([groups * pick(1, 3), x.shape[1] // groups, *(pick(1, 3) for _ in spatial)])
        strides, spread, dilation = ([self._rng.choice([1, 1, 2]) for _ in spatial] for _ in range(3))
        padding = [(pick(0, 2), pick(0, 2)) for _ in spatial]
        y = lax.conv_general_dilated(x, filters, strides, padding, spread, dilation, feature_group_count=groups)
        return y / math.sqrt(filters[0].size)

    def pool(self, x):
        window, strides = ([self._rng.choice([1, 1, 2, 3]) for _ in x.shape] for _ in range(2))
        return lax.reduce_window(x, 0.0, lax.add, window, strides, "SAME") / math.prod(window)

    def transpose(self, x):
        return x.transpose(self._rng.sample(range(x.ndim), x.ndim))

    def reshape(self, x):
        return x.reshape(self._rng.choice([x.shape[::-1], (-1, x.shape[-1]), (x.shape[0], 1, -1), (-1,)]))

    def slice(self, x):
        return x[tuple(slice(self._rng.randrange(size), None, self._rng.choice([1, 1, 2, -1])) for size in x.shape)]

    def pad(self, x):
        pick = self._rng.randint
        return lax.pad(x, 0.5, [(pick(-(size > 1), 2), pick(0, 2), pick(0, 3) // 3) for size in x.shape])

    def concatenate(self, x):
        return jnp.concatenate(
            [x, jnp.broadcast_to(self._like(x), x.shape), -x][: self._rng.randint(2, 3)], self._axis(x)
        )

    def take(self, x):
        axis = self._axis(x)
        if self._rng.random() < 0.5:
            return jnp.take(x, self._indices([self._rng.choice(SIZES)], x.shape[axis]), axis)
        return jnp.take_along_axis(x, jnp.argsort(self._fresh(x.shape), axis), axis)

    def scatter(self, x):
        at = (*[slice(None)] * (axis := self._axis(x)), self._indices([self._rng.choice(SIZES)], x.shape[axis] + 1))
        return jnp.tanh(x.at[at].add(self._fresh(x[at].shape) * x.mean(), mode="drop"))

    def update(self, x):
        sizes = [self._rng.randint(1, size) for size in x.shape]
        part = lax.dynamic_slice(x, list(self._indices([x.ndim], 9)), sizes)
        return lax.dynamic_update_slice(x, 2 * part, list(self._indices([x.ndim], 9)))

    def cumsum(self, x):
        return lax.cumsum(x, axis := self._axis(x), self._rng.random() < 0.5) / math.sqrt(x.shape[axis])

    def loop(self, x):
        last, all_rows = lax.scan(lambda h, row: (jnp.tanh(h + row), h * row), x[-1], x[:3])
        return all_rows + last

    def branch(self, x):
        return lax.cond(self._fresh([]) > 0, jnp.cos, lambda y: y, x)


def graph(seed):
    """A function and its arguments. Every third one is a gradient."""

    def forward(numbers, integers):
        return Graph(seed, numbers, integers)._run(3 + seed % 7)

    def loss(*args):
        return sum(jnp.sin(value).sum() for value in forward(*args))

    rng = np.random.default_rng(seed)
    args = rng.standard_normal(2 * MOST_ELEMENTS, np.float32), rng.integers(0, 1000, 999, np.int32)
    return (forward if seed % 3 else jax.grad(loss)), args
