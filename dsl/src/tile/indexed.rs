//! Gathers, scatters and atomics: accesses to a tensor at the places that tiles of integers give.

use mosaic_dialect::Opcode;

use super::{Operand, Origin, Reduction, RowOrigin, Shape, Storable, Tile, lift};
use crate::ir::{self, Op, Value};
use crate::{Atomic, Int, Layout, Tensor};

/// The same numbers in a type that the dialect, which takes indices as signed, reads rightly.
#[track_caller]
pub(super) fn signed<I: Int + Storable>(indices: Tile<I>) -> Value {
    if I::IS_SIGNED { indices.value } else { indices.cast::<i64>().value }
}

#[track_caller]
fn row_numbers<I: Int + Storable>(rows: Tile<I>) -> Value {
    if rows.shape().columns != 1 {
        ir::error(format!("row numbers are one column, and this tile is {:?}; transpose a row", rows.shape().sizes()));
    }
    signed(rows)
}

#[track_caller]
fn atomically<T: Atomic>(reduction: Reduction, op: Op) -> Op {
    if matches!(reduction, Reduction::Mul | Reduction::Minimum | Reduction::Maximum) {
        ir::error(format!(
            "`Reduction::{reduction:?}` has no atomic instruction; use `Add`, `Min`, `Max` or one on bits"
        ));
    }
    reduction.applied::<T>(op)
}

impl<T: Storable, const N: usize, L: Layout> Tensor<T, N, L> {
    /// The rows whose numbers are in the column `rows`: `width` columns of each, from `origin` on. A row outside the tensor
    /// fails a check, unless its number is absent. Such a row, and the columns outside the tensor, are absent and zero.
    #[track_caller]
    pub fn load_rows<I: Int + Storable>(&self, rows: Tile<I>, width: usize, origin: impl RowOrigin<N>) -> Tile<T> {
        let op = Op::trusted(Opcode::LoadRows).operands([self.memref, row_numbers(rows)]);
        Tile::made_by(op.operands(origin.indices_around_rows(self.memref)), Shape { columns: width, ..rows.shape() })
    }

    /// Writes each row of `tile` to the one that `rows` names, checked as in [`load_rows`](Self::load_rows). To name a row
    /// twice is a race.
    #[track_caller]
    pub fn store_rows<I: Int + Storable>(&mut self, rows: Tile<I>, origin: impl RowOrigin<N>, tile: Tile<T>) {
        self.at_rows(Opcode::StoreRows, rows, origin, tile).record();
    }

    /// The elements at these positions: a tile of integers for each axis, which are broadcast against each other. A position
    /// outside the tensor fails a check, unless it is absent.
    #[track_caller]
    pub fn load_elements<I: Int + Storable>(&self, positions: [Tile<I>; N]) -> Tile<T> {
        const { assert!(N > 0, "a tensor with no axis has no positions") };
        let (positions, shape) = lift::broadcast(positions.map(signed));
        Tile::made_by(Op::trusted(Opcode::LoadElements).operand(self.memref).operands(positions), shape)
    }

    /// Writes `values` at these positions, checked as in [`load_elements`](Self::load_elements). To name a position twice
    /// is a race.
    #[track_caller]
    pub fn store_elements<I: Int + Storable>(&mut self, positions: [Tile<I>; N], values: impl Operand<T>) {
        self.at_positions(Opcode::StoreElements, positions, values).0.record();
    }

    #[track_caller]
    fn at_rows<I: Int + Storable>(&self, code: Opcode, rows: Tile<I>, origin: impl RowOrigin<N>, tile: Tile<T>) -> Op {
        let tile = Tile::<T>::full(tile.shape().joined(rows.shape()), tile);
        tile.op(code).operands([self.memref, row_numbers(rows)]).operands(origin.indices_around_rows(self.memref))
    }

    #[track_caller]
    fn at_positions<I: Int + Storable>(&self, code: Opcode, at: [Tile<I>; N], values: impl Operand<T>) -> (Op, Shape) {
        const { assert!(N > 0, "a tensor with no axis has no positions") };
        let (mut operands, shape) = lift::broadcast([&[values.untyped()], &at.map(signed)[..]].concat());
        operands.insert(1, self.memref);
        (Op::trusted(code).operands(operands), shape)
    }
}

/// These are relaxed, and leave out absent elements.
impl<T: Atomic + Storable, const N: usize, L: Layout> Tensor<T, N, L> {
    /// Adds each element of `tile` atomically to the one that [`store_tile`](Self::store_tile) would replace.
    #[track_caller]
    pub fn atomic_add_tile(&mut self, origin: impl Origin<N>, tile: Tile<T>) {
        self.atomic_reduce_tile(Reduction::Add, origin, tile);
    }

    /// The same for `Add`, `Min`, `Max`, `And`, `Or` or `Xor`.
    #[track_caller]
    pub fn atomic_reduce_tile(&mut self, reduction: Reduction, origin: impl Origin<N>, tile: Tile<T>) {
        let op = tile.op(Opcode::Atomic).operand(self.memref).operands(origin.indices_in(self.memref, 0));
        atomically::<T>(reduction, op).record();
    }

    /// Adds each row of `tile` atomically to the one that [`store_rows`](Self::store_rows) would replace.
    #[track_caller]
    pub fn atomic_add_rows<I: Int + Storable>(&mut self, rows: Tile<I>, origin: impl RowOrigin<N>, tile: Tile<T>) {
        atomically::<T>(Reduction::Add, self.at_rows(Opcode::AtomicRows, rows, origin, tile)).record();
    }

    /// Adds `values` atomically at these checked positions, and gives the old values.
    #[track_caller]
    pub fn atomic_add_elements<I: Int + Storable>(
        &mut self,
        positions: [Tile<I>; N],
        values: impl Operand<T>,
    ) -> Tile<T> {
        self.atomic_reduce_elements(Reduction::Add, positions, values)
    }

    /// The same for `Add`, `Min`, `Max`, `And`, `Or` or `Xor`.
    #[track_caller]
    pub fn atomic_reduce_elements<I: Int + Storable>(
        &mut self,
        reduction: Reduction,
        positions: [Tile<I>; N],
        values: impl Operand<T>,
    ) -> Tile<T> {
        let (op, shape) = self.at_positions(Opcode::AtomicElements, positions, values);
        Tile::made_by(atomically::<T>(reduction, op), shape)
    }

    /// Replaces the elements at these checked positions atomically, and gives the old values.
    #[track_caller]
    pub fn atomic_swap_elements<I: Int + Storable>(
        &mut self,
        positions: [Tile<I>; N],
        values: impl Operand<T>,
    ) -> Tile<T> {
        let (op, shape) = self.at_positions(Opcode::AtomicElements, positions, values);
        Tile::made_by(op.attribute("kind", ir::string("swap")), shape)
    }
}
