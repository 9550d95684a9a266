#!/usr/bin/env python3
"""Prints the licence notices for a binary built from these packages: `notices.py PACKAGE...`."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def output(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


def crates(packages: list[str]) -> Iterator[tuple[str, str]]:
    """Each licence text of each crate that is linked, with the crate's name."""
    chosen = [f"--package={package}" for package in packages]
    tree = output("cargo", "tree", "--edges=normal,no-proc-macro", "--prefix=none", *chosen)
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    metadata = output("cargo", "metadata", "--format-version=1", "--filter-platform=x86_64-unknown-linux-gnu")
    for crate in json.loads(metadata)["packages"]:
        if crate["source"] is None or (crate["name"], f"v{crate['version']}") not in linked:
            continue
        files = sorted(Path(crate["manifest_path"]).parent.iterdir())
        starts = ("LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE")
        texts = [
            file.read_text(errors="replace")
            for file in files
            if file.is_file() and file.name.upper().startswith(starts)
        ]
        for text in texts or [f"Licensed under {crate['license']}. See {crate['repository']}."]:
            yield f"{crate['name']} {crate['version']} ({crate['license']})", text


def first_of(what: str, *paths: Path) -> tuple[str, str]:
    for path in paths:
        if path.is_file():
            return what, path.read_text(errors="replace")
    sys.exit(f"there is no licence for {what} at {' or '.join(map(str, paths))}")


def main() -> None:
    llvm = Path(output(ROOT / "scripts/setup.sh", "--prefix").strip())
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    nvidia = Path(os.environ.get("MOSAIC_NVIDIA_DIR") or data / "mosaic/nvidia-13.0.88")
    packaged = Path("/usr/share/doc/libmlir-22-dev/copyright")
    notices = [
        first_of("Mosaic", ROOT / "LICENSE"),
        first_of("LLVM and MLIR 22", llvm / "LICENSE.TXT", packaged),
        first_of("NVIDIA's nvPTXCompiler and libdevice", nvidia / "License.txt"),
        first_of("zstd", Path("/usr/share/doc/libzstd-dev/copyright")),
        first_of("libffi", Path("/usr/share/doc/libffi-dev/copyright")),
        ("libstdc++", "Licensed under GPL-3.0-or-later WITH GCC-exception-3.1. See https://gcc.gnu.org."),
        ("Rust's standard library", "Licensed under MIT OR Apache-2.0. See https://github.com/rust-lang/rust."),
        *crates(sys.argv[1:]),
    ]
    holders = defaultdict(list)
    for name, text in notices:
        holders[text.strip()].append(name)
    for text, names in holders.items():
        print("=" * 100, *names, "=" * 100, text, "", sep="\n")


if __name__ == "__main__":
    main()
