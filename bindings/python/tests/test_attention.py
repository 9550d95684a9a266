"""What attention promises beyond its values, which `samples/attention.py` has."""

import math

import pytest
from conftest import ON_GPU

import mosaic
from mosaic import flex, kernels

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
sdpa = torch.nn.functional.scaled_dot_product_attention
DEVICE = "cuda" if ON_GPU else "cpu"


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE, dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def with_gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs)
    return out.detach(), *torch.autograd.grad(out, inputs, out.detach())


def assert_close(found, expected):
    for got, wanted in zip(found, expected, strict=True):
        torch.testing.assert_close(got.double(), wanted.double(), rtol=0, atol=1e-2 * wanted.abs().max().item())


def test_any_view_has_the_gradients_of_pytorch():
    q = normal(1, 4, 33, 65)[..., 1::2]
    k, v = normal(1, 1, 32, 33).mT.expand(1, 4, 33, 32), normal(1, 4, 34, 35)[:, :, 1:, 3:]
    found = with_gradients(lambda *inputs: kernels.attention(*inputs, causal=True), q, k, v)
    assert_close(
        found, with_gradients(lambda *inputs: sdpa(*inputs, is_causal=True), q.double(), k.double(), v.double())
    )


def test_huge_scores_have_finite_and_right_gradients():
    q, k, v = (
        torch.full((1, 1, 3, 32), 3e4, device=DEVICE).half(),
        torch.full((1, 1, 40, 32), -3e4, device=DEVICE).half(),
        normal(1, 1, 40, 32),
    )
    found = with_gradients(lambda *inputs: kernels.attention(*inputs, causal=True), q, k, v)
    assert all(x.isfinite().all() for x in found)
    weights = torch.ones(3, 40, device=DEVICE).tril(37)
    assert_close(found[3:], [(weights / weights.sum(1, keepdim=True)).T @ found[0].float()])


def test_dropout_drops_its_share_and_the_gradient_drops_the_same():
    (q, k, v), seed = normal(3, 2, 2, 64, 64), torch.tensor([7], device=DEVICE)

    def kept(seed):
        identity = torch.eye(64, device=DEVICE).half().expand(2, 2, 64, 64)
        return kernels.attention(0 * q, k, identity, dropout=0.25, seed=seed).double() * 64

    factors = kept(seed)
    assert sorted(factors.unique().tolist()) == pytest.approx([0, 4 / 3], abs=1e-3)
    centred = torch.stack([factors, kept(seed + 1)]) - 1
    # Each mean is of 16,384 independent numbers, and these are five standard deviations.
    assert centred[0].mean().abs() < 0.023
    assert all((centred * centred.roll(1, axis)).mean().abs() < 0.014 for axis in range(5))
    found = with_gradients(lambda *inputs: kernels.attention(*inputs, dropout=0.25, seed=seed), q, k, v)
    assert_close(
        found,
        with_gradients(lambda q, k, v: (q @ k.mT / 8).softmax(-1) * factors @ v, q.double(), k.double(), v.double()),
    )
    draws = [kernels.attention(q, k, v, dropout=0.25) for _ in range(2)]
    assert not torch.equal(*draws)


def test_a_sequence_does_not_depend_on_its_batch():
    length = 3000 if ON_GPU else 140
    (q, k, v), starts = normal(3, 1, 2, length + 37, 32), ints(0, 37, length + 37)

    def alone(*inputs):
        return kernels.attention(*inputs, causal=True)

    expected = with_gradients(alone, *(x[:, :, 37:] for x in (q, k, v)))
    packed = with_gradients(
        lambda *x: kernels.attention(*x, causal=True, query_starts=starts, key_starts=starts), q, k, v
    )
    assert all(torch.equal(got[:, :, 37:], wanted) for got, wanted in zip(packed, expected, strict=True))
    batch = with_gradients(alone, *(torch.cat([x[:, :, :length], x[:, :, 37:]]) for x in (q, k, v)))
    assert all(torch.equal(got[1:], wanted) for got, wanted in zip(batch, expected, strict=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_what_follows_a_sequence_reaches_none_of_its_gradients(dtype):
    (q, k, v), starts = normal(3, 1, 1, 40, 32, dtype=dtype), ints(0, 15, 40)
    expected = with_gradients(sdpa, *(x[:, :, :15].double() for x in (q, k, v)))
    q[:, :, 15:] = k[:, :, 15:] = v[:, :, 15:] = math.nan
    packed = with_gradients(lambda *x: kernels.attention(*x, query_starts=starts, key_starts=starts), q, k, v)
    assert_close([x[:, :, :15] for x in packed], expected)
    padded = with_gradients(lambda *x: kernels.attention(*x, key_lengths=ints(15)), q[:, :, :15], k, v)
    assert_close([x[:, :, :15] for x in padded], expected)
    assert not any(x[:, :, 15:].any() for x in padded)


def test_invariant_decoding_does_not_depend_on_its_batch():
    q, (k, v), lengths = normal(3, 2, 32), normal(2, 3, 1, 1500, 32), ints(1500, 700, 9)
    alone = kernels.decode_attention(q[1:2], k[1:2, :, :700], v[1:2, :, :700], batch_invariant=True)
    assert torch.equal(kernels.decode_attention(q, k, v, lengths, batch_invariant=True)[1:2], alone)


def test_blocks_that_a_mask_hides_are_never_read():
    q, k, v = normal(1, 1, 16, 32), *normal(2, 1, 1, 384, 32)
    mask = torch.arange(384, device=DEVICE) // 128 != 1
    expected = with_gradients(lambda *inputs: sdpa(*inputs, mask[None]), q.double(), k.double(), v.double())
    # The backward pass would spread these.
    k[:, :, ~mask] = v[:, :, ~mask] = math.nan
    assert_close(with_gradients(lambda *inputs: kernels.attention(*inputs, mask=mask), q, k, v)[:2], expected[:2])


def test_no_queries_or_no_keys_give_zeros():
    for queries, keys in [(0, 5), (5, 0)]:
        found = with_gradients(kernels.attention, normal(1, 1, queries, 32), *normal(2, 1, 1, keys, 32))
        assert not any(x.any() for x in found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "`window` must be positive"),
        ({"softcap": -1.0}, "`softcap` is -1"),
        ({"dropout": 1.5}, "`dropout` is 1.5"),
        ({"bias": torch.zeros(8, 9)}, "`bias` has the shape"),
        ({"key_lengths": torch.zeros(2, dtype=torch.int32)}, "`key_lengths` has the shape"),
        ({"score_mod": "add score"}, "`score_mod` ends before"),
        ({"mask_mod": "lt table1 key 3"}, "`mask_mod` uses `table1`, which is not given"),
        ({"query_starts": torch.tensor([0, 9])}, "`query_starts` must rise from 0 to 8"),
        ({"key_lengths": torch.tensor([-1])}, "`key_lengths`"),
    ],
)
def test_a_mistake_names_its_argument(options, message):
    options = {name: it.to(DEVICE) if torch.is_tensor(it) else it for name, it in options.items()}
    with pytest.raises(mosaic.Error, match=message):
        kernels.attention(*normal(3, 1, 1, 8, 32), **options)
        if ON_GPU:
            torch.cuda.synchronize()
            kernels.attention(*normal(3, 1, 1, 8, 32))


def test_a_closure_that_cannot_be_traced_says_why():
    with pytest.raises(mosaic.Error, match="cannot branch"):
        flex.options(mask_mod=lambda batch, head, query, key: query > key and key > 0)
    with pytest.raises(mosaic.Error, match="cannot call `erf`"):
        flex.options(lambda score, *_: torch.erf(score))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_memory_grows_only_with_the_length():
    options, peaks = flex.options(mask_mod=lambda batch, head, query, key: query // 1000 == key // 1000), []
    for length in (1 << 15, 1 << 18):
        inputs = normal(3, 1, 1, length, 64)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = with_gradients(lambda *inputs: kernels.attention(*inputs, **options), *inputs)[0][:, :, 5000:6000].clone()
        peaks.append(torch.cuda.max_memory_allocated() - before)
        assert_close([out], [sdpa(*inputs[..., 5000:6000, :].double())])
    assert peaks[1] < 9 * peaks[0]
