use mosaic_dialect::Opcode;

use super::{Tile, along};
use crate::ir::{self, Op};
use crate::{Number, Scalar, Val};

/// A way to join two elements into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// `+`
    Add,
    /// `*`
    Mul,
    /// The lesser. If one is a NaN, the other.
    Min,
    /// The greater. If one is a NaN, the other.
    Max,
    /// The lesser, or a NaN if one is.
    Minimum,
    /// The greater, or a NaN if one is.
    Maximum,
    /// `&`
    And,
    /// `|`
    Or,
    /// `^`
    Xor,
}

impl Reduction {
    /// Gives `op` its `kind`, for elements of the type `T`.
    #[track_caller]
    pub(super) fn applied<T: Scalar>(self, op: Op) -> Op {
        if T::KIND.is_float() && matches!(self, Self::And | Self::Or | Self::Xor) {
            ir::error(format!("`Reduction::{self:?}` joins integers or `bool`, and this tile holds {}", T::KIND));
        }
        let kind = Val::<T>::by_kind(match self {
            Self::Add => ["add"; 3],
            Self::Mul => ["mul"; 3],
            Self::Min => ["minsi", "minui", "minnumf"],
            Self::Max => ["maxsi", "maxui", "maxnumf"],
            Self::Minimum => ["minsi", "minui", "minimumf"],
            Self::Maximum => ["maxsi", "maxui", "maximumf"],
            Self::And => ["and"; 3],
            Self::Or => ["or"; 3],
            Self::Xor => ["xor"; 3],
        });
        op.attribute("kind", ir::string(kind))
    }
}

impl<T: Scalar> Tile<T> {
    /// Joins the elements along `axis`, which is left with size 1.
    ///
    /// It leaves out the elements that are absent, because they lay outside their tensor.
    #[track_caller]
    pub fn reduce(self, reduction: Reduction, axis: usize) -> Self {
        Self::made_by(along(reduction.applied::<T>(self.op(Opcode::Reduce)), axis), self.shape().with_size(axis, 1))
    }

    /// Joins each element with all those before it in its row that are not absent.
    #[track_caller]
    pub fn scan(self, reduction: Reduction) -> Self {
        Self::made_by(reduction.applied::<T>(self.op(Opcode::Scan)), self.shape())
    }

    /// [`scan`](Self::scan) along either axis.
    #[track_caller]
    pub fn scan_along(self, reduction: Reduction, axis: usize) -> Self {
        Self::made_by(along(reduction.applied::<T>(self.op(Opcode::Scan)), axis), self.shape())
    }

    /// Joins each element with all those after it along `axis` that are not absent.
    #[track_caller]
    pub fn scan_reversed(self, reduction: Reduction, axis: usize) -> Self {
        Self::made_by(along(reduction.applied::<T>(self.op(Opcode::Scan)), axis).attribute("reverse", ""), self.shape())
    }
}

macro_rules! rows {
    ($($name:ident $reduction:ident $what:literal;)*) => {$(
        #[doc = concat!("A column with the ", $what, " of each row. See [`Tile::reduce`].")]
        #[track_caller]
        pub fn $name(self) -> Self {
            self.reduce(Reduction::$reduction, 1)
        }
    )*};
}

impl<T: Number> Tile<T> {
    rows! {
        row_sum Add "sum";
        row_min Min "least element";
        row_max Max "greatest element";
    }

    /// The index of the first greatest element along `axis`, which is left with size 1. It leaves out absent elements, and
    /// NaNs unless there is nothing else.
    #[track_caller]
    pub fn argmax(self, axis: usize) -> Tile<u32> {
        self.find(Reduction::Max, axis)
    }

    /// The same for the least.
    #[track_caller]
    pub fn argmin(self, axis: usize) -> Tile<u32> {
        self.find(Reduction::Min, axis)
    }

    #[track_caller]
    fn find(self, extreme: Reduction, axis: usize) -> Tile<u32> {
        let best = self.reduce(extreme, axis);
        let is_best = if T::KIND.is_float() { self.eq(best) | best.ne(best) } else { self.eq(best) };
        is_best.select(Tile::<u32>::iota(self.shape(), axis), u32::MAX).reduce(Reduction::Min, axis)
    }
}
