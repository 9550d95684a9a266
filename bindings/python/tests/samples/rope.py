import torch

from . import Sample, integers, normal

TABLES = ["cos", "sin"]


def rope(x, cos, sin, positions=None, interleaved=False, inverse=False):
    batch, _, tokens, _ = x.shape
    rows = (torch.arange(tokens) if positions is None else positions.clamp(0)).expand(batch, -1)
    cos, sin = (table.expand(batch, -1, -1)[torch.arange(batch)[:, None], rows][:, None] for table in (cos, sin))
    pairs, sin = cos.shape[-1], -sin if inverse else sin
    rotated, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    a, b = (rotated[..., ::2], rotated[..., 1::2]) if interleaved else rotated.chunk(2, -1)
    return torch.cat(
        [torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).flatten(-2), rest], -1
    )


def split_rope(qkv, kv_heads, **angles):
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    return rope(q, **angles), rope(k, **angles), v


def rope_append(q, k, v, k_cache, v_cache, page_table=None, **angles):
    for sequence, token in (angles["positions"] >= 0).nonzero().tolist():
        page, slot = divmod(int(angles["positions"][sequence, token]), k_cache.shape[2])
        page = sequence if page_table is None else page_table[sequence, page]
        for cache, new in [(k_cache, rope(k, **angles)), (v_cache, v)]:
            cache[page, :, slot] = new[sequence, :, token]
    return rope(q, **angles)


def heads(count, head_dim=16, dtype=torch.float32):
    """Two sequences of three tokens, which come before the heads in memory."""
    return normal(2, 3, count, head_dim, dtype=dtype).transpose(1, 2)


def tables(*shape, dtype=torch.float32):
    return {name: normal(*shape, dtype=dtype) for name in TABLES}


def appended(pages, slots):
    caches = {"k_cache": normal(pages, slots, 2, 16).transpose(1, 2), "v_cache": normal(pages, 2, slots, 24)}
    positions = torch.tensor([[-1, 0, 1], [3, 4, 5]])
    return {"q": heads(4), "k": heads(2), "v": heads(2, 24), **tables(6, 8), "positions": positions, **caches}


SAMPLES = {
    "rope": [
        Sample({"x": heads(4), **tables(3, 8)}, rope, constants=TABLES),
        Sample(
            {"x": heads(5, 23), **tables(9, 10), "positions": integers(9, 3), "interleaved": True, "inverse": True},
            rope,
            constants=TABLES,
        ),
        Sample({"x": heads(9, 96, torch.bfloat16), **tables(2, 3, 24, dtype=torch.bfloat16)}, rope, constants=TABLES),
    ],
    "split_rope": [Sample({"qkv": heads(8), **tables(3, 8), "kv_heads": 2}, split_rope, constants=TABLES)],
    "rope_append": [
        Sample(appended(2, 6), rope_append),
        Sample(appended(4, 4) | {"page_table": torch.tensor([[2, 3], [1, 0]], dtype=torch.int32)}, rope_append),
    ],
}
