# `demo` and `test` build the same profile, so MLIR's bindings are compiled once.

CLI := cargo run --quiet --bin mosaic-cli --
DEMO := tests/cases/run/saxpy.mlir

.PHONY: demo test setup

## Installs what is missing, builds, then compiles saxpy, runs it on the GPU or the simulator, and checks it.
demo: setup
	cargo build --bin mosaic-cli
	$(CLI) compile $(DEMO) -v
	answer=$$($(CLI) run $(DEMO)) && echo "$$answer" && echo "$$answer" | diff - $(DEMO:.mlir=.out)
	@echo "demo: the answer is right"

## Installs what is missing, builds, and runs every test that needs no GPU.
test: setup
	cargo test --workspace

## Installs MLIR, LLVM and NVIDIA's compiler libraries, where they are missing.
setup:
	@scripts/setup.sh
