import torch
from torch.nn import functional

from . import Sample, integers, normal

BF16 = torch.bfloat16


def cross_entropy(logits, labels, reduction="none", **options):
    losses = functional.cross_entropy(logits.flatten(0, -2), labels.flatten().long(), reduction=reduction, **options)
    return losses.view(labels.shape) if reduction == "none" else losses


def linear_cross_entropy(x, weight, labels, class_weight=None, reduction="mean", chunk=None, **options):
    return cross_entropy(x @ weight.T, labels, reduction, weight=class_weight, **options)


def layer(*rows):
    return {"x": normal(*rows, 16, dtype=BF16) / 2, "weight": normal(21, 16, dtype=BF16) / 2}


LABELS = torch.tensor([3, 20, 0, 5, 3, 7, 7])
OPTIONS = {"ignore_index": 3, "label_smoothing": 0.2}

SAMPLES = {
    "cross_entropy": [
        Sample({"logits": normal(2, 3, 40), "labels": integers(40, 2, 3)}, cross_entropy),
        *(
            Sample(
                {"logits": normal(7, 21), "labels": LABELS, "weight": normal(21).abs(), "reduction": it, **OPTIONS},
                cross_entropy,
                constants=["weight"],
            )
            for it in ("none", "mean", "sum")
        ),
        Sample(
            {"logits": normal(21, 2).T, "labels": torch.tensor([-100, 4], dtype=torch.int32), "reduction": "mean"},
            cross_entropy,
        ),
    ],
    "linear_cross_entropy": [
        Sample({**layer(2, 4), "labels": integers(21, 2, 4)}, linear_cross_entropy),
        Sample({**layer(7), "labels": LABELS, "reduction": "none", "chunk": 4}, linear_cross_entropy),
        Sample(
            {**layer(7), "labels": LABELS, "class_weight": normal(21).abs(), "chunk": 4, **OPTIONS},
            linear_cross_entropy,
            constants=["weight", "class_weight"],
        ),
    ],
}
