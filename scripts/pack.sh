#!/usr/bin/env bash
# Builds `pack/`, about 60 MB, for a GPU machine that has no Rust and no LLVM: the CLI, the test suite, the
# benchmarks, the C library and the Python package. Copy the repository there with it, and in its root run
# `source pack/activate`. They are then on PATH and PYTHONPATH.
set -euo pipefail
cd "$(dirname "$0")/.."

export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=${CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER:-$PWD/scripts/link-shared.sh}
library=$(scripts/link-shared.sh --library)
[ ! "$library" -nt "$library.xz" ] || xz --keep --force --x86 --lzma2=preset=6,dict=32MiB "$library"

# Copies the programs that a cargo command builds into `pack/bin`, without their symbols.
collect() {
    cargo "$@" --message-format json-render-diagnostics |
        sed -nE 's/.*"name":"([^"]+)","src_path".*"executable":"([^"]+)".*/\1 \2/p' |
        while read -r name path; do strip -o "pack/bin/$name" "$path"; done
}

rm -rf pack
mkdir -p pack/bin
collect build --workspace --features llama/text --bins --test suite
cargo build --workspace --features llama/text --example ports
"${CARGO_TARGET_DIR:-target}/debug/examples/ports" --emit pack/bin/ports
cargo build --workspace --features llama/text --test cli
strip -o pack/bin/libmosaic_c.so "${CARGO_TARGET_DIR:-target}/debug/deps/libmosaic_c.so"
[ -n "${MOSAIC_PACK_SKIP_BENCH:-}" ] || collect build --release --package mosaic-bench
if [ -z "${MOSAIC_PACK_SKIP_PYTHON:-}" ]; then
    cargo build --release --package mosaic-python
    strip -o pack/bin/_native.abi3.so "${CARGO_TARGET_DIR:-target}/release/lib_native.so"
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
export MOSAIC_TESTS_DIR=$pack/../tests MOSAIC_PORTS_DIR=$unpacked/ports MOSAIC_LLAMA=$unpacked/llama MOSAIC_DEVICE=cuda
END
du -sh pack
