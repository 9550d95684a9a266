import torch

from . import Sample, integers, normal

F16 = torch.float16
_K = torch.arange(64)
_WORD, _SHIFT = _K // 32 * 4 + _K // 2 % 4, 16 * (_K % 2) + 4 * (_K // 8 % 4)
_NIBBLES = 4 * torch.arange(8)
_SHUFFLED = normal(64).argsort()


def pack(levels):
    return torch.zeros(len(levels), 8, dtype=torch.int64).index_add(1, _WORD, levels.long() << _SHIFT).int()


def linear_int4(x, packed, scales, zeros=None, bias=0, activation=None, residual=0, order=_K):
    points = 8 if zeros is None else zeros.repeat_interleave(32, 1)
    y = x[..., order] @ (((packed[:, _WORD] >> _SHIFT & 15) - points) * scales.repeat_interleave(32, 1)).T + bias
    return (torch.nn.functional.silu(y) if activation else y) + residual


def quantize_int4(weights, group_size, zero_points=False):
    """For weights that are levels times a half, with 0 and 15 in each group."""
    zero, groups = -2 * weights.min(), (len(weights), 64 // group_size)
    return pack(weights * 2 + zero), torch.full(groups, 0.5), *([zero.byte().expand(groups)] if zero_points else [])


def halves(zero):
    return (((_K * 3 + torch.arange(4)[:, None]) % 16 - zero) / 2).to(F16)


def nibbles(words):
    return (words[..., None] >> _NIBBLES & 15).flatten(-2)


def int4_from_gptq(qweight, qzeros, scales, g_idx=None, group_size=None, checkpoint_format="gptq"):
    order = _K if g_idx is None else g_idx.argsort(stable=True)
    zeros = nibbles(qzeros) + (checkpoint_format == "gptq")
    return pack(nibbles(qweight.T)[:, order]), scales.T, zeros.T, *([] if g_idx is None else [order])


def int4_from_awq(qweight, qzeros, scales, group_size):
    def by_output(words):
        return nibbles(words).unflatten(1, (-1, 8))[..., [0, 4, 1, 5, 2, 6, 3, 7]].flatten(1).T

    return pack(by_output(qweight)), scales.T, by_output(qzeros)


def words(*shape):
    return (integers(2**32, *shape) - 2**31).int()


def layer(n):
    return {"packed": words(n, 8), "scales": normal(n, 2, dtype=F16)}


def checkpoint(qweight, groups):
    """No zero point is stored as 15, which the first version of GPTQ's format cannot have."""
    qzeros = (integers(15, groups, 2, 8) << _NIBBLES).sum(-1).int()
    return {"qweight": qweight, "qzeros": qzeros, "scales": normal(groups, 16, dtype=F16)}


SAMPLES = {
    "linear_int4": [
        Sample({"x": normal(2, 64, dtype=F16), **layer(4)}, linear_int4, 2e-3),
        Sample(
            {
                "x": normal(2, 3, 64, dtype=F16),
                **layer(5),
                "zeros": integers(16, 5, 2, dtype=torch.uint8),
                "bias": normal(5, dtype=F16),
                "activation": "silu",
                "residual": normal(2, 3, 5, dtype=F16),
                "order": _SHUFFLED.int(),
            },
            linear_int4,
            2e-3,
        ),
    ],
    "gemv_int4": [Sample({**layer(4), "x": normal(64, dtype=F16)}, linear_int4)],
    "quantize_int4": [
        Sample({"weights": halves(8), "group_size": 32}, quantize_int4),
        Sample({"weights": halves(3), "group_size": 32, "zero_points": True}, quantize_int4),
    ],
    "int4_from_gptq": [
        Sample({**checkpoint(words(8, 16), 2), "g_idx": (_SHUFFLED // 32).int(), "group_size": 32}, int4_from_gptq),
        Sample({**checkpoint(words(8, 16), 1), "group_size": -1, "checkpoint_format": "gptq_v2"}, int4_from_gptq),
    ],
    "int4_from_awq": [Sample({**checkpoint(words(64, 2), 2), "group_size": 32}, int4_from_awq)],
}
