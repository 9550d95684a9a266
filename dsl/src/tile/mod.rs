//! Whole-tile operations: the `mosaic` dialect, with types.
//!
//! Every op that is recorded here is safe by the dialect's own rules: accesses to tensors are masked, and indices into
//! shared memory wrap around.

mod barrier;
mod dot;
mod element;
mod elementwise;
mod function;
pub(crate) mod gather;
mod global;
mod index;
mod indexed;
mod int4;
pub(crate) mod lift;
pub mod mma;
mod rearrange;
mod reduce;
mod shape;
mod shared;
mod sort;
pub mod tma;

use std::marker::PhantomData;

pub use barrier::{Barrier, Barriers, NamedBarrier};
pub use dot::{dot, dot_scaled, dot_tf32, dot_tf32x3};
pub(crate) use element::{CastTarget, Held};
pub use element::{Storable, TileElement};
pub use function::{reduce_commutative, reduce_with, scan_reversed_with, scan_with};
pub use index::{Masked, Origin, RowOrigin, TileIndex, masked};
use mma::Accumulator;
pub use reduce::Reduction;
pub use shape::{Scope, Shape};
pub use shared::{SharedTile, Stages, Swizzle, Transposed};

use mosaic_dialect::Opcode;

use crate::ir::{self, Op, Value};
use crate::{Int, IntoTraced, Scalar, Traced, Val};

/// A matrix in the registers of a warp, a warpgroup or a block. Its [`Shape`] is comptime, and the
/// compiler decides which thread holds which element.
///
/// Operators, comparisons, `as` and the methods of numbers work on each element, and mean what they mean for a [`Val`].
/// A scalar operand, and an axis of size 1, is repeated to fit the other operands.
#[derive(Clone, Copy, Debug)]
pub struct Tile<T> {
    value: Value,
    element: PhantomData<T>,
}

/// A `T`, a `Val<T>` or a `Tile<T>`.
#[diagnostic::on_unimplemented(
    message = "mismatched types: expected `{T}` or a tile of it, found `{Self}`",
    label = "expected `{T}`",
    note = "convert a number or a tile with `as`"
)]
pub trait Operand<T>: operand::Sealed<T> {}

mod operand {
    pub trait Sealed<T>: Copy {
        /// A scalar or a tile.
        #[track_caller]
        fn untyped(self) -> crate::ir::Value;
    }
}

macro_rules! operands {
    ($($Bound:ident $A:ty, |$this:ident| $value:expr;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: $Bound> Operand<T> for $A {}
        impl<T: $Bound> operand::Sealed<T> for $A {
            fn untyped(self) -> Value {
                let $this = self;
                $value
            }
        }
    )*};
}

operands! {
    TileElement T, |number| number.literal();
    Scalar Val<T>, |scalar| scalar.value;
    TileElement Tile<T>, |tile| tile.value;
}

impl<T: TileElement> Tile<T> {
    /// The value is a scalar in the function of a reduction or a scan, and in a trace that has failed.
    pub(crate) fn wrap(value: Value) -> Self {
        Self { value, element: PhantomData }
    }

    /// Records `op`, whose result has this shape.
    #[track_caller]
    fn made_by(op: Op, shape: Shape) -> Self {
        Self::wrap(op.result(shape.ty(T::TYPE.mlir_name())))
    }

    /// `value` in every element. A tile is repeated along its axes of size 1.
    #[track_caller]
    pub fn full(shape: impl Into<Shape>, value: impl Operand<T>) -> Self {
        let shape = shape.into();
        let value = value.untyped();
        if let Some((own, _)) = Shape::of(value)
            && own.joined(shape) != shape
        {
            ir::error(format!("a tile of {:?} cannot be repeated to fill {:?}", own.sizes(), shape.sizes()));
        }
        Self::wrap(lift::stretched(value, shape))
    }

    /// Its sizes and its scope.
    pub fn shape(self) -> Shape {
        let ty = ir::with(|trace| trace.info(self.value).map(|info| info.ty.clone()));
        ty.and_then(|ty| Shape::of_type(&ty)).map_or(Scope::Block.tile([1, 1]), |(shape, _)| shape)
    }

    /// The part of these sizes whose first element is at `offsets`.
    #[track_caller]
    pub fn slice(self, sizes: [usize; 2], offsets: [usize; 2]) -> Self {
        let whole = self.shape().sizes();
        if (0..2).any(|axis| offsets[axis].saturating_add(sizes[axis]) > whole[axis]) {
            ir::error(format!("a slice of {sizes:?} at {offsets:?} does not lie inside a tile of {whole:?}"));
        }
        let offsets = format!("array<i64: {}, {}>", offsets[0], offsets[1]);
        Self::made_by(self.op(Opcode::Slice).attribute("offsets", offsets), self.shape().scope.tile(sizes))
    }

    /// Its transpose. No data moves until something demands a layout of it.
    #[track_caller]
    pub fn transpose(self) -> Self {
        Self::made_by(self.op(Opcode::Transpose), self.shape().scope.tile([self.shape().columns, self.shape().rows]))
    }

    /// The same tile, pinned to a layout: `"rows"`, `"columns"`, `"elements"`, `"mma"`, or bits as the dialect spells them.
    #[track_caller]
    pub fn with_layout(self, layout: &str) -> Self {
        Self::made_by(self.op(Opcode::Convert).attribute("layout", ir::string(layout)), self.shape())
    }

    /// The same tile, with its elements absent where `condition` does not hold. Reductions, scans and atomics leave those
    /// out, and an absent position is neither checked nor accessed.
    #[track_caller]
    pub fn only_where(self, condition: Tile<bool>) -> Self {
        let (operands, shape) = lift::broadcast([self.value, condition.value]);
        Self::made_by(Op::trusted(Opcode::OnlyWhere).operands(operands), shape)
    }

    fn op(self, code: Opcode) -> Op {
        Op::trusted(code).operand(self)
    }
}

impl<T: Storable> Tile<T> {
    /// Zero in every element.
    #[track_caller]
    pub fn zeros(shape: impl Into<Shape>) -> Self {
        Self::full(shape, T::zeroed())
    }
}

impl<T: Int> Tile<T> {
    /// Each element's index along `axis`: its row for 0, and its column for 1.
    #[track_caller]
    pub fn iota(shape: impl Into<Shape>, axis: usize) -> Self {
        let shape = shape.into();
        Self::made_by(along(Op::trusted(Opcode::Iota), axis), shape)
    }
}

impl<T: Scalar> Tile<T> {
    #[track_caller]
    fn of(lifted: Val<T>) -> Self {
        Self::wrap(lifted.value)
    }

    /// The element of a 1×1 tile, in every thread of its scope.
    #[track_caller]
    pub fn to_scalar(self) -> Val<T> {
        if self.shape().sizes() != [1, 1] {
            ir::error(format!(
                "only a 1x1 tile is a scalar, and this is {:?}; reduce or slice it",
                self.shape().sizes()
            ));
        }
        Val::wrap(self.op(Opcode::ToScalar).result(T::KIND))
    }
}

#[track_caller]
fn along(op: Op, axis: usize) -> Op {
    if axis > 1 {
        ir::error(format!("a tile has the axes 0 and 1, and no axis {axis}"));
    }
    op.attribute("axis", axis)
}

impl<T> From<Tile<T>> for Value {
    fn from(tile: Tile<T>) -> Self {
        tile.value
    }
}

/// Lets `let mut` and `if` carry a type whose only run-time value is at this path.
macro_rules! traced {
    ($Type:ident $($field:ident)*) => {
        impl<T: TileElement> Traced for $Type<T> {
            fn visit(&mut self, visitor: &mut dyn FnMut(&mut Value)) {
                visitor(&mut self$(.$field)*);
            }
        }

        impl<T: TileElement> IntoTraced for $Type<T> {
            type Traced = Self;

            fn into_traced(self) -> Self {
                self
            }
        }
    };
}
traced!(Tile value);
traced!(Accumulator sums value);
