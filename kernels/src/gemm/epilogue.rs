//! What happens to a tile's sums after the main loop.

use mosaic::DType;
use mosaic::dsl::{DynTensor, Param, ir};
use mosaic::prelude::*;

use super::config::{Config, WIDTH_STEP};
use crate::epilogue::{EpilogueBuffers, natural};

/// The user's closure.
pub(super) type Finish<P> = dyn for<'a> Fn(Tile<f32>, Place, &<P as Param>::Lent<'a>) -> Tile<f32> + Send + Sync;

/// The same, with its own parameters given.
pub(super) type Function<'a> = dyn Fn(Tile<f32>, Place) -> Tile<f32> + 'a;

/// Where the first element of a tile of sums lies in C. The tile may reach past C's edges.
#[device]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Place {
    /// Which matrix of the batch.
    pub batch: usize,
    /// Its row.
    pub row: usize,
    /// Its column.
    pub column: usize,
}

impl Place {
    pub(super) fn new(batch: Val<usize>, row: Val<usize>, column: Val<usize>) -> Self {
        Self { batch, row, column }
    }

    /// From a vector with an element for each column of C, those for `sums`, as a row.
    #[track_caller]
    pub fn per_column<T: Storable, L: Layout>(self, sums: Tile<f32>, vector: &Tensor<T, 1, L>) -> Tile<f32> {
        vector.load_tile(warpgroup::tile([1, sums.shape().sizes()[1]]), self.column).cast()
    }

    /// From a vector with an element for each row of C, those for `sums`, as a column.
    #[track_caller]
    pub fn per_row<T: Storable, L: Layout>(self, sums: Tile<f32>, vector: &Tensor<T, 1, L>) -> Tile<f32> {
        vector.load_tile(warpgroup::tile([1, sums.shape().sizes()[0]]), self.row).cast().transpose()
    }

    /// The elements for `sums`, from a tensor of any type with the shape of C's last axes: one number, an element for each
    /// column, a matrix or a batch. A view with a stride of 0 repeats its elements along that axis.
    #[track_caller]
    pub fn load(self, sums: Tile<f32>, tensor: DynTensor) -> Tile<f32> {
        let origin = [self.batch, self.row, self.column];
        let tile = match tensor.rank() {
            0 => return Tile::full(sums.shape(), tensor.load(&[]).cast(DType::F32).to_val::<f32>()),
            1 => tensor.load_tile(warpgroup::tile([1, sums.shape().sizes()[1]]), &[self.column]),
            2 => tensor.load_tile(sums.shape(), &origin[1..]),
            3 => tensor.load_tile(sums.shape(), &origin),
            rank => {
                ir::error(format!("C has at most 3 axes, and this tensor has {rank}"));
                return sums;
            }
        };
        tile.cast(DType::F32).to_tile()
    }
}

/// An `i32` result has come as its bits.
pub(super) fn rounded<O: Number + Storable>(sums: Tile<f32>) -> Tile<O> {
    if O::DTYPE == DType::I32 { sums.to_bits().cast() } else { sums.cast() }
}

/// A warpgroup's epilogue. Its rows of a tile leave in pieces, each a line of memory wide.
#[derive(Clone, Copy)]
pub(super) struct Epilogue<O> {
    config: Config,
    /// The accumulator's columns in a piece.
    width: usize,
    /// Those in the tile.
    tile_width: Val<usize>,
    buffers: EpilogueBuffers<O>,
}

impl<O: Number + Storable> Epilogue<O> {
    pub fn new(config: Config, tile_width: Val<usize>) -> Self {
        let width = config.piece_width(size_of::<O>());
        let buffers = EpilogueBuffers::new(config.buffers, config.consumers(), config.oriented([config.rows, width]));
        Self { config, width, tile_width, buffers }
    }

    pub fn pieces(&self) -> usize {
        self.config.tile[1] / self.width
    }

    /// The shape of a piece, as it lies in C.
    pub fn piece(&self) -> Shape {
        warpgroup::tile(self.config.oriented([self.config.rows, self.width]))
    }

    /// Where a piece of the tile at `corner` lies.
    fn place(&self, corner: Place, index: usize) -> Place {
        let [row, column] = self
            .config
            .oriented([corner.row + warpgroup::index() * self.config.rows, corner.column + index * self.width]);
        // The compiler cannot see that a column from an earlier round is aligned, and would check it.
        let columns = self.piece().sizes()[1];
        Place::new(corner.batch, row, column / columns * columns)
    }

    /// A piece of the result.
    pub fn apply(&self, function: &Function<'_>, sums: Tile<f32>, corner: Place, index: usize) -> Tile<O> {
        let sums = sums.slice([self.config.rows, self.width], [0, index * self.width]);
        rounded(function(if self.config.is_swapped { sums.transpose() } else { sums }, self.place(corner, index)))
    }

    pub fn store_all(&self, function: &Function<'_>, sums: Tile<f32>, c: &mut Tensor<O, 3>, corner: Place) {
        (0..self.pieces()).for_each(|index| self.store(self.apply(function, sums, corner, index), c, corner, index));
    }

    pub fn store(&self, piece: Tile<O>, c: &mut Tensor<O, 3>, corner: Place, index: usize) {
        let Place { batch, row, column } = self.place(corner, index);
        let origin = (masked(batch), natural(row), natural(column));
        let narrowest = self.config.all_widths().last().unwrap_or(0);
        if (index + 1) * self.width > narrowest {
            self.store_within_tile(piece, c, Place::new(batch, row, column), index, narrowest);
        } else if self.config.adds {
            self.buffers.add(index, piece, c, origin);
        } else {
            self.buffers.store(index, piece, c, origin);
        }
    }
}

#[device]
impl<O: Number + Storable> Epilogue<O> {
    /// Stores those of the piece's rows that the tile has. Only a swapped one has several widths, and it has buffers.
    fn store_within_tile(
        &self,
        piece: Tile<O>,
        c: &mut Tensor<O, 3>,
        at: Place,
        #[comptime] index: usize,
        #[comptime] narrowest: usize,
    ) {
        let start = index * self.width;
        if self.tile_width.max(narrowest) > start {
            if let Some(buffer) = self.buffers.hold(index, piece) {
                for part in 0..self.width / WIDTH_STEP {
                    if self.tile_width.max(narrowest) > start + part * WIDTH_STEP {
                        let origin = (masked(at.batch), natural(at.row + part * WIDTH_STEP), natural(at.column));
                        tma::store(Scope::Warpgroup, buffer.part([WIDTH_STEP, self.config.rows], (part, 0)), c, origin);
                    }
                }
            }
        }
    }
}
