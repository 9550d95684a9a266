//! Tiles in shared memory.

use std::marker::PhantomData;

use mosaic_dialect::Opcode;

use super::shape::refuse_empty;
use super::{Origin, Scope, Storable, Tile, TileIndex};
use crate::ir::{Op, Type, Value};

/// How the 16-byte pieces of a [`SharedTile`]'s rows are permuted, so that a column spreads over the banks. A swizzled
/// tile has a multiple of 8 rows, each a multiple of that many bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Swizzle {
    /// Plain rows, which `wgmma` cannot read.
    None = 0,
    /// Within 32 bytes.
    Bytes32 = 32,
    /// Within 64 bytes.
    Bytes64 = 64,
    /// Within 128 bytes.
    Bytes128 = 128,
}

#[track_caller]
fn shared_type<T: Storable>(sizes: &[usize]) -> Type {
    refuse_empty(sizes);
    let sizes: String = sizes.iter().map(|size| format!("{size}x")).collect();
    Type::new(format!("!mosaic.shared<tensor<{sizes}{}>>", T::TYPE.mlir_name()))
}

fn allocation(swizzle: Option<Swizzle>) -> Op {
    let op = Op::trusted(Opcode::SharedAlloc);
    swizzle.into_iter().fold(op, |op, swizzle| op.attribute("swizzle", swizzle as usize))
}

/// A matrix in shared memory, in the form that TMA and the tensor cores use. A copy is the same memory.
///
/// Its elements are unspecified until they are written. Loads and stores do not synchronise. A `let mut` cannot hold
/// one: keep an index into [`Stages`] instead.
#[derive(Clone, Copy, Debug)]
pub struct SharedTile<T> {
    value: Value,
    sizes: [usize; 2],
    element: PhantomData<T>,
}

impl<T: Storable> SharedTile<T> {
    #[track_caller]
    fn made_by(op: Op, sizes: [usize; 2]) -> Self {
        Self { value: op.result(shared_type::<T>(&sizes)), sizes, element: PhantomData }
    }

    /// Sets aside this many rows and columns for each block, with the widest swizzle that fits.
    #[track_caller]
    pub fn new(sizes: [usize; 2]) -> Self {
        Self::made_by(allocation(None), sizes)
    }

    /// The same with this swizzle.
    #[track_caller]
    pub fn swizzled(sizes: [usize; 2], swizzle: Swizzle) -> Self {
        Self::made_by(allocation(Some(swizzle)), sizes)
    }

    /// Its rows and its columns.
    pub fn sizes(self) -> [usize; 2] {
        self.sizes
    }

    /// One of the parts of these sizes that it divides into. `position` counts such parts, modulo their number.
    #[track_caller]
    pub fn part(self, sizes: [usize; 2], position: impl Origin<2>) -> Self {
        Self::made_by(Op::trusted(Opcode::SharedSlice).operand(self).operands(position.indices()), sizes)
    }

    /// The same tile in the block of the cluster that has this rank, to load and store.
    #[track_caller]
    pub fn in_block(self, rank: impl TileIndex) -> Self {
        Self::made_by(Op::trusted(Opcode::SharedRemote).operand(self).operands(rank.indices()), self.sizes)
    }

    /// Its transpose, as an operand of [`Accumulator::mma`](super::mma::Accumulator::mma).
    pub fn transposed(self) -> Transposed<T> {
        Transposed(self)
    }

    /// Reads it into the registers of `scope`.
    #[track_caller]
    pub fn load(self, scope: Scope) -> Tile<T> {
        Tile::made_by(Op::trusted(Opcode::SharedLoad).operand(self), scope.tile(self.sizes))
    }

    /// Writes a tile of the same sizes to it.
    #[track_caller]
    pub fn store(self, tile: Tile<T>) {
        tile.op(Opcode::SharedStore).operand(self).record();
    }
}

impl<T> From<SharedTile<T>> for Value {
    fn from(tile: SharedTile<T>) -> Self {
        tile.value
    }
}

/// A [`SharedTile`] that the tensor cores are to read the other way round.
#[derive(Clone, Copy, Debug)]
pub struct Transposed<T>(pub(super) SharedTile<T>);

/// Several [`SharedTile`]s of one shape, which a run-time index chooses among.
#[derive(Clone, Copy, Debug)]
pub struct Stages<T> {
    /// It has their sizes, and the value of them all.
    all: SharedTile<T>,
    count: usize,
}

impl<T: Storable> Stages<T> {
    #[track_caller]
    fn made_by(op: Op, count: usize, sizes: [usize; 2]) -> Self {
        let value = op.result(shared_type::<T>(&[count, sizes[0], sizes[1]]));
        Self { all: SharedTile { value, sizes, element: PhantomData }, count }
    }

    /// Sets aside `count` tiles for each block, with the widest swizzle that fits.
    #[track_caller]
    pub fn new(count: usize, sizes: [usize; 2]) -> Self {
        Self::made_by(allocation(None), count, sizes)
    }

    /// The same with this swizzle.
    #[track_caller]
    pub fn swizzled(count: usize, sizes: [usize; 2], swizzle: Swizzle) -> Self {
        Self::made_by(allocation(Some(swizzle)), count, sizes)
    }

    /// The same as [`new`](Self::new), but all with this `number`, from 1 to 1023, start at one address. Nothing orders their uses.
    #[track_caller]
    pub fn overlaid(count: usize, sizes: [usize; 2], number: usize) -> Self {
        Self::made_by(allocation(None).attribute("overlay", number), count, sizes)
    }

    /// How many there are.
    pub fn count(self) -> usize {
        self.count
    }

    /// The one at `index`, modulo their number.
    #[track_caller]
    pub fn stage(self, index: impl TileIndex) -> SharedTile<T> {
        let op = Op::trusted(Opcode::SharedStage).operand(self.all).operands(index.indices());
        SharedTile::made_by(op, self.all.sizes)
    }
}
