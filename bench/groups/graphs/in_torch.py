"""The same graphs in PyTorch, with its own fused operators wherever it has one. In float32 they are the reference."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from .cases import EPSILON, HEAD_DIM


def _rms_norm(x: Any, weight: Any) -> Any:
    return functional.rms_norm(x, weight.shape, weight, EPSILON)


def _rotate(x: Any, cos: Any, sin: Any) -> Any:
    low, high = x.float().chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


def _attend(q: Any, k: Any, v: Any, is_causal: bool) -> Any:
    by_heads = (x.transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(*by_heads, is_causal=is_causal).transpose(1, 2)


def add_rms_norm(x: Any, residual: Any, weight: Any) -> Any:
    total = x + residual
    return _rms_norm(total, weight), total


def add_layer_norm(x: Any, residual: Any, weight: Any, bias: Any) -> Any:
    return functional.layer_norm(x + residual, weight.shape, weight, bias, EPSILON)


def gated_mlp(x: Any, gate: Any, up: Any, down: Any) -> Any:
    return (functional.silu(x @ gate) * (x @ up)) @ down


def gelu_mlp(x: Any, up: Any, up_bias: Any, down: Any, down_bias: Any) -> Any:
    return x + torch.addmm(down_bias, functional.gelu(torch.addmm(up_bias, x, up), approximate="tanh"), down)


def rope(q: Any, k: Any, cos: Any, sin: Any) -> Any:
    return _rotate(q, cos, sin), _rotate(k, cos, sin)


def cross_entropy(logits: Any, labels: Any) -> Any:
    return functional.cross_entropy(logits.float(), labels.long(), reduction="none")


def column_sums(x: Any) -> Any:
    return x.sum(0, dtype=torch.float32)


def transpose(x: Any) -> Any:
    return x.T.contiguous()


def stencil(u: Any) -> Any:
    around = functional.pad(u, (1, 1, 1, 1))
    return u + 0.2 * (around[:-2, 1:-1] + around[2:, 1:-1] + around[1:-1, :-2] + around[1:-1, 2:] - 4 * u)


def adam(weights: Any, gradient: Any, mean: Any, square: Any, step: Any) -> Any:
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.999 * square + 0.001 * gradient * gradient
    update = mean / (1 - 0.9**step) / (torch.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return weights - 1e-2 * (update + 0.1 * weights), mean, square


def convolution(x: Any, filters: Any, scale: Any, shift: Any, residual: Any) -> Any:
    y = functional.conv2d(x.permute(0, 3, 1, 2), filters.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)
    return functional.relu(y * scale + shift + residual)


def attention(q: Any, k: Any, v: Any) -> Any:
    return _attend(q, k, v, is_causal=False)


def causal_attention(q: Any, k: Any, v: Any) -> Any:
    return _attend(q, k, v, is_causal=True)


def block(x: Any, cos: Any, sin: Any, *weights: Any) -> Any:
    first_norm, to_q, to_k, to_v, to_out, second_norm, gate, up, down = weights
    normed = _rms_norm(x, first_norm)
    q, k, v = ((normed @ weight).unflatten(-1, (-1, HEAD_DIM)) for weight in (to_q, to_k, to_v))
    q, k = rope(q, k, cos, sin)
    x = x + causal_attention(q, k, v).flatten(2) @ to_out
    return x + gated_mlp(_rms_norm(x, second_norm), gate, up, down)


def block_gradient(incoming: Any, x: Any, cos: Any, sin: Any, *weights: Any, forward: Any = block) -> Any:
    leaves = [leaf.detach().requires_grad_() for leaf in (x, *weights)]
    y = forward(leaves[0], cos, sin, *leaves[1:])
    return y.detach(), *torch.autograd.grad(y, leaves, incoming)


def compiled(name: str) -> Callable[..., Any]:
    """The graph through `torch.compile`, which compiles the backward pass of a forward one by itself."""
    torch.backends.cudnn.benchmark = True
    compile = partial(torch.compile, fullgraph=True, dynamic=False)
    graph = partial(block_gradient, forward=compile(block)) if name == "block_gradient" else compile(globals()[name])
    fastest_first = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]

    def call(*args: Any) -> Any:
        with sdpa_kernel(fastest_first, set_priority=True):
            return graph(*args)

    return call
