"""The command `mosaic-worker`, which compiles for a Rust program that links no LLVM."""

import sys

from ._native import act_as_worker


def main() -> None:
    """Describes this compiler, or serves the program that has started it."""
    match sys.argv[1:]:
        case ["worker"]:
            sys.stdout.write(act_as_worker(None))
        case ["worker", build]:
            act_as_worker(build)
        case _:
            sys.exit(
                "mosaic-worker compiles for a Rust program with Mosaic's feature `worker`, which starts it by itself"
            )
