"""The time from the plain matmul's MLIR, and from its twin's source, to the first result, with nothing in any cache."""

import torch
import triton

import mosaic

from .. import AtMost, Results, Row, medians, timed
from .matmul import ours, twin
from .own import emitted
from .twins.matmul import matmul

ROUNDS = 5
SIZE = 512


def measure() -> Results:
    # Small integers, so that every sum is exact.
    a, b, c = data = torch.randint(-1, 2, (3, SIZE, SIZE), device="cuda").bfloat16()
    text, expected = emitted()["matmul", "matmul,m=128,n=256"], (a.float() @ b.float()).bfloat16()

    def with_mosaic() -> None:
        ours({"m": 128, "n": 256}, mosaic.compile(text, device="cuda", cache="none").kernel("matmul"), data)

    def with_triton() -> None:
        matmul.device_caches.clear()
        with triton.knobs.compilation.scope():
            triton.knobs.compilation.always_compile = True
            twin(128, 256, 8, 4, data)

    def milliseconds(side: str) -> float:
        c.zero_()
        seconds = timed(with_mosaic if side == "ours" else with_triton) + timed(torch.cuda.synchronize)
        assert torch.equal(c, expected), "the answer is wrong"
        return seconds * 1e3

    times = medians(ROUNDS, {"ours": lambda: milliseconds("ours"), "triton": lambda: milliseconds("triton")})
    row = Row("compile", "plain matmul", "ms", times.pop("ours"), times)
    yield row, [AtMost("ours / triton", row.ours / row.peers["triton"], 0.7)]
