"""Measures Mosaic against its peers on a Hopper GPU, in one run: `python3 bench/peers.py --json FILE`.

FILE gets a list of rows {"group", "case", "unit", "ours", "peers": {name: value}}. A port's also has "lines".
Each value is a median over rounds in
which the contestants take turns. The package `mosaic`, PyTorch, Triton and JAX must be installed.
"""

import argparse
import importlib
import json
import os
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import chart

GROUPS = ["launch", "compile", "gemm", "attention", "rows", "decode", "extra", "ports"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to write the rows")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="where to draw the rates, as SVG")
    parser.add_argument("--group", action="append", choices=GROUPS, help="measure only this group; may be repeated")
    parser.add_argument("--check", action="store_true", help="exit with status 1 if a target is missed")
    arguments = parser.parse_args()

    rows, all_met = [], True
    with tempfile.TemporaryDirectory() as caches:
        # The libraries read these as they are imported, which is why the groups are imported late.
        os.environ.update(
            CUDA_CACHE_DISABLE="1",
            JAX_ENABLE_COMPILATION_CACHE="false",
            MOSAIC_CACHE_DIR=f"{caches}/mosaic",
            TRITON_CACHE_DIR=f"{caches}/triton",
            XLA_PYTHON_CLIENT_PREALLOCATE="false",
        )
        for group in arguments.group or GROUPS:
            for row, targets in importlib.import_module(f"groups.{group}").measure():
                peers = "".join(f", {name} {value:.4g}" for name, value in row.peers.items())
                print(f"{row.group}, {row.case} ({row.unit}): ours {row.ours:.4g}{peers}", flush=True)
                for target in targets:
                    print(f"    {target}", flush=True)
                    all_met &= target.is_met
                rows.append(row)
                if arguments.json:
                    arguments.json.write_text(json.dumps([asdict(row) for row in rows], indent=1) + "\n")
    if arguments.chart:
        arguments.chart.write_text(chart.draw(rows))
    return int(arguments.check and not all_met)


if __name__ == "__main__":
    sys.exit(main())
