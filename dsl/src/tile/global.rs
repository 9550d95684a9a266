//! Tiles to and from tensors, through registers.

use mosaic_dialect::Opcode;

use super::{Operand, Origin, Scope, Shape, Storable, Tile, lift};
use crate::ir::{self, Op, Value};
use crate::{Layout, Tensor};

#[track_caller]
fn scalar_fill<T>(fill: impl Operand<T>) -> Value {
    let fill = fill.untyped();
    if Shape::of(fill).is_some() {
        ir::error("the fill of a load is a scalar, and this is a tile");
    }
    fill
}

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
        self.load_tile_or(shape, origin, fill)
    }

    /// The tile of the condition's shape at `origin`. It reads only where `condition` holds, and the rest is absent.
    #[track_caller]
    pub fn load_tile_if(&self, condition: Tile<bool>, origin: impl Origin<N>) -> Tile<T> {
        let op = Op::trusted(Opcode::LoadIf).operands([self.memref, scalar_fill(T::zeroed()), condition.value]);
        Tile::made_by(op.operands(origin.indices_in(self.memref, 0)), condition.shape())
    }

    /// The same with the scalar `fill` in the rest, which counts like any other element.
    #[track_caller]
    pub fn load_tile_if_or(&self, condition: Tile<bool>, origin: impl Origin<N>, fill: impl Operand<T>) -> Tile<T> {
        let op = Op::trusted(Opcode::LoadIf).operands([self.memref, scalar_fill(fill), condition.value]);
        Tile::made_by(op.operands(origin.indices_in(self.memref, 0)).attribute("padded", ""), condition.shape())
    }

    /// [`store_tile`](Self::store_tile), only where `condition` holds. That and the tile are broadcast against each other.
    #[track_caller]
    pub fn store_tile_if(&mut self, condition: Tile<bool>, origin: impl Origin<N>, tile: impl Operand<T>) {
        let ([tile, condition], _) = lift::broadcast([tile.untyped(), condition.value]);
        let op = Op::trusted(Opcode::StoreIf).operands([tile, self.memref, condition]);
        op.operands(origin.indices_in(self.memref, 0)).record();
    }

    #[track_caller]
    fn tile_load(&self, origin: impl Origin<N>, fill: impl Operand<T>) -> Op {
        Op::trusted(Opcode::Load).operands([self.memref, scalar_fill(fill)]).operands(origin.indices_in(self.memref, 0))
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
