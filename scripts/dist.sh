#!/usr/bin/env bash
# Builds an archive of the command line and the C library that needs no LLVM, Rust or CUDA toolkit, and prints its path.
# PROFILE is cargo's profile: `release` unless it is set. `make archive` runs it with `link-portable.sh`.
set -euo pipefail
cd "$(dirname "$0")/.."

profile=${PROFILE:-release}
target=${CARGO_TARGET_DIR:-$PWD/target}
built=$target/${profile/#dev/debug}
scripts/setup.sh --notices --sysroot
cargo build --locked --profile "$profile" --package mosaic-toolkit-cli --package mosaic-c

name=mosaic-$("$built/mosaic-cli" --version | cut -d ' ' -f 2)-x86_64-linux
root=$target/dist/$name
rm -rf "$root"
mkdir -p "$root"/{bin,lib,include,share/{bash-completion/completions,zsh/site-functions,fish/vendor_completions.d,doc/mosaic}}
strip -o "$root/bin/mosaic-cli" "$built/mosaic-cli"
ln -s mosaic-cli "$root/bin/mosaic-worker"
strip -o "$root/lib/libmosaic_c.so" "$built/libmosaic_c.so"
cp bindings/c/include/mosaic.h "$root/include"
"$root/bin/mosaic-cli" completions bash >"$root/share/bash-completion/completions/mosaic-cli"
"$root/bin/mosaic-cli" completions zsh >"$root/share/zsh/site-functions/_mosaic-cli"
"$root/bin/mosaic-cli" completions fish >"$root/share/fish/vendor_completions.d/mosaic-cli.fish"
cp -r README.md LICENSE docs bindings/c/examples/scale.c tests/cases/run/saxpy.mlir "$root/share/doc/mosaic"
scripts/notices.py mosaic-toolkit-cli mosaic-c >"$root/share/doc/mosaic/NOTICES.txt"

# Each of these is on manylinux's list.
everywhere='^(ld-linux-x86-64|libc|libm|libdl|librt|libpthread|libgcc_s|libutil|libz)\.so'
needs=$(objdump --private-headers "$root/bin/mosaic-cli" "$root/lib/libmosaic_c.so")
if awk '$1 == "NEEDED" { print $2 }' <<<"$needs" | grep -Ev "$everywhere" >&2; then
    echo "dist: the binaries need those libraries, which not every system has" >&2
    exit 1
fi
echo "dist: it needs $(grep -o 'GLIBC_[0-9.]*[0-9]' <<<"$needs" | sort -V | tail -1) or later" >&2

tar --create --gzip --owner 0 --group 0 --sort name --file "$root.tar.gz.partial" --directory "$target/dist" "$name"
mv "$root.tar.gz.partial" "$root.tar.gz"
rm -r "$root"
echo "$root.tar.gz"
