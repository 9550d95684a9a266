#!/usr/bin/env bash
# Builds `pack/` for a GPU machine that has no Rust and no LLVM. Copy the repository there with it, and in its root run
# `source pack/activate`. Its parts are then on PATH and PYTHONPATH.
#
#   scripts/pack.sh [tests] [c] [python] [bench] [llama]      # `tests`, if none is named
#
# `tests` is the test suite with the CLI, `c` the C library with the CLI, and the others are optimised. It fails if the pack
# has more than MOSAIC_PACK_MIB, or else 64 MiB. Each part holds the kernel library, so not all fit at once.
set -euo pipefail
cd "$(dirname "$0")/.."

parts=${*:-tests}
for part in $parts; do
    [[ $part =~ ^(tests|c|python|bench|llama)$ ]] || { echo "pack: there is no part \`$part\`; the top of $0 lists them" >&2; exit 2; }
done
wants() { [[ " $parts " = *" $1 "* ]]; }

export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=${CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER:-$PWD/scripts/link-shared.sh}
library=$(scripts/link-shared.sh --library)
[ ! "$library" -nt "$library.xz" ] || xz --keep --force --x86 --lzma2=preset=6,dict=32MiB "$library"

# `collect NAMES CARGO_ARGUMENTS...` copies those of the programs that cargo builds into `pack/bin`, without their symbols.
collect() {
    cargo "${@:2}" --message-format json-render-diagnostics |
        sed -nE 's/.*"name":"('"$1"')","src_path".*"executable":"([^"]+)".*/\1 \2/p' |
        while read -r name path; do strip -o "pack/bin/$name" "$path"; done
}

target=${CARGO_TARGET_DIR:-target}
rm -rf pack
mkdir -p pack/bin
if wants tests; then
    collect 'mosaic-cli|suite' build --workspace --features llama/text --bin mosaic-cli --test suite
    cargo build --workspace --features llama/text --example ports
    "$target/debug/examples/ports" --emit pack/bin/ports
fi
if wants c; then
    collect mosaic-cli build --workspace --features llama/text --bin mosaic-cli --test cli
    strip -o pack/bin/libmosaic_c.so "$target/debug/deps/libmosaic_c.so"
fi
! wants bench || collect mosaic-bench build --release --package mosaic-bench
! wants llama || collect llama build --release --package llama --features text
if wants python; then
    cargo build --release --package mosaic-python
    strip -o pack/bin/_native.abi3.so "$target/release/lib_native.so"
fi
XZ_OPT="--x86 --lzma2=preset=6,dict=64MiB" tar --create --xz --file pack/bin.tar.xz --directory pack --remove-files bin
cp "$library.xz" pack/
cat >pack/activate <<'END'
pack=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
unpacked=$(mktemp -d)
xz --decompress --stdout "$pack/libmosaic-toolchain.so.xz" >"$unpacked/libmosaic-toolchain.so" &
tar --extract --file "$pack/bin.tar.xz" --directory "$unpacked" --strip-components 1
wait $!
if [ -f "$unpacked/_native.abi3.so" ]; then
    cp -r "$pack/../bindings/python/mosaic" "$unpacked"
    mv "$unpacked/_native.abi3.so" "$unpacked/mosaic"
    ln -s ../libmosaic-toolchain.so "$unpacked/mosaic"
    export PYTHONPATH=$unpacked${PYTHONPATH:+:$PYTHONPATH}
fi
export PATH=$unpacked:$PATH LD_LIBRARY_PATH=$unpacked${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export MOSAIC_TESTS_DIR=$pack/../tests MOSAIC_PORTS_DIR=$unpacked/ports MOSAIC_DEVICE=cuda
[ ! -f "$unpacked/llama" ] || export MOSAIC_LLAMA=$unpacked/llama
END
kib=$(du --summarize --apparent-size --block-size 1K pack | cut -f 1)
echo "pack: $parts in $kib KiB" >&2
((kib <= ${MOSAIC_PACK_MIB:-64} * 1024)) || { echo "pack: that is too large; name fewer parts" >&2; exit 1; }
