#!/usr/bin/env bash
# Runs `examples/precompiled` with no compiler linked in: `check-precompiled.sh FULL MOSAIC_CLI`, where FULL is that
# example with the feature `jit`, which records the pack.
set -euo pipefail

full=$1 worker=$2 light=${LIGHT:-target/light}
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
export MOSAIC_CACHE_DIR=$work/cache MOST_BYTES=30000000

# `fails_with TEXT COMMAND...`
fails_with() {
    if "${@:2}" >/dev/null 2>"$work/error" || ! grep -qF "$1" "$work/error"; then
        echo "check-precompiled: \`${*:2}\` should fail with \"$1\", and said: $(<"$work/error")" >&2
        exit 1
    fi
}
build() { cargo build --package precompiled --no-default-features --target-dir "$light" "$@"; }
# `script NAME COMMAND` makes a program.
script() { printf '#!/bin/sh\n%s\n' "$2" >"$work/$1" && chmod +x "$work/$1"; }

"$full" record "$work/kernels.pack"
program=$light/debug/precompiled

build
"$(dirname "$0")/check-no-llvm.sh" "$program"
"$program" use "$work/kernels.pack"
fails_with "this program has no pack" "$program"
head --bytes -1 "$work/kernels.pack" >"$work/short.pack"
fails_with "this pack is damaged" "$program" use "$work/short.pack"

echo "check-precompiled: the library and a kernel of the program's own run from a pack"

# The library's kernels now come from the crate's own pack, and the program's from the worker.
MOSAIC_KERNELS_PACK=$work/kernels.pack build --features worker
"$(dirname "$0")/check-no-llvm.sh" "$program"
ln -s "$(realpath "$worker")" "$work/mosaic-worker"
PATH=$work:$PATH "$program" | grep "own kernel"
script older 'echo mosaic-worker 0.0.1+0'
script replaced "[ \$# = 1 ] && exec '$work/mosaic-worker' worker; exec '$work/mosaic-worker' worker another-build"
fails_with "is Mosaic 0.0.1+0, and this program needs" env MOSAIC_WORKER="$work/older" "$program"
fails_with "it was replaced" env MOSAIC_WORKER="$work/replaced" MOSAIC_CACHE_BYTES=0 "$program"
fails_with "does not answer as Mosaic's compiler does" env MOSAIC_WORKER=yes "$program"
fails_with "set MOSAIC_WORKER" env MOSAIC_WORKER="$work/absent" "$program"
echo "check-precompiled: a prebuilt compiler serves as the worker"
