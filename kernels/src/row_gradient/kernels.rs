//! The gradients of softmax and of the norms. They need nothing of the forward pass but its input, or softmax's result.

use mosaic::dsl::{Steps, flow};
use mosaic::prelude::*;

use super::config::{Config, Kind};
use crate::elementwise::arranged;

/// What the gradient needs of whole rows, as columns: the mean of `x` in two parts, the sum of the squared distances from
/// it, the sum of `g` times those distances, and the sum of `g`, where `g` is `dy * weight`.
type Sums = [Tile<f32>; 5];
pub(super) const SUMS: usize = 5;

type Matrix<T, L> = Tensor<T, 2, L>;

/// Sums along the rows of several tiles, which cost one barrier together.
fn row_sums<const N: usize>(tiles: [Tile<f32>; N]) -> [Tile<f32>; N] {
    reduce_commutative(tiles, 1, |left, right| std::array::from_fn(|at| left[at] + right[at]))
}

#[device]
impl Config {
    fn load<T: Float, L: Layout>(self, x: &Matrix<T, L>, origin: (usize, usize)) -> Tile<T> {
        arranged(self.access, x.load_tile_or(self.tile, origin, T::lit(0.0)))
    }

    fn weights<T: Float, L: Layout>(self, weight: &Tensor<T, 1, L>, column: usize) -> Tile<T> {
        arranged(self.access, weight.load_tile_or([1, self.tile[1]], column, T::lit(1.0)))
    }

    /// The first element of each row. A 16-bit one is near enough to the mean that LayerNorm's sums can start from it, which
    /// spares them a pass.
    fn pivots<T: Float, L: Layout>(self, x: &Matrix<T, L>, row: usize) -> Tile<T> {
        x.load_tile_or([self.tile[0], 1], (row, 0), T::lit(0.0))
    }

    /// `x - rough`, and zero from column `end` on.
    fn shifted(self, x: Tile<f32>, rough: Tile<f32>, end: usize) -> Tile<f32> {
        (Tile::<i32>::iota([1, self.tile[1]], 1) < end.min(self.tile[1]) as i32).select(x - rough, 0.0)
    }

    /// The sums of rows of `1 / share` elements. `total` adds up what a function gives for `x`, `g` and the number of
    /// columns that are left, over all the tiles of the rows.
    fn sums(self, share: f32, pivots: Tile<f32>, total: impl Totals) -> Sums {
        let zeros = Tile::zeros([self.tile[0], 1]);
        match self.kind {
            Kind::Softmax => [zeros, zeros, zeros, total.of(|y, dy, _| [y * dy])[0], zeros],
            Kind::RmsNorm => {
                let [squares, products] = total.of(|x, g, _| [x * x, x * g]);
                [zeros, zeros, squares, products, zeros]
            }
            Kind::LayerNorm => {
                let rough = if self.is_narrow { pivots } else { total.of(|x, _, _| [x])[0] * share };
                let [rest, squares, products, slopes] = total.of(|x, g, end| {
                    let x = self.shifted(x, rough, end);
                    [x, x * x, x * g, g]
                });
                let fine = rest * share;
                [rough, fine, rest.mul_add(-fine, squares).max(0.0), slopes.mul_add(-fine, products), slopes]
            }
        }
    }
}

/// A way to sum along rows.
trait Totals {
    fn of<const N: usize>(&self, terms: impl Fn(Tile<f32>, Tile<f32>, Val<usize>) -> [Tile<f32>; N]) -> [Tile<f32>; N];
}

/// `x` and `g` of rows that fit one tile, and their length.
impl Totals for (Tile<f32>, Tile<f32>, Val<usize>) {
    fn of<const N: usize>(&self, terms: impl Fn(Tile<f32>, Tile<f32>, Val<usize>) -> [Tile<f32>; N]) -> [Tile<f32>; N] {
        row_sums(terms(self.0, self.1, self.2))
    }
}

/// `x`, `dy` and the weight, of which the block reads its rows tile by tile.
impl<T: Float, L: Layout> Totals for (Config, [&Matrix<T, L>; 2], &Tensor<T, 1, L>) {
    fn of<const N: usize>(&self, terms: impl Fn(Tile<f32>, Tile<f32>, Val<usize>) -> [Tile<f32>; N]) -> [Tile<f32>; N] {
        let &(config, [x, dy], weight) = self;
        let (totals, length) = ([(); N].map(|()| Var::new(Tile::<f32>::zeros(config.tile))), x.dim(1));
        flow::for_each(Steps::new(0, length.div_ceil(config.tile[1])), |index: Val<usize>| {
            let (row, column) = (block::index() * config.tile[0], index * config.tile[1]);
            let [x, dy] = [x, dy].map(|matrix| config.load(matrix, (row, column)).cast::<f32>());
            let terms = terms(x, dy * config.weights(weight, column).cast::<f32>(), length - column);
            totals.iter().zip(terms).for_each(|(total, term)| total.set(total.get() + term));
        });
        row_sums(totals.each_ref().map(Var::get))
    }
}

/// The first pass over rows that no block can hold. `sums` gets a column for each.
#[kernel(threads = config.threads)]
pub(super) fn sum_rows<T: Float, L: Layout>(
    #[comptime] config: Config,
    (x_and_dy, weight, share): ([&Matrix<T, L>; 2], &Tensor<T, 1, L>, f32),
    sums: &mut Tensor<f32, 2>,
) {
    grid::wait_for_previous();
    grid::start_next();
    let pivots = config.pivots(x_and_dy[0], block::index() * config.tile[0]) as f32;
    for (index, column) in config.sums(share, pivots, (config, x_and_dy, weight)).into_iter().enumerate() {
        sums.store_tile((index, block::index() * config.tile[0]), column.transpose());
    }
}

/// Each block takes every so many tiles of a strip of columns, and adds `d_sum` to their gradient. Its shares of the
/// weight's and the bias's gradients become a row of `parts`' two matrices.
#[kernel(threads = config.threads, resident = config.resident)]
pub(super) fn row_gradient<T: Float, L: Layout>(
    #[comptime] config: Config,
    ([x, dy, d_sum], weight, sums): ([&Matrix<T, L>; 3], &Tensor<T, 1, L>, &Tensor<f32, 2>),
    [epsilon, share]: [f32; 2],
    (dx, parts): (&mut Matrix<T, L>, &mut Tensor<f32, 3, Aligned>),
) {
    let [rows, columns] = config.tile;
    let (column, stride) =
        (if config.holds_rows { val(0) } else { block::index_xyz()[1] * columns }, grid::blocks() * rows);
    let inputs = Vec::from_iter([x, dy].into_iter().chain(config.has_d_sum.then_some(d_sum)));
    let prefetch = |row: usize| {
        // The warps take the rows in turn.
        for first in (0..rows).step_by(config.threads / warp::SIZE) {
            if warp::index() + first < rows {
                inputs.iter().for_each(|it| it.prefetch(Scope::Warp, (row + first + warp::index(), column), columns));
            }
        }
    };
    let load = |row: usize| ([x, dy].map(|matrix| config.load(matrix, (row, column))), config.pivots(x, row));
    grid::wait_for_previous();
    grid::start_next();
    let (first, weights) = (block::index() * rows, config.weights(weight, column));
    let (mut d_weight, mut d_bias) = (Tile::<f32>::zeros(config.tile), Tile::<f32>::zeros(config.tile));
    let mut next = load(first);
    for row in (first..x.dim(0)).step_by(stride.max(1)) {
        let ([values, slopes], pivots) = if config.loads_early { next } else { load(row) };
        let (values, slopes) = (values as f32, slopes as f32);
        let added = config.has_d_sum.then(|| config.load(d_sum, (row, column)));
        if config.loads_early {
            next = load(row + stride);
        }
        if config.ahead > 0 {
            prefetch(row + config.ahead * stride);
        }
        let g = if comptime!(config.kind == Kind::Softmax) { slopes } else { slopes * weights as f32 };
        let [rough, fine, squares, products, total] = if config.holds_rows {
            config.sums(share, pivots as f32, (values, g, x.dim(1)))
        } else {
            std::array::from_fn(|#[comptime] index: usize| sums.load_tile_or([1, rows], (index, row), 0.0).transpose())
        };
        // Rows past the end must add no NaN to the sums, even if `epsilon` is zero.
        let is_inside = Tile::<usize>::iota([rows, 1], 0) + row < x.dim(0);
        let scale = is_inside.select(squares.mul_add(share, epsilon).rsqrt_approx(), 0.0);
        let along = products * scale * -share;
        // This is `g * scale`, in an order that frees the registers of `g`.
        let direct = |rest: Tile<f32>| (slopes * scale).mul_add(weights as f32, rest);
        let (normal, gradient) = match config.kind {
            Kind::Softmax => (values, values * (g - products)),
            Kind::RmsNorm => (values * scale, direct(values * scale * (along * scale))),
            Kind::LayerNorm => {
                let normal = config.shifted(values, rough, x.dim(1) - column).mul_add(scale, -fine * scale);
                (normal, direct(normal.mul_add(along * scale, total * scale * -share)))
            }
        };
        dx.store_tile((row, column), added.map_or(gradient, |added| gradient + added as f32) as T);
        (d_weight, d_bias) = (normal.mul_add(slopes, d_weight), d_bias + slopes);
    }
    for (index, part) in [d_weight, d_bias].into_iter().enumerate().take(config.vectors) {
        parts.store_tile((masked(index), block::index(), column), part.reduce(Reduction::Add, 0));
    }
}
