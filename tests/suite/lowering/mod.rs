//! What the upstream dialects mean once they are compiled: in kernels, in host code, and when they fail.

mod access;
mod active_lanes;
mod batches;
mod calls;
mod collectives;
mod contractions;
mod convergence;
mod divisions;
mod faults;
mod host;
mod host_loops;
mod imported;
mod inputs;
mod kernel_ops;
mod mapped_loops;
mod miscompiles;
mod passes;
mod refusals;
mod warpgroup_mma;

use mosaic::Arch;
use mosaic::compiler::{self, Options, Source};
use mosaic::runtime::{Arg, Grid, Stream};

use crate::support;

/// A kernel `k(out: memref<?xi64>, scratch: memref<64xi32>)` around `body`, which has the thread's number in `%t`
/// (an `i32`) and `%i` (an `index`), and sets `%r` to the `i64` that goes to `out[%i]`.
fn thread_kernel(declarations: &str, attributes: &str, body: &str) -> Source {
    let text = format!(
        "gpu.module @m {{ {declarations}
           gpu.func @k(%out: memref<?xi64>, %scratch: memref<64xi32>) kernel attributes {{{attributes}}} {{
             %c0 = arith.constant 0 : index
             %c1 = arith.constant 1 : index
             %tx = gpu.thread_id x
             %ty = gpu.thread_id y
             %sx = gpu.block_dim x
             %i = affine.apply affine_map<(x, y)[sx] -> (y * sx + x)>(%tx, %ty)[%sx]
             %t = arith.index_cast %i : index to i32
             {body}
             memref.store %r, %out[%i] : memref<?xi64>
             gpu.return
           }}
         }}"
    );
    Source::new("kernel.mlir", text)
}

/// Runs a [`thread_kernel`] in one block, and gives each thread's result.
fn run_threads(stream: &Stream, source: &Source, grid: Grid) -> anyhow::Result<Vec<i64>> {
    let (mut out, mut scratch) = (stream.zeros::<i64, 1>([grid.threads.count()])?, stream.zeros::<i32, 1>([64])?);
    let kernel = support::load(stream, source)?.kernel("k")?;
    // SAFETY: the kernels of these tests stay inside both buffers, or check their indices.
    unsafe { kernel.launch(stream, grid, &[Arg::from(out.view_mut().raw()), scratch.view_mut().raw().into()])? };
    Ok(stream.download(&out)?)
}

/// Checks that `source` assembles for the oldest and the tuned architecture, and that thread `t` gives `expected(t)`.
#[track_caller]
fn check_threads(source: &Source, threads: [usize; 2], expected: impl Fn(i64) -> i64) {
    for arch in [Arch::SM_75, Arch::SM_90A] {
        compiler::compile(source, &Options::new(arch)).unwrap();
    }
    let stream = support::stream();
    let results = run_threads(&stream, source, Grid::new(1, threads)).unwrap();
    let expected: Vec<i64> = (0..results.len() as i64).map(expected).collect();
    assert_eq!(results, expected, "{}", String::from_utf8_lossy(source.bytes()));
}
