import torch
from torch.nn import functional

from . import Sample, normal
from .rope import rope

BF16, F16 = torch.bfloat16, torch.float16


def normed(x, norm_weight=None, epsilon=1e-5, constant_weights=False):
    return x if norm_weight is None else functional.rms_norm(x, x.shape[-1:], norm_weight, epsilon)


def decode_linear(x, weight, bias=None, residual=0, **norm):
    return functional.linear(normed(x, **norm), weight, bias) + residual


def decode_glu(x, gate_weight, up_weight, activation="silu", **norm):
    return getattr(functional, activation)(normed(x, **norm) @ gate_weight.T) * (normed(x, **norm) @ up_weight.T)


def decode_rope_attention(q, k, v, cos, sin, positions, k_cache, v_cache, page_table=None, scale=None):
    q, k = (rope(x[:, :, None], cos, sin, positions[:, None].long())[:, :, 0] for x in (q, k))
    out = torch.zeros_like(q)
    for sequence in (positions >= 0).nonzero().flatten().tolist():
        position, pages = int(positions[sequence]), [sequence] if page_table is None else page_table[sequence].tolist()
        page, slot = divmod(position, k_cache.shape[2])
        k_cache[pages[page], :, slot], v_cache[pages[page], :, slot] = k[sequence], v[sequence]
        seen = (cache[pages].transpose(0, 1).flatten(1, 2)[:, : position + 1] for cache in (k_cache, v_cache))
        query = q[sequence, :, None]
        out[sequence] = functional.scaled_dot_product_attention(query, *seen, scale=scale, enable_gqa=True)[:, 0]
    return out


def tensors(dtype, **shapes):
    return {name: normal(*shape, dtype=dtype) for name, shape in shapes.items()}


def token(pages, slots):
    caches = tensors(F16, k_cache=(pages, 2, slots, 16), v_cache=(pages, 2, slots, 16))
    new = tensors(F16, q=(2, 4, 16), k=(2, 2, 16), v=(2, 2, 16)) | tensors(torch.float32, cos=(6, 8), sin=(6, 8))
    return new | {"positions": torch.tensor([5, -1], dtype=torch.int32)} | caches


SAMPLES = {
    "decode_linear": [
        Sample(tensors(F16, x=(2, 32), weight=(6, 32), bias=(6,), norm_weight=(32,), residual=(2, 6)), decode_linear),
        Sample(tensors(BF16, x=(2, 3, 32), weight=(8, 32), norm_weight=(32,), residual=(2, 3, 8)), decode_linear),
    ],
    "decode_glu": [
        Sample(tensors(F16, x=(2, 32), gate_weight=(6, 32), up_weight=(6, 32), norm_weight=(32,)), decode_glu),
        Sample(tensors(BF16, x=(32,), gate_weight=(5, 32), up_weight=(5, 32)) | {"activation": "gelu"}, decode_glu),
    ],
    "decode_rope_attention": [
        Sample(token(2, 6), decode_rope_attention),
        Sample(
            token(4, 4) | {"page_table": torch.tensor([[2, 3], [1, 0]], dtype=torch.int32), "scale": 0.5},
            decode_rope_attention,
        ),
    ],
}
