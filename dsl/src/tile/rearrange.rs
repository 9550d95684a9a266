//! The same elements at other positions. Each stays present or absent.

use mosaic_dialect::Opcode;

use super::indexed::signed;
use super::{Storable, Tile, TileElement, along, lift};
use crate::Int;
use crate::ir;

impl<T: TileElement> Tile<T> {
    /// The same elements in these sizes, row by row. Between powers of two, no data moves.
    #[track_caller]
    pub fn reshape(self, sizes: [usize; 2]) -> Self {
        let own = self.shape().sizes();
        if sizes[0].checked_mul(sizes[1]) != own[0].checked_mul(own[1]) {
            ir::error(format!(
                "a tile of {own:?} cannot be reshaped to {sizes:?}, which has another number of elements"
            ));
        }
        Self::made_by(self.op(Opcode::Reshape), self.shape().scope.tile(sizes))
    }

    /// This tile, and `other` after it along `axis`.
    #[track_caller]
    pub fn concat(self, other: Self, axis: usize) -> Self {
        let (own, others) = (self.shape(), other.shape());
        if own.with_size(axis, 1) != others.with_size(axis, 1) {
            let [own, others] = [own.sizes(), others.sizes()];
            ir::error(format!(
                "tiles of {own:?} and {others:?} cannot be joined along axis {axis}; they need one scope, and one size across it"
            ));
        }
        let shape = own.with_size(axis, own.size(axis).saturating_add(others.size(axis)));
        Self::made_by(along(self.op(Opcode::Concat).operand(other), axis), shape)
    }

    /// Its first and its second half along `axis`.
    #[track_caller]
    pub fn split(self, axis: usize) -> [Self; 2] {
        let (whole, half) = (self.shape(), self.shape().size(axis) / 2);
        if axis > 1 || 2 * half != whole.size(axis) {
            ir::error(format!("a tile of {:?} has no two halves along axis {axis}", whole.sizes()));
        }
        let (sizes, second) = (whole.with_size(axis, half).sizes(), if axis == 0 { [half, 0] } else { [0, half] });
        [self.slice(sizes, [0, 0]), self.slice(sizes, second)]
    }

    /// A tile twice as wide, with this one's columns at the even positions and those of `odd` between them.
    #[track_caller]
    pub fn interleave(self, odd: Self) -> Self {
        let ([even, odd], shape) = lift::broadcast([self.value, odd.value]);
        let column = [shape.rows.saturating_mul(shape.columns), 1];
        let pairs = Self::wrap(even).reshape(column).concat(Self::wrap(odd).reshape(column), 1);
        pairs.reshape([shape.rows, shape.columns.saturating_mul(2)])
    }

    /// Its even and its odd columns.
    #[track_caller]
    pub fn deinterleave(self) -> [Self; 2] {
        let [rows, columns] = self.shape().sizes();
        if columns % 2 == 1 {
            ir::error(format!("a tile of {columns} columns cannot be deinterleaved; it needs an even number"));
        }
        let [even, odd] = self.reshape([rows.saturating_mul(columns / 2), 2]).split(1);
        [even.reshape([rows, columns / 2]), odd.reshape([rows, columns / 2])]
    }

    /// The elements that `indices` pick along `axis`, in each line. Across it, the indices are broadcast to fit. One outside the
    /// tile fails a check, unless it is absent.
    #[track_caller]
    pub fn take<I: Int + Storable>(self, indices: Tile<I>, axis: usize) -> Self {
        let shape = self.shape().with_size(axis, indices.shape().size(axis));
        Self::made_by(along(self.op(Opcode::Take).operand(signed(Tile::<I>::full(shape, indices))), axis), shape)
    }
}
