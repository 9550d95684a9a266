#!/usr/bin/env bash
# Installs what the build needs and this machine lacks: MLIR and LLVM 22 from the system's packages, and
# nvPTXCompiler, libdevice and ptxas from NVIDIA's wheels. Does nothing when all of it is there.
#
#   --python    also puts the Python package's build and test tools into `.venv`
#   --browser   also installs Chromium, in which the profile's page is tested
#   --notices   also gets NVIDIA's licence, for a build that is to be passed on
#   --global    also tells cargo, in your own `config.toml`, where MLIR is, for `cargo install` and dependent crates
#   --sysroot   also gets glibc 2.28 to link against, from conda-forge, if there is a micromamba
#   --print-sysroot  only prints where that is, if it is there; MOSAIC_SYSROOT names another, or none if it is empty
#   --prefix    only prints where MLIR is, or will be
set -euo pipefail

scripts=$(cd "$(dirname "$0")" && pwd)
packaged=/usr/lib/llvm-22
nvidia=${MOSAIC_NVIDIA_DIR:-${XDG_DATA_HOME:-$HOME/.local/share}/mosaic/nvidia-13.0.88}
sysroots=${XDG_DATA_HOME:-$HOME/.local/share}/mosaic/glibc-2.28
sysroot=${MOSAIC_SYSROOT-$sysroots/x86_64-conda-linux-gnu/sysroot}
nvidia_files=(lib/libnvptxcompiler_static.a nvvm/libdevice/libdevice.10.bc bin/ptxas)

say() { echo "setup: $*" >&2; }
die() { say "$*"; exit 1; }
installed() { [ "$(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null)" = installed ]; }
is_mlir_22() { [ -f "$1/include/mlir-c/IR.h" ] && [[ $("$1/bin/llvm-config" --version 2>/dev/null) = 22.* ]]; }

on_path=$(llvm-config --prefix 2>/dev/null) && is_mlir_22 "$on_path" || on_path=
llvm=${MLIR_SYS_220_PREFIX:-${on_path:-$packaged}}
python='' browser='' global='' portable=''
for option in "$@"; do
    case $option in
        --python) python=yes ;;
        --browser) browser=yes ;;
        --notices) nvidia_files+=(License.txt) ;;
        --global) global=yes ;;
        --sysroot) portable=yes ;;
        --print-sysroot) [ ! -d "$sysroot" ] || echo "$sysroot"; exit ;;
        --prefix) echo "$llvm"; exit ;;
        *) die "unknown option $option; the top of $0 lists them" ;;
    esac
done

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"
    elif command -v sudo >/dev/null; then sudo "$@"
    else die "this needs root, and there is no sudo. As root, run: $*"
    fi
}

apt_update() { as_root apt-get update -qq || say "some package lists could not be updated; going on with the others"; }
apt_install() { as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >&2; }

# Ubuntu 22.04 and 24.04 have no LLVM 22 of their own, and the LLVM project builds it for them.
add_llvms_repository() {
    local fingerprint=6084F3CF814B57C1CF12EFD515CF4D18AF4F7421 keyring=/usr/share/keyrings/llvm-22.asc release key signers
    release=$(source /etc/os-release && echo "${UBUNTU_CODENAME:-${VERSION_CODENAME:-}}")
    [ -n "$release" ] || die "this system has no MLIR 22. Install it, and set MLIR_SYS_220_PREFIX."
    say "this system's packages have no MLIR 22, so apt.llvm.org is added in /etc/apt/sources.list.d/llvm-22.list"
    apt_install ca-certificates curl gnupg
    curl --fail --silent --show-error --output /dev/null "https://apt.llvm.org/$release/dists/llvm-toolchain-$release-22/Release" ||
        die "apt.llvm.org has no LLVM 22 for $release. Install MLIR 22 elsewhere, and set MLIR_SYS_220_PREFIX."
    key=$(curl --fail --silent --show-error https://apt.llvm.org/llvm-snapshot.gpg.key)
    signers=$(gpg --show-keys --with-colons <<<"$key" | awk -F: '$1 == "pub" { getline; print $10 }')
    [ "$signers" = $fingerprint ] || die "apt.llvm.org's key is $signers, not $fingerprint"
    as_root tee $keyring <<<"$key" >/dev/null
    as_root tee /etc/apt/sources.list.d/llvm-22.list >/dev/null \
        <<<"deb [signed-by=$keyring] https://apt.llvm.org/$release/ llvm-toolchain-$release-22 main"
    apt_update
}

has_nvidia_files() {
    for file in "${nvidia_files[@]}"; do [ -f "$nvidia/$file" ] || [ -f "$nvidia/${file/#lib/lib64}" ] || return 1; done
}

install_packages() {
    local wanted=(make g++ binutils libzstd-dev zlib1g-dev libxml2-dev libffi-dev) missing=()
    if [ "$llvm" = $packaged ]; then
        wanted+=(libmlir-22-dev llvm-22-dev mlir-22-tools libpolly-22-dev libclang-22-dev)
    elif ! is_mlir_22 "$llvm"; then
        die "MLIR_SYS_220_PREFIX is $llvm, which holds no MLIR 22. Point it at one, or unset it."
    elif ! compgen -G "$llvm/lib/libclang*.so*" >/dev/null; then
        # The bindings are generated with it.
        wanted+=(libclang-dev)
    fi
    has_nvidia_files || python3 -m pip --version >/dev/null 2>&1 || wanted+=(python3-pip ca-certificates)
    command -v python3 >/dev/null || wanted+=(python3)
    [ -z "$python" ] || wanted+=(python3-venv ca-certificates)
    [ -z "$browser" ] || command -v "${MOSAIC_CHROMIUM:-chromium}" >/dev/null || wanted+=(chromium fonts-dejavu-core)

    if ! command -v apt-get >/dev/null; then
        is_mlir_22 "$llvm" || die "there is no apt-get. Install MLIR 22 and set MLIR_SYS_220_PREFIX."
        return
    fi
    for package in "${wanted[@]}"; do installed "$package" || missing+=("$package"); done
    [ ${#missing[@]} -gt 0 ] || return 0
    say "installing with apt-get: ${missing[*]}"
    apt_update
    [[ " ${missing[*]} " != *" libmlir-22-dev "* ]] || apt-cache show libmlir-22-dev >/dev/null 2>&1 || add_llvms_repository
    apt_install "${missing[@]}" || die "apt-get failed. If this system has no MLIR 22, install it elsewhere and set MLIR_SYS_220_PREFIX."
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
    cp "$work"/files/nvidia_nvptxcompiler-*/licenses/License.txt "$work/files/nvidia/cu13"
    for file in "${nvidia_files[@]}"; do
        [ ! -f "$nvidia/$file" ] || continue
        mkdir -p "$(dirname "$nvidia/$file")"
        mv "$work/files/nvidia/cu13/$file" "$nvidia/$file"
    done
}

install_sysroot() {
    if [ -z "$sysroot" ] || [ -d "$sysroot" ]; then return; fi
    [ -z "${MOSAIC_SYSROOT:-}" ] || die "MOSAIC_SYSROOT is $sysroot, which is no folder"
    if command -v micromamba >/dev/null; then
        say "installing glibc 2.28 (24 MB) into $sysroots"
        micromamba create --yes --quiet --prefix "$sysroots" --override-channels --channel conda-forge sysroot_linux-64=2.28 >&2
    else
        say "there is no micromamba to get glibc 2.28 with, so what is built will need this system's glibc"
    fi
}

install_python_tools() {
    local venv=$scripts/../.venv
    cmp -s "$scripts/python-tools.txt" "$venv/python-tools.txt" && return
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || die "the Python package needs 3.11 or later first on PATH"
    say "installing maturin, JAX, PyTorch, pytest, ruff and mypy (5 GB) into .venv"
    python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet --no-compile --no-cache-dir --only-binary :all: --requirement "$scripts/python-tools.txt" >&2
    cp "$scripts/python-tools.txt" "$venv"
}

# Variables that the file sets already are left as they are.
tell_cargo() {
    local config=${CARGO_HOME:-$HOME/.cargo}/config.toml name
    # Cargo prefers the older name.
    [ ! -f "${config%.toml}" ] || config=${config%.toml}
    mkdir -p "$(dirname "$config")"
    grep -qs '^\[env\]' "$config" || printf '\n[env]\n' >>"$config"
    for name in LLVM_SYS_221_PREFIX TABLEGEN_220_PREFIX MLIR_SYS_220_PREFIX; do
        grep -q "^$name\b" "$config" || sed -i --follow-symlinks "/^\[env\]/a $name = \"$llvm\"" "$config"
    done
    say "cargo finds MLIR through $config"
}

[ "$(uname -sm)" = "Linux x86_64" ] || die "Mosaic runs on x86-64 Linux; this is $(uname -sm)."
command -v cargo >/dev/null || die "cargo is not on PATH. Install Rust first."
install_packages
install_wheels
[ -z "$portable" ] || install_sysroot
[ -z "$python" ] || install_python_tools
[ -z "$global" ] || tell_cargo
