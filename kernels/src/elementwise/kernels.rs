//! Kernels that map matrices element by element. They compute in `f32`, and round once.

use mosaic::operator::Access;
use mosaic::prelude::*;

use crate::activation::Activation;

const THREADS: usize = 128;
/// The bytes of each tensor that a block takes.
const BYTES: usize = 4096;

/// The tile in the layout whose accesses are coalesced.
pub(crate) fn arranged<T: Storable>(access: Access, tile: Tile<T>) -> Tile<T> {
    if access == Access::Vectors { tile } else { tile.with_layout(Access::ELEMENTS) }
}

/// How a matrix is cut into tiles, with a block for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    tile: [usize; 2],
    pub access: Access,
}

impl Tiling {
    pub fn new(columns: usize, element_bytes: usize, access: Access) -> Self {
        let all = BYTES / element_bytes;
        let wastes_little = |width: &usize| columns.next_multiple_of(*width) - columns <= columns / 8;
        let width = [all, 256].into_iter().find(wastes_little).unwrap_or(64);
        Self { tile: [all / width, width], access }
    }

    pub fn grid(self, [rows, columns]: [usize; 2]) -> Grid {
        Grid::new(rows.div_ceil(self.tile[0]).saturating_mul(columns.div_ceil(self.tile[1])), THREADS)
    }

    /// Waits for the kernel before, and gives the origin of this block's tile.
    fn start(self, columns: Val<usize>) -> (Val<usize>, Val<usize>) {
        let (index, across) = (block::index().cast::<u32>(), columns.div_ceil(self.tile[1]).cast::<u32>().max(1));
        grid::wait_for_previous();
        grid::start_next();
        ((index / across).cast::<usize>() * self.tile[0], (index % across).cast::<usize>() * self.tile[1])
    }

    fn load<T: Float, L: Layout>(self, x: &Tensor<T, 2, L>, origin: (Val<usize>, Val<usize>)) -> Tile<f32> {
        arranged(self.access, x.load_tile_or(self.tile, origin, T::lit(0.0))).cast()
    }
}

#[kernel(threads = THREADS)]
pub(super) fn glu<T: Float, L: Layout>(
    #[comptime] (tiling, activation): (Tiling, Activation),
    [gate, up]: [&Tensor<T, 2, L>; 2],
    y: &mut Tensor<T, 2, L>,
) {
    let at = tiling.start(y.dim(1));
    let [gate, up] = [gate, up].map(|x| tiling.load(x, at));
    y.store_tile(at, (activation.apply(gate) * up) as T);
}

#[kernel(threads = THREADS)]
pub(super) fn glu_backward<T: Float, L: Layout>(
    #[comptime] (tiling, activation): (Tiling, Activation),
    gate_up_and_dy: [&Tensor<T, 2, L>; 3],
    (d_gate, d_up): (&mut Tensor<T, 2, L>, &mut Tensor<T, 2, L>),
) {
    let at = tiling.start(d_gate.dim(1));
    let [of_gate, of_up] = activation.gated_gradients(gate_up_and_dy.map(|x| tiling.load(x, at)));
    d_gate.store_tile(at, of_gate as T);
    d_up.store_tile(at, of_up as T);
}

/// `activation(x) + residual`, where the residual may be empty.
#[kernel(threads = THREADS)]
pub(super) fn activate<T: Float, L: Layout>(
    #[comptime] (tiling, activation): (Tiling, Activation),
    [x, residual]: [&Tensor<T, 2, L>; 2],
    y: &mut Tensor<T, 2, L>,
) {
    let at = tiling.start(y.dim(1));
    let [x, residual] = [x, residual].map(|x| tiling.load(x, at));
    y.store_tile(at, (activation.apply(x) + residual) as T);
}

#[kernel(threads = THREADS)]
pub(super) fn activate_backward<T: Float, L: Layout>(
    #[comptime] (tiling, activation): (Tiling, Activation),
    [x, dy]: [&Tensor<T, 2, L>; 2],
    dx: &mut Tensor<T, 2, L>,
) {
    let at = tiling.start(dx.dim(1));
    let [x, dy] = [x, dy].map(|x| tiling.load(x, at));
    dx.store_tile(at, (activation.with_slope(x)[1] * dy) as T);
}

/// `x * factor / divisor`, or zero if the divisor is. Each of those two has one element, or is empty and counts as 1.
#[kernel(threads = THREADS)]
pub(super) fn scale<T: Float, O: Float, L: Layout>(
    #[comptime] tiling: Tiling,
    (x, factor_and_divisor): (&Tensor<T, 2, L>, [&Tensor<f32, 1>; 2]),
    y: &mut Tensor<O, 2, L>,
) {
    let at = tiling.start(y.dim(1));
    let [factor, divisor] = factor_and_divisor.map(|one| one.load_tile_or([1, 1], 0, 1.0));
    y.store_tile(at, (tiling.load(x, at) * (divisor == 0.0).select(0.0, factor / divisor)) as O);
}
