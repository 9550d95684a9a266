//! What works on each element by itself. Each is [`Val`]'s operation, [lifted](super::lift).

use std::ops;

use mosaic_abi::{bf16, f16};

use super::{Operand, Storable, Tile, TileElement, lift};
use crate::ir::Op;
use crate::{Bits, Float, Int, IntoVal, Number, Scalar, Signed, Val};

#[track_caller]
fn lifted<T: Scalar>(operand: impl Operand<T>) -> Val<T> {
    Val::wrap(operand.untyped())
}

/// Each method's other arguments are operands of the tile's own type.
macro_rules! methods {
    ($(impl$(<T: $Bound:ident>)? for $T:ty { $($R:ty: $($name:ident $(($($other:ident),*))?)*;)* })*) => {$(
        impl$(<T: $Bound>)? Tile<$T> {$($(
            #[doc = concat!("[`Val::", stringify!($name), "`] of each element.")]
            #[track_caller]
            pub fn $name(self $($(, $other: impl Operand<$T>)*)?) -> Tile<$R> {
                Tile::of(lifted::<$T>(self).$name($($(lifted::<$T>($other)),*)?))
            }
        )*)*}
    )*};
}

methods! {
    impl<T: Scalar> for T { bool: eq(other) ne(other) lt(other) le(other) gt(other) ge(other); }
    impl<T: Number> for T { T: min(other) max(other) rem_euclid(divisor); }
    impl<T: Signed> for T { T: abs signum; }
    impl<T: Int> for T {
        T: saturating_add(other) saturating_sub(other) div_ceil(divisor) div_euclid(divisor);
        u32: count_ones leading_zeros trailing_zeros;
    }
    impl<T: Float> for T {
        T: sqrt rsqrt cbrt exp exp2 exp_m1 ln ln_1p log2 log10 sin cos tan asin acos atan sinh cosh tanh erf floor ceil
            trunc round round_ties_even recip fract powf(exponent) atan2(x) copysign(sign) mul_add(factor, addend);
        bool: is_nan is_infinite is_finite;
        T::Bits: to_bits;
    }
    impl for f32 { f32: exp2_approx log2_approx rsqrt_approx recip_approx tanh_approx; }
}

impl<T: TileElement> Tile<T> {
    /// `self as U`. A cast to an 8-bit float gives the nearest finite value. Those types need sm_89.
    #[track_caller]
    pub fn cast<U: Storable>(self) -> Tile<U> {
        Tile::wrap(if T::TYPE == U::TYPE { self.value } else { U::cast_from(T::widen(self.value)) })
    }
}

impl<T: Number> Tile<T> {
    /// [`Val::clamp`] of each element.
    #[track_caller]
    pub fn clamp(self, min: impl IntoVal<T>, max: impl IntoVal<T>) -> Self {
        Self::of(lifted::<T>(self).clamp(min, max))
    }
}

impl<T: Float> Tile<T> {
    /// [`Val::powi`] of each element.
    #[track_caller]
    pub fn powi(self, exponent: impl Operand<i32>) -> Self {
        Self::of(lifted::<T>(self).powi(lifted(exponent)))
    }

    /// The floats with these representations.
    #[track_caller]
    pub fn from_bits(bits: Tile<T::Bits>) -> Self {
        Self::of(Val::from_bits(lifted::<T::Bits>(bits)))
    }
}

impl Tile<f32> {
    /// `self * factors`, for a few factors that are mostly exactly one, such as a column of them. A warp that has no
    /// other factor skips the multiplication.
    #[track_caller]
    pub fn rescale(self, factors: impl Operand<f32>) -> Self {
        let op = Op::trusted("arith.mulf").operands([self.value, factors.untyped()]);
        Tile::wrap(lift::record(op.attribute("mosaic.mostly_one", ""), mosaic_abi::DType::F32))
    }
}

impl Tile<bool> {
    /// `yes` where `self` holds, and `no` elsewhere.
    #[track_caller]
    pub fn select<T: TileElement>(self, yes: impl Operand<T>, no: impl Operand<T>) -> Tile<T> {
        let op = Op::trusted("arith.select").operands([self.value, yes.untyped(), no.untyped()]);
        Tile::wrap(lift::record(op, T::TYPE))
    }
}

macro_rules! operators {
    ($Bound:ident $types:tt $($Trait:ident $method:ident)*) => {$(
        impl<T: $Bound, R: Operand<T>> ops::$Trait<R> for Tile<T> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: R) -> Self {
                Self::of(ops::$Trait::$method(lifted::<T>(self), lifted::<T>(other)))
            }
        }
        operators!(@scalars $Trait $method $types);
    )*};
    (@scalars $Trait:ident $method:ident [$($T:ty)*]) => {
        $(operators!(@left $Trait $method $T, $T); operators!(@left $Trait $method $T, Val<$T>);)*
    };
    (@left $Trait:ident $method:ident $T:ty, $Left:ty) => {
        impl ops::$Trait<Tile<$T>> for $Left {
            type Output = Tile<$T>;

            #[track_caller]
            fn $method(self, other: Tile<$T>) -> Tile<$T> {
                Tile::of(ops::$Trait::$method(lifted::<$T>(self), lifted::<$T>(other)))
            }
        }
    };
}

operators! {
    Number [i8 i16 i32 i64 isize u8 u16 u32 u64 usize f16 bf16 f32 f64] Add add Sub sub Mul mul Div div Rem rem
}
operators!(Bits [i8 i16 i32 i64 isize u8 u16 u32 u64 usize bool] BitAnd bitand BitOr bitor BitXor bitxor);
operators!(Int [] Shl shl Shr shr);

macro_rules! unary_operators {
    ($($Bound:ident $Trait:ident $method:ident;)*) => {$(
        impl<T: $Bound> ops::$Trait for Tile<T> {
            type Output = Self;

            #[track_caller]
            fn $method(self) -> Self {
                Self::of(ops::$Trait::$method(lifted::<T>(self)))
            }
        }
    )*};
}
unary_operators!(Signed Neg neg; Bits Not not;);
