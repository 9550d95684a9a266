"""The parts of a Llama-style decoder layer."""

from typing import Any

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import kernels
from . import _attention
from ._layers import ACTIVATIONS, Linear, Patched, RMSNorm, has_16_bits, is_bare


class MLP(Patched):
    def forward(self, x: Any) -> Any:
        return self.fused(x, None) if self.can_fuse(x) else super().forward(x)

    def can_fuse(self, x: Any) -> bool:
        layers = (self.gate_proj, self.up_proj, self.down_proj)
        is_plain = is_bare(Linear, *layers) and all(layer.bias is None for layer in layers)
        return is_plain and has_16_bits(x) and type(self.act_fn) in ACTIVATIONS and is_bare(object, self.act_fn)

    def fused(self, x: Any, residual: Any) -> Any:
        weights = (self.gate_proj.weight, self.up_proj.weight, self.down_proj.weight)
        options = {"activation": ACTIVATIONS[type(self.act_fn)], "batch_invariant": self.batch_invariant}
        return kernels.gated_mlp(x, *weights, residual=residual, **options)


class Attention(Patched):
    def forward(
        self,
        hidden_states: Any,
        position_embeddings: Any,
        attention_mask: Any = None,
        past_key_values: Any = None,
        **options: Any,
    ) -> Any:
        if self.config._attn_implementation != _attention.NAME:
            return super().forward(hidden_states, position_embeddings, attention_mask, past_key_values, **options)
        # Their second halves repeat the first.
        q, k, v = self.project(hidden_states, *(table[..., : self.head_dim // 2] for table in position_embeddings))
        if past_key_values is not None:
            k, v = past_key_values.update(k, v, self.layer_idx)
        # Qwen has a window for each layer, and Mistral one for all.
        window = getattr(self.config if self.config.model_type == "mistral" else self, "sliding_window", None)
        options |= {
            "dropout": self.attention_dropout * self.training,
            "scaling": self.scaling,
            "sliding_window": window,
        }
        out, weights = ALL_ATTENTION_FUNCTIONS[_attention.NAME](self, q, k, v, attention_mask, **options)
        return self.o_proj(out.flatten(2)), weights

    def project(self, x: Any, cos: Any, sin: Any) -> Any:
        """The rotated queries and keys, and the values."""
        layers, heads = (self.q_proj, self.k_proj, self.v_proj), (*x.shape[:2], -1, self.head_dim)
        if self.can_join(x, layers):
            weight = torch.cat([layer.weight for layer in layers])
            bias = None if self.q_proj.bias is None else torch.cat([layer.bias for layer in layers])
            qkv = kernels.linear(x, weight, bias, batch_invariant=self.batch_invariant).view(heads).transpose(1, 2)
            return kernels.split_rope(qkv, cos, sin, kv_heads=self.k_proj.out_features // self.head_dim)
        q, k, v = (layer(x).view(heads) for layer in layers)
        if hasattr(self, "q_norm"):
            q, k = self.q_norm(q), self.k_norm(k)
        return *(kernels.rope(it.transpose(1, 2), cos, sin) for it in (q, k)), v.transpose(1, 2)

    def can_join(self, x: Any, layers: Any) -> bool:
        """One product copies the weights, and spares the backward pass the sum of three gradients of `x`."""
        if hasattr(self, "q_norm") or not (is_bare(Linear, *layers) and has_16_bits(x) and x.requires_grad):
            return False
        is_alike = len({(layer.weight.requires_grad, layer.bias is None) for layer in layers}) == 1
        return is_alike and bool(x.shape[0] * x.shape[1] >= self.q_proj.out_features)


class _Branch(torch.autograd.Function):  # type: ignore[misc]
    """`rms_norm(x)` and `x` itself, whose two gradients one kernel then adds."""

    @staticmethod
    def forward(context: Any, x: Any, weight: Any, epsilon: float, batch_invariant: bool) -> Any:
        context.save_for_backward(x, weight)
        context.epsilon = epsilon
        return kernels.rms_norm(x, weight, epsilon=epsilon, batch_invariant=batch_invariant), x.view_as(x)

    @staticmethod
    def backward(context: Any, d_y: Any, d_x: Any) -> Any:
        x, weight = context.saved_tensors
        return *kernels.add_rms_norm_backward(x, d_y, d_x, weight, epsilon=context.epsilon), None, None


class DecoderLayer(Patched):
    def forward(self, hidden_states: Any, *args: Any, **options: Any) -> Any:
        first, second = self.input_layernorm, self.post_attention_layernorm
        if (
            args
            or not is_bare(RMSNorm, first, second)
            or {first.weight.dtype, second.weight.dtype} != {hidden_states.dtype}
        ):
            return super().forward(hidden_states, *args, **options)
        if hidden_states.requires_grad and not (
            torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
        ):
            x, residual = _Branch.apply(hidden_states, first.weight, first.variance_epsilon, self.batch_invariant)
        else:
            x, residual = first(hidden_states), hidden_states
        x, _ = self.self_attn(hidden_states=x, **{"attention_mask": None} | options)
        x, residual = kernels.add_rms_norm(
            x, residual, second.weight, epsilon=second.variance_epsilon, batch_invariant=self.batch_invariant
        )
        # Under autocast the residual is float32, and must stay so.
        if is_bare(MLP, self.mlp) and self.mlp.can_fuse(x) and residual.element_size() == 2:
            return self.mlp.fused(x, residual)
        return residual + self.mlp(x)
