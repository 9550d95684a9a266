//! Matrix products on the tensor cores, which run in the background.
//!
//! On sm_90a a scope of whole warpgroups uses `wgmma`. Its shared operands must be swizzled, and have K as their last
//! axis unless their elements have 16 bits. On sm_100a such a scope uses `tcgen05.mma`, and a pending accumulator is
//! in tensor memory. Other scopes and targets use `ldmatrix` and `mma.sync`.

use mosaic_abi::{DType, bf16, f8e4m3, f8e5m2, f16};
use mosaic_dialect::Opcode;

use super::{Shape, SharedTile, Storable, Tile, Transposed};
use crate::Number;
use crate::ir::{Op, Value};

mod sealed {
    pub trait Pair<B> {}

    pub trait ScaledBy<S> {}

    pub trait MmaOperand: Copy {
        const IS_TRANSPOSED: bool;

        fn untyped(self) -> crate::ir::Value;
    }
}

/// A type whose matrices the tensor cores multiply by those of `B`, or `f32` or `f64`.
#[diagnostic::on_unimplemented(
    message = "the tensor cores cannot multiply `{Self}` by `{B}`",
    note = "both operands are `f16`, `bf16`, `f32`, `f64`, `i8` or 8-bit floats"
)]
pub trait Multiplies<B>: sealed::Pair<B> {
    /// What the products are added up in.
    type Sum;
}

macro_rules! pairs {
    ($($A:ty, $B:ty => $Sum:ty;)*) => {$(
        impl sealed::Pair<$B> for $A {}
        impl Multiplies<$B> for $A {
            type Sum = $Sum;
        }
    )*};
}

pairs! {
    f16, f16 => f32;
    bf16, bf16 => f32;
    f32, f32 => f32;
    f64, f64 => f64;
    f8e4m3, f8e4m3 => f32;
    f8e4m3, f8e5m2 => f32;
    f8e5m2, f8e4m3 => f32;
    f8e5m2, f8e5m2 => f32;
    i8, i8 => i32;
}

/// A type whose blocks along K can each have a scale of type `S`.
///
/// | elements | scales | block | format |
/// |---|---|---|---|
/// | `f8e4m3`, `f8e5m2` | `u8`, an exponent with a bias of 127 | 32 | MXFP8 |
/// | `u8`, two E2M1 floats, the low half first | the same | 32 | MXFP4 |
/// | the same | `f8e4m3`, not negative | 16 | NVFP4 |
#[diagnostic::on_unimplemented(
    message = "the tensor cores cannot scale blocks of `{Self}` by `{S}`",
    note = "8-bit floats take `u8` scales, and pairs of 4-bit floats in a `u8` take `u8` or `f8e4m3`"
)]
pub trait ScaledBy<S>: Storable + sealed::ScaledBy<S> {}

macro_rules! scaled {
    ($($Element:ty, $Scale:ty;)*) => {$(
        impl sealed::ScaledBy<$Scale> for $Element {}
        impl ScaledBy<$Scale> for $Element {}
    )*};
}

scaled! {
    f8e4m3, u8;
    f8e5m2, u8;
    u8, u8;
    u8, f8e4m3;
}

/// A [`Tile`], a [`SharedTile`] or a [`Transposed`] one.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a tile in registers or in shared memory")]
pub trait MmaOperand: sealed::MmaOperand {
    /// The type of its elements.
    type Element;
}

/// A [`SharedTile`] or a [`Transposed`] one.
#[diagnostic::on_unimplemented(
    message = "the second operand of `mma` must be in shared memory, and this is a `{Self}`",
    note = "store it in a `SharedTile` first"
)]
pub trait SharedOperand: MmaOperand {}

macro_rules! operands {
    ($(($Type:ident $is_transposed:literal $($field:tt)?)),*) => {$(
        impl<T: Storable> MmaOperand for $Type<T> {
            type Element = T;
        }

        impl<T: Storable> sealed::MmaOperand for $Type<T> {
            const IS_TRANSPOSED: bool = $is_transposed;

            fn untyped(self) -> Value {
                self$(.$field)?.into()
            }
        }
    )*};
}

operands!((Tile false), (SharedTile false), (Transposed true 0));
impl<T: Storable> SharedOperand for SharedTile<T> {}
impl<T: Storable> SharedOperand for Transposed<T> {}

/// A tile that the tensor cores may still be writing. The only way to its elements is [`Accumulator::wait`].
#[derive(Clone, Copy, Debug)]
#[must_use = "the products are in the accumulator that `mma` gives"]
pub struct Accumulator<T> {
    pub(super) sums: Tile<T>,
}

impl<T: Number> Accumulator<T> {
    /// One that starts as `sums`.
    pub fn new(sums: Tile<T>) -> Self {
        Self { sums }
    }

    /// One that starts as zeros.
    #[track_caller]
    pub fn zeros(shape: Shape) -> Self {
        Self::new(Tile::zeros(shape))
    }

    /// Starts to add `a · b`, where `a` is M×K and `b` is K×N. M is a multiple of 16 for each warp of the scope, N of 8,
    /// and K of 32 bytes. The operands' shared memory is in use until a wait.
    ///
    /// `f32` keeps all its bits, and so runs without the tensor cores. [`mma_tf32`](Self::mma_tf32) uses them.
    #[track_caller]
    pub fn mma<A, B>(self, a: A, b: B) -> Self
    where
        A: MmaOperand<Element: Multiplies<B::Element, Sum = T>>,
        B: SharedOperand,
    {
        Self::new(Tile::made_by(self.product(a, b), self.sums.shape()))
    }

    /// [`mma`](Self::mma) by two neighbouring blocks of a cluster, on sm_100a. Each has its own rows of `a` and of the sums, and
    /// half of the columns of `b`: the even block the first half. Both must make the same calls, on the same stages.
    #[track_caller]
    pub fn mma_pair<A, B>(self, a: A, b: B) -> Self
    where
        A: MmaOperand<Element: Multiplies<B::Element, Sum = T>>,
        B: SharedOperand,
    {
        Self::new(Tile::made_by(self.product(a, b).attribute("pair", ""), self.sums.shape()))
    }

    fn product<A: MmaOperand, B: MmaOperand>(self, a: A, b: B) -> Op {
        let op = Op::trusted(Opcode::Mma).operands([a.untyped(), b.untyped(), self.sums.value]);
        let flags = [("transpose_a", A::IS_TRANSPOSED), ("transpose_b", B::IS_TRANSPOSED)];
        flags.into_iter().filter(|&(_, is_set)| is_set).fold(op, |op, (name, _)| op.attribute(name, ""))
    }

    /// Waits for all the products that the scope has started, and gives the sums.
    #[track_caller]
    pub fn wait(self) -> Tile<T> {
        self.wait_leaving(0)
    }

    /// The same, but the latest `pending` products may run on. The compiler checks that so many follow this
    /// accumulator's own, in the same run-time branch or loop body.
    #[track_caller]
    pub fn wait_leaving(self, pending: usize) -> Tile<T> {
        Tile::made_by(self.sums.op(Opcode::MmaWait).attribute("pending", pending), self.sums.shape())
    }
}

impl Accumulator<f32> {
    /// [`mma`](Self::mma) of `f32` on the tensor cores, which keep only 10 bits of each operand's fraction.
    #[track_caller]
    pub fn mma_tf32(self, a: impl MmaOperand<Element = f32>, b: impl SharedOperand<Element = f32>) -> Self {
        Self::new(Tile::made_by(self.product(a, b).attribute("tf32", ""), self.sums.shape()))
    }

    /// Starts to add `a · bᵀ` with block scales, on sm_100a or sm_120a. `a` is M×K and `b` is N×K, and each comes with a tile
    /// that has a column of scales for each block of K. [`ScaledBy`] has the formats.
    #[track_caller]
    pub fn mma_scaled<A: ScaledBy<S>, B: ScaledBy<S>, S: Storable>(
        self,
        a: (SharedTile<A>, SharedTile<S>),
        b: (SharedTile<B>, SharedTile<S>),
    ) -> Self {
        let op = Op::trusted(Opcode::MmaScaled).operand(a.0).operand(b.0).operand(self.sums.value).operands([a.1, b.1]);
        let op = if A::DTYPE == DType::U8 { op.attribute("fp4", "") } else { op };
        Self::new(Tile::made_by(op, self.sums.shape()))
    }
}

/// Waits until only the latest `pending` products may still run. The shared operands of the others are then free.
#[track_caller]
pub fn wait(pending: usize) {
    Op::trusted(Opcode::MmaWait).attribute("pending", pending).record();
}
