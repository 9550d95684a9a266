"""The plain matmul on views that TMA cannot take, against cuBLAS. These have no targets."""

from functools import partial
from typing import Any

import torch

from .. import Results
from ..device import data_sets, normal, race, rates
from .matmul import ours
from .own import variants

N = 4096
CASES = {
    "B a transposed view": lambda: (normal(N, N), normal(N, N).T, normal(N, N)),
    "K odd": lambda: (normal(N, N + 1), normal(N + 1, N), normal(N, N)),
    "C unaligned": lambda: (normal(N, N), normal(N, N), normal(N, N + 1)[:, 1:]),
}


def cublas(data: Any) -> Any:
    return torch.mm(*data[:2], out=data[2])


def measure() -> Results:
    own = variants("matmul", "matmul", m=128, n=256)[0]
    contestants: dict[str, Any] = {"ours": partial(ours, *own), "cublas": cublas}
    for case, make in CASES.items():
        sets = data_sets(make, 6 * N * N)
        seconds = race(contestants, sets, sets[0][0].double() @ sets[0][1].double(), 4e-3)
        yield rates("views", f"plain matmul, {case}", "TFLOP/s", 2e-12 * N**3, seconds), []
