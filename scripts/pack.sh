#!/usr/bin/env bash
# Builds `pack/` for a GPU machine that has no Rust and no LLVM. Copy the repository there with it, and in its root run
# `source pack/activate`. That unpacks its parts into `~/.cache/mosaic-pack`, over those of earlier packs, and puts them on PATH
# and PYTHONPATH. Later shells need no pack: they run `source ~/.cache/mosaic-pack/activate` in the root.
#
#   scripts/pack.sh [tests] [c] [python] [bench] [llama] [peers]      # `tests`, if none is named
#
# `tests` is the test suite with the CLI, `c` the C library with the CLI, and the next three are optimised. It fails if the pack
# has more than MOSAIC_PACK_MIB, or else 64 MiB. Each of those parts holds the kernel library, so not all fit at once.
#
# `peers` is the wheels of `bench/peer-wheels.txt`. They are a pack of their own, for `source target/peers/activate`.
set -euo pipefail
cd "$(dirname "$0")/.."

parts=${*:-tests}
for part in $parts; do
    [[ $part =~ ^(tests|c|python|bench|llama|peers)$ ]] || { echo "pack: there is no part \`$part\`; the top of $0 lists them" >&2; exit 2; }
done
wants() { [[ " $parts " = *" $1 "* ]]; }

# `finish FOLDER` writes its `activate`, which unpacks with the commands on standard input, and checks its size.
finish() {
    cat >"$1/environment" <<'END'
unpacked=~/.cache/mosaic-pack
if [ -f "$unpacked/_native.abi3.so" ]; then
    rm -rf "$unpacked/mosaic"
    cp -r bindings/python/mosaic "$unpacked"
    ln -f "$unpacked"/{_native.abi3.so,libmosaic-toolchain.so} "$unpacked/mosaic"
fi
export PATH=$unpacked:$PATH LD_LIBRARY_PATH=$unpacked${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export PYTHONPATH=$unpacked:$unpacked/peers${PYTHONPATH:+:$PYTHONPATH}
export MOSAIC_TESTS_DIR=$PWD/tests MOSAIC_PORTS_DIR=$unpacked/ports MOSAIC_DEVICE=cuda
[ ! -f "$unpacked/llama" ] || export MOSAIC_LLAMA=$unpacked/llama
END
    cat >"$1/activate" <<END
pack=$1 unpacked=~/.cache/mosaic-pack
mkdir -p "\$unpacked"
$(cat)
cp "\$pack/environment" "\$unpacked/activate"
source "\$unpacked/activate"
END
    kib=$(du --summarize --apparent-size --block-size 1K "$1" | cut -f 1)
    echo "pack: $1 has $kib KiB" >&2
    ((kib <= ${MOSAIC_PACK_MIB:-64} * 1024)) || { echo "pack: that is too large; name fewer parts" >&2; exit 1; }
}

if wants peers; then
    rm -rf target/peers
    python3 -m pip download --quiet --no-deps --only-binary :all: --require-hashes --python-version 3.12 \
        --platform={manylinux_2_28,manylinux_2_24,manylinux2014}_x86_64 --dest target/peers --requirement bench/peer-wheels.txt
    finish target/peers <<'END'
python3 -m pip install --quiet --no-index --no-deps --no-compile --upgrade --target "$unpacked/peers" "$pack"/*.whl || return
END
    [ "$parts" != peers ] || exit 0
fi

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
# In one build they share their dependencies.
optimised=()
! wants bench || optimised+=(--package mosaic-bench)
! wants llama || optimised+=(--package llama --features llama/text)
! wants python || optimised+=(--package mosaic-python)
((${#optimised[@]} == 0)) || collect 'mosaic-bench|llama' build --release "${optimised[@]}"
! wants python || strip -o pack/bin/_native.abi3.so "$target/release/lib_native.so"
XZ_OPT="--x86 --lzma2=preset=6,dict=64MiB" tar --create --xz --file pack/bin.tar.xz --directory pack --remove-files bin
cp "$library.xz" pack/
finish pack <<'END'
xz --decompress --stdout "$pack/libmosaic-toolchain.so.xz" >"$unpacked/libmosaic-toolchain.so" &
tar --extract --file "$pack/bin.tar.xz" --directory "$unpacked" --strip-components 1 && wait $! || return
END
