//! Each operation is that of the [`Val`] with the same type, [lifted](crate::tile::lift) for a tile.

use std::ops;

use mosaic_abi::{DType, bf16, f8e4m3, f8e5m2, f16};

use crate::ir::{self, Op, Value};
use crate::tile::{CastTarget, Held, lift};
use crate::val::scalar::Repr;
use crate::{IntoTraced, Number, Reduction, Scalar, Shape, Tile, TileElement, Traced, Val};

/// A [`Val`] or a [`Tile`] whose element type is a value. The operands of an operation must have one type, or the trace
/// fails: nothing is promoted. An 8-bit float can only be loaded, stored, selected and cast.
#[derive(Clone, Copy, Debug)]
pub struct DynVal {
    value: Value,
    dtype: DType,
}

/// Evaluates `$body` with `$T` as the Rust type of `$dtype`, or `$other` if that is not in the class.
macro_rules! with_type {
    ($dtype:expr, $T:ident: $class:ident => $body:expr, else $other:expr) => {
        with_type!(@$class [] ($dtype, $T, $body, $other))
    };
    (@Float [$($all:tt)*] $rest:tt) => { with_type!(@ [$($all)* F16 f16 BF16 bf16 F32 f32 F64 f64] $rest) };
    (@Signed [] $rest:tt) => { with_type!(@Float [I8 i8 I16 i16 I32 i32 I64 i64] $rest) };
    (@Int [$($all:tt)*] $rest:tt) => {
        with_type!(@ [$($all)* I8 i8 I16 i16 I32 i32 I64 i64 U8 u8 U16 u16 U32 u32 U64 u64] $rest)
    };
    (@Bits [] $rest:tt) => { with_type!(@Int [Bool bool] $rest) };
    (@Number [$($all:tt)*] $rest:tt) => { with_type!(@Int [$($all)* F16 f16 BF16 bf16 F32 f32 F64 f64] $rest) };
    (@Scalar [] $rest:tt) => { with_type!(@Number [Bool bool] $rest) };
    (@Storable [] $rest:tt) => { with_type!(@Number [F8E4M3 f8e4m3 F8E5M2 f8e5m2] $rest) };
    (@ [$($Name:ident $Type:ident)*] ($dtype:expr, $T:ident, $body:expr, $other:expr)) => {
        match $dtype {
            $(DType::$Name => {
                type $T = $Type;
                $body
            })*
            _ => $other,
        }
    };
}

impl DynVal {
    pub(super) fn wrap(value: Value, dtype: DType) -> Self {
        Self { value, dtype }
    }

    #[track_caller]
    pub(super) fn parameter(name: &str, dtype: DType) -> Self {
        // SAFETY: it has no attributes.
        Self::wrap(unsafe { ir::parameter(name, dtype.into(), &[]) }, dtype)
    }

    /// The constant `value as dtype`.
    #[track_caller]
    pub fn constant(dtype: DType, value: impl Number) -> Self {
        with_type!(dtype, T: Number => T::lit(value).into(), else Self::from(f64::lit(value)).cast(dtype))
    }

    /// Its element type.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// Its shape, if it is a tile.
    #[track_caller]
    pub fn shape(self) -> Option<Shape> {
        Shape::of(self.value).map(|(shape, _)| shape)
    }

    #[track_caller]
    pub(super) fn expect(self, dtype: DType, is_tile: bool) -> Value {
        let [wanted, got] = [is_tile, self.shape().is_some()].map(|is_tile| if is_tile { "tile" } else { "scalar" });
        if (dtype, wanted) != (self.dtype, got) {
            ir::error(format!("expected a {wanted} of {dtype}, and got a {got} of {}", self.dtype));
        }
        self.value
    }

    /// The scalar with its type. The trace fails if it has another, or is a tile.
    #[track_caller]
    pub fn to_val<T: Scalar>(self) -> Val<T> {
        Val::wrap(self.expect(T::KIND, false))
    }

    /// The tile with its type. The trace fails if it has another, or is a scalar.
    #[track_caller]
    pub fn to_tile<T: TileElement>(self) -> Tile<T> {
        Tile::wrap(self.expect(T::TYPE, true))
    }

    #[track_caller]
    fn lifted<T: Scalar>(self) -> Val<T> {
        self.require_type(T::KIND);
        Val::wrap(self.value)
    }

    #[track_caller]
    fn require_type(self, dtype: DType) {
        if self.dtype != dtype {
            ir::error(format!("this operation needs {dtype}, and has an operand of {}; cast it", self.dtype));
        }
    }

    #[track_caller]
    fn lacks(self, operation: &str) -> Self {
        ir::error(format!("{} has no operation `{operation}`", self.dtype));
        self
    }

    /// `self as dtype`, as [`Val::cast`] and [`Tile::cast`] do it. A cast to `Bool` compares with zero.
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        #[track_caller]
        fn from<T: Scalar>(from: Val<T>, dtype: DType) -> DynVal {
            let is_nonzero = || from.ne(Val::<T>::default()).into();
            with_type!(dtype, U: Storable => DynVal::wrap(U::cast_from(from), dtype), else is_nonzero())
        }
        match self.dtype {
            own if own == dtype => self,
            own => {
                with_type!(own, T: Scalar => from(self.lifted::<T>(), dtype), else from(f8e4m3::widen(self.value), dtype))
            }
        }
    }

    /// `yes` where `self`, of `Bool`, holds, and `no` elsewhere.
    #[track_caller]
    pub fn select(self, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        let (yes, no): (Self, Self) = (yes.into(), no.into());
        self.require_type(bool::KIND);
        no.require_type(yes.dtype);
        let op = Op::trusted("arith.select").operands([self.value, yes.value, no.value]);
        Self::wrap(lift::record(op, yes.dtype), yes.dtype)
    }

    /// As [`Tile::reduce`].
    #[track_caller]
    pub fn reduce(self, reduction: Reduction, axis: usize) -> Self {
        with_type!(self.dtype, T: Scalar => self.to_tile::<T>().reduce(reduction, axis).into(), else self.lacks("reduce"))
    }
}

macro_rules! methods {
    ($($class:ident: $($name:ident $(($other:ident))?)*;)*) => {
        impl DynVal {$($(
            #[doc = concat!("As [`Val::", stringify!($name), "`].")]
            #[track_caller]
            pub fn $name(self $(, $other: impl Into<Self>)?) -> Self {
                $(let $other: Self = $other.into();)?
                with_type!(
                    self.dtype, T: $class => self.lifted::<T>().$name($($other.lifted::<T>())?).into(),
                    else self.lacks(stringify!($name))
                )
            }
        )*)*}
    };
}

methods! {
    Scalar: eq(other) ne(other) lt(other) le(other) gt(other) ge(other);
    Number: min(other) max(other) rem_euclid(divisor);
    Signed: abs signum;
    Float: sqrt rsqrt cbrt exp exp2 exp_m1 ln ln_1p log2 log10 sin cos tan asin acos atan sinh cosh tanh erf floor ceil trunc
        round round_ties_even recip powf(exponent) atan2(x) copysign(sign) is_nan is_infinite is_finite;
}

macro_rules! operators {
    ($($class:ident $Trait:ident $method:ident $(($other:ident: $R:ident))?;)*) => {$(
        impl$(<$R: Into<DynVal>>)? ops::$Trait$(<$R>)? for DynVal {
            type Output = Self;

            #[track_caller]
            fn $method(self $(, $other: $R)?) -> Self {
                $(let $other: Self = $other.into();)?
                with_type!(
                    self.dtype, T: $class => ops::$Trait::$method(self.lifted::<T>() $(, $other.lifted::<T>())?).into(),
                    else self.lacks(stringify!($method))
                )
            }
        }
    )*};
}

operators! {
    Number Add add(other: R);
    Number Sub sub(other: R);
    Number Mul mul(other: R);
    Number Div div(other: R);
    Number Rem rem(other: R);
    Bits BitAnd bitand(other: R);
    Bits BitOr bitor(other: R);
    Bits BitXor bitxor(other: R);
    Int Shl shl(other: R);
    Int Shr shr(other: R);
    Signed Neg neg;
    Bits Not not;
}

impl<T: Scalar> From<Val<T>> for DynVal {
    fn from(val: Val<T>) -> Self {
        Self::wrap(val.value, T::KIND)
    }
}

impl<T: TileElement> From<Tile<T>> for DynVal {
    fn from(tile: Tile<T>) -> Self {
        Self::wrap(tile.into(), T::TYPE)
    }
}

impl From<DynVal> for Value {
    fn from(val: DynVal) -> Self {
        val.value
    }
}

impl Traced for DynVal {
    fn visit(&mut self, visitor: &mut dyn FnMut(&mut Value)) {
        let mut again = self.value;
        visitor(&mut self.value);
        // MLIR's types have no sign, so only the number of values keeps a signed one from joining an unsigned one.
        if self.dtype != self.dtype.signless() {
            visitor(&mut again);
        }
    }
}

impl IntoTraced for DynVal {
    type Traced = Self;

    fn into_traced(self) -> Self {
        self
    }
}
