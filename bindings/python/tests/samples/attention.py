import math

import torch
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

from mosaic import flex

from . import Sample, normal

HALF = torch.float16


def heads(batch, count, length, head_dim, dtype=HALF):
    """The positions come before the heads in memory."""
    return normal(batch, length, count, head_dim, dtype=dtype).transpose(1, 2)


def inputs(queries=40, keys=70, head_dims=(32, 32), batch=1, counts=(2, 1), dtype=HALF):
    k, v = (heads(batch, counts[1], keys, head_dim, dtype) for head_dim in head_dims)
    return {"q": heads(batch, counts[0], queries, head_dims[0], dtype), "k": k, "v": v}


def one_sequence(q, k, v, index, options):
    """The result and the log-sum-exp. The axes of each tensor are the head, the position and head_dim."""
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    scale = options.get("scale", q.shape[-1] ** -0.5)
    scores = q @ k.mT * scale
    place = (
        torch.tensor(index),
        torch.arange(len(q))[:, None, None],
        torch.arange(q.shape[1])[:, None],
        torch.arange(k.shape[1]),
    )
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    scores = options.get("change", lambda score, *_: score)(scores, *place)
    for name in ("bias", "mask"):
        if name in options:
            whole = options[name][(None,) * (4 - options[name].ndim)]
            own = whole[min(index, len(whole) - 1), ..., : max(k.shape[1], whole.shape[-1] == 1)]
            scores = scores + own if name == "bias" else scores.masked_fill(~own, -math.inf)
    ahead = place[3] - place[2] - (0 if options.get("alignment") == "top_left" else k.shape[1] - q.shape[1])
    window = options.get("window", math.inf)
    counts = (ahead > -window) & (ahead <= (0 if options.get("causal") else options.get("lookahead", window - 1)))
    scores = scores.masked_fill(~(counts & options.get("keep", lambda *_: True)(*place)), -math.inf)
    sinks = options.get("sinks", torch.full((len(q),), -math.inf))[:, None, None].expand(-1, q.shape[1], 1)
    scores = torch.cat([scores, sinks], -1)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    weights = scores.softmax(-1).masked_fill(is_empty, 0)[..., :-1]
    return weights @ v, scores.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)


def split(x, starts):
    return list(x) if starts is None else x[0].split(starts.diff().tolist(), 1)


def attention(q, k, v, query_starts=None, key_starts=None, key_lengths=None, page_table=None, **options):
    if page_table is not None:
        k, v = (x[page_table.long()].transpose(1, 2).flatten(2, 3) for x in (k, v))
    results = []
    for index, (own, *theirs) in enumerate(
        zip(split(q, query_starts), split(k, key_starts), split(v, key_starts), strict=True)
    ):
        length = None if key_lengths is None else key_lengths[index]
        results.append(one_sequence(own, *(x[:, :length] for x in theirs), index, options))
    out, lse = (
        torch.stack(it) if query_starts is None else torch.cat(it, 1)[None] for it in zip(*results, strict=True)
    )
    return (out, lse) if options.get("return_log_sum_exp") else out


def decode_attention(q, k, v, lengths=None, **options):
    return attention(q[:, :, None], k, v, key_lengths=lengths, **options)[:, :, 0]


def attention_fp8(q, k, v, **options):
    scaled = []
    for x, name, starts in [(q, "q", "query_starts"), (k, "k", "key_starts"), (v, "v", "key_starts")]:
        scale = torch.atleast_2d(options.get(f"{name}_scale", torch.ones(1)))
        if starts in options and len(scale) > 1:
            scaled.append(x * scale.repeat_interleave(options[starts].diff(), 0).T[..., None])
        else:
            scaled.append(x * scale[..., None, None])
    return attention(*scaled, **options)


def in_fp8(arguments):
    """Each weight keeps four bits."""
    narrow = {name: arguments[name].to(torch.float8_e4m3fn) for name in "qkv"}
    return Sample(arguments | narrow, attention_fp8, tolerance=4e-2)


def with_closures(arguments, change=None, keep=None):
    closures = {name: closure for name, closure in {"change": change, "keep": keep}.items() if closure}
    options = flex.options(change, keep)
    tables = [name for name in options if name.startswith("table")]
    return Sample(arguments | options, lambda **given: attention(**given, **closures), constants=tables)


def paged(lengths, page_size, head_dims=(32, 32)):
    """A cache whose unused positions hold NaNs, as do the pages that unused entries of the table name."""
    most = -(-max(lengths) // page_size) + 1
    table = torch.arange(len(lengths) * most).flip(0).view(-1, most).int()
    is_used = torch.arange(most * page_size) < torch.tensor(lengths)[:, None]
    caches = [heads(table.numel(), 2, page_size, head_dim) for head_dim in head_dims]
    for cache in caches:
        cache.masked_fill_(~is_used.view(-1, 1, page_size, 1).flip(0), math.nan)
    return {"k": caches[0], "v": caches[1], "page_table": table}


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


SLOPES, DISTANCES, DOCUMENT = normal(2) / 8, normal(2, 40), (torch.arange(300) >= 140) * 2**32
PADDING = torch.zeros(2, 1, 40, 70).masked_fill(torch.arange(40)[:, None] < 3, torch.finfo(torch.float32).min)

SAMPLES = {
    "attention": [
        Sample(inputs(20, 24, batch=2, counts=(2, 2)) | {"causal": True}, attention),
        Sample(inputs(70, 40, (20, 6)) | {"causal": True, "alignment": "top_left", "scale": -0.3}, attention),
        Sample(inputs(140, 150, (96, 128), dtype=torch.bfloat16) | {"window": 30, "lookahead": 3}, attention),
        Sample(inputs() | {"sinks": normal(2), "softcap": 1.5, "return_log_sum_exp": True}, attention),
        Sample(inputs(batch=2) | {"bias": normal(2, 40, 70), "mask": normal(2, 1, 1, 70) > -1}, attention),
        Sample(inputs(batch=2) | {"bias": normal(2, 1, 1, 70), "key_lengths": ints(70, 9), "causal": True}, attention),
        # The least float hides nothing where it fills a row.
        Sample(inputs(batch=2) | {"bias": PADDING}, attention),
        Sample(
            inputs(150, 60, batch=1)
            | {"query_starts": ints(0, 9, 9, 150), "key_starts": ints(0, 30, 35, 60), "causal": True},
            attention,
        ),
        Sample(inputs(dtype=torch.float32) | {"causal": True, "window": 9}, attention),
        with_closures(
            inputs(),
            lambda s, b, h, q, k: torch.relu(s) + torch.sigmoid(s) * (q > 9).to(torch.float32),
            and_masks(noop_mask, or_masks(lambda b, h, q, k: k < 4, lambda b, h, q, k: q >= k)),
        ),
        with_closures(
            inputs() | {"causal": True, "window": 40}, lambda s, b, h, q, k: s * 0.5 + SLOPES[h] * torch.abs(q - k)
        ),
        with_closures(
            inputs(40, 40) | {"causal": True},
            lambda s, b, h, q, k: torch.where(k % 3 == 0, s.tanh(), s) + DISTANCES[h, q - k],
        ),
        with_closures(
            inputs(300, 300, counts=(1, 1)), keep=lambda b, h, q, k: (DOCUMENT[q] == DOCUMENT[k]) & (k // 7 != 2)
        ),
        Sample(
            {"q": heads(1, 4, 50, 32), "query_starts": ints(0, 45, 50), "key_lengths": ints(45, 77), "causal": True}
            | paged([45, 77], 16),
            attention,
            constants=["q", "k", "v"],
        ),
    ],
    "attention_fp8": [
        in_fp8(inputs(20, 24, batch=2, counts=(2, 2)) | {"causal": True}),
        in_fp8(
            inputs(140, 300, (128, 128), counts=(4, 2))
            | {"q_scale": normal(4), "k_scale": normal(), "v_scale": normal(1, 2), "out_dtype": HALF, "window": 200}
        ),
        in_fp8(inputs(9, 70, (200, 250)) | {"sinks": normal(2), "softcap": 1.5, "return_log_sum_exp": True}),
        in_fp8(
            inputs(150, 190, (64, 64))
            | {"query_starts": ints(0, 9, 9, 150), "key_starts": ints(0, 30, 35, 190), "causal": True}
            | {"k_scale": normal(3, 1), "v_scale": normal(3, 1)}
        ),
        in_fp8(
            {"q": heads(1, 4, 50, 32), "query_starts": ints(0, 45, 50), "key_lengths": ints(45, 77), "causal": True}
            | paged([45, 77], 16)
        ),
    ],
    "decode_attention": [
        Sample(
            inputs(1, 70, batch=2) | {"q": normal(2, 2, 32, dtype=HALF), "lengths": ints(70, 3)},
            decode_attention,
            constants=["q", "k", "v"],
        ),
        Sample(
            inputs(1, 600, (80, 20))
            | {
                "q": normal(1, 2, 80, dtype=HALF),
                "window": 550,
                "softcap": 2.0,
                "sinks": normal(2),
                "batch_invariant": True,
            },
            decode_attention,
            constants=["q", "k", "v", "sinks"],
        ),
        Sample(
            {"q": normal(3, 6, 64, dtype=HALF), "lengths": ints(300, 0, 17, dtype=torch.int64), "window": 290}
            | paged([300, 0, 17], 12, (64, 32)),
            decode_attention,
            constants=["q", "k", "v"],
        ),
    ],
}
