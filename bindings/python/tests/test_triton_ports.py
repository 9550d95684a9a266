"""The Triton twins of the benchmarks' ports give right answers on the simulator, and draw no report."""

import math
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from triton import cdiv  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

import mosaic.triton  # noqa: E402

TWINS = Path(__file__).parents[3] / "bench/groups/ports/twins"
LOG2_E = math.log2(math.e)
descriptor = TensorDescriptor.from_tensor


@pytest.fixture(autouse=True)
def hopper():
    torch.manual_seed(0)
    with mosaic.triton.simulated():
        yield


def twins(name):
    return SimpleNamespace(**runpy.run_path(str(TWINS / f"{name}.py")))


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def assert_close(got, expected, tolerance=2e-2):
    torch.testing.assert_close(got.float(), expected.float(), rtol=0, atol=tolerance * expected.abs().max().item())


def test_matmul():
    a, b, c = normal(200, 264), normal(264, 136), normal(200, 136)
    maps = map(descriptor, (a, b, c), [[128, 64], [64, 128], [128, 128]])
    twins("matmul").matmul[(4,)](*maps, 200, 136, 264, 128, 128, num_warps=8, num_stages=3)
    assert_close(c, a.float() @ b.float())


def test_persistent_matmul():
    x, w, bias, y = normal(200, 136), normal(136, 136), normal(136), normal(200, 136)
    x_map, w_map, y_map = map(descriptor, (x, w, y), [[64, 64]] * 3)
    twins("persistent_matmul").linear[(5,)](x_map, w_map, bias, y_map, 200, 136, 136, 64, 64, num_stages=3)
    assert_close(y, torch.nn.functional.silu(x.float() @ w.float().T + bias))


def scores_of(q, k, is_causal):
    scores = q.float() @ k.float().mT / 8
    return scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -math.inf) if is_causal else scores


def test_attention():
    (q, k, v, out), lse = normal(4, 2, 200, 64), torch.zeros(2, 200)
    maps = map(descriptor, (q, k, v, out), [[1, 64, 64]] * 4)
    twins("attention").attention[4, 2](*maps, lse, 200, LOG2_E / 8, 64, 64, 64, True, num_stages=2)
    scores = scores_of(q, k, True)
    assert_close(out, scores.softmax(-1) @ v.float())
    assert_close(lse, scores.logsumexp(-1) * LOG2_E)


def test_attention_backward():
    q, k, v, d_out, d_q, d_k, d_v = normal(7, 1, 150, 64)
    leaves = [tensor.float().requires_grad_() for tensor in (q, k, v)]
    scores = scores_of(*leaves[:2], True)
    out = scores.softmax(-1) @ leaves[2]
    out.backward(d_out.float())
    lse, delta, kernels = scores.detach().logsumexp(-1) * LOG2_E, torch.zeros(1, 150), twins("attention_backward")

    def maps(*tensors):
        return [descriptor(tensor, [1, 64, 64]) for tensor in tensors]

    rest = 150, LOG2_E / 8, 64, 64, 64
    kernels.of_queries[3, 1](*maps(q, k, v, out.detach().bfloat16(), d_out), lse, delta, *maps(d_q), *rest)
    kernels.of_keys[3, 1](*maps(q, k, v, d_out), lse, delta, *maps(d_k, d_v), *rest, num_stages=2)
    for got, leaf in zip((d_q, d_k, d_v), leaves, strict=True):
        assert_close(got, leaf.grad)


def test_cross_entropy():
    logits, targets, losses, gradients = normal(5, 1000), torch.randint(1000, (5,)), torch.zeros(5), normal(5, 1000)
    twins("cross_entropy").cross_entropy[(5,)](logits, targets, losses, gradients, 1000, 512)
    assert_close(losses, torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none"), 1e-4)
    assert_close(gradients, logits.float().softmax(1) - torch.nn.functional.one_hot(targets, 1000), 1e-2)


def philox(seed, counter):
    """Philox4x32-10."""
    words, key = [counter, 0, 0, 0], [seed, 0]
    for _ in range(10):
        (high, low), (other_high, other_low) = (
            divmod(0xD2511F53 * words[0], 2**32),
            divmod(0xCD9E8D57 * words[2], 2**32),
        )
        words = [other_high ^ words[1] ^ key[0], other_low, high ^ words[3] ^ key[1], low]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return words


def test_dropout():
    x, y = normal(2, 2500)
    twins("dropout").dropout[(3,)](x, y, 2500, 0.25, 7, 1024)
    kept = torch.tensor([word >> 8 >= 2**22 for counter in range(625) for word in philox(7, counter)])
    assert_close(y, kept * x.float() / 0.75, 1e-2)


def test_experts():
    x, w, gates, y = normal(50, 72), normal(2, 80, 72), torch.rand(100), normal(100, 80)
    owner_of = torch.arange(100) % 2
    slots = torch.full((2, 64), -1, dtype=torch.int32)
    slots[:, :50] = torch.arange(100).view(50, 2).T
    tensors = x, descriptor(w, [1, 64, 64]), gates, slots, torch.tensor([0, 1], dtype=torch.int32), y
    twins("experts").experts[(4,)](*tensors, 128, 80, 72, 64, 64, 2, num_stages=3)
    assert_close(y, torch.einsum("sk,snk->sn", x.float().repeat_interleave(2, 0), w.float()[owner_of]) * gates[:, None])


def test_layer_norm():
    (x, dy, y, dx), (weight, bias), kernels = normal(4, 11, 768), normal(2, 768), twins("layer_norm")
    moments, parts, sums = torch.zeros(22), torch.zeros(6, 768), torch.zeros(2 * 768)
    kernels.forward[(11,)](x, weight, bias, y, moments, 1e-5, 768, 1024)
    kernels.backward[(3,)](x, dy, weight, moments, dx, parts, 11, 768, 1024, 3)
    kernels.sum_columns[(48,)](parts, sums, 3, 2 * 768, num_warps=8)
    leaves = [tensor.float().requires_grad_() for tensor in (x, weight, bias)]
    expected = torch.nn.functional.layer_norm(leaves[0], (768,), *leaves[1:])
    expected.backward(dy.float())
    for got, wanted in zip((y, dx, *sums.view(2, -1)), (expected.detach(), *(it.grad for it in leaves)), strict=True):
        assert_close(got, wanted)


def test_linear_attention():
    (q, k, v, out), rates = normal(4, 2, 150, 64), torch.tensor([-0.05, -0.01])
    *inputs, output = map(descriptor, (q, k, v, out), [[1, 64, 64]] * 4)
    twins("linear_attention").retention[1, 2](*inputs, rates, output, 150, 64, 64, 64, num_stages=2)
    gaps = torch.arange(150)[:, None] - torch.arange(150)
    assert_close(out, (q.float() @ k.float().mT * torch.exp2(gaps * rates[:, None, None])).tril() @ v.float())


def test_paged_attention():
    (q, out), (k, v), kernels = normal(2, 2, 4, 64), normal(2, 20 * 16, 1, 64), twins("paged_attention")
    pages, lengths = torch.randperm(20).view(2, 10).int(), torch.tensor([150, 70], dtype=torch.int32)
    parts, lse = torch.zeros(2, 2, 4, 64), torch.zeros(2, 2, 4)
    kernels.attend[2, 1, 2](q, k, v, pages, lengths, parts, lse, LOG2_E / 8, 10, 4, 32, 64, num_stages=3)
    kernels.join[2, 4](parts, lse, out, 2, 64)
    for sequence, length in enumerate(lengths):
        slots = (16 * pages[sequence, :, None] + torch.arange(16)).flatten()[:length]
        assert_close(out[sequence], scores_of(q[sequence], k[slots, 0], False).softmax(-1) @ v[slots, 0].float())


def test_scan_and_radix_sort():
    keys, kernels = torch.randint(2**31, (1500,), dtype=torch.int32), twins("radix_sort")
    sums = torch.zeros_like(keys)
    kernels.scan[(6,)](keys, sums, torch.zeros(6, dtype=torch.int64), 1500, 256, 128)
    assert torch.equal(sums, keys.cumsum(0).int())

    counts, states = torch.zeros(1024, dtype=torch.int32), torch.zeros(4, 4 * 256, dtype=torch.int32)
    kernels.histogram[4, 2](keys, counts, 1500, 512)
    kernels.digit_starts[(4,)](counts, states, states.stride(0))
    source = keys
    for byte in range(4):
        target = torch.zeros_like(keys)
        kernels.onesweep[(cdiv(1500, 512),)](source, target, states[byte], 1500, 8 * byte, 512)
        source = target
    assert torch.equal(source, keys.sort().values)


def test_top_k_sampling():
    x, u, y = normal(3, 700), torch.rand(3), torch.zeros(3, dtype=torch.int32)
    twins("top_k_sampling").sample[(3,)](x, u, y, 700, LOG2_E, 12, 16, 256)
    values, ids = (part[:, :12] for part in x.float().sort(stable=True, descending=True))
    ranks = (values.softmax(1).cumsum(1) < u[:, None]).sum(1)
    assert y.tolist() == ids[range(3), ranks].tolist()
