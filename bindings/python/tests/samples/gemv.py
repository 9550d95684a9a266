import torch

from . import Sample, integers, normal

F16 = torch.float16
_K = torch.arange(64)
_WORD, _SHIFT = _K // 32 * 4 + _K // 2 % 4, 16 * (_K % 2) + 4 * (_K // 8 % 4)


def gemv_int4(packed, scales, x):
    return (((packed[:, _WORD] >> _SHIFT & 15) - 8) * scales.repeat_interleave(32, 1)) @ x


def quantize_int4(weights, group_size):
    """For weights that are levels times a half, with -8 and 7 in each group."""
    packed = torch.zeros(len(weights), 8, dtype=torch.int64).index_add(1, _WORD, (weights * 2 + 8).long() << _SHIFT)
    return packed.int(), torch.full((len(weights), 64 // group_size), 0.5)


SAMPLES = {
    "gemv": [Sample({"weights": normal(6, 40), "x": normal(40)}, lambda weights, x: weights @ x)],
    "gemv_int4": [
        Sample(
            {
                "packed": integers(2**31, 4, 8, dtype=torch.int32),
                "scales": normal(4, 2, dtype=F16),
                "x": normal(64, dtype=F16),
            },
            gemv_int4,
        )
    ],
    "quantize_int4": [
        Sample(
            {"weights": (((_K * 3 + torch.arange(4)[:, None]) % 16 - 8) / 2).to(F16), "group_size": 32}, quantize_int4
        )
    ],
}
