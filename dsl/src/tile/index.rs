//! The indices of tile ops. They are masked or wrap around, so any integer will do.

use mosaic_dialect::Opcode;

use crate::ir::{Op, Type, Value, with};
use crate::val::scalar::Wide;
use crate::{Int, Val, check};

pub trait Indices<const N: usize>: Copy {
    /// As MLIR's `index`.
    #[track_caller]
    fn indices(self) -> [Value; N];

    /// The same for the origin of a tile in `tensor`, from its axis `first` on.
    #[track_caller]
    fn indices_in(self, _tensor: Value, _first: usize) -> [Value; N] {
        self.indices()
    }
}

/// An integer of any type, plain or a [`Val`].
#[diagnostic::on_unimplemented(message = "`{Self}` is not an integer")]
pub trait TileIndex: Indices<1> {}

/// Where a tile's first element lies in a tensor of `N` axes: a [`TileIndex`] for one axis, and a tuple of them for
/// more. The tile covers the last two axes, and may lie partly or wholly outside the tensor.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a position in a tensor of rank {N}",
    label = "expected one integer for each axis"
)]
pub trait Origin<const N: usize>: Indices<N> {}

impl<T: Int> Indices<1> for T {
    fn indices(self) -> [Value; 1] {
        let index = if let Wide::Int(index) = self.widened() { index as i64 } else { 0 };
        [Op::trusted("arith.constant").attribute("value", format!("{index} : index")).result(Type::index())]
    }

    fn indices_in(self, tensor: Value, first: usize) -> [Value; 1] {
        let is_high = self.raw_bits() >> (8 * size_of::<T>() - 1) == 1;
        if is_high && !T::IS_SIGNED { Val::constant(self).indices_in(tensor, first) } else { self.indices() }
    }
}

impl<T: Int> Indices<1> for Val<T> {
    fn indices(self) -> [Value; 1] {
        let cast = if T::IS_SIGNED { "arith.index_cast" } else { "arith.index_castui" };
        [Op::trusted(cast).operand(self).result(Type::index())]
    }

    /// An unsigned origin that has wrapped below zero must not be taken for a large one. That of 64 bits is negative as it
    /// is. One of 32 bits is if its top bit is set and it lies past the axis, where no tile of any use starts.
    fn indices_in(self, tensor: Value, axis: usize) -> [Value; 1] {
        let is_natural = with(|trace| trace.info(self.value).is_some_and(|info| info.is_natural));
        if T::IS_SIGNED || size_of::<T>() == 8 || is_natural {
            return self.indices();
        }
        let size = Val::of_index(Op::trusted("memref.dim").operands([tensor, axis.indices()[0]]));
        let (wide, half) = (self.cast::<usize>(), 1usize << (8 * size_of::<T>() - 1));
        let is_as_written = wide.lt(size.max(half));
        if size_of::<T>() == 4 {
            return is_as_written.select(wide.cast::<i64>(), self.cast::<i32>().cast::<i64>()).indices();
        }
        let message = "the tile's origin {} lies past an axis of size {}, and may have wrapped below zero; compute it as an `i32`";
        check(is_as_written, message, &[&self, &size]);
        self.indices()
    }
}

#[diagnostic::do_not_recommend]
impl<T: Int> TileIndex for T {}
#[diagnostic::do_not_recommend]
impl<T: Int> TileIndex for Val<T> {}
#[diagnostic::do_not_recommend]
impl<I: TileIndex> Origin<1> for I {}

/// An index that may lie outside one of the axes before a tile's own two. See [`masked`].
#[derive(Clone, Copy, Debug)]
pub struct Masked<I>(I);

/// Marks an index on one of the axes before a tile's own two, such as that of a batch or a page. Out of range it is then no
/// failed check: a load finds nothing there, and a store skips it all.
pub fn masked<I: TileIndex>(index: I) -> Masked<I> {
    Masked(index)
}

impl<I: TileIndex> TileIndex for Masked<I> {}
impl<I: TileIndex> Indices<1> for Masked<I> {
    fn indices(self) -> [Value; 1] {
        [Op::trusted(Opcode::MaskedIndex).operands(self.0.indices()).result(Type::index())]
    }
}

macro_rules! tuples {
    ($($N:literal: $($I:ident $index:tt)*;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($I: TileIndex),*> Origin<$N> for ($($I,)*) {}
        impl<$($I: TileIndex),*> Indices<$N> for ($($I,)*) {
            fn indices(self) -> [Value; $N] {
                [$(self.$index.indices()[0]),*]
            }

            fn indices_in(self, tensor: Value, _: usize) -> [Value; $N] {
                [$(if $index + 2 < $N { self.$index.indices() } else { self.$index.indices_in(tensor, $index) }[0]),*]
            }
        }
    )*};
}

tuples! {
    2: A 0 B 1;
    3: A 0 B 1 C 2;
    4: A 0 B 1 C 2 D 3;
    5: A 0 B 1 C 2 D 3 E 4;
}

pub trait RowIndices<const N: usize>: Copy {
    #[track_caller]
    fn indices_around_rows(self, tensor: Value) -> Vec<Value>;
}

/// An [`Origin`] without its row, for an op that picks rows by their numbers: the first column, after an index for each of
/// the axes before the rows.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not the origin of picked rows in a tensor of rank {N}",
    label = "expected one integer for each axis but the rows'"
)]
pub trait RowOrigin<const N: usize>: RowIndices<N> {}

#[diagnostic::do_not_recommend]
impl<I: TileIndex> RowOrigin<2> for I {}
impl<I: TileIndex> RowIndices<2> for I {
    fn indices_around_rows(self, tensor: Value) -> Vec<Value> {
        self.indices_in(tensor, 1).to_vec()
    }
}

macro_rules! row_tuples {
    ($($N:literal: $($I:ident $index:tt)*, $column:tt;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($I: TileIndex,)* Z: TileIndex> RowOrigin<$N> for ($($I,)* Z) {}
        impl<$($I: TileIndex,)* Z: TileIndex> RowIndices<$N> for ($($I,)* Z) {
            fn indices_around_rows(self, tensor: Value) -> Vec<Value> {
                vec![$(self.$index.indices()[0],)* self.$column.indices_in(tensor, $N - 1)[0]]
            }
        }
    )*};
}

row_tuples! {
    3: A 0, 1;
    4: A 0 B 1, 2;
    5: A 0 B 1 C 2, 3;
}
