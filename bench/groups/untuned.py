"""GEMM, attention and rows in bf16, on shapes that are drawn from a seed and from real models' sizes."""

from collections.abc import Iterator
from functools import cache, partial
from random import Random
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from mosaic import kernels

from . import Results
from .device import normal
from .drawn import Case, Contestants, between, summed_up
from .gemm import through


class Model(NamedTuple):
    width: int
    hidden: int
    heads: int
    key_heads: int
    head_dim: int
    vocabulary: int

    def layers(self) -> list[tuple[int, int]]:
        """The outputs and the inputs of each linear layer of a block."""
        width, hidden, heads, key_heads, head_dim, _ = self
        return [
            ((heads + 2 * key_heads) * head_dim, width),
            (width, heads * head_dim),
            (hidden, width),
            (width, hidden),
        ]


# GPT-2, Llama 3.2 1B, Phi-3 mini, Qwen2.5 7B, Llama 3.1 8B, Gemma 2 9B, Qwen3 32B and Llama 3.1 70B.
MODELS = [
    Model(768, 3072, 12, 12, 64, 50257),
    Model(2048, 8192, 32, 8, 64, 128256),
    Model(3072, 8192, 32, 32, 96, 32064),
    Model(3584, 18944, 28, 4, 128, 152064),
    Model(4096, 14336, 32, 8, 128, 128256),
    Model(3584, 14336, 16, 8, 256, 256000),
    Model(5120, 25600, 64, 8, 128, 151936),
    Model(8192, 28672, 64, 8, 128, 128256),
]


def product(kind: str, m: int, n: int, k: int, layouts: str) -> Case:
    """`layouts` has an N for an operand that is row-major, and a T for one that is transposed."""

    def make() -> list[Any]:
        return [
            normal(*shape) if it == "N" else normal(*shape[::-1]).T
            for it, shape in zip(layouts, [(m, k), (k, n)], strict=True)
        ]

    contestants = {f"cublas/{name}": through(name, lambda data: torch.mm(*data)) for name in ("cublas", "cublaslt")}
    contestants = {"ours": lambda data: kernels.gemm(*data)} | contestants
    name, moved = f"{kind} {m}x{n}x{k} {layouts}", 2 * (m * k + k * n + m * n)
    return Case(name, "TFLOP/s", 2e-12 * m * n * k, make, moved, contestants, lambda it: it[0].float() @ it[1].float())


def products(draw: Random) -> Iterator[Case]:
    for layers in map(Model.layers, MODELS):
        yield product("linear", between(draw, 1, 3072), *draw.choice(layers), "NT")
        yield product("weight gradient", *draw.choice(layers), 8 * between(draw, 64, 1024), "TN")
        m, n, k = (8 * between(draw, 16, 1024) for _ in range(3))
        yield product("random", m, n, k, draw.choice(["NN", "NT", "TN", "TT"]))


def through_pytorch(backend: Any, is_causal: bool, data: Any) -> Any:
    with sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(*data, is_causal=is_causal, enable_gqa=True)


def through_flash_attention(is_causal: bool, data: Any) -> Any:
    from fa3_fwd_interface import flash_attn_func

    return flash_attn_func(*(x.transpose(1, 2) for x in data), causal=is_causal).transpose(1, 2)


def attention(model: Model, batch: int, length: int, is_causal: bool) -> Case:
    counts = model.heads, model.key_heads, model.key_heads

    def make() -> list[Any]:
        return [normal(batch, length, count, model.head_dim).transpose(1, 2) for count in counts]

    def reference(data: Any) -> Any:
        wide = [x.float().repeat_interleave(model.heads // x.shape[1], 1) for x in data]
        return through_pytorch(SDPBackend.EFFICIENT_ATTENTION, is_causal, wide)

    contestants: Contestants = {
        "ours": lambda data: kernels.attention(*data, causal=is_causal),
        "cudnn": partial(through_pytorch, SDPBackend.CUDNN_ATTENTION, is_causal),
        "fa3": partial(through_flash_attention, is_causal),
    }
    name = f"attention {batch}x{model.heads}/{model.key_heads}x{length}x{model.head_dim} {'causal' if is_causal else 'full'}"
    work = (2e-12 if is_causal else 4e-12) * batch * model.heads * length**2 * model.head_dim
    moved = 2 * batch * length * model.head_dim * (model.heads + sum(counts))
    return Case(name, "TFLOP/s", work, make, moved, contestants, reference)


def attentions(draw: Random) -> Iterator[Case]:
    for model in MODELS:
        for length in (between(draw, 128, 2048), between(draw, 2048, 32768)):
            yield attention(model, max(between(draw, 2048, 16384) // length, 1), length, draw.random() < 0.6)


def row_operation(name: str, count: int, width: int) -> Case:
    """A set has the input and the result. All share the weight and the bias."""

    @cache
    def scales() -> list[Any]:
        return [] if name == "softmax" else list(normal(2 if name == "layer_norm" else 1, width))

    def make() -> tuple[Any, Any]:
        return normal(count, width), normal(count, width)

    def reference(data: Any) -> Any:
        x, wide = data[0].float(), [it.float() for it in scales()]
        return getattr(functional, name)(x, [width], *wide, eps=1e-5) if wide else x.softmax(-1)

    contestants: Contestants = {
        "ours": lambda data: getattr(kernels, name)(data[0], *scales(), out=data[1]),
        "copy/driver": lambda data: data[1].copy_(data[0]),
        "copy/kernel": lambda data: torch.mul(data[0], 1, out=data[1]),
    }
    moved = 4 * count * width
    return Case(f"{name} {count}x{width}", "GB/s", moved / 1e9, make, moved, contestants, reference)


def rows(draw: Random) -> Iterator[Case]:
    for model in MODELS:
        odd = draw.choice(["softmax", "rms_norm", "layer_norm"]), between(draw, 100, 30000)
        for name, width in [("softmax", model.vocabulary), (draw.choice(["rms_norm", "layer_norm"]), model.width), odd]:
            yield row_operation(name, between(draw, 1 << 24, 1 << 27) // width, width)


# A group's cases, and the floor and the aim of their geometric mean and then of the worst.
FAMILIES = {
    "gemm": (products, (1.02, 1.08), (0.92, 0.97)),
    "attention": (attentions, (1.02, 1.08), (0.95, 0.95)),
    "rows": (rows, (0.94, 0.98), (0.85, 0.85)),
}


def measure(group: str) -> Results:
    return summed_up(group, *FAMILIES[group])
