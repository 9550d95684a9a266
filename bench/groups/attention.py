"""Attention's forward pass in f16, in TFLOP/s, against cuDNN and against the kernels that come with Mosaic GPU.

A causal mask counts as half the work.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import geometric_mean
from typing import Any

import jax
import torch
from jax.experimental.pallas.ops.gpu import attention_mgpu
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from mosaic import kernels

from . import Result, Results, Row, isolated, overall
from .device import check, data_sets, normal, race, rates

SHAPES = [(4, 16, 4096, 128), (1, 16, 16384, 128), (4, 32, 4096, 64)]
TOLERANCE = 2e-3


def reference(q: Any, k: Any, v: Any, is_causal: bool) -> Any:
    """In float64, one head at a time."""
    heads = zip(*(tensor.flatten(0, 1) for tensor in (q, k, v)), strict=True)
    with sdpa_kernel(SDPBackend.MATH):
        answers = [scaled_dot_product_attention(*(x.double() for x in head), is_causal=is_causal) for head in heads]
    return torch.stack(answers).reshape(q.shape)


def cudnn(data: Sequence[Any], is_causal: bool) -> Any:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(*data, is_causal=is_causal)


def replay(function: Callable[..., Any], sets: Sequence[Any], laps: int) -> float:
    """The seconds of one call. JAX cannot be captured, but it submits far ahead of the device, so there are no gaps."""
    warm, timed = ([function(*data) for _ in range(laps) for data in sets] for _ in range(2))
    warm[-1].block_until_ready()
    start = time.perf_counter()
    timed[-1].block_until_ready()
    return (time.perf_counter() - start) / len(timed)


def mosaic_gpu(sets: Sequence[Any], is_causal: bool, expected: Any) -> dict[str, Callable[[int], float]]:
    """Its configurations. It wants positions before heads, and scales by nothing, so its copy of q is scaled."""
    head_dim = expected.shape[-1]
    own = [[x.transpose(1, 2).contiguous() for x in (q * head_dim**-0.5, k, v)] for q, k, v in sets]
    torch.cuda.synchronize()
    own = [[jax.dlpack.from_dlpack(x) for x in data] for data in own]

    def compiled(choice: tuple[Any, int, int]) -> Any:
        kernel, keys, stages = choice
        config = attention_mgpu.TuningConfig(64, keys, stages, use_schedule_barrier=True, causal=is_causal)
        try:
            return jax.jit(partial(kernel, config=config)).lower(*own[0]).compile()
        except ValueError as error:
            if "shared memory" not in str(error):
                raise
            return None

    forms = [attention_mgpu.attention] + [attention_mgpu.attention_with_pipeline_emitter] * (not is_causal)
    tiles = [(256, 2), (128, 2), (128, 4)] if head_dim == 64 else [(128, 2), (128, 3)]
    choices = [(kernel, *tile) for kernel in forms for tile in tiles]
    contestants: dict[str, Callable[[int], float]] = {}
    with ThreadPoolExecutor() as pool:
        for index, function in enumerate(filter(None, pool.map(compiled, choices))):
            result = torch.from_dlpack(function(*own[0]).block_until_ready())
            check("mosaic-gpu", result.transpose(1, 2), expected, 2 * TOLERANCE)
            contestants[f"mosaic-gpu/{index}"] = partial(replay, function, own)
    return contestants


def case(group: str, shape: tuple[int, int, int, int], is_causal: bool) -> Row:
    batch, heads, length, head_dim = shape
    sets = data_sets(lambda: list(normal(3, *shape, dtype=torch.float16)), 8 * batch * heads * length * head_dim)
    expected = reference(sets[0][0], sets[0][1], sets[0][2], is_causal)
    contestants: dict[str, Callable[[Any], Any]] = {
        "ours": lambda data: kernels.attention(*data, causal=is_causal),
        "cudnn": lambda data: cudnn(data, is_causal),
    }
    others = mosaic_gpu(sets, is_causal, expected) if group == "attention" else {}
    name = (
        f"{'' if group == 'attention' else 'attention '}{'x'.join(map(str, shape))} {'causal' if is_causal else 'full'}"
    )
    work = (2e-12 if is_causal else 4e-12) * batch * heads * length * length * head_dim
    return rates(group, name, "TFLOP/s", work, race(contestants, sets, expected, TOLERANCE, others))


def tuned(shape: tuple[int, int, int, int], is_causal: bool) -> list[Result]:
    return [(case("attention", shape, is_causal), [])]


def measure() -> Results:
    masks = {"full": False, "causal": True}
    cases = {f"attention {shape} {mask}": partial(tuned, shape, masks[mask]) for shape in SHAPES for mask in masks}
    ratios = []
    for row, failures in isolated.in_turn(cases):
        yield row, failures
        ratios += [row.ratio] if row else []
    what = "attention: ours / the better peer, the geometric mean"
    yield None, [overall(what, geometric_mean, ratios, len(cases), (0.95, 1.05))]
