//! Sorting and counting.

use mosaic_dialect::Opcode;

use super::indexed::signed;
use super::{Storable, Tile, along};
use crate::ir::{self, Op};
use crate::{Int, Number};

impl<T: Number> Tile<T> {
    /// Each line along `axis` in rising order, and the index that each element had. [`take`](Self::take) with those sorts a
    /// payload, and they cost nothing if they are not used.
    ///
    /// The sort is stable, and orders floats as `total_cmp` does. Absent elements come last, as zeros, and stay absent.
    #[track_caller]
    pub fn sort(self, axis: usize) -> (Self, Tile<u32>) {
        self.bottom_k(self.shape().size(axis), axis)
    }

    /// [`sort`](Self::sort), in falling order.
    #[track_caller]
    pub fn sort_descending(self, axis: usize) -> (Self, Tile<u32>) {
        self.top_k(self.shape().size(axis), axis)
    }

    /// The first `k` of [`sort_descending`](Self::sort_descending), with less work.
    #[track_caller]
    pub fn top_k(self, k: usize, axis: usize) -> (Self, Tile<u32>) {
        self.first_sorted(self.op(Opcode::Sort).attribute("descending", ""), k, axis)
    }

    /// The first `k` of [`sort`](Self::sort), with less work.
    #[track_caller]
    pub fn bottom_k(self, k: usize, axis: usize) -> (Self, Tile<u32>) {
        self.first_sorted(self.op(Opcode::Sort), k, axis)
    }

    #[track_caller]
    fn first_sorted(self, op: Op, k: usize, axis: usize) -> (Self, Tile<u32>) {
        if k > self.shape().size(axis) {
            ir::error(format!("a tile of {:?} has fewer than {k} elements along axis {axis}", self.shape().sizes()));
        }
        let op = if T::IS_SIGNED || T::KIND.is_float() { op } else { op.attribute("unsigned", "") };
        let shape = self.shape().with_size(axis, k);
        let results = along(op, axis).results([shape.ty(T::KIND.mlir_name()), shape.ty("i32")]);
        (Self::wrap(results[0]), Tile::wrap(results[1]))
    }
}

impl<T: Int + Storable> Tile<T> {
    /// A row that counts how many elements are 0, 1 and so on, below `bins`. Any other fails a check, unless it is absent.
    #[track_caller]
    pub fn histogram(self, bins: usize) -> Tile<u32> {
        Tile::made_by(Op::trusted(Opcode::Histogram).operand(signed(self)), self.shape().scope.tile([1, bins]))
    }
}
