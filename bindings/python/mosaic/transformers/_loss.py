"""The loss of a causal language model, from its logits or fused with its head."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions, CausalLMOutputWithPast

from .. import kernels
from ._layers import Linear, Patched, has_16_bits, is_bare


def causal_loss(logits: Any, labels: Any, vocab_size: int | None = None, **options: Any) -> Any:
    """A `loss_function`, which needs no copy of the logits in float32."""
    return _of_next_tokens(partial(kernels.cross_entropy, logits), logits, labels, **options)


def _of_next_tokens(
    loss: Callable[..., Any],
    rows: Any,
    labels: Any,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **_options: Any,
) -> Any:
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.to(rows.device).reshape(rows.shape[:-1])
    if num_items_in_batch is None:
        return loss(targets, ignore_index=ignore_index, reduction="mean")
    return loss(targets, ignore_index=ignore_index, reduction="sum") / torch.as_tensor(num_items_in_batch).to(
        rows.device
    )


class CausalLM(Patched):
    fuses_loss = True

    def forward(self, *args: Any, **options: Any) -> Any:
        if len(args) > 1 or not self.can_fuse(options):
            return super().forward(*args, **options)
        labels, return_dict = options.pop("labels"), options.pop("return_dict", None)
        options.pop("logits_to_keep", None)
        outputs = dict(self.base_model(*args, return_dict=True, **options))
        x = outputs.pop("last_hidden_state")
        loss = _of_next_tokens(partial(kernels.linear_cross_entropy, x, self.lm_head.weight), x, labels, **options)
        kind = CausalLMOutputWithCrossAttentions if self.config.model_type == "gpt2" else CausalLMOutputWithPast
        result = kind(loss=loss, **outputs)
        return result if (self.config.return_dict if return_dict is None else return_dict) else result.to_tuple()

    def can_fuse(self, options: dict[str, Any]) -> bool:
        kept, head = options.get("logits_to_keep", 0), self.lm_head
        is_wanted = self.fuses_loss and self.training and options.get("labels") is not None
        is_plain = self.loss_function is causal_loss and isinstance(kept, int) and kept == 0
        return is_wanted and is_plain and is_bare(Linear, head) and head.bias is None and has_16_bits(head.weight)
