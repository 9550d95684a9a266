"""The attention function and the mask function that `transformers` knows as "mosaic"."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.utils import is_tracing

from .. import kernels

NAME = "mosaic"


def make_mask(*, q_length: int, kv_length: int, q_offset: Any = 0, kv_offset: int = 0, **options: Any) -> Any:
    """Where `attention` needs no more to be causal: which keys are not padding, or `None` for all. Else the whole mask."""
    ends_together = not isinstance(q_offset, torch.Tensor) and q_offset + q_length == kv_offset + kv_length
    if not (ends_together and options.get("allow_is_causal_skip", True)):
        sizes = {"q_length": q_length, "kv_length": kv_length, "q_offset": q_offset, "kv_offset": kv_offset}
        return masking_utils.sdpa_mask(**options | sizes | {"allow_is_causal_skip": False})
    keys = masking_utils.prepare_padding_mask(options.get("attention_mask"), kv_length, kv_offset)
    if keys is None or (not is_tracing(keys) and keys.all()):
        return None
    return keys[:, kv_offset : kv_offset + kv_length]


def attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    **_options: Any,
) -> tuple[Any, None]:
    if attention_mask is not None and attention_mask.ndim == 4:
        masking = {"mask" if attention_mask.dtype == torch.bool else "bias": attention_mask}
    else:
        masking = {
            "causal": module.is_causal if is_causal is None else is_causal,
            "window": sliding_window,
            "mask": None if attention_mask is None else attention_mask[:, None, None, :],
        }
    return kernels.attention(query, key, value, scale=scaling, dropout=dropout, **masking).transpose(1, 2), None


AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)
