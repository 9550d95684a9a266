"""The graphs' names, and their arguments at a real model's sizes and at small ones. This imports no framework."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

EPSILON = 1e-5
HEAD_DIM = 128


@dataclass(frozen=True)
class Argument:
    """Random values: normal ones times `scale`, positive ones of that size, or integers below `scale`."""

    shape: tuple[int, ...]
    dtype: str = "bfloat16"
    scale: float = 1.0
    kind: Literal["normal", "positive", "index"] = "normal"


@dataclass(frozen=True)
class Case:
    """`arguments` takes either `real` or `small`. The results are within `tolerance` of the reference, by their norms."""

    arguments: Callable[..., list[Argument]]
    real: tuple[int, ...]
    small: tuple[int, ...]
    tolerance: float = 1e-2

    def at(self, is_small: bool) -> list[Argument]:
        return self.arguments(*(self.small if is_small else self.real))


def _bf16(*shape: int) -> Argument:
    return Argument(shape)


def _f32(*shape: int) -> Argument:
    return Argument(shape, "float32")


def _weight(rows: int, columns: int) -> Argument:
    return Argument((rows, columns), scale=rows**-0.5)


def _add_rms_norm(tokens: int, width: int) -> list[Argument]:
    return [_bf16(tokens, width), _bf16(tokens, width), _bf16(width)]


def _add_layer_norm(tokens: int, width: int) -> list[Argument]:
    return [*_add_rms_norm(tokens, width), _bf16(width)]


def _gated_weights(width: int, hidden: int) -> list[Argument]:
    return [_weight(width, hidden), _weight(width, hidden), _weight(hidden, width)]


def _gated_mlp(tokens: int, width: int, hidden: int) -> list[Argument]:
    return [_bf16(tokens, width), *_gated_weights(width, hidden)]


def _gelu_mlp(tokens: int, width: int, hidden: int) -> list[Argument]:
    return [_bf16(tokens, width), _weight(width, hidden), _bf16(hidden), _weight(hidden, width), _bf16(width)]


def _angles(length: int) -> list[Argument]:
    return [Argument((length, HEAD_DIM // 2), "float32", 0.7)] * 2


def _rope(batch: int, length: int, heads: int, kv_heads: int) -> list[Argument]:
    return [_bf16(batch, length, heads, HEAD_DIM), _bf16(batch, length, kv_heads, HEAD_DIM), *_angles(length)]


def _cross_entropy(tokens: int, classes: int) -> list[Argument]:
    return [_bf16(tokens, classes), Argument((tokens,), "int32", classes, "index")]


def _adam(*shape: int) -> list[Argument]:
    return [*[_f32(*shape)] * 3, Argument(shape, "float32", 1, "positive"), Argument((), "float32", 100, "positive")]


def _convolution(batch: int, side: int, channels: int) -> list[Argument]:
    image = _bf16(batch, side, side, channels)
    filters = Argument((channels, 3, 3, channels), scale=(9 * channels) ** -0.5)
    return [image, filters, _bf16(channels), _bf16(channels), image]


def _attention(batch: int, length: int, heads: int, head_dim: int) -> list[Argument]:
    return [_bf16(batch, length, heads, head_dim)] * 3


def _block(batch: int, length: int, width: int, hidden: int) -> list[Argument]:
    weights = [_bf16(width), *[_weight(width, width)] * 4, _bf16(width), *_gated_weights(width, hidden)]
    return [_bf16(batch, length, width), *_angles(length), *weights]


def _block_gradient(batch: int, length: int, width: int, hidden: int) -> list[Argument]:
    return [_bf16(batch, length, width), *_block(batch, length, width, hidden)]


CASES = {
    # Llama 3 8B.
    "add_rms_norm": Case(_add_rms_norm, (8192, 4096), (24, 256)),
    "gated_mlp": Case(_gated_mlp, (4096, 4096, 14336), (136, 128, 192)),
    "rope": Case(_rope, (2, 4096, 32, 8), (2, 12, 4, 2)),
    "transpose": Case(lambda *shape: [_bf16(*shape)], (4096, 14336), (72, 200), 0),
    "adam": Case(_adam, (4096, 14336), (24, 200), 1e-4),
    # BERT large and GPT-2 medium.
    "add_layer_norm": Case(_add_layer_norm, (32768, 1024), (24, 256)),
    "gelu_mlp": Case(_gelu_mlp, (8192, 1024, 4096), (136, 64, 256)),
    "column_sums": Case(lambda *shape: [_bf16(*shape)], (16384, 4096), (300, 136), 1e-4),
    "attention": Case(_attention, (32, 512, 16, 64), (1, 128, 2, 64)),
    # Llama 2 7B.
    "cross_entropy": Case(_cross_entropy, (4096, 32000), (12, 1000), 1e-4),
    "causal_attention": Case(_attention, (1, 4096, 32, 128), (1, 256, 2, 128)),
    "block": Case(_block, (2, 2048, 4096, 11008), (1, 128, 256, 384), 2e-2),
    "block_gradient": Case(_block_gradient, (2, 2048, 4096, 11008), (1, 128, 256, 384), 3e-2),
    # The end of a block in ResNet-34's second stage.
    "convolution": Case(_convolution, (256, 28, 128), (2, 10, 64)),
    # A step of the heat equation.
    "stencil": Case(lambda *shape: [_f32(*shape)], (8192, 8192), (40, 72), 1e-5),
}
