//! The two passes of every row kernel: one that sums a row up, and one that writes it.

use mosaic::prelude::*;

use super::config::{Config, Holder};
use super::part::Part;

/// About two waves, in blocks for each that an SM holds. Before then, prefetches only hold up the loads of the blocks that run.
const FIRST_TO_PREFETCH: usize = 256;

/// `N` numbers for each row of a part. Before they are merged, they have a column for each part.
pub(crate) type Summary<const N: usize> = [Tile<f32>; N];

/// The matrices whose sum has the rows: one, or that and a residual.
pub(crate) type Terms<'a, T, L> = &'a [&'a Tensor<T, 2, L>];

/// A way to sum up rows of `T`, part by part. `Kept` is what the second pass needs of a part.
pub(crate) struct Passes<T, const N: usize, Kept> {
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
    fn load<L: Layout>(&self, part: Part, x: Terms<'_, T, L>) -> Tile<T> {
        x[1..].iter().fold(part.load(x[0], self.padding), |sum, term| sum + part.load(term, self.padding))
    }

    /// Sums up `config.parts` of the warp's parts, and gives what is kept of the last. Each goes to its place, if it has one.
    fn read<L: Layout>(
        &self,
        config: Config,
        first: Part,
        x: Terms<'_, T, L>,
        places: &[SharedTile<T>],
    ) -> (Summary<N>, Kept) {
        let loaded: Vec<_> = (0..config.parts).map(|index| self.load(first.next(val(index)), x)).collect();
        let summarise = |index: usize| {
            if let Some(place) = places.get(index) {
                place.store(loaded[index]);
            }
            (self.summarise)(loaded[index], first.next(val(index)).count(x[0].dim(1)))
        };
        (1..config.parts).fold(summarise(0), |(before, _), index| {
            let (summary, kept) = summarise(index);
            ((self.merge)(side_by_side(before, summary)), kept)
        })
    }
}

#[device]
impl<T: Float, const N: usize, Kept: Copy> Passes<T, N, Kept> {
    /// The summary of the warp's rows, and what is kept of its last part. Its first parts go to `places`.
    pub fn first<L: Layout>(&self, config: Config, x: Terms<'_, T, L>, places: &[SharedTile<T>]) -> (Summary<N>, Kept) {
        if block::index() + block::index_xyz()[1] * grid::blocks() >= FIRST_TO_PREFETCH * config.resident {
            x.iter().for_each(|term| Part::prefetch(config, term));
        }
        grid::wait_for_previous();
        grid::start_next();
        let first = Part::first(config, x[0]);
        let edge = config.is_skewed.then(|| self.load(first.edge(x[0]), x));
        let (of_first, kept) = self.read(config, first, x, places);
        let mut own = of_first;
        if let Some(values) = edge {
            if first.has_edge() {
                own = (self.merge)(side_by_side(own, (self.summarise)(values, first.edge(x[0]).count(x[0].dim(1))).0));
            }
        }
        if config.holder == Holder::Nobody {
            for index in (config.parts..first.remaining(x[0].dim(1))).step_by(config.parts) {
                own = (self.merge)(side_by_side(own, self.read(config, first.next(index), x, &[]).0));
            }
        }
        (if config.holder == Holder::Warp { own } else { (self.merge)(gather(own)) }, kept)
    }

    /// Calls `write` for each of the warp's parts, with what `between` has made of the summary of its whole rows. `write`
    /// asks for the part's contents after any loads of its own, so that they take no registers meanwhile.
    pub fn both<L: Layout, const M: usize>(
        &self,
        config: Config,
        x: Terms<'_, T, L>,
        #[comptime] between: impl FnOnce(Summary<N>) -> Summary<M>,
        #[comptime] mut write: impl FnMut(Part, &dyn Fn() -> Kept, Summary<M>),
    ) -> Summary<M> {
        let places: Vec<_> =
            (0..config.parked).map(|_| Stages::new(config.warps, config.tile).stage(warp::index())).collect();
        let ((whole, kept), first) = (self.first(config, x, &places), Part::first(config, x[0]));
        let made = between(whole);
        if config.holder == Holder::Nobody {
            for index in 0..first.remaining(x[0].dim(1)) {
                let values = self.load(first.next(index), x);
                write(first.next(index), &|| (self.recall)(values, whole), made);
            }
        } else if config.parked < config.parts {
            write(first.next(val(config.parked)), &|| kept, made);
        }
        for (index, place) in places.iter().enumerate() {
            write(first.next(val(index)), &|| (self.recall)(first.arranged(place.load(Scope::Warp)), whole), made);
        }
        if config.is_skewed && first.has_edge() {
            let values = self.load(first.edge(x[0]), x);
            write(first.edge(x[0]), &|| (self.recall)(values, whole), made);
        }
        made
    }
}

fn side_by_side<const N: usize>(left: Summary<N>, right: Summary<N>) -> Summary<N> {
    let is_left = Tile::<u32>::iota(warp::tile([1, 2]), 1).eq(0);
    std::array::from_fn(|at| is_left.select(left[at], right[at]))
}

/// The summaries of all the cluster's warps, which travel as one column.
pub(crate) fn gather<const N: usize>(own: Summary<N>) -> Summary<N> {
    let rows = Tile::<usize>::iota(warp::tile([N, 1]), 0);
    let column = (0..N).fold(Tile::zeros(rows.shape()), |column, at| rows.eq(at).select(own[at].to_scalar(), column));
    let all = cluster::gather(column);
    std::array::from_fn(|at| all.slice([1, all.shape().columns], [at, 0]))
}
