//! The two passes of every row kernel: one that sums a row up, and one that writes it.

use mosaic::prelude::*;

use super::part::Part;
use super::plan::{Holder, Plan};

/// `N` numbers for each row of a part. Before they are merged, they have a column for each part.
pub(super) type Summary<const N: usize> = [Tile<f32>; N];

/// A way to sum up rows of `T`, part by part. `Kept` is what the second pass needs of a part.
pub(super) struct Passes<T, const N: usize, Kept> {
    /// An element that changes no summary, if there is one.
    pub padding: Option<f32>,
    /// Takes a part, and the number of its columns.
    pub summarise: fn(Tile<T>, Val<f32>) -> (Summary<N>, Kept),
    /// Gives the summary of whole rows from those of their parts.
    pub merge: fn(Summary<N>) -> Summary<N>,
    /// Takes a part that is read again, and the summary of its whole rows.
    pub recall: fn(Tile<T>, Summary<N>) -> Kept,
}

impl<T: Float, const N: usize, Kept: Copy> Passes<T, N, Kept> {
    /// Sums up `plan.parts` of the warp's parts, and gives what is kept of the last. Each goes to its place, if it has one.
    fn read<L: Layout>(
        &self,
        plan: Plan,
        first: Part,
        x: &Tensor<T, 2, L>,
        places: &[SharedTile<T>],
    ) -> (Summary<N>, Kept) {
        let loaded: Vec<_> = (0..plan.parts).map(|index| first.next(val(index)).load(x, self.padding)).collect();
        let summarise = |index: usize| {
            if let Some(place) = places.get(index) {
                place.store(loaded[index]);
            }
            (self.summarise)(loaded[index], first.next(val(index)).count(x.dim(1)))
        };
        (1..plan.parts).fold(summarise(0), |(before, _), index| {
            let (summary, kept) = summarise(index);
            ((self.merge)(side_by_side(before, summary)), kept)
        })
    }
}

#[device]
impl<T: Float, const N: usize, Kept: Copy> Passes<T, N, Kept> {
    /// The summary of the warp's rows, and what is kept of its last part. Its first parts go to `places`.
    pub fn first<L: Layout>(&self, plan: Plan, x: &Tensor<T, 2, L>, places: &[SharedTile<T>]) -> (Summary<N>, Kept) {
        Part::prefetch(plan, x);
        grid::wait_for_previous();
        grid::start_next();
        let first = Part::first(plan, x);
        let (of_first, kept) = self.read(plan, first, x, places);
        let mut own = of_first;
        if plan.holder == Holder::Nobody {
            for index in (plan.parts..first.remaining(x.dim(1))).step_by(plan.parts) {
                own = (self.merge)(side_by_side(own, self.read(plan, first.next(index), x, &[]).0));
            }
        }
        (if plan.holder == Holder::Warp { own } else { (self.merge)(gather(own)) }, kept)
    }

    /// Calls `write` for each of the warp's parts, with the summary of its whole rows. `write` asks for the part's
    /// contents after any loads of its own, so that they take no registers meanwhile.
    pub fn both<L: Layout>(
        &self,
        plan: Plan,
        x: &Tensor<T, 2, L>,
        #[comptime] mut write: impl FnMut(Part, &dyn Fn() -> Kept, Summary<N>),
    ) {
        let places: Vec<_> =
            (0..plan.parked).map(|_| Stages::new(plan.warps, plan.tile).stage(warp::index())).collect();
        let ((whole, kept), first) = (self.first(plan, x, &places), Part::first(plan, x));
        if plan.holder == Holder::Nobody {
            for index in 0..first.remaining(x.dim(1)) {
                let values = first.next(index).load(x, self.padding);
                write(first.next(index), &|| (self.recall)(values, whole), whole);
            }
        } else if plan.parked < plan.parts {
            write(first.next(val(plan.parked)), &|| kept, whole);
        }
        for (index, place) in places.iter().enumerate() {
            write(first.next(val(index)), &|| (self.recall)(first.arranged(place.load(Scope::Warp)), whole), whole);
        }
    }
}

fn side_by_side<const N: usize>(left: Summary<N>, right: Summary<N>) -> Summary<N> {
    let is_left = Tile::<u32>::iota(warp::tile([1, 2]), 1).eq(0);
    std::array::from_fn(|at| is_left.select(left[at], right[at]))
}

/// The summaries of all the cluster's warps, which travel as one column.
fn gather<const N: usize>(own: Summary<N>) -> Summary<N> {
    let rows = Tile::<usize>::iota(warp::tile([N, 1]), 0);
    let column = (0..N).fold(Tile::zeros(rows.shape()), |column, at| rows.eq(at).select(own[at].to_scalar(), column));
    let all = cluster::gather(column);
    std::array::from_fn(|at| all.slice([1, all.shape().columns], [at, 0]))
}
