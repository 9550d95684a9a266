"""Arguments that fit an operator's schema, and that its plan must refuse."""

import numpy as np
import pytest

import mosaic
from mosaic import kernels

X, IDS, HEADS = np.ones((3, 8), np.float16), np.zeros(3, np.int64), np.ones((1, 4, 3, 8), np.float16)
TABLE, UNIFORM = X[:, :4], np.zeros(3, np.float32)

MISTAKES = [
    ("cos", lambda: kernels.rope(HEADS, X, X)),
    ("cos", lambda: kernels.rope(HEADS, TABLE[:2], TABLE[:2])),
    ("cos", lambda: kernels.rope(HEADS.astype(np.float32), TABLE, TABLE)),
    ("cos", lambda: kernels.split_rope(HEADS, X, X, kv_heads=1)),
    ("padding_idx", lambda: kernels.embedding(IDS, X, padding_idx=3)),
    ("label_smoothing", lambda: kernels.cross_entropy(X, IDS, label_smoothing=1.5)),
    ("chunk", lambda: kernels.linear_cross_entropy(X, X, IDS, chunk=0)),
    ("epsilon", lambda: kernels.add_rms_norm(X, X, epsilon=-1.0)),
    ("uniform", lambda: kernels.sample(X)),
    ("logits", lambda: kernels.sample(X[:, :0], UNIFORM)),
    ("temperature", lambda: kernels.sample(X, UNIFORM, temperature=float("nan"))),
    ("top_k", lambda: kernels.sample(X, UNIFORM, top_k=0)),
    ("top_p", lambda: kernels.sample(X, UNIFORM, top_p=1.1)),
]


@pytest.mark.parametrize(("name", "call"), MISTAKES)
def test_the_error_names_the_argument(name, call):
    with pytest.raises(mosaic.ArgumentError, match=f"`{name}`"):
        call()


@pytest.mark.parametrize(
    ("position", "page", "message"),
    [(9, 0, "`cos` has 9 rows"), (4, 0, "the cache has room for 4"), (3, 2, "names page 2"), (3, -1, "names page -1")],
)
def test_an_append_outside_the_cache_is_a_failed_check(position, page, message):
    token, table, caches = HEADS[:, :, :1], np.ones((9, 4), np.float32), np.zeros((2, 2, 4, 4, 8), np.float16)
    with pytest.raises(mosaic.Error, match=message):
        kernels.rope_append(token, token, token, table, table, np.int32([[position]]), *caches, np.int32([[page]]))
    assert not caches.any()
