//! The types that a [`Val`] can have.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};

use mosaic_abi::rounding::{to_bf16, to_f16};
use mosaic_abi::{DType, Element, bf16, f16};

use crate::Val;

/// Any scalar's value, exactly.
#[derive(Clone, Copy)]
pub enum Wide {
    Int(i128),
    Float(f64),
}

/// What only this crate calls. It also keeps [`Scalar`] to the types that are listed here.
pub trait Repr: Sized + UnwindSafe + RefUnwindSafe {
    const KIND: DType;
    const IS_SIGNED: bool;

    /// Its bits, extended with zeros.
    fn raw_bits(self) -> u64;
    fn from_raw_bits(bits: u64) -> Self;
    fn widened(self) -> Wide;
    /// What `as` gives.
    fn narrowed(wide: Wide) -> Self;
}

/// `bool`, an integer or a float.
#[diagnostic::on_unimplemented(message = "`{Self}` is not `bool`, an integer or a float")]
pub trait Scalar: Repr + Copy + PartialOrd + fmt::Debug + Send + Sync + 'static {}

/// An integer or a float.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a number")]
pub trait Number: Scalar + Element {
    /// The constant `value as Self`, for generic code: `T::lit(2.0)`.
    #[track_caller]
    fn lit(value: impl Number) -> Val<Self> {
        Val::constant(Self::narrowed(value.widened()))
    }
}

/// `bool` or an integer: what has `&`, `|`, `^` and `!`.
#[diagnostic::on_unimplemented(message = "`{Self}` is not `bool` or an integer")]
pub trait Bits: Scalar {}

/// A float or a signed integer: what can be negated.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a float or a signed integer")]
pub trait Signed: Number {}

/// An integer.
#[diagnostic::on_unimplemented(message = "`{Self}` is not an integer")]
pub trait Int: Number + Bits {
    /// The least value.
    const MIN: Self;
    /// The greatest value.
    const MAX: Self;
}

/// `f16`, `bf16`, `f32` or `f64`.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a float")]
pub trait Float: Signed {
    /// The unsigned integer of the same width.
    type Bits: Int;
}

impl Repr for bool {
    const KIND: DType = DType::Bool;
    const IS_SIGNED: bool = false;

    fn raw_bits(self) -> u64 {
        self.into()
    }

    fn from_raw_bits(bits: u64) -> Self {
        bits != 0
    }

    fn widened(self) -> Wide {
        Wide::Int(self.into())
    }

    fn narrowed(wide: Wide) -> Self {
        u8::narrowed(wide) != 0
    }
}

impl Scalar for bool {}
impl Bits for bool {}

macro_rules! number {
    ($T:ty, $signed:expr, |$this:ident| $bits:expr, $wide:expr, |$from:ident| $of_int:expr, $of_float:expr) => {
        impl Repr for $T {
            const KIND: DType = <$T as Element>::DTYPE;
            const IS_SIGNED: bool = $signed;

            fn raw_bits(self) -> u64 {
                let $this = self;
                $bits as u64 & (u64::MAX >> (64 - 8 * size_of::<Self>()))
            }

            fn from_raw_bits(bits: u64) -> Self {
                Self::from_le_bytes(std::array::from_fn(|at| bits.to_le_bytes()[at]))
            }

            fn widened(self) -> Wide {
                let $this = self;
                $wide
            }

            fn narrowed(wide: Wide) -> Self {
                match wide {
                    Wide::Int($from) => $of_int,
                    Wide::Float($from) => $of_float,
                }
            }
        }

        impl Scalar for $T {}
        impl Number for $T {}
    };
}

macro_rules! ints {
    ($($Signed:ty, $Unsigned:ty;)*) => {$(
        ints!($Signed: true);
        ints!($Unsigned: false);
        impl Signed for $Signed {}
    )*};
    ($T:ty: $signed:expr) => {
        number!($T, $signed, |this| this, Wide::Int(this as i128), |from| from as $T, from as $T);
        impl Bits for $T {}
        impl Int for $T {
            const MIN: Self = <$T>::MIN;
            const MAX: Self = <$T>::MAX;
        }
    };
}

ints!(i8, u8; i16, u16; i32, u32; i64, u64; isize, usize;);

/// Keeps a trace of the bits that an `f64` has no room for, so that a second rounding is as good as a single one.
fn rounded_to_odd(int: i128) -> f64 {
    let magnitude = int.unsigned_abs();
    let lost = (1 << (u128::BITS - magnitude.leading_zeros()).saturating_sub(f64::MANTISSA_DIGITS)) - 1;
    let kept = if magnitude & lost == 0 { magnitude } else { (magnitude & !lost) | (lost + 1) };
    (kept as f64).copysign(int as f64)
}

macro_rules! floats {
    ($($T:ty, $Bits:ty, |$from:ident| $of_int:expr, $of_float:expr;)*) => {$(
        number!($T, true, |this| this.to_bits(), Wide::Float(this.into()), |$from| $of_int, $of_float);
        impl Signed for $T {}
        impl Float for $T {
            type Bits = $Bits;
        }
    )*};
}

floats! {
    f16, u16, |from| to_f16(rounded_to_odd(from)), to_f16(from);
    bf16, u16, |from| to_bf16(rounded_to_odd(from)), to_bf16(from);
    f32, u32, |from| from as f32, from as f32;
    f64, u64, |from| from as f64, from;
}
