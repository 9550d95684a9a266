//! The compiler orders the threads' accesses with those of TMA.

use mosaic::compiler::Source;
use mosaic::runtime::{Arg, Grid};

use crate::support::{self, ptx};

/// Whether `text` has these pieces in this order.
fn has_in_order(text: &str, pieces: &[&str]) -> bool {
    pieces.iter().try_fold(text, |rest, piece| Some(rest.split_once(piece)?.1)).is_some()
}

#[test]
fn a_stage_is_overwritten_only_after_it_has_been_read() -> anyhow::Result<()> {
    let (source, stream) = (Source::new("pipeline.mlir", include_str!("pipeline.mlir")), support::stream());
    assert!(has_in_order(&ptx(&source), &["ld.shared", "fence.proxy.async.shared::cta", "mbarrier.arrive"]));

    // A GPU shows the race only now and then, and only when it is full.
    let [blocks, steps, runs] = if stream.device().is_simulator() { [1, 5, 1] } else { [528, 16, 20] };
    let (kernel, shape) = (support::load(&stream, &source)?.kernel("copy")?, [blocks * steps * 64, 64]);
    let values: Vec<f32> = (0..shape[0] * 64).map(|at| (at % 1_000_003) as f32).collect();
    let x = stream.upload(&values)?.reshape(shape)?;
    for _ in 0..runs {
        let mut y = stream.zeros::<f32, 2>(shape)?;
        // SAFETY: tile ops stay inside their memrefs.
        unsafe {
            kernel.launch(
                &stream,
                Grid::new(blocks, 256),
                &[x.view().raw().into(), y.view_mut().raw().into(), Arg::scalar(steps)],
            )?
        };
        assert!(stream.download(&y)? == values);
    }
    Ok(())
}

#[test]
fn threads_and_tma_see_each_others_writes_to_global_memory() -> anyhow::Result<()> {
    let (source, stream) = (Source::new("proxies.mlir", include_str!("proxies.mlir")), support::stream());
    let ptx = ptx(&source);
    assert!(has_in_order(&ptx, &["store_then_tma", "st.global", "fence.proxy.async.global", "cp.async.bulk.tensor"]));
    assert!(
        has_in_order(&ptx, &["tma_then_load", "cp.async.bulk.tensor", "cp.async.bulk.wait_group \t0", "ld.global"]),
        "{ptx}"
    );
    let program = support::load(&stream, &source)?;
    for name in ["store_then_tma", "tma_then_load"] {
        let [mut a, mut b] = [stream.zeros::<f32, 2>([8, 4])?, stream.zeros([8, 4])?];
        // SAFETY: as above.
        unsafe {
            program.kernel(name)?.launch(
                &stream,
                Grid::new(1, 32),
                &[a.view_mut().raw().into(), b.view_mut().raw().into()],
            )?
        };
        assert_eq!(stream.download(&b)?, [1.0; 32], "{name}");
    }
    Ok(())
}

#[test]
fn a_product_that_only_tma_feeds_has_no_fence_in_its_loop() {
    let gemm = std::fs::read_to_string(support::path("../examples/gemm.mlir")).unwrap();
    let ptx = ptx(&Source::new("gemm.mlir", gemm));
    let main_loop =
        ptx.split_once("wgmma.mma_async").and_then(|(_, rest)| rest.split_once("wgmma.wait_group")).unwrap().0;
    assert!(!main_loop.contains("fence.proxy") && !ptx.contains("fence.proxy.async.global"));
}

#[test]
fn accesses_share_the_fence_before_a_barrier() -> anyhow::Result<()> {
    use mosaic::prelude::*;

    #[kernel(threads = warpgroup::SIZE)]
    fn in_pieces(x: &Tensor<f32, 2, Aligned>, y: &mut Tensor<f32, 2, Aligned>) {
        let (shared, tile) = (SharedTile::new([64, 32]), x.load_tile_or([16, 32], (0, 0), 0.0));
        for piece in 0..4 {
            shared.part([16, 32], (piece, 0)).store(tile + piece as f32);
        }
        tma::store(Scope::Block, shared, y, (0, 0));
    }

    let ptx = ptx(&Source::new("pieces.mlir", in_pieces().mlir()?));
    assert_eq!(ptx.matches("fence.proxy.async.shared").count(), 1, "{ptx}");
    let stream = support::stream();
    let (x, mut y) = (stream.upload(&[1.0f32; 512])?.reshape([16, 32])?, stream.zeros([64, 32])?);
    Engine::new(stream.device()).load(in_pieces)?.launch(&stream, Grid::new(1, 128), (&x, &mut y))?;
    assert_eq!(stream.download(&y)?, [1.0, 2.0, 3.0, 4.0].map(|value| [value; 512]).concat());
    Ok(())
}
