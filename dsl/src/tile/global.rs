//! Tiles to and from tensors, through registers.

use mosaic_dialect::Opcode;

use super::{Operand, Origin, Scope, Shape, Storable, Tile};
use crate::ir::{self, Op};
use crate::{Int, Layout, Tensor};

impl<T: Storable, const N: usize, L: Layout> Tensor<T, N, L> {
    /// The tile whose first element is at `origin`. What lies outside the tensor is absent: it is zero, and reductions
    /// leave it out.
    #[track_caller]
    pub fn load_tile(&self, shape: impl Into<Shape>, origin: impl Origin<N>) -> Tile<T> {
        let shape = shape.into();
        Tile::made_by(self.tile_load(origin, T::zeroed()), shape)
    }

    /// The tile with the scalar `fill` outside the tensor, which counts like any other element.
    #[track_caller]
    pub fn load_tile_or(&self, shape: impl Into<Shape>, origin: impl Origin<N>, fill: impl Operand<T>) -> Tile<T> {
        let shape = shape.into();
        Tile::made_by(self.tile_load(origin, fill).attribute("padded", ""), shape)
    }

    /// [`load_tile_or`](Self::load_tile_or), for a fill that changes no result, as -inf in a softmax. Beside a mask, that
    /// spares reductions their tests.
    #[track_caller]
    pub fn load_tile_padded(&self, shape: impl Into<Shape>, origin: impl Origin<N>, fill: impl Operand<T>) -> Tile<T> {
        let shape = shape.into();
        self.load_tile_or(shape, origin, fill)
    }

    /// The elements at these positions: a tile of integers for each axis, which are broadcast against each other. A position
    /// outside the tensor fails a check, unless it is absent.
    #[track_caller]
    pub fn load_elements<I: Int + Storable>(&self, positions: [Tile<I>; N]) -> Tile<T> {
        const { assert!(N > 0, "a tensor with no axis has no positions") };
        let positions = positions.map(Tile::cast::<i64>);
        let shape = positions.iter().fold(positions[0].shape, |shape, tile| shape.joined(tile.shape));
        let positions = positions.map(|tile| super::lift::stretched(tile.value, shape));
        Tile::made_by(Op::trusted(Opcode::LoadElements).operand(self.memref).operands(positions), shape)
    }

    #[track_caller]
    fn tile_load(&self, origin: impl Origin<N>, fill: impl Operand<T>) -> Op {
        let fill = fill.untyped();
        if Shape::of(fill).is_some() {
            ir::error("the fill of a load is a scalar, and this is a tile");
        }
        Op::trusted(Opcode::Load).operands([self.memref, fill]).operands(origin.indices_in(self.memref, 0))
    }

    /// Starts to bring `count` elements of a row into the L2 cache, from `origin` on. It is only a hint: it leaves out
    /// what lies outside the tensor, and does nothing unless the elements are adjacent, or before sm_90.
    #[track_caller]
    pub fn prefetch(&self, scope: Scope, origin: impl Origin<N>, count: usize) {
        scope
            .op(Opcode::Prefetch)
            .attribute("count", count)
            .operand(self.memref)
            .operands(origin.indices_in(self.memref, 0))
            .record();
    }

    /// Writes `tile` with its first element at `origin`, and skips what lies outside the tensor.
    #[track_caller]
    pub fn store_tile(&mut self, origin: impl Origin<N>, tile: Tile<T>) {
        tile.op(Opcode::Store).operand(self.memref).operands(origin.indices_in(self.memref, 0)).record();
    }
}

macro_rules! packed {
    ($($T:ty, $range:literal $(, $flag:literal)?;)*) => {$(
        impl<const N: usize, L: Layout> Tensor<$T, N, L> {
            #[doc = concat!("Loads 4-bit integers, ", $range, ", with zeros outside the tensor.")]
            /// Each byte gives two columns, its low half first. `origin` counts bytes.
            #[track_caller]
            pub fn load_int4_tile(&self, shape: impl Into<Shape>, origin: impl Origin<N>) -> Tile<$T> {
let shape = shape.into();
                let op = Op::trusted(Opcode::LoadInt4).operand(self.memref).operands(origin.indices_in(self.memref, 0));
                Tile::made_by(op$(.attribute($flag, ""))?, shape)
            }
        }
    )*};
}

packed! {
    i8, "from -8 to 7", "signed";
    u8, "from 0 to 15";
}
