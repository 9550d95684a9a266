"""Makes a model of Hugging Face's `transformers` run on Mosaic's operators."""

import copy
from functools import cache, wraps
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from .._errors import invalid
from . import _attention, _gpt2, _layers, _llama, _loss

__all__ = ["patch"]

# For each `model_type`, how its classes' names start.
_LLAMAS = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_LLAMA_PARTS = {
    "RMSNorm": _layers.RMSNorm,
    "MLP": _llama.MLP,
    "Attention": _llama.Attention,
    "DecoderLayer": _llama.DecoderLayer,
}
_BY_CLASS = {
    torch.nn.Linear: _layers.Linear,
    torch.nn.Embedding: _layers.Embedding,
    torch.nn.LayerNorm: _layers.LayerNorm,
    Conv1D: _layers.Conv1D,
}


def patch(model: Any, *, fused_loss: bool = True, batch_invariant: bool = False) -> Any:
    """Changes a Llama, Mistral, Qwen2, Qwen3 or GPT-2 model in place, and returns it. Its weights and their names stay.

    With `fused_loss`, a call with labels in training mode never holds all logits, and gives `logits=None`. With
    `batch_invariant`, the products give a token the same bits whatever else is in the batch.
    """
    kind = model.config.model_type if isinstance(model, transformers.PreTrainedModel) else type(model).__name__
    if kind == "gpt2":
        by_name, head = {"GPT2MLP": _gpt2.MLP, "GPT2Block": _gpt2.Block}, "GPT2LMHeadModel"
    elif kind in _LLAMAS:
        by_name = {_LLAMAS[kind] + part: mixin for part, mixin in _LLAMA_PARTS.items()}
        head = f"{_LLAMAS[kind]}ForCausalLM"
    else:
        raise invalid("patch", f"`model` is a {kind}, and must be a transformers model of {', '.join(_LLAMAS)} or gpt2")

    # Other models may have been made from the same configuration.
    shared, config = model.config, copy.deepcopy(model.config)
    for module in model.modules():
        if getattr(module, "config", None) is shared:
            module.config = config
    model.set_attn_implementation(_attention.NAME)
    for module in model.modules():
        own: Any = type(module)
        mixin = _BY_CLASS.get(own)
        if own.__module__.startswith("transformers.models."):
            mixin = _loss.CausalLM if own.__name__ == head else by_name.get(own.__name__)
        if mixin and not isinstance(module, mixin):
            module.__class__ = _subclass(mixin, own)
        if isinstance(module, _layers.Patched):
            module.batch_invariant = batch_invariant
    if isinstance(model, _loss.CausalLM):
        model.fuses_loss, model.loss_function = fused_loss, _loss.causal_loss
    return model


@cache
def _subclass(mixin: Any, stock: Any) -> Any:
    """`transformers` knows a class by its name and its module, and `generate` reads the signature of `forward`."""

    @wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return mixin.forward(self, *args, **kwargs)

    members = {"forward": forward} if mixin is _loss.CausalLM else {}
    return type(stock.__name__, (mixin, stock), {"__module__": stock.__module__, **members})
