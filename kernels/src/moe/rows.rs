//! The kernels that move rows between the tokens' order and the experts', and the one between the backward pass's products.
//! A *choice* is one of a token's `top` experts, and its *place* is its row in the experts' order.

use mosaic::operator::{Plan, Result, VECTOR_BYTES};
use mosaic::prelude::*;
use mosaic::runtime::{AsViewMut, View, ViewMut};

use crate::activation::Activation;
use crate::grouped::in_lines;

const WARPS: usize = 4;
/// How many loads of 16 bytes a thread has under way.
const AT_ONCE: usize = 4;
/// The columns of one such load by a warp, of 16-bit elements.
const WIDTH: usize = warp::SIZE * VECTOR_BYTES / 2;

/// A grid with a warp for each `width` columns of each row.
fn grid(plan: &Plan<'_>, [rows, columns]: [usize; 2], width: usize) -> Grid {
    plan.early(Grid::new(rows.saturating_mul(columns.div_ceil(width)).div_ceil(WARPS), WARPS * warp::SIZE))
}

/// Waits for the kernel before, and gives this warp's row and its first column.
#[device]
fn start(columns: usize, #[comptime] width: usize) -> (usize, usize) {
    let (index, across) = (block::index() * WARPS + warp::index(), columns.div_ceil(width).max(1));
    grid::wait_for_previous();
    grid::start_next();
    (index / across, index % across * width)
}

fn gathered_width<T>() -> usize {
    AT_ONCE * warp::SIZE * VECTOR_BYTES / size_of::<T>()
}

#[kernel(threads = WARPS * warp::SIZE, resident = 4)]
fn gather_tokens<T: Storable>(x: &Tensor<T, 2>, (order, top): (&Tensor<i32, 1>, u32), y: &mut Tensor<T, 2>) {
    let (place, column) = start(y.dim(1), gathered_width::<T>());
    if place < y.dim(0) {
        let token = (order[place] as u32 / top.max(1)) as usize;
        y.store_tile((place, column), x.load_tile(warp::tile([1, gathered_width::<T>()]), (token, column)));
    }
}

/// Each place's token's row of `x`.
pub(super) fn gather<'a, T: Storable>(
    plan: &'a Plan<'_>,
    x: View<'_, T, 2>,
    order: View<'_, i32>,
) -> Result<View<'a, T, 2>> {
    let (mut y, top) = (in_lines(plan, [order.len(), x.shape()[1]])?, plan.size("top")? as u32);
    let grid = grid(plan, y.shape(), gathered_width::<T>());
    plan.launch(|()| gather_tokens::<T>(), (), grid, (x, (order, top), y.as_view_mut()))?;
    Ok(y.into_shared())
}

#[kernel(threads = WARPS * warp::SIZE, resident = 4)]
fn combine_choices<T: Float>(
    #[comptime] matrices: usize,
    (rows, places, gates): (&Tensor<T, 3>, &Tensor<i32, 2>, &Tensor<f32, 2>),
    y: &mut Tensor<T, 2>,
) {
    let ((token, column), shape, top) = (start(y.dim(1), WIDTH), warp::tile([1, WIDTH]), places.dim(1));
    if token < y.dim(0) {
        let mut total = Tile::<f32>::zeros(shape);
        for first in (0..top).step_by(AT_ONCE / matrices) {
            for ahead in 0..AT_ONCE / matrices {
                let choice = (first + ahead).min(top - 1);
                let place = (first + ahead < top).select(places[(token, choice)], -1);
                let gate = if matrices == 1 { (place >= 0).select(gates[(token, choice)], 0.0) } else { val(1.0) };
                for matrix in 0..matrices {
                    let row = rows.load_tile_or(shape, (masked(matrix), place, column), T::lit(0.0));
                    total = (row as f32).mul_add(gate, total);
                }
            }
        }
        y.store_tile((token, column), total as T);
    }
}

/// Each token's row of `y` becomes the sum of the rows at its choices' places, in their order: those of one matrix times the
/// `gates`, or those of two as they are.
pub(super) fn combine<T: Float>(
    plan: &Plan<'_>,
    (rows, places, gates): (View<'_, T, 3>, View<'_, i32>, View<'_, f32, 2>),
    y: ViewMut<'_, T, 2>,
) -> Result<()> {
    let (places, grid) = (places.reshape(gates.shape())?, grid(plan, y.shape(), WIDTH));
    plan.launch(combine_choices::<T>, rows.shape()[0], grid, ((rows, places, gates), y))
}

#[kernel(threads = WARPS * warp::SIZE, resident = 4)]
fn unit_backward<T: Float>(
    #[comptime] activation: Activation,
    (gate_up_and_slopes, order, gates): ([&Tensor<T, 2>; 3], &Tensor<i32, 1>, &Tensor<f32, 1>),
    (results, d_gates): (&mut Tensor<T, 3>, &mut Tensor<f32, 1>),
) {
    let ((place, _), shape) = (start(val(1), 1), warp::tile([1, WIDTH]));
    if place < order.len() {
        let (choice, mut total) = (order[place], Tile::<f32>::zeros(shape));
        let factor = gates[choice];
        for column in (0..results.dim(2)).step_by(WIDTH) {
            let [gate, up, slopes] =
                gate_up_and_slopes.map(|it| it.load_tile_or(shape, (place, column), T::lit(0.0)) as f32);
            let ([d_gate, d_up], unit) = (activation.gated_gradients([gate, up, slopes]), activation.apply(gate) * up);
            total = unit.mul_add(slopes, total);
            for (index, result) in [d_gate, d_up, unit].into_iter().enumerate() {
                results.store_tile((masked(index), place, column), (result * factor) as T);
            }
        }
        d_gates.store_tile(choice, total.row_sum());
    }
}

/// From each place's `gate` and `up`, and the gradient of its gated unit before the router's gate: the gradients of those two,
/// and the unit times that gate, as three matrices. It also stores `d_gates`, unless that is empty.
pub(super) fn through_unit<'a, T: Float>(
    plan: &'a Plan<'_>,
    activation: Activation,
    gate_up_and_slopes: [View<'_, T, 2>; 3],
    order: View<'_, i32>,
) -> Result<View<'a, T, 3>> {
    let mut results = in_lines(plan, [3, order.len(), gate_up_and_slopes[0].shape()[1]])?;
    let inputs = (gate_up_and_slopes, order, plan.input::<f32, 1>("gates")?);
    let outputs = (results.as_view_mut(), plan.output::<f32, 1>("d_gates")?);
    plan.launch(unit_backward::<T>, activation, grid(plan, [order.len(), 1], 1), (inputs, outputs))?;
    Ok(results.into_shared())
}
