#!/usr/bin/env bash
# A linker for cargo whose binaries need only libraries of manylinux's list. With the sysroot that `setup.sh --sysroot`
# installs, they need no later glibc than 2.28.
#
#   export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=$PWD/scripts/link-portable.sh
set -euo pipefail

scripts=$(dirname "$0")
sysroot=$("$scripts/setup.sh" --print-sysroot)
# rustc passes a long command line in a file, with an argument on each line.
if [[ $# = 1 && $1 = @* ]]; then mapfile -t given < <(sed 's/\\\(.\)/\1/g' "${1#@}"); else given=("$@"); fi

arguments=()
for argument in "${given[@]}"; do
    case $argument in
        -lstdc++ | -lzstd) arguments+=("-l:lib${argument#-l}.a") ;;
        -lffi) arguments+=(-l:libffi_pic.a) ;;
        # LLVM names these, and no part of it that Mosaic uses calls them.
        -lxml2 | -lz3) ;;
        *) arguments+=("$argument") ;;
    esac
done
[ -n "$sysroot" ] || exec cc "${arguments[@]}"

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cc -c -O2 -fPIC "$scripts/old-glibc.c" -o "$work/old-glibc.o"
# This system's libgcc_s and libz want this system's glibc, and those of an older system will not.
cc --sysroot "$sysroot" -B "$sysroot/usr/lib64" -L "$sysroot/usr/lib64" "$work/old-glibc.o" "${arguments[@]}" \
    -L "/usr/lib/$(cc -print-multiarch)" -lpthread -ldl -Wl,--allow-shlib-undefined
