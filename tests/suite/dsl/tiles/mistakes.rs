//! Each mistake is an error from `load`, at its line in the Rust source.

use mosaic::dsl::flow;
use mosaic::prelude::*;

use super::{Matrix, label, run};

/// Each statement stands on one line, in a cluster of 2 blocks of 256 threads.
macro_rules! refused {
    (|$x:ident, $y:ident| $($words:literal => $code:expr;)*) => {$({
        #[allow(unused_variables, unused_must_use)]
        let body = |$x: &Matrix<i32>, $y: &mut Matrix<i32>| {
            $code;
        };
        let error = run([2, 256], ([8, 8], label), [8, 8], body).expect_err($words);
        assert!(error.to_string().contains($words), "{error}");
        let at = error.location().unwrap_or_else(|| panic!("no location: {error}"));
        let line = include_str!("mistakes.rs").lines().nth(at.line as usize - 1).unwrap_or_default();
        assert!(at.file.ends_with("mistakes.rs") && line.contains($words), "{error}");
    })*};
}

#[track_caller]
fn zeros(sizes: [usize; 2]) -> Tile<i32> {
    Tile::zeros(block::tile(sizes))
}

#[track_caller]
fn product(m: usize, k: usize) -> Accumulator<i32> {
    let (a, b) = (SharedTile::<i8>::new([m, k]), SharedTile::<i8>::new([8, k]));
    Accumulator::zeros(warpgroup::tile([m, 8])).mma(a, b.transposed())
}

#[test]
fn tracing_finds_these() {
    let stage = || Pipeline::new(2, Scope::Warp, 1).producer().acquire();
    refused! { |x, y|
        "[8, 8] and [4, 8] do not match" => zeros([8, 8]) + zeros([4, 8]);
        "held by a block and the other by a warp" => zeros([8, 8]).max(Tile::zeros(warp::tile([8, 8])));
        "cannot be repeated to fill [1, 8]" => Tile::<i32>::full(block::tile([1, 8]), zeros([8, 8]));
        "cannot be empty" => zeros([0, 8]);
        "does not lie inside a tile of [8, 8]" => zeros([8, 8]).slice([4, 4], [6, 0]);
        "only a 1x1 tile" => zeros([8, 1]).to_scalar();
        "no axis 2" => zeros([8, 8]).reduce(Reduction::Add, 2);
        "joins integers" => zeros([8, 8]).cast::<f32>().scan(Reduction::Xor);
        "the fill of a load is a scalar" => x.load_tile_or(block::tile([8, 8]), (0, 0), zeros([8, 8]));
        "tensor<8x8xi32>, and got tensor<8x4xi32>" => Var::new(zeros([8, 8])).set(zeros([8, 4]));
        "TMA cannot reduce i32" => tma::reduce(Scope::Block, Reduction::Mul, SharedTile::new([8, 8]), y, (0, 0));
        "has 2 stages, and these tiles have 3" => stage().load(Stages::new(3, [8, 8]), x, (0, 0));
        "use `Pipeline::clustered`" => stage().multicast(Axis::X, Stages::new(2, [16, 8]), x, (0, 0));
        // SAFETY: it is never compiled.
        "inline PTX are numbers" => unsafe { mosaic::dsl::inline_ptx::<()>("", zeros([8, 8])) };
        "cannot schedule tiles of [0, 8]" => Scheduler::new(y.shape(), [0, 8]);
    }
}

#[test]
fn the_compiler_finds_these() {
    refused! { |x, y|
        "only part of one" => flow::when(warp::index().eq(0), || y.store_tile((0, 0), zeros([8, 8])));
        "shared memory" => tma::store(Scope::Block, Stages::new(9, [256, 32]).stage(0), y, (0, 0));
        "M = 24 over 4 warps" => y.store_tile((0, 0), product(24, 32).wait());
        "only 0 follow" => y.store_tile((0, 0), product(64, 32).wait_leaving(1));
        "steps of 8" => warpgroup::set_registers(100);
        "not a multiple of 4" => tma::store(Scope::Block, SharedTile::new([8, 8]), y, (0, 3));
    }
}

#[test]
fn a_kernel_with_tiles_must_fix_its_block_size() {
    #[kernel]
    fn unsized_block(y: &mut Matrix<i32>) {
        y.store_tile((0, 0), zeros([8, 8]));
    }
    let error = unsized_block().mlir().unwrap_err();
    assert!(error.message().contains("#[kernel(threads = 128)]"), "{error}");
    assert_eq!(error.location().line, line!() - 4);
}
