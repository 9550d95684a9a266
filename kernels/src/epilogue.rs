//! What the kernels' epilogues share: the way from a warpgroup's accumulator to global memory.

use mosaic::dsl::Origin;
use mosaic::prelude::*;

/// The rows of one `wgmma`.
pub(crate) const ROWS: usize = 64;
/// A layout for four warps whose accesses are coalesced at any alignment.
pub(crate) const BY_ELEMENT: &str = "lanes c1 c2 c4 c8 c16, warps r1 r2";

/// Buffers for each of a block's first warpgroups, which fills one while TMA empties the others.
#[derive(Clone, Copy)]
pub(crate) struct EpilogueBuffers<T> {
    pieces: Option<Stages<T>>,
    each: usize,
}

/// An index that is never negative, in a form that shows the compiler so. A store then needs no code for the other case.
pub(crate) fn natural<T: Int>(index: Val<T>) -> Val<isize> {
    index.cast::<isize>().max(0)
}

impl<T: Storable> EpilogueBuffers<T> {
    /// With no buffers the threads store the pieces themselves, which is slower, but takes any tensor.
    pub fn new(each: usize, warpgroups: usize, piece: [usize; 2]) -> Self {
        Self { pieces: (each > 0).then(|| Stages::new(each * warpgroups, piece)), each }
    }

    /// Stores the piece that has this number within its tile. They come in order.
    pub fn store<const N: usize, L: Layout>(
        self,
        index: usize,
        piece: Tile<T>,
        to: &mut Tensor<T, N, L>,
        origin: impl Origin<N>,
    ) {
        let Some(pieces) = self.pieces else { return to.store_tile(origin, piece.with_layout(BY_ELEMENT)) };
        tma::store(Scope::Warpgroup, self.fill(pieces, index, piece), to, origin);
    }

    /// The same, but it adds the piece to what is there.
    pub fn add<const N: usize, L: Layout>(
        self,
        index: usize,
        piece: Tile<T>,
        to: &mut Tensor<T, N, L>,
        origin: impl Origin<N> + Copy,
    ) where
        T: Number,
    {
        let Some(pieces) = self.pieces else {
            return to.store_tile(origin, piece.with_layout(BY_ELEMENT) + to.load_tile(piece.shape(), origin));
        };
        tma::reduce(Scope::Warpgroup, Reduction::Add, self.fill(pieces, index, piece), to, origin);
    }

    /// The buffer that now holds the piece, if there are buffers. The caller starts the store.
    pub fn hold(self, index: usize, piece: Tile<T>) -> Option<SharedTile<T>> {
        Some(self.fill(self.pieces?, index, piece))
    }

    /// A buffer for another use, once all stores have left it.
    pub fn lend(self) -> Option<SharedTile<T>> {
        tma::wait_for_stores(Scope::Warpgroup, 0);
        Some(self.pieces?.stage(warpgroup::index() * self.each))
    }

    fn fill(self, pieces: Stages<T>, index: usize, piece: Tile<T>) -> SharedTile<T> {
        if index == 0 || index >= self.each {
            tma::wait_for_stores(Scope::Warpgroup, if index == 0 { 0 } else { self.each - 1 });
        }
        let buffer = pieces.stage(warpgroup::index() * self.each + index % self.each);
        buffer.store(piece);
        buffer
    }
}
