"""The `forward` methods of the layers that all models have. Each class goes before a stock one, whose fields it uses."""

from typing import TYPE_CHECKING, Any

import torch
from torch.nn.modules.module import _has_any_global_hook
from transformers.activations import ACT2FN

from .. import kernels

if TYPE_CHECKING:
    from torch.nn import Module as _Stock
else:
    _Stock = object

# The library's name for each of the activations of `transformers` that it has.
_NAMES = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
ACTIVATIONS = {type(ACT2FN[theirs]): ours for theirs, ours in _NAMES.items()}


class Patched(_Stock):  # type: ignore[misc]
    batch_invariant = False


def is_bare(kind: Any, *modules: Any) -> bool:
    """Whether these can be fused with their neighbours: nothing, such as an adapter or a hook, expects a call of its own."""
    return not _has_any_global_hook() and all(
        isinstance(it, kind)
        and not (it._forward_hooks or it._forward_pre_hooks or it._backward_hooks or it._backward_pre_hooks)
        and "forward" not in vars(it)
        for it in modules
    )


def has_16_bits(x: Any) -> bool:
    """Whether a product of `x` is one that the library has. Those in float32 stay PyTorch's."""
    return bool(x.element_size() == 2 or (x.dtype == torch.float32 and torch.is_autocast_enabled(x.device.type)))


class Linear(Patched):
    def forward(self, x: Any) -> Any:
        if not has_16_bits(x):
            return super().forward(x)
        return kernels.linear(x, self.weight, self.bias, batch_invariant=self.batch_invariant)


class Conv1D(Patched):
    def forward(self, x: Any) -> Any:
        return self.activated(x, None) if has_16_bits(x) else super().forward(x)

    def activated(self, x: Any, activation: str | None) -> Any:
        options = {"bias": self.bias, "activation": activation, "batch_invariant": self.batch_invariant}
        return kernels.gemm(x.reshape(-1, x.shape[-1]), self.weight, **options).view(*x.shape[:-1], self.nf)


class Embedding(Patched):
    def forward(self, ids: Any) -> Any:
        if self.max_norm is not None or self.scale_grad_by_freq or self.sparse:
            return super().forward(ids)
        return kernels.embedding(ids, self.weight, padding_idx=self.padding_idx)


class LayerNorm(Patched):
    def forward(self, x: Any) -> Any:
        if len(self.normalized_shape) != 1:
            return super().forward(x)
        return kernels.layer_norm(x, self.weight, self.bias, epsilon=self.eps, batch_invariant=self.batch_invariant)


class RMSNorm(Patched):
    def forward(self, x: Any) -> Any:
        wider = torch.promote_types(x.dtype, self.weight.dtype)
        options = {"epsilon": self.variance_epsilon, "batch_invariant": self.batch_invariant}
        return kernels.rms_norm(x.to(wider), self.weight.to(wider), **options)
