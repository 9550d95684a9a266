#!/usr/bin/env python3
"""Compares what is public with the listings in `surface/`, so that a break shows in review. `--write` rewrites them.

The Rust API is read from rustdoc's pages, since its JSON needs a nightly compiler. Only what the user docs name is listed.
"""

import difflib
import html
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
# `mosaic` exports the others whole, but for the last.
CRATES = ["mosaic", "mosaic-dsl", "mosaic-lowering", "mosaic-profiler", "mosaic-runtime", "mosaic-kernels"]
# Of the traits that the compiler implements by itself, users rely on these.
AUTOMATIC = re.compile(r" !?(Send|Sync) for ")
NAME = re.compile(r"[A-Za-z_]\w*")
MEMBER = re.compile(r"\s+pub (?:(?:const |unsafe )*fn|const) (\w+)")
FIELD = re.compile(r"pub (\w+): .*?, (?=pub |/\*|})")
IMPLEMENTATION = re.compile(r"(impl(?:<.*?>)? )(!?\w+)((?:<.*>)? for .*)")

# Each item's path, with its declaration, its implementations and, indented below those, their members.
Api = dict[str, list[str]]


def output(*command: str | Path) -> str:
    # The help shows the values of Mosaic's variables.
    environment = {
        name: value for name, value in os.environ.items() if name not in ("MOSAIC_DEVICE", "MOSAIC_SIM_SEED")
    }
    return subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def plain(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>|<a[^>]*tooltip.*?</a>", "", markup, flags=re.S)
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup.replace("<div", " <div"))).split())
    return re.sub(r",? ([)>])(?!=)", r"\1", text.replace("( ", "("))


def items(page: str) -> Iterator[str]:
    """The declaration on a page, what it exports from elsewhere, and its implementations and their own methods."""
    yield from map(plain, re.findall(r'<pre class="rust item-decl">(.*?)</pre>', page, re.S))
    yield from map(plain, re.findall(r'<dt id="reexport[^>]*>(.*?)</dt>', page, re.S))
    parts = re.split(r'<h2 id="([\w-]+)"[^>]*class="section-header"', page)
    for section, text in zip(parts[1::2], parts[2::2], strict=True):
        headers = re.findall(r'<h([34]) class="code-header">(.*?)</h\1>', text, re.S)
        implementations = [plain(header) for level, header in headers if level == "3"]
        if section == "implementations":
            yield from (plain(header) if level == "3" else "    " + plain(header) for level, header in headers)
        elif section in ("trait-implementations", "foreign-impls"):
            yield from sorted(line for line in implementations if "StructuralPartialEq" not in line)
        elif section == "synthetic-implementations":
            yield from sorted(filter(AUTOMATIC.search, implementations))


def public() -> Api:
    folders = [TARGET / "doc" / crate.replace("-", "_") for crate in CRATES]
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    packages = ["mosaic-toolkit", *CRATES[1:]]
    output("cargo", "doc", "--quiet", "--no-deps", "--lib", *(f"--package={package}" for package in packages))
    api: Api = {}
    for page in (page for folder in folders for page in sorted(folder.rglob("*.html"))):
        if lines := list(items(page.read_text())):
            path = [*page.parent.relative_to(TARGET / "doc").parts, *page.stem.split(".")[1:]]
            # The prelude repeats what is listed elsewhere, and the 16-bit floats are another crate's.
            is_own = path[-1] == "prelude" or ("prelude" not in path and path[-1] not in ("f16", "bf16"))
            api.setdefault("::".join(path), []).extend(lines if is_own else [])
    return api


def documented_names() -> set[str]:
    """The identifiers in the Rust samples and the inline code of the user docs."""
    names: set[str] = set()
    for page in {ROOT / "README.md", *ROOT.glob("docs/*.md")} - {ROOT / "docs/architecture.md"}:
        parts = page.read_text().split("```")
        samples = [re.sub(r"//.*", "", block) for block in parts[1::2] if block.startswith("rust")]
        names.update(NAME.findall(" ".join([*samples, *"".join(parts[::2]).split("`")[1::2]])))
    return names


def narrowed(api: Api, names: set[str]) -> Api:
    """The items, members and fields that have these names, and the types in their signatures."""

    def last(path: str) -> str:
        return path.rsplit("::", 1)[-1]

    def is_named(line: str) -> bool:
        member = MEMBER.match(line)
        return not member or member[1] in names

    # A function needs its modules to be named too. A type may be reached through a signature instead.
    types = {last(path) for path in api if last(path)[0].isupper()}
    api = {
        path: [FIELD.sub(lambda field: field[0] if field[1] in names else "", line) for line in lines if is_named(line)]
        for path, lines in api.items()
        if last(path) in types or names.issuperset(path.split("::")[1:])
    }
    hidden = types - names
    while True:
        shown = {path: lines for path, lines in api.items() if last(path) not in hidden}
        signatures = (line for lines in shown.values() for line in lines if not line.startswith("impl"))
        reached = hidden.intersection(NAME.findall(" ".join(signatures)))
        if not reached:
            break
        hidden -= reached

    def is_useful(line: str, following: str) -> bool:
        if not line.startswith("impl"):
            return True
        return hidden.isdisjoint(NAME.findall(line)) if " for " in line else bool(MEMBER.match(following))

    return {
        path: [line for line, following in pairwise([*lines, ""]) if is_useful(line, following)]
        for path, lines in shown.items()
    }


def folded(lines: list[str]) -> list[str]:
    """Joins the implementations that differ only in their trait, as in `impl Clone, Copy for Grid`."""
    others: list[str] = []
    traits: dict[tuple[str, str], list[str]] = {}
    for line in lines:
        if parts := IMPLEMENTATION.fullmatch(line):
            traits.setdefault((parts[1], parts[3]), []).append(parts[2])
        else:
            others.append(line)
    return others + [start + ", ".join(names) + end for (start, end), names in traits.items()]


def rust() -> Iterator[str]:
    seen: set[tuple[str, ...]] = set()
    for path, lines in narrowed(public(), documented_names()).items():
        yield path
        # A type with several paths is spelt out under the first.
        if len(lines) == 1 or tuple(lines) not in seen:
            yield from ("    " + line for line in folded(lines))
        seen.add(tuple(lines))


def c() -> Iterator[str]:
    code = re.sub(r"/\*.*?\*/", "", (ROOT / "bindings/c/include/mosaic.h").read_text(), flags=re.S)
    return (line.rstrip() for line in code.splitlines() if line.strip())


def command_line() -> Iterator[str]:
    built = output("cargo", "build", "--quiet", "--workspace", "--bins", "--message-format=json-render-diagnostics")
    messages = map(json.loads, built.splitlines())
    cli = next(path for message in messages if (path := message.get("executable") or "").endswith("/mosaic-cli"))
    top = output(cli, "--help")
    commands = re.findall(r"^  (?!help)([a-z]+)  ", top, re.M)
    for text in [top, *(output(cli, command, "--help") for command in commands)]:
        yield from (line.rstrip() for line in [*text.splitlines(), "-" * 40] if line.strip())


def main() -> None:
    differences: list[str] = []
    for name, listing in [("rust.txt", rust), ("c.txt", c), ("cli.txt", command_line)]:
        file, lines = ROOT / "surface" / name, list(listing())
        if sys.argv[1:] == ["--write"]:
            file.write_text("\n".join([*lines, ""]))
        differences += difflib.unified_diff(file.read_text().splitlines(), lines, name, "now", lineterm="")
    if differences:
        sys.exit("\n".join([*differences, "What is public has changed. If that is meant, run `make surface`."]))


if __name__ == "__main__":
    main()
