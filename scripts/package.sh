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
trap 'rm kernels/kernels.pack' EXIT

mapfile -t packages < <(cargo metadata --no-deps --format-version 1 | python3 -c '
import json, sys
print(*(f"--package={it}" for it in [it["name"] for it in json.load(sys.stdin)["packages"] if it["publish"] is None]), sep="\n")')
rm -rf "$target/package" "$target/dist/crates"
# Git ignores the pack, which counts as dirty. Other arguments, such as `--no-verify`, go to cargo.
cargo package --locked --allow-dirty "${packages[@]}" "$@"
mkdir -p "$target/dist/crates"
for crate in "$target"/package/*.crate; do
    bytes=$(stat --format %s "$crate")
    ((bytes < most_bytes)) || { echo "package: $crate has $bytes bytes, and a registry takes $most_bytes" >&2; exit 1; }
    cp "$crate" "$target/dist/crates"
done
echo "$target/dist/crates"
