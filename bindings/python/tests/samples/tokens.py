import torch
from torch.nn import functional

from . import Sample, integers, normal


def embedding(ids, weight, padding_idx=None):
    return functional.embedding(ids, weight, padding_idx)


def sample(logits, uniform=None, temperature=1.0, top_k=None, top_p=1.0, **_options):
    if temperature == 0:
        return logits.argmax(-1)
    ranked, order = logits.sort(descending=True)
    shares = (ranked[..., :top_k] / temperature).softmax(-1)
    kept = torch.zeros_like(logits).scatter(-1, order[..., :top_k], shares * (shares.cumsum(-1) - shares < top_p))
    return (kept.cumsum(-1) <= uniform[..., None] * kept.sum(-1, keepdim=True)).sum(-1)


def draws(*rows):
    return {"logits": normal(*rows, 50), "uniform": torch.special.ndtr(normal(*rows))}


SAMPLES = {
    "embedding": [
        Sample({"ids": integers(5, 2, 4), "weight": normal(6, 16)}, embedding),
        Sample(
            {"ids": integers(4, 9, 3, dtype=torch.int32).T, "weight": normal(700, 4).T, "padding_idx": -1}, embedding
        ),
    ],
    "sample": [
        Sample(draws(2, 3) | {"temperature": 0.7, "top_k": 20, "top_p": 0.8}, sample),
        Sample(draws(9) | {"out_dtype": torch.int32}, sample),
        Sample({"logits": normal(4, 50).round(), "temperature": 0.0}, sample),
    ],
}
