# `demo` and `test` build the same profile, so MLIR's bindings are compiled once.

CLI := cargo run --quiet --bin mosaic-cli --
DEMO := tests/cases/run/saxpy.mlir

.PHONY: demo test setup

## Installs what is missing, builds, then compiles saxpy and runs it.
demo: setup
	cargo build --bin mosaic-cli
	$(CLI) compile $(DEMO) -v
	@if $(CLI) doctor | grep '^cuda:0' >&2; then set -x; $(CLI) run $(DEMO); \
	else echo "demo: saxpy is compiled; there is no GPU to run it on (see mosaic-cli doctor)" >&2; fi

## Installs what is missing, builds, and runs every test that needs no GPU.
test: setup
	cargo test --workspace

## Installs MLIR, LLVM and NVIDIA's compiler libraries, where they are missing.
setup:
	@scripts/setup.sh
