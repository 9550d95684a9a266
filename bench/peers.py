"""Measures Mosaic against its peers on a Hopper GPU, in one run: `python3 bench/peers.py --json FILE`.

FILE gets a list of rows {"group", "case", "unit", "ours", "peers": {name: value}}. A port's also has "lines", and an untuned
case's has its ratio by both "ways" of timing and the contestants that "failed". Each value is a median over rounds in which the
contestants take turns. The package `mosaic`, PyTorch, Triton and JAX must be installed, and for some groups the wheels of
bench/peer-wheels.txt.
"""

import argparse
import importlib
import json
import os
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import chart
from groups import Candidate, Failure, Results, Row
from groups.graphs import PEERS, Selection
from groups.graphs.cases import CASES

GROUPS = [
    "launch",
    "compile",
    "gemm",
    "attention",
    "backward",
    "masked",
    "rows",
    "rows-backward",
    "training",
    "decode",
    "int4",
    "fp8",
    "grouped",
    "model",
    "model-layers",
    "extra",
    "ports",
    "graphs",
    "graph-compile",
]
UNTUNED = ("gemm", "attention", "rows")


def results(module: str, *arguments: object) -> Results:
    """Those of a module of `groups`. An error ends them, but not the run."""
    try:
        yield from importlib.import_module(f"groups.{module}").measure(*arguments)
    except Exception as error:
        yield None, [Failure.of(module, error)]


def measure(group: str, selection: Selection, skips_tuned: bool) -> Results:
    of_graphs = {"graphs": "race", "graph-compile": "cold"}
    if group in of_graphs:
        yield from results(f"graphs.{of_graphs[group]}", selection)
    elif not (skips_tuned and group in UNTUNED):
        yield from results(group.replace("-", "_"))
    if group in UNTUNED:
        yield from results("untuned", group)


def worse_ratio(candidate: Candidate) -> float:
    return min(candidate.ways.values())


def line(row: Row) -> str:
    peers = "".join(f", {name} {value:.4g}" for name, value in row.peers.items())
    ways = "".join(f"; {ratio:.3f} {way}" for way, ratio in row.ways.items())
    text = f"{row.group}, {row.case} ({row.unit}): ours {row.ours:.4g}{peers}{ways}"
    if not row.candidates:
        return text
    best = max(row.candidates, key=worse_ratio)
    return f"{text}\n    {worse_ratio(row.candidates[0]):.3f} could be {worse_ratio(best):.3f}, with {best.config}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write the rows")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="where to draw the rates, as SVG")
    parser.add_argument("--group", action="append", choices=GROUPS, help="measure only this group; may be repeated")
    parser.add_argument(
        "--check", action="store_true", help="exit with status 1 if a target is missed, as after an error"
    )
    parser.add_argument("--untuned", action="store_true", help=f"skip the tuned cases of {', '.join(UNTUNED)}")
    parser.add_argument(
        "--sweep", type=int, default=0, metavar="N", help="also time up to N of our configurations for each drawn case"
    )
    graphs = parser.add_argument_group("for the groups graphs and graph-compile")
    graphs.add_argument("--graph", nargs="+", action="extend", choices=CASES, help="only these graphs")
    graphs.add_argument("--peer", nargs="*", choices=PEERS, default=PEERS, help="only these peers, which may be none")
    graphs.add_argument("--small", action="store_true", help="at sizes that the simulator runs, if there is no GPU")
    arguments = parser.parse_args()
    selection = Selection(list(dict.fromkeys(arguments.graph or CASES)), arguments.peer, arguments.small)

    rows, missed = [], []
    with tempfile.TemporaryDirectory() as caches:
        # The libraries read these as they are imported, which is why the groups are imported late.
        os.environ.update(
            CUDA_CACHE_DISABLE="1",
            JAX_ENABLE_COMPILATION_CACHE="false",
            MOSAIC_BENCH_SWEEP=str(arguments.sweep),
            MOSAIC_CACHE_DIR=f"{caches}/mosaic",
            TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor",
            TRITON_CACHE_DIR=f"{caches}/triton",
            XLA_PYTHON_CLIENT_PREALLOCATE="false",
        )
        for group in arguments.group or GROUPS:
            start = time.perf_counter()
            for row, targets in measure(group, selection, arguments.untuned):
                if row:
                    print(line(row), flush=True)
                    rows.append(row)
                for target in targets:
                    print(f"{'    ' if row else ''}{target}", flush=True)
                missed += [target for target in targets if not target.is_met]
                if arguments.json:
                    arguments.json.write_text(json.dumps([asdict(row) for row in rows], indent=1) + "\n")
            print(f"{group} took {time.perf_counter() - start:.0f} s", flush=True)
    if arguments.chart:
        arguments.chart.write_text(chart.draw(rows))
    return int(any(arguments.check or isinstance(target, Failure) for target in missed))


if __name__ == "__main__":
    sys.exit(main())
