#!/usr/bin/env bash
# Installs what the build needs and this machine lacks: MLIR and LLVM 22 from the system's packages, and
# nvPTXCompiler, libdevice and ptxas from NVIDIA's wheels. Does nothing when all of it is there.
# With `--python`, it also puts the Python package's build and test tools into `.venv`.
set -euo pipefail

scripts=$(cd "$(dirname "$0")" && pwd)
llvm=${MLIR_SYS_220_PREFIX:-/usr/lib/llvm-22}
nvidia=${MOSAIC_NVIDIA_DIR:-${XDG_DATA_HOME:-$HOME/.local/share}/mosaic/nvidia-13.0.88}
python=$([ "${1:-}" != --python ] || echo yes)
nvidia_files=(lib/libnvptxcompiler_static.a nvvm/libdevice/libdevice.10.bc bin/ptxas)

say() { echo "setup: $*" >&2; }
die() { say "$*"; exit 1; }
installed() { [ "$(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null)" = installed ]; }

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"
    elif command -v sudo >/dev/null; then sudo "$@"
    else die "this needs root, and there is no sudo. As root, run: $*"
    fi
}

has_nvidia_files() {
    for file in "${nvidia_files[@]}"; do [ -f "$nvidia/$file" ] || return 1; done
}

install_packages() {
    local wanted=(make g++ binutils libzstd-dev zlib1g-dev libxml2-dev libffi-dev) missing=()
    if [ "$llvm" = /usr/lib/llvm-22 ]; then
        wanted+=(libmlir-22-dev llvm-22-dev mlir-22-tools libpolly-22-dev libclang-22-dev)
    elif [ ! -f "$llvm/include/mlir-c/IR.h" ]; then
        die "MLIR_SYS_220_PREFIX is $llvm, which holds no MLIR. Point it at MLIR 22, or unset it."
    fi
    has_nvidia_files || python3 -m pip --version >/dev/null 2>&1 || wanted+=(python3-pip ca-certificates)
    command -v python3 >/dev/null || wanted+=(python3)
    [ -z "$python" ] || wanted+=(python3-venv ca-certificates)

    if ! command -v apt-get >/dev/null; then
        [ -f "$llvm/include/mlir-c/IR.h" ] || die "there is no apt-get. Install MLIR 22 and set MLIR_SYS_220_PREFIX."
        return
    fi
    for package in "${wanted[@]}"; do installed "$package" || missing+=("$package"); done
    [ ${#missing[@]} -gt 0 ] || return 0
    say "installing with apt-get: ${missing[*]}"
    as_root apt-get update -qq || say "some package lists could not be updated; going on with the others"
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2 ||
        die "apt-get failed. If this system has no MLIR 22, install it elsewhere and set MLIR_SYS_220_PREFIX."
}

install_wheels() {
    has_nvidia_files && return
    say "installing NVIDIA's compiler wheels (120 MB, checksummed) into $nvidia"
    mkdir -p "$nvidia"
    work=$(mktemp -d "$nvidia/download.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    python3 -m pip download --quiet --no-deps --only-binary :all: --require-hashes \
        --requirement "$scripts/nvidia-wheels.txt" --dest "$work" >&2
    for wheel in "$work"/*.whl; do python3 -m zipfile --extract "$wheel" "$work/files"; done
    chmod +x "$work/files/nvidia/cu13/bin/ptxas"
    for file in "${nvidia_files[@]}"; do
        mkdir -p "$(dirname "$nvidia/$file")"
        mv "$work/files/nvidia/cu13/$file" "$nvidia/$file"
    done
}

install_python_tools() {
    local venv=$scripts/../.venv
    cmp -s "$scripts/python-tools.txt" "$venv/python-tools.txt" && return
    say "installing maturin, JAX, pytest, ruff and mypy into .venv"
    python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet --only-binary :all: --requirement "$scripts/python-tools.txt" >&2
    cp "$scripts/python-tools.txt" "$venv"
}

[ "$(uname -sm)" = "Linux x86_64" ] || die "Mosaic runs on x86-64 Linux; this is $(uname -sm)."
command -v cargo >/dev/null || die "cargo is not on PATH. Install Rust first."
install_packages
install_wheels
[ -z "$python" ] || install_python_tools
