# `demo` and `test` build the same profile, so MLIR's bindings are compiled once.

CLI := cargo run --quiet --bin mosaic-cli --
MATURIN := .venv/bin/maturin build --manifest-path bindings/python/Cargo.toml
DEMO := tests/cases/run/saxpy.mlir
PROFILE ?= release
# One set of features for every step, so that they share their build.
WORKSPACE := --workspace --features llama/text
CANDLE_TEST := MOSAIC_WORKER=$(CURDIR)/target/debug/mosaic-cli MOSAIC_CACHE_DIR=$(CURDIR)/target/test-cache \
	cargo test --package mosaic-kernels --no-default-features --features trace,candle,mosaic/worker
# Cargo gives both builds of the C library one file name, so the one without the compiler has a folder of its own.
LIGHT := target/light
# For what is passed on to other machines.
PORTABLE := CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=$(CURDIR)/scripts/link-portable.sh

# One MLIR for the three crates that look for it: the user's own, or else the one that `setup` installs.
export MLIR_SYS_220_PREFIX := $(shell scripts/setup.sh --prefix)
export TABLEGEN_220_PREFIX ?= $(MLIR_SYS_220_PREFIX)
export LLVM_SYS_221_PREFIX ?= $(MLIR_SYS_220_PREFIX)

# A GPU that is not Hopper would fail many tests. CONTRIBUTING.md has the command for one that is.
test aot-test candle-test python-test: export MOSAIC_DEVICE ?= sim

.PHONY: dist archive crates install-test surface surface-test demo test aot-test candle-test python-test python-lint wheel setup python-setup light-c

## Installs what is missing, builds, then compiles saxpy, runs it on the GPU or the simulator, and checks it.
demo: setup
	cargo build --bin mosaic-cli
	$(CLI) compile $(DEMO) -v
	answer=$$($(CLI) run $(DEMO)) && echo "$$answer" && echo "$$answer" | diff - $(DEMO:.mlir=.out)
	@echo "demo: the answer is right"

## Installs what is missing, builds, and runs every test that needs no GPU. The suite holds the examples' kernels,
## so their own programs, of 300 MB each, are not linked.
test: setup
	MOSAIC_CACHE_DIR=$(CURDIR)/target/test-cache cargo test $(WORKSPACE) --tests
	MOSAIC_CACHE_DIR=$(CURDIR)/target/test-cache cargo test $(WORKSPACE) --doc
	MOSAIC_SIM_THROUGH_PTX=1 MOSAIC_CACHE_DIR=$(CURDIR)/target/test-cache cargo test $(WORKSPACE) --test suite -- kernels:: random::
	@scripts/setup.sh --browser
	cargo test $(WORKSPACE) --lib export::page -- --ignored

## Builds the `build.rs` example and the C library with no compiler in them, and checks that. So it does for
## the kernel library, which runs from a pack. Beside the rest of the workspace, cargo would turn the compiler on for them too.
aot-test: setup light-c
	cargo build --package mosaic-aot
	scripts/check-no-llvm.sh target/debug/mosaic-aot $(LIGHT)/debug/libmosaic_c.so
	target/debug/mosaic-aot
	cargo build $(WORKSPACE) --bin precompiled --bin mosaic-cli --test suite
	LIGHT=$(LIGHT) scripts/check-precompiled.sh target/debug/precompiled target/debug/mosaic-cli

## Builds the Python package, installs it into .venv, and runs its tests. Those that need a GPU say so.
python-test: python-setup light-c
	rm -rf target/test-wheel
	$(MATURIN) --compatibility linux --auditwheel skip --profile dev --out target/test-wheel
	.venv/bin/pip install --quiet --force-reinstall --no-deps target/test-wheel/*.whl
	cargo build --package mosaic-fake-driver --target-dir $(LIGHT)
	cargo build --package snake --target-dir $(LIGHT)
	scripts/check-no-llvm.sh $(LIGHT)/debug/libsnake.so
	cargo build $(WORKSPACE) --bin llama --test cli
	MOSAIC_LLAMA=$(CURDIR)/target/debug/llama MOSAIC_OPERATORS_LIBRARY=$(CURDIR)/$(LIGHT)/debug/libsnake.so \
		MOSAIC_C_LIBRARY=$(CURDIR)/$(LIGHT)/debug/libmosaic_c.so MOSAIC_FAKE_DRIVER=$(LIGHT)/debug/libmosaic_fake_driver.so \
		.venv/bin/pytest --numprocesses 2 --dist loadfile bindings/python

## Tests the feature `candle` on the CPU. Its dependencies would have MLIR's bindings built again, so a worker compiles.
candle-test: setup
	cargo build $(WORKSPACE) --bin mosaic-cli --test cli
	$(CANDLE_TEST) --test candle
	$(CANDLE_TEST) --doc candle_manual

## Checks the style and the types of all Python.
python-lint: python-setup
	.venv/bin/ruff format --check
	.venv/bin/ruff check
	.venv/bin/mypy

## Builds the Python package into target/wheels.
wheel: python-setup
	@scripts/setup.sh --notices --sysroot
	scripts/notices.py mosaic-python >bindings/python/mosaic/NOTICES.txt
	$(PORTABLE) $(MATURIN) --auditwheel check --profile $(PROFILE)

## Builds the archive and the crates into target/dist.
dist: archive crates

## Builds an archive of the command line and the C library.
archive:
	$(PORTABLE) PROFILE=$(PROFILE) scripts/dist.sh

## Compiles the kernel library's pack, and packages the crates with it.
crates:
	@scripts/setup.sh --sysroot
	$(PORTABLE) PROFILE=$(PROFILE) scripts/package.sh $(PACKAGE_FLAGS)

## Installs the last commit in every way, and runs each without the checkout.
install-test: setup
	PROFILE=$(PROFILE) scripts/check-install.sh

## Rewrites the listings of what is public.
surface: setup
	scripts/surface.py --write

## Fails if what is public differs from those listings.
surface-test: setup
	scripts/surface.py

light-c:
	cargo build --package mosaic-c --no-default-features --target-dir $(LIGHT)

python-setup:
	@scripts/setup.sh --python

## Installs MLIR, LLVM and NVIDIA's compiler libraries, where they are missing.
setup:
	@scripts/setup.sh
