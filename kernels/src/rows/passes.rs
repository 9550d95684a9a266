//! The two passes of every row kernel: one that sums a row up, and one that writes it.

use mosaic::prelude::*;

use super::plan::{Holder, Plan};
use crate::check::Access;

/// `N` numbers for each row of a part. Before they are merged, they have a column for each part.
pub(super) type Summary<const N: usize> = [Tile<f32>; N];

/// Where a warp's part of its rows lies.
#[derive(Clone, Copy)]
pub(super) struct Part {
    plan: Plan,
    pub row: Val<usize>,
    column: Val<usize>,
}

#[device]
impl Part {
    /// The warp's first part, which is its only one unless nobody holds a whole row.
    pub fn first(plan: Plan) -> Self {
        let [rows, columns] = plan.tile;
        if plan.holder == Holder::Warp {
            Self { plan, row: (block::index() * plan.warps + warp::index()) * rows, column: val(0) }
        } else {
            let column = (cluster::rank() * plan.warps + warp::index()) * columns;
            Self { plan, row: block::index() / plan.blocks, column }
        }
    }

    /// The distance to the warp's next part.
    fn stride(self) -> Val<usize> {
        val(self.plan.blocks * self.plan.warps * self.plan.tile[1])
    }

    /// Whether it starts its rows.
    pub fn is_leader(self) -> bool {
        self.column == 0
    }

    /// How many of its columns lie inside a row of this length.
    pub fn count(self, length: usize) -> f32 {
        length.saturating_sub(self.column).min(self.plan.tile[1]) as u32 as f32
    }

    fn arranged<T: Float>(self, tile: Tile<T>) -> Tile<f32> {
        if self.plan.access == Access::Vectors { tile as f32 } else { tile.with_layout(Access::ELEMENTS) as f32 }
    }

    pub fn load<T: Float, L: Layout>(self, x: &Tensor<T, 2, L>) -> Tile<f32> {
        self.arranged(x.load_tile(warp::tile(self.plan.tile), (self.row, self.column)))
    }

    /// Its columns of a vector, which is all `fill` if it is empty.
    pub fn load_columns<T: Float, L: Layout>(self, vector: &Tensor<T, 1, L>, #[comptime] fill: f32) -> Tile<f32> {
        self.arranged(vector.load_tile_or(warp::tile([1, self.plan.tile[1]]), self.column, T::lit(fill)))
    }

    pub fn store<T: Float, L: Layout>(self, y: &mut Tensor<T, 2, L>, values: Tile<f32>) {
        y.store_tile((self.row, self.column), values as T);
    }
}

/// A way to sum up rows, part by part.
pub(super) struct Passes<const N: usize, Kept> {
    /// Gives a part's summary, and what the second pass needs of the part.
    pub summarise: fn(Tile<f32>, Val<f32>) -> (Summary<N>, Kept),
    /// Gives the summary of whole rows from those of their parts.
    pub merge: fn(Summary<N>) -> Summary<N>,
}

#[device]
impl<const N: usize, Kept> Passes<N, Kept> {
    fn read<T: Float, L: Layout>(&self, part: Part, x: &Tensor<T, 2, L>) -> (Summary<N>, Kept) {
        (self.summarise)(part.load(x), part.count(x.dim(1)))
    }

    /// The summary of the warp's rows, and what is kept of its first part.
    pub fn first<T: Float, L: Layout>(&self, plan: Plan, x: &Tensor<T, 2, L>) -> (Summary<N>, Kept) {
        let first = Part::first(plan);
        let (of_first, kept) = self.read(first, x);
        let mut own = of_first;
        if plan.holder == Holder::Nobody {
            let is_old = Tile::<u32>::iota(warp::tile([1, 2]), 1) == 0;
            for column in (first.column + first.stride()..x.dim(1)).step_by(first.stride()) {
                let (old, (new, _)) = (own, self.read(Part { column, ..first }, x));
                own = (self.merge)(comptime!(std::array::from_fn(|at| is_old.select(old[at], new[at]))));
            }
        }
        if plan.holder != Holder::Warp {
            own = (self.merge)(gather(own));
        }
        (own, kept)
    }

    /// Calls `write` for each of the warp's parts, with the summary of its whole rows.
    pub fn both<T: Float, L: Layout>(
        &self,
        plan: Plan,
        x: &Tensor<T, 2, L>,
        #[comptime] mut write: impl FnMut(Part, Kept, Summary<N>),
    ) {
        let (first, (whole, kept)) = (Part::first(plan), self.first(plan, x));
        if plan.holder == Holder::Nobody {
            for column in (first.column..x.dim(1)).step_by(first.stride()) {
                let part = Part { column, ..first };
                write(part, self.read(part, x).1, whole);
            }
        } else {
            write(first, kept, whole);
        }
    }
}

/// The summaries of all the cluster's warps, which travel as one column.
fn gather<const N: usize>(own: Summary<N>) -> Summary<N> {
    let rows = Tile::<usize>::iota(warp::tile([N, 1]), 0);
    let column = (0..N).fold(Tile::zeros(rows.shape()), |column, at| rows.eq(at).select(own[at].to_scalar(), column));
    let all = cluster::gather(column);
    std::array::from_fn(|at| all.slice([1, all.shape().columns], [at, 0]))
}
