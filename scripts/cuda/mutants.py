#!/usr/bin/env python3
"""Runs each mutant of `mutants.cu` on the simulator, and with `--sanitizer` on a Hopper GPU under compute-sanitizer."""

import argparse
import os
import re
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from nvrtc import to_ptx

SOURCE = Path(__file__).with_name("mutants.cu")
COUNT = 1000
TOOLS = ["memcheck", "racecheck", "synccheck"]
FOUND = 77


class Mutant(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    cluster: int
    # What is taken out, and its line. Line 0 is the sound kernel.
    kind: str
    line: int


def mutants() -> list[Mutant]:
    found: list[Mutant] = []
    for line, text in enumerate(SOURCE.read_text().splitlines(), 1):
        if head := re.match(r"KERNEL\((\w+), (\d+), (\d+), (\d+)\)", text):
            found.append(Mutant(head[1], int(head[2]), int(head[3]), int(head[4]), "nothing", 0))
        elif found and (mark := re.search(r"\b(BARRIER|FENCE|WAIT|BOUND)\(", text)):
            found.append(found[-1]._replace(kind=mark[1].lower(), line=line))
    return found


def command(cli: str, program: Path, mutant: Mutant, device: str) -> list[str]:
    cluster = [f"--cluster={mutant.cluster}"] if mutant.cluster > 1 else []
    arguments = [f"--arg={value}" for value in (mutant.line, f"zeros:{4 * COUNT}", f"zeros:{4 * COUNT}", "zeros:256")]
    launch = [f"--kernel={mutant.kernel}", f"--grid={mutant.blocks}", f"--block={mutant.threads}", *cluster]
    return [cli, "run", str(program), f"--device={device}", "--line-info", *launch, *arguments]


def simulate(cli: str, program: Path, mutant: Mutant) -> str:
    """The status of the finding, if there is one."""
    outcome = subprocess.run(command(cli, program, mutant, "sim"), capture_output=True, text=True, timeout=120)
    status = re.search(r"status: (\w+)", outcome.stderr)
    if outcome.returncode and not status:
        raise RuntimeError(outcome.stderr)
    return status[1] if status else ""


def sanitize(cli: str, program: Path, mutant: Mutant, sanitizer: str) -> str:
    """The tools that report an error or a hazard."""
    finders = []
    for tool in TOOLS:
        flags = [
            f"--tool={tool}",
            f"--error-exitcode={FOUND}",
            "--report-api-errors=no",
            "--target-processes=application-only",
        ]
        run = [sanitizer, *flags, *command(cli, program, mutant, "cuda")]
        outcome = subprocess.run(run, capture_output=True, text=True, timeout=120)
        if "SUMMARY" not in outcome.stdout:
            raise RuntimeError(outcome.stdout + outcome.stderr)
        if outcome.returncode == FOUND or re.search(r"SUMMARY: [1-9]", outcome.stdout):
            finders.append(tool)
    return ", ".join(finders)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cli", default="mosaic-cli", help="the command line's binary")
    parser.add_argument("--sanitizer", help="compute-sanitizer's binary")
    parser.add_argument("--ptx", type=Path, help="where the PTX is kept; if it is there, NVRTC is not needed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        program = options.ptx or Path(scratch, "mutants.ptx")
        if not program.exists():
            program.write_text(to_ptx(SOURCE.read_text(), SOURCE.name))

        def run(mutant: Mutant) -> tuple[str, str]:
            theirs = sanitize(options.cli, program, mutant, options.sanitizer) if options.sanitizer else ""
            return simulate(options.cli, program, mutant), theirs

        counts: Counter[tuple[str, str]] = Counter()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for mutant, (ours, theirs) in zip(mutants(), pool.map(run, mutants()), strict=True):
                print(f"{mutant.kernel:16} {mutant.kind:8} {mutant.line:4}  {ours:36} {theirs}", flush=True)
                counts.update(
                    (mutant.kind, by) for by, found in [("all", True), ("ours", ours), ("theirs", theirs)] if found
                )
    print("\n| taken out | kernels | the simulator reports | compute-sanitizer reports |\n|---|---|---|---|")
    for kind in ("barrier", "fence", "wait", "bound", "nothing"):
        theirs = str(counts[kind, "theirs"]) if options.sanitizer else "not run"
        print(f"| {kind} | {counts[kind, 'all']} | {counts[kind, 'ours']} | {theirs} |")


if __name__ == "__main__":
    main()
