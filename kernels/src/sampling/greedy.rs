//! The first greatest logit of a long row, by a cluster. One block would take tens of microseconds, which a decoding step
//! of one sequence spends with nothing else to do.

use mosaic::prelude::*;

pub(super) const BLOCKS: usize = 8;
pub(super) const WARPS: usize = 8;
/// The logits that a warp takes at a time.
pub(super) const SPAN: usize = 2048;

#[kernel(threads = WARPS * warp::SIZE, cluster = BLOCKS)]
pub(super) fn greatest_logit<T: Float, I: Int>(logits: &Tensor<T, 2, Aligned>, tokens: &mut Tensor<I, 1>) {
    let (row, turn) = (block::index() / BLOCKS, cluster::rank() * WARPS + warp::index());
    let shape = warp::tile([1, SPAN]);
    grid::wait_for_previous();
    grid::start_next();
    let (mut best, mut place) = (f32::NEG_INFINITY, i32::MAX);
    for start in (turn * SPAN..logits.dim(1)).step_by(BLOCKS * WARPS * SPAN) {
        let part = logits.load_tile_or(shape, (row, start), T::lit(f32::NEG_INFINITY)) as f32;
        let own = part.reduce(Reduction::Maximum, 1).to_scalar();
        let first = (part == own).select(Tile::<i32>::iota(shape, 1), SPAN as i32).row_min().to_scalar();
        let wins = (own > best) | own.is_nan();
        (best, place) = (wins.select(own, best), wins.select(first + start as i32, place));
    }
    let each = cluster::gather(Tile::<f32>::full(warp::tile([1, 1]), best));
    let places = cluster::gather(Tile::<i32>::full(warp::tile([1, 1]), place));
    let greatest = each.reduce(Reduction::Maximum, 1).to_scalar();
    let token = (each == greatest).select(places, i32::MAX).row_min().to_scalar();
    if (turn == 0) & (warp::lane() == 0) {
        assert!(greatest.is_finite(), "the greatest logit of row {} is {}", row, greatest);
        tokens[row] = token as I;
    }
}
