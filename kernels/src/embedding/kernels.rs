//! The lookup, and its gradient: a stable counting sort of the tokens by id, and then a sum for each id.

use mosaic::operator::Access;
use mosaic::prelude::*;

use crate::elementwise::arranged;

pub(super) const WARPS: usize = 4;
/// How many loads a thread has under way in a loop.
const AT_ONCE: usize = 8;

/// The warp's row, and the first of its `width` columns of rows of this length.
#[device]
fn own_part(length: usize, #[comptime] width: usize) -> (usize, usize) {
    let (index, parts) = (block::index() * WARPS + warp::index(), length.div_ceil(width).max(1));
    (index / parts, index % parts * width)
}

#[kernel(threads = WARPS * warp::SIZE)]
pub(super) fn look_up<T: Float, I: Int, L: Layout>(
    #[comptime] (width, access): (usize, Access),
    (ids, weight): (&Tensor<I, 1>, &Tensor<T, 2, L>),
    y: &mut Tensor<T, 2, L>,
) {
    let (token, column) = own_part(y.dim(1), width);
    grid::wait_for_previous();
    grid::start_next();
    if token < ids.len() {
        let (id, rows) = (ids[token] as i64, weight.dim(0));
        assert!((id as usize) < rows, "token {} has the id {}, and `weight` has {} rows", token, id, rows);
        y.store_tile(
            (token, column),
            arranged(access, weight.load_tile(warp::tile([1, width]), (id as usize, column))),
        );
    }
}

/// Calls `visit` with each token and its id less `first`, a warp's worth at a time and in order. The id is huge for
/// padding, and past the last token.
#[device]
fn each_token<I: Int>(
    ids: &Tensor<I, 1>,
    (first, padding): (i64, i64),
    #[comptime] mut visit: impl FnMut(Val<u32>, Val<i64>),
) {
    for start in (0..ids.len()).step_by(AT_ONCE * warp::SIZE) {
        let tokens: [_; AT_ONCE] = std::array::from_fn(|#[comptime] at: usize| start + at * warp::SIZE + warp::lane());
        let found = tokens.map(|token| ids[token.min(ids.len() - 1)] as i64);
        for (token, id) in tokens.into_iter().zip(found) {
            visit(token as u32, ((token < ids.len()) & (id != padding)).select(id - first, i64::MAX));
        }
    }
}

/// `order` gets the tokens sorted by id, and `starts` the place there of each id's first, and then the end. A warp reads
/// all the ids, and sorts those in a range of its own.
#[kernel(threads = warp::SIZE)]
pub(super) fn sort_tokens<I: Int>(
    #[comptime] range: usize,
    (ids, padding): (&Tensor<I, 1>, i64),
    (order, starts): (&mut Tensor<u32, 1>, &mut Tensor<u32, 1>),
) {
    #[comptime]
    let mut places = Shared::<u32, 1>::new([range]);
    let (first, lane) = (block::index() * range, warp::lane());
    let (below, rows) = (Var::new(0u32), starts.len() - 1);
    (0..range).step_by(warp::SIZE).for_each(|at| places.store(at + lane, 0));
    warp::sync();
    grid::wait_for_previous();
    grid::start_next();
    each_token(ids, (first as i64, val(i64::MIN)), |token, own| {
        let id = own + first as i64;
        assert!(
            (own == i64::MAX) | ((id as usize) < rows),
            "token {} has the id {}, and `weight` has {} rows",
            token,
            id,
            rows
        );
        below.set(below.get() + ((own < 0) & (id != padding)) as u32);
        if ((own as u64) < range as u64) & (id != padding) {
            places.atomic_add(own, 1);
        }
    });
    warp::sync();
    let mut before = warp::sum(below.get());
    for at in (0..val(range)).step_by(warp::SIZE) {
        let count = places[at + lane];
        let mut through = count;
        for distance in (0..5).map(|step| 1usize << step) {
            through += (lane >= distance).select(warp::shuffle_up(through, distance), 0);
        }
        places.store(at + lane, before + through - count);
        if first + at + lane <= rows {
            starts[first + at + lane] = before + through - count;
        }
        before += warp::shuffle(through, warp::SIZE - 1);
    }
    warp::sync();
    each_token(ids, (first as i64, padding), |token, own| {
        let is_own = (own as u64) < range as u64;
        if warp::any(is_own) {
            let at = is_own.select(own as u32, u32::MAX);
            let (peers, place) = (warp::match_any(at), places[at.min(range as u32 - 1)]);
            let rank = (peers & ((val(1u32) << lane as u32) - 1)).count_ones();
            warp::sync();
            if is_own {
                order[place + rank] = token;
                if rank == 0 {
                    places.store(at, place + peers.count_ones());
                }
            }
            warp::sync();
        }
    });
}

/// Each row of `sums` is the sum of those of `dy` that its tokens have, in their order.
#[kernel(threads = WARPS * warp::SIZE, resident = if access == Access::Vectors { 4 } else { 2 })]
pub(super) fn add_tokens<T: Float, L: Layout>(
    #[comptime] (width, access): (usize, Access),
    (dy, [order, starts]): (&Tensor<T, 2, L>, [&Tensor<u32, 1>; 2]),
    sums: &mut Tensor<T, 2, L>,
) {
    let ((id, column), shape) = (own_part(sums.dim(1), width), warp::tile([1, width]));
    grid::wait_for_previous();
    grid::start_next();
    if id < sums.dim(0) {
        let (mut total, end) = (Tile::zeros(shape), starts[id + 1]);
        for next in (starts[id]..end).step_by(AT_ONCE / 2) {
            for ahead in 0..AT_ONCE as u32 / 2 {
                let token = (next + ahead < end).select(order[(next + ahead).min(end - 1)] as usize, dy.dim(0));
                total += arranged(access, dy.load_tile_or(shape, (token, column), T::lit(0.0))) as f32;
            }
        }
        sums.store_tile((id, column), total as T);
    }
}
