import torch

from . import Sample, integers, normal

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def restored(values, scales):
    """The values times their scales, whose shape says what each serves."""
    scales = torch.atleast_2d(scales)
    for axis in (-2, -1):
        if scales.shape[axis] not in (1, values.shape[axis]):
            scales = scales.repeat_interleave(128, axis).narrow(axis, 0, values.shape[axis])
    return values * scales


def linear_fp8(x, x_scales, weight, weight_scales, bias=0, activation=None, residual=0, out_dtype=None):
    y = restored(x, x_scales) @ restored(weight, weight_scales).T + bias
    return (y.relu() if activation else y) + residual


def quantize_fp8(x, block="1x128", out_dtype=E4M3):
    """For a matrix of at most 128 rows."""
    parts = x.abs().split(128 if "x" in block else x.shape[-1], -1)
    greatest = torch.cat([it.amax(-1 if block in ("1x128", "row") else (-2, -1), keepdim=True) for it in parts], -1)
    scales = greatest / torch.finfo(out_dtype).max
    return restored(x, 1 / scales).to(out_dtype).double(), scales


def levels(*shape):
    """Whole numbers, with a 7 in every block. Both types hold them times their greatest number over 7."""
    x = integers(15, *shape).float() - 7
    x[..., ::128] = 7
    return x


def operands(x, x_scales, weight, weight_scales, dtype=E4M3):
    return {
        "x": normal(*x, dtype=dtype),
        "x_scales": normal(*x_scales),
        "weight": normal(*weight, dtype=E4M3),
        "weight_scales": normal(*weight_scales),
    }


SAMPLES = {
    "linear_fp8": [
        Sample(operands((4, 144), (4, 2), (6, 144), (1, 2)), linear_fp8, 5e-3),
        Sample(
            operands((2, 3, 40), (2, 1, 1), (6, 40), (6, 1), E5M2)
            | {"bias": normal(6), "activation": "relu", "residual": normal(2, 3, 6)},
            linear_fp8,
            2e-3,
        ),
        Sample(operands((4, 144), (), (6, 144), ()), linear_fp8, 5e-3),
    ],
    "quantize_fp8": [
        Sample({"x": levels(2, 4, 130) * 2.0 ** integers(9, 2, 4, 1)}, quantize_fp8),
        Sample({"x": levels(3, 130).bfloat16(), "block": "128x128", "out_dtype": E5M2}, quantize_fp8, 1e-6),
        Sample({"x": levels(3, 130).half(), "block": "row"}, quantize_fp8, 1e-6),
        Sample({"x": levels(2, 3, 5), "block": "tensor"}, quantize_fp8),
    ],
}
