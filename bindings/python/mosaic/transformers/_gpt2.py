"""The parts of a GPT-2 block. Its attention needs no more than the registered function."""

from typing import Any

from transformers import activations

from .. import kernels
from ._layers import Conv1D, LayerNorm, Patched, has_16_bits, is_bare


class MLP(Patched):
    def forward(self, x: Any) -> Any:
        if not (is_bare(Conv1D, self.c_fc) and is_bare(activations.NewGELUActivation, self.act) and has_16_bits(x)):
            return super().forward(x)
        return self.dropout(self.c_proj(self.c_fc.activated(x, "gelu_tanh")))


class Block(Patched):
    def forward(
        self,
        hidden_states: Any,
        past_key_values: Any = None,
        attention_mask: Any = None,
        encoder_hidden_states: Any = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        if args or encoder_hidden_states is not None or not is_bare(LayerNorm, self.ln_2):
            return super().forward(
                hidden_states, past_key_values, attention_mask, encoder_hidden_states, *args, **options
            )
        x, _ = self.attn(
            self.ln_1(hidden_states), past_key_values=past_key_values, attention_mask=attention_mask, **options
        )
        options = {"epsilon": self.ln_2.eps, "batch_invariant": self.batch_invariant}
        x, residual = kernels.add_layer_norm(x, hidden_states, self.ln_2.weight, self.ln_2.bias, **options)
        return residual + self.mlp(x)
