"""An inclusive scan and a sort of random `u32`, also against CUB. Results must be exact, and clearing scratch counts.

The tensors have the type `int32`, for which PyTorch has more operations.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from triton import cdiv

import mosaic

from .. import AtLeast, Results
from ..device import data_sets, race, rates
from . import cub
from .own import SMS, variants
from .twins import radix_sort as twins

COUNTS = [1 << 28, 1 << 24, 100_000_007]
# Elements of a block, and warps. With more than 8 warps, the sort's look-back would have two threads for a digit.
SCANS = [(4096, 4), (8192, 4), (8192, 8), (16384, 8)]
SORTS = [(2048, 4), (4096, 8)]
TOP_BIT = -(1 << 31)


def zeros(*shape: int, dtype: Any = torch.int32) -> Any:
    return torch.zeros(shape, dtype=dtype, device="cuda")


def our_scan(sizes: dict[str, int], kernel: mosaic.Kernel, data: Any) -> Any:
    x, y, _ = data
    blocks = cdiv(len(x), sizes["n"] * sizes["warps"])
    kernel.launch(mosaic.Grid(blocks, 32 * sizes["warps"]), x, y, zeros(blocks, dtype=torch.int64))
    return y


def twin_scan(n: int, warps: int, data: Any) -> Any:
    x, y, _ = data
    blocks = cdiv(len(x), n)
    twins.scan[(blocks,)](x, y, zeros(blocks, dtype=torch.int64), len(x), n, 32 * warps, num_warps=warps)
    return y


def passes(data: Any) -> list[tuple[Any, Any]]:
    """The source and the target of each pass. The keys stay as they are."""
    keys, result, spare = data
    return [(keys, spare), (spare, result), (result, spare), (spare, result)]


def our_sort(first: list[mosaic.Kernel], sizes: dict[str, int], onesweep: mosaic.Kernel, data: Any) -> Any:
    (histogram, digit_starts), tiles = first, cdiv(len(data[0]), sizes["n"] * sizes["threads"])
    counts, states = zeros(4 * 256), zeros(4, (tiles + 1) * 256)
    histogram.launch(mosaic.Grid(SMS, 1024), data[0], counts)
    digit_starts.launch(mosaic.Grid(4, 32), counts, states)
    for byte, (source, target) in enumerate(passes(data)):
        onesweep.launch(mosaic.Grid(tiles, sizes["threads"]), source, target, states, byte)
    return data[1]


def twin_sort(n: int, warps: int, data: Any) -> Any:
    count, tiles = len(data[0]), cdiv(len(data[0]), n)
    counts, states = zeros(4 * 256), zeros(4, (tiles + 1) * 256)
    twins.histogram[4, 4 * SMS](data[0], counts, count, 2048)
    twins.digit_starts[(4,)](counts, states, states.stride(0))
    for byte, (source, target) in enumerate(passes(data)):
        twins.onesweep[(tiles,)](source, target, states[byte], count, 8 * byte, n, num_warps=warps)
    return data[1]


def make(count: int) -> Any:
    keys = torch.randint(TOP_BIT, -TOP_BIT, (count,), device="cuda").int()
    return keys, zeros(count), zeros(count)


def measure() -> Results:
    with ThreadPoolExecutor() as pool:
        building = pool.submit(cub.build)
        first = [variants("radix_sort", name)[0][1] for name in ("histogram", "digit_starts")]
        scans: dict[str, Any] = {f"ours/{it[0]}": partial(our_scan, *it) for it in variants("radix_sort", "scan")}
        sweeps = variants("radix_sort", "onesweep")
        sorts: dict[str, Any] = {f"ours/{it[0]}": partial(our_sort, first, *it) for it in sweeps}
    scans |= {f"triton/{it}": partial(twin_scan, *it) for it in SCANS}
    sorts |= {f"triton/{it}": partial(twin_sort, *it) for it in SORTS}
    for count in COUNTS:
        sets = data_sets(partial(make, count), 8 * count)
        keys = sets[0][0]
        for name, contestants, wanted, floor in [
            ("scan", scans, keys.cumsum(0).int(), 1.00),
            ("sort", sorts, (keys ^ TOP_BIT).sort().values ^ TOP_BIT, 0.80),
        ]:
            peer = cub.Algorithm(getattr(building.result(), f"cub_{name}"), count)
            seconds = race(contestants | {"cub": peer}, sets, wanted, 0.0)
            row = rates("ports", f"{name} of {count} u32", "G elements/s", 1e-9 * count, seconds)
            yield row, [AtLeast(f"{name} / cub", row.ours / row.peers["cub"], floor, 1.05)] * (count == COUNTS[0])
