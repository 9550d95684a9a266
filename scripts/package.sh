#!/usr/bin/env bash
# Compiles the kernel library's pack, and packages every crate that could be published into target/dist/crates.
# PROFILE is cargo's profile: `release` unless it is set. MOSAIC_KERNELS_PACK names a pack to take as it is.
set -euo pipefail
cd "$(dirname "$0")/.."

profile=${PROFILE:-release}
target=${CARGO_TARGET_DIR:-$PWD/target}
most_bytes=$((10 << 20))
if [ -n "${MOSAIC_KERNELS_PACK:-}" ]; then
    cp "$MOSAIC_KERNELS_PACK" kernels/kernels.pack
else
    cargo run --locked --profile "$profile" --package mosaic-precompile -- kernels/kernels.pack
fi
# Cargo takes the sources that it has verified against to be immutable, and knows them by this folder and their version.
mkdir -p "$target"
scratch=$(mktemp -d "$target/package.XXXXXX")
trap 'rm -rf kernels/kernels.pack "$scratch"' EXIT

mapfile -t packages < <(cargo metadata --no-deps --format-version 1 | python3 -c '
import json, sys
print(*(f"--package={it}" for it in [it["name"] for it in json.load(sys.stdin)["packages"] if it["publish"] is None]), sep="\n")')
rm -rf "$target/dist/crates"
# Git ignores the pack, which counts as dirty. Other arguments, such as `--no-verify`, go to cargo.
cargo package --locked --allow-dirty --target-dir "$scratch" "${packages[@]}" "$@"
mkdir -p "$target/dist/crates"
for crate in "$scratch"/package/*.crate; do
    bytes=$(stat --format %s "$crate")
    ((bytes < most_bytes)) || { echo "package: $crate has $bytes bytes, and a registry takes $most_bytes" >&2; exit 1; }
    cp "$crate" "$target/dist/crates"
done
echo "$target/dist/crates"
