"""The graphs as JAX functions, which both Mosaic and XLA compile. Results have the type of the activations."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .cases import EPSILON, HEAD_DIM


def _wide(x: Array) -> Array:
    return x.astype(jnp.float32)


def _rms_norm(x: Array, weight: Array) -> Array:
    wide = _wide(x)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + EPSILON) * weight).astype(x.dtype)


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    low, high = jnp.split(_wide(x), 2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1).astype(x.dtype)


def _attend(q: Array, k: Array, v: Array, is_causal: bool) -> Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
    if is_causal:
        scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)


def add_rms_norm(x: Array, residual: Array, weight: Array) -> tuple[Array, Array]:
    total = x + residual
    return _rms_norm(total, weight), total


def add_layer_norm(x: Array, residual: Array, weight: Array, bias: Array) -> Array:
    total = _wide(x + residual)
    centered = total - jnp.mean(total, -1, keepdims=True)
    variance = jnp.mean(centered * centered, -1, keepdims=True)
    return (centered * jax.lax.rsqrt(variance + EPSILON) * weight + bias).astype(x.dtype)


def gated_mlp(x: Array, gate: Array, up: Array, down: Array) -> Array:
    return (jax.nn.silu(x @ gate) * (x @ up)) @ down


def gelu_mlp(x: Array, up: Array, up_bias: Array, down: Array, down_bias: Array) -> Array:
    return x + (jax.nn.gelu(x @ up + up_bias) @ down + down_bias)


def rope(q: Array, k: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
    return _rotate(q, cos, sin), _rotate(k, cos, sin)


def cross_entropy(logits: Array, labels: Array) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(_wide(logits)), labels[:, None], -1)[:, 0]


def column_sums(x: Array) -> Array:
    return jnp.sum(x, 0, dtype=jnp.float32)


def transpose(x: Array) -> Array:
    return x.T


def stencil(u: Array) -> Array:
    around = jnp.pad(u, 1)
    return u + 0.2 * (around[:-2, 1:-1] + around[2:, 1:-1] + around[1:-1, :-2] + around[1:-1, 2:] - 4 * u)


def adam(weights: Array, gradient: Array, mean: Array, square: Array, step: Array) -> tuple[Array, Array, Array]:
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.999 * square + 0.001 * gradient * gradient
    update = mean / (1 - 0.9**step) / (jnp.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return weights - 1e-2 * (update + 0.1 * weights), mean, square


def convolution(x: Array, filters: Array, scale: Array, shift: Array, residual: Array) -> Array:
    y = jax.lax.conv_general_dilated(x, filters, (1, 1), "SAME", dimension_numbers=("NHWC", "OHWI", "NHWC"))
    return jax.nn.relu(y * scale + shift + residual)


def attention(q: Array, k: Array, v: Array) -> Array:
    return _attend(q, k, v, is_causal=False)


def causal_attention(q: Array, k: Array, v: Array) -> Array:
    return _attend(q, k, v, is_causal=True)


def block(x: Array, cos: Array, sin: Array, *weights: Array) -> Array:
    first_norm, to_q, to_k, to_v, to_out, second_norm, gate, up, down = weights
    normed = _rms_norm(x, first_norm)
    q, k, v = ((normed @ weight).reshape(*x.shape[:2], -1, HEAD_DIM) for weight in (to_q, to_k, to_v))
    x = x + causal_attention(*rope(q, k, cos, sin), v).reshape(x.shape) @ to_out
    return x + gated_mlp(_rms_norm(x, second_norm), gate, up, down)


def block_gradient(incoming: Array, x: Array, cos: Array, sin: Array, *weights: Array) -> Any:
    y, backward = jax.vjp(lambda x, *weights: block(x, cos, sin, *weights), x, *weights)
    return y, *backward(incoming)
