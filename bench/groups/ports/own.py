"""Mosaic's side of the ports: the kernels that the example emits, and their length."""

import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch

import mosaic

from .. import AtLeast, Row, Target

ROOT = Path(__file__).parents[3]
SMS = int(torch.cuda.get_device_properties().multi_processor_count)


@cache
def emitted() -> dict[tuple[str, str], str]:
    """The MLIR of each port and label. A pack has it ready, and otherwise the example writes it."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = os.environ.get("MOSAIC_PORTS_DIR", scratch)
        if folder == scratch:
            subprocess.run(
                ["cargo", "run", "--quiet", "--example", "ports", "--", "--emit", folder], cwd=ROOT, check=True
            )
        return {(file.parent.name, file.stem): file.read_text() for file in sorted(Path(folder).glob("*/*.mlir"))}


def without_checks(text: str) -> str:
    text, count = re.subn(r'.*"mosaic.assert".*\n', "", text)
    assert count > 0, "the kernel has no check to take out"
    return text


def variants(port: str, kernel: str, checks: bool = True, **fixed: int) -> list[tuple[dict[str, int], mosaic.Kernel]]:
    """The configurations of a port's kernel that have these values, each with all its values.

    Without `checks` they lack the checks of their scalar accesses, which are those that can stop a thread.
    """
    found = []
    for (own, label), text in emitted().items():
        name, *pairs = label.split(",")
        values = {key: int(value) for key, value in (pair.split("=") for pair in pairs)}
        if (own, name) == (port, kernel) and fixed.items() <= values.items():
            found.append((values, text if checks else without_checks(text)))
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda it: (it[0], mosaic.compile(it[1], device="cuda").kernel(kernel)), found))


def count_lines(port: str) -> dict[str, int]:
    """Formatted lines of each side's kernels and helpers, without imports, comments and blank lines."""
    files = {"ours": ROOT / "examples/ports" / port / "kernel.rs", "triton": Path(__file__).parent / f"twins/{port}.py"}
    is_not_code = re.compile(r"\s*(//|#(?!\[)|use |import |from |$)").match
    return {side: sum(not is_not_code(line) for line in file.read_text().splitlines()) for side, file in files.items()}


def cost_of_checks(row: Row) -> list[Target]:
    """For a row that has our own kernel without its checks as a peer."""
    return [AtLeast("ours / unchecked", row.ours / row.peers["unchecked"], 0.98, 0.98)]
