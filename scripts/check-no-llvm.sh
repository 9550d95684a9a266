#!/usr/bin/env bash
# Fails unless each of these binaries neither holds nor loads the compiler, and without its symbols is under MOST_BYTES,
# or else 10 MB.
set -euo pipefail

stripped=$(mktemp)
trap 'rm -f "$stripped"' EXIT
for binary in "$@"; do
    strip -o "$stripped" "$binary"
    bytes=$(stat --format %s "$stripped")
    symbols=$(nm "$binary")
    if grep -E -m 3 ' (mlir[A-Z]|LLVM[A-Z]|_ZN4llvm|_ZN4mlir|nvPTXCompiler)' <<<"$symbols"; then
        echo "$binary links the compiler" >&2
        exit 1
    fi
    if ((bytes >= ${MOST_BYTES:-10000000})); then
        echo "$binary has $bytes bytes" >&2
        exit 1
    fi
    echo "$binary: $bytes bytes, and no LLVM"
done
