#!/usr/bin/env bash
# Installs the last commit in each way that the README offers, removes the checkout, and then runs what was installed.
#
#   scripts/check-install.sh [missing] [light] [cli] [crate] [dist] [wheel] [packaged] [docs]      # all, if none is named
#
# `packaged` builds from the packaged crates, and compiles through the archive and the wheel if those are named too.
#
# PROFILE is cargo's profile: `release` unless it is set. Where the system allows a mount namespace, this repository, LLVM,
# NVIDIA's files and Rust are hidden from what must not need them.
set -euo pipefail

repository=$(cd "$(dirname "$0")/.." && pwd)
ways=${*:-missing light cli crate dist wheel packaged docs}
export PROFILE=${PROFILE:-release} CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$repository/target/install}
llvm=$("$repository/scripts/setup.sh" --prefix)
nvidia=${MOSAIC_NVIDIA_DIR:-${XDG_DATA_HOME:-$HOME/.local/share}/mosaic}
cargo_home=${CARGO_HOME:-$HOME/.cargo}
work=$(mktemp -d)
# Cargo names its own copies after this folder.
name=mosaic-check-$$
checkout=$work/$name
remove_checkouts() { rm -rf "$checkout" "$cargo_home"/git/{db,checkouts}/"$name"-*; }
trap 'remove_checkouts; rm -rf "$work"' EXIT

wants() { [[ " $ways " = *" $1 "* ]]; }
passed() { echo "check-install: $*" >&2; }
with_mlir() { MLIR_SYS_220_PREFIX=$llvm TABLEGEN_220_PREFIX=$llvm LLVM_SYS_221_PREFIX=$llvm "$@"; }

# `hiding FOLDER... -- COMMAND...`
hiding() {
    local script='while [ "$1" != -- ]; do [ ! -d "$1" ] || mount -t tmpfs none "$1" || exit; shift; done; shift; exec "$@"'
    if unshare --map-root-user --mount true 2>/dev/null; then
        unshare --map-root-user --mount sh -c "$script" sh "$@"
    else
        echo "check-install: there are no mount namespaces, so nothing is hidden" >&2
        while [ "$1" != -- ]; do shift; done
        "${@:2}"
    fi
}
alone() { hiding "$repository" "$llvm" "$nvidia" "$cargo_home" "$CARGO_TARGET_DIR" -- env -u LD_LIBRARY_PATH "$@"; }
without_llvm() { hiding "$llvm" "$nvidia" -- env -u MLIR_SYS_220_PREFIX -u TABLEGEN_220_PREFIX -u LLVM_SYS_221_PREFIX "$@"; }

# `new_crate NAME FEATURES` makes a crate whose `main.rs` is standard input.
new_crate() {
    mkdir -p "$1/src"
    cat >"$1/src/main.rs"
    cat >"$1/Cargo.toml" <<END
package = { name = "$1", version = "0.0.0", edition = "2024" }
dependencies.mosaic-toolkit = { git = "file://$checkout", default-features = $2 }
profile.dev = { debug = "line-tables-only", package."*".debug = false }
END
}

# `from_packages NAME` makes a crate whose manifest ends with standard input, and which takes the packaged crates.
from_packages() {
    mkdir -p "$1/src"
    {
        echo "package = { name = \"$1\", version = \"0.0.0\", edition = \"2024\" }"
        cat
        echo "[patch.crates-io]"
        for folder in "$work"/crates/*; do basename "$folder" | sed -E "s|(.*)-[0-9].*|\1.path = \"$folder\"|"; done
    } >"$1/Cargo.toml"
}

git clone --quiet "$repository" "$checkout"
cd "$work"
cp "$checkout"/tests/cases/run/saxpy.{mlir,out} "$checkout"/tests/stored/program{.mlir,-v1.mosaic} .
export MOSAIC_CACHE_DIR=$work/cache
built=$CARGO_TARGET_DIR/${PROFILE/#dev/debug}
sed -n '/^```rust/,/^```$/{/^```$/q;/^```/!p}' "$checkout/README.md" | new_crate readme true

if wants missing; then
    if without_llvm cargo build --manifest-path readme/Cargo.toml --profile "$PROFILE" 2>missing.log; then exit 1; fi
    grep -q "scripts/setup.sh' --global" missing.log || { cat missing.log; exit 1; }
    passed "with no MLIR, the build names the command that gets it"
fi
if wants light; then
    new_crate light false <<'END'
use mosaic::prelude::*;

#[kernel]
fn clear(x: &mut Tensor<f32, 1>) {
    x[thread::global_index()] = 0.0;
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    assert!(clear().mlir().is_ok_and(|text| text.contains("gpu.func")));
    let bundle = mosaic::Bundle::from_bytes(&std::fs::read("program-v1.mosaic")?)?;
    let stream = Device::from_env()?.stream()?;
    let kernel = stream.device().load_bundle(&bundle)?.kernel("scale")?;
    // SAFETY: this is its signature, it checks `y`, and `x` is as long.
    let scale = unsafe { mosaic::Kernel::<(f32, &Tensor<f32, 1>, &mut Tensor<f32, 1>)>::from_untyped(kernel) };
    let (x, mut y) = (stream.upload(&[1.0f32, 2.0])?, stream.zeros([2])?);
    scale.launch(&stream, Grid::new(1, 2), (3.0, &x, &mut y))?;
    assert_eq!(stream.download(&y)?, [3.0, 6.0]);
    Ok(())
}
END
    without_llvm cargo build --profile "$PROFILE" --manifest-path light/Cargo.toml
    without_llvm cargo doc --manifest-path light/Cargo.toml --no-deps --package mosaic-toolkit --package mosaic-dsl --package mosaic-runtime \
        --package mosaic-profiler
    cp "$built/light" light.bin
fi
if wants cli; then
    with_mlir cargo install --locked --profile "$PROFILE" --git "file://$checkout" --root installed mosaic-toolkit-cli
fi
if wants crate; then
    with_mlir cargo build --profile "$PROFILE" --manifest-path readme/Cargo.toml
    cp "$built/readme" readme.bin
fi
if wants dist; then
    make --directory "$checkout" archive
    tar --extract --file "$CARGO_TARGET_DIR"/dist/mosaic-*.tar.gz --strip-components 1 --one-top-level='un packed'
fi
if wants wheel; then
    "$repository/scripts/setup.sh" --python
    ln -s "$repository/.venv" "$checkout/.venv"
    rm -rf "$CARGO_TARGET_DIR/wheels"
    make --directory "$checkout" wheel
    python3 -m venv venv
    venv/bin/pip install --quiet "$CARGO_TARGET_DIR"/wheels/*.whl numpy auditwheel
fi
if wants packaged || wants docs; then
    make --directory "$checkout" crates
    mkdir crates
    for crate in "$CARGO_TARGET_DIR"/dist/crates/*.crate; do tar --extract --touch --file "$crate" --directory crates; done
    light='{ version = "*", default-features = false }'
    with_worker='{ version = "*", default-features = false, features = ["worker"] }'
    unset MOSAIC_KERNELS_PACK
    # As for crates from a registry.
    export CARGO_INCREMENTAL=0
fi
if wants packaged; then
    from_packages precompiled <<END
dependencies = { mosaic-toolkit = $light, mosaic-kernels = $light }
features.worker = ["mosaic-toolkit/worker", "mosaic-kernels/trace"]
END
    from_packages aot <<END
dependencies = { anyhow = "1", mosaic-toolkit = $light }
build-dependencies = { anyhow = "1", mosaic-toolkit = $with_worker }
END
    cp "$checkout/examples/precompiled/src/main.rs" precompiled/src
    cp -r "$checkout"/examples/aot/{build.rs,kernels.rs,src} aot
    cargo fetch --manifest-path precompiled/Cargo.toml
    TIMEFORMAT="check-install: a clean build with no compiler took %R s, and of CPU time %U s and %S s"
    time without_llvm cargo build --profile "$PROFILE" --manifest-path precompiled/Cargo.toml --target-dir clean
    strip -o precompiled.bin "clean/${PROFILE/#dev/debug}/precompiled"
    rm -r clean
    cargo build --manifest-path "$checkout/Cargo.toml" --package mosaic-fake-driver --profile "$PROFILE"
    mkdir driver && cp "$built/libmosaic_fake_driver.so" driver/libcuda.so.1
fi
if wants packaged && { wants dist || wants wheel; }; then
    without_llvm cargo build --profile "$PROFILE" --manifest-path precompiled/Cargo.toml --features worker
    cp "$built/precompiled" with-worker.bin
fi
remove_checkouts

if wants light; then
    alone ./light.bin
    passed "a crate with only the DSL and the runtime builds, is documented and runs with no LLVM"
fi
if wants cli; then
    alone installed/bin/mosaic-cli run saxpy.mlir | diff - saxpy.out
    passed "cargo install works"
fi
if wants crate; then
    alone ./readme.bin
    passed "the README's program works as a crate of its own"
fi
if wants dist; then
    root="$work/un packed"
    alone "$root/bin/mosaic-cli" run "$root/share/doc/mosaic/saxpy.mlir" | diff - saxpy.out
    alone cc "$root/share/doc/mosaic/scale.c" -I "$root/include" -L "$root/lib" -Wl,-rpath,"$root/lib" -lmosaic_c -o scale
    alone ./scale
    bash -c 'source "$0" && complete -p mosaic-cli' "$root/share/bash-completion/completions/mosaic-cli" >/dev/null
    grep -q NVIDIA "$root/share/doc/mosaic/NOTICES.txt"
    passed "the archive works"
fi
if wants wheel; then
    alone venv/bin/python - <<'END'
import pathlib, mosaic, numpy as np
x, y = np.arange(4, dtype=np.float32), np.zeros(4, np.float32)
mosaic.compile(open("program.mlir").read(), device="sim").kernel("scale").launch(mosaic.Grid(1, 4), 2.0, x, y)
assert y.tolist() == [0, 2, 4, 6] and pathlib.Path(mosaic.__file__).with_name("NOTICES.txt").exists()
END
    wheel=$(echo "$CARGO_TARGET_DIR"/wheels/*.whl)
    tag=$(grep -o 'manylinux_2_[0-9]*_x86_64' <<<"$(basename "$wheel")")
    venv/bin/auditwheel show "$wheel" | tr '\n' ' ' | grep -E "platform +tag: +\"$tag\"" >/dev/null
    passed "the wheel works in a new environment, and is $tag"
fi
if wants packaged; then
    bytes=$(stat --format %s precompiled.bin)
    ((bytes < 30000000)) || { echo "check-install: the program with no compiler has $bytes bytes" >&2; exit 1; }
    if [ -e /dev/nvidiactl ]; then
        alone env MOSAIC_DEVICE=cuda ./precompiled.bin
        passed "a program of $bytes bytes runs a GEMM and attention on the GPU, from the crate's pack"
    else
        # This driver takes cubins and launches, and computes nothing.
        if alone env MOSAIC_DEVICE=cuda LD_LIBRARY_PATH="$work/driver" ./precompiled.bin 2>driver.log; then exit 1; fi
        grep -q "the GEMM: element" driver.log || { cat driver.log; exit 1; }
        passed "a program of $bytes bytes launches a GEMM and attention from the crate's pack; with no GPU, their results are SKIPPED"
    fi
    workers=()
    ! wants dist || workers+=("$work/un packed/bin")
    ! wants wheel || workers+=("$work/venv/bin")
    for folder in "${workers[@]}"; do
        alone env PATH="$folder:$PATH" MOSAIC_CACHE_BYTES=0 ./with-worker.bin record recorded.pack
        alone ./precompiled.bin use recorded.pack
        touch aot/kernels.rs
        without_llvm env MOSAIC_WORKER="$folder/mosaic-worker" cargo run --profile "$PROFILE" --manifest-path aot/Cargo.toml
        passed "an engine and a build script compile through $folder/mosaic-worker"
    done
fi
if wants docs; then
    # One workspace, with the features that each crate's manifest asks of docs.rs.
    from_packages docs </dev/null
    touch docs/src/lib.rs
    names=$(python3 - crates/*/Cargo.toml <<'END'
import json, sys, tomllib
with open("docs/Cargo.toml", "a") as manifest:
    print("[dependencies]", file=manifest)
    for package in (tomllib.load(open(path, "rb"))["package"] for path in sys.argv[1:]):
        if package["name"] != "mosaic-toolkit-cli":
            asked = package.get("metadata", {}).get("docs", {}).get("rs", {})
            default, features = (json.dumps(it) for it in (not asked.get("no-default-features"), asked.get("features", [])))
            print(f'{package["name"]} = {{ version = "*", default-features = {default}, features = {features} }}', file=manifest)
            print("--package", package["name"])
END
    )
    sed -n '/^\[patch/,/^\[dependencies/{/^\[dependencies/!p}' docs/Cargo.toml >patch.toml
    cli=(--config patch.toml --manifest-path crates/mosaic-toolkit-cli-*/Cargo.toml)
    cargo fetch --manifest-path docs/Cargo.toml
    cargo fetch "${cli[@]}"
    # shellcheck disable=SC2086
    without_llvm env DOCS_RS=1 cargo doc --offline --no-deps --manifest-path docs/Cargo.toml $names
    without_llvm env DOCS_RS=1 cargo doc --offline --no-deps --no-default-features "${cli[@]}"
    passed "every packaged crate is documented with no MLIR and no network"
fi
