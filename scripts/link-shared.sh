#!/usr/bin/env bash
# A linker for cargo that takes MLIR, LLVM and nvPTXCompiler from one shared library instead of copying them into
# every binary. Binaries shrink from 220 MB to a few and link at once, so many of them fit in one pack.
#
#   export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=$PWD/scripts/link-shared.sh
#
# `link-shared.sh --library` builds that library if it is missing, and prints its path.
set -euo pipefail

llvm=${MLIR_SYS_220_PREFIX:-/usr/lib/llvm-22}
nvidia=${MOSAIC_NVIDIA_DIR:-${XDG_DATA_HOME:-$HOME/.local/share}/mosaic/nvidia-13.0.88}
folder=${XDG_CACHE_HOME:-$HOME/.cache}/mosaic-toolchain
library=$folder/libmosaic-toolchain.so

build_library() {
    local archives=("$folder/nvptxcompiler.a" "$llvm"/lib/lib{MLIR,LLVM,Polly}*.a)
    # See lowering/build.rs for why the sections are renamed.
    objcopy --rename-section .ctors=.init_array --rename-section .dtors=.fini_array \
        "$nvidia/lib/libnvptxcompiler_static.a" "${archives[0]}"
    nm --defined-only "${archives[@]}" 2>/dev/null |
        awk '$2 == "T" && $3 ~ /^(mlir|LLVM|nvPTXCompiler)[A-Za-z0-9_]*$/ { print $3 }' | sort -u >"$folder/symbols"
    { echo "{ global:"; sed 's/$/;/' "$folder/symbols"; echo "local: *; };"; } >"$folder/exports"
    sed 's/^/--undefined=/' "$folder/symbols" >"$folder/roots"
    local lld
    lld=$(rustc --print sysroot)/lib/rustlib/x86_64-unknown-linux-gnu/bin/gcc-ld
    c++ -shared -s -fuse-ld=lld -B "$lld" -o "$library.new" -Wl,-soname,"$(basename "$library")" \
        -Wl,@"$folder/roots",--version-script="$folder/exports",--gc-sections,--as-needed \
        "${archives[@]}" -lz -lzstd -lffi -lm
    mv "$library.new" "$library"
    rm "${archives[0]}" "$folder"/{symbols,exports,roots}
}

mkdir -p "$folder"
[ -f "$library" ] || (flock 9 && { [ -f "$library" ] || build_library; }) 9>"$folder/lock"
if [ "${1:-}" = --library ]; then
    echo "$library"
else
    # The linker takes a symbol from the first place that has it, so the static archives that follow stay unused.
    exec cc -Wl,--as-needed "$library" -Wl,-rpath,'$ORIGIN',-rpath,"$folder" "$@"
fi
