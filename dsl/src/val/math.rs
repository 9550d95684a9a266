//! The methods of Rust's numbers.

use crate::ir::Op;
use crate::{Float, Int, IntoVal, Number, Signed, Val, check};

impl<T: Number> Val<T> {
    /// The lesser. If one is a NaN, the other.
    #[track_caller]
    pub fn min(self, other: impl IntoVal<T>) -> Self {
        self.binary(Self::by_kind(["arith.minsi", "arith.minui", "arith.minnumf"]), other)
    }

    /// The greater. If one is a NaN, the other. A division by `x.max(1)` has no run-time check.
    #[track_caller]
    pub fn max(self, other: impl IntoVal<T>) -> Self {
        let other = other.into_val();
        let greater = self.binary(Self::by_kind(["arith.maxsi", "arith.maxui", "arith.maxnumf"]), other);
        let positives = 1..=u64::MAX >> (65 - 8 * size_of::<T>());
        if !T::KIND.is_float() && other.value.constant().is_some_and(|bits| positives.contains(&bits)) {
            crate::ir::with(|trace| trace.mark_positive(greater.value));
        }
        greater
    }

    /// The nearest value in `min..=max`. A NaN stays one. It is a failed check unless `min <= max`.
    #[track_caller]
    pub fn clamp(self, min: impl IntoVal<T>, max: impl IntoVal<T>) -> Self {
        let (min, max) = (min.into_val(), max.into_val());
        check(min.le(max), "cannot clamp between {} and {}", &[&min, &max]);
        self.lt(min).select(min, self.gt(max).select(max, self))
    }

    /// The remainder that is never negative.
    #[track_caller]
    pub fn rem_euclid(self, divisor: impl IntoVal<T>) -> Self {
        let (divisor, zero) = (divisor.into_val(), T::lit(0));
        let remainder = self % divisor;
        remainder.lt(zero).select(divisor.lt(zero).select(remainder - divisor, remainder + divisor), remainder)
    }
}

impl<T: Signed> Val<T> {
    /// The magnitude.
    #[track_caller]
    pub fn abs(self) -> Self {
        if T::KIND.is_float() { self.unary("math.absf") } else { self.max(-self) }
    }

    /// 1 or -1 with the sign of `self`. For an integer zero it is 0, and for a NaN a NaN.
    #[track_caller]
    pub fn signum(self) -> Self {
        if T::KIND.is_float() {
            self.eq(self).select(T::lit(1).binary("math.copysign", self), self)
        } else {
            self.min(T::lit(1)).max(T::lit(-1))
        }
    }
}

macro_rules! methods {
    ($(#[$doc:meta] $name:ident($this:ident $(, $other:ident)?) -> $R:ty = $body:expr;)*) => {$(
        #[$doc]
        #[track_caller]
        pub fn $name($this $(, $other: impl IntoVal<T>)?) -> $R {
            $(let $other = $other.into_val();)?
            $body
        }
    )*};
}

impl<T: Int> Val<T> {
    methods! {
        /// The same as `+`.
        wrapping_add(self, other) -> Self = self + other;
        /// The same as `-`.
        wrapping_sub(self, other) -> Self = self - other;
        /// The same as `*`.
        wrapping_mul(self, other) -> Self = self * other;
        /// Zero minus `self`.
        wrapping_neg(self) -> Self = T::lit(0) - self;
        /// The sum, or the bound that it passes.
        saturating_add(self, other) -> Self = {
            let (sum, falls) = (self + other, other.lt(T::lit(0)));
            sum.lt(self).eq(falls).select(sum, falls.select(T::MIN, T::MAX))
        };
        /// The difference, or the bound that it passes.
        saturating_sub(self, other) -> Self = {
            let (difference, rises) = (self - other, other.lt(T::lit(0)));
            difference.gt(self).eq(rises).select(difference, rises.select(T::MAX, T::MIN))
        };
        /// The quotient, rounded up.
        div_ceil(self, other) -> Self = {
            let (quotient, zero) = (self / other, T::lit(0));
            let remainder = self - quotient * other;
            quotient + (remainder.ne(zero) & remainder.lt(zero).eq(other.lt(zero))).cast::<T>()
        };
        /// The quotient that goes with [`Val::rem_euclid`].
        div_euclid(self, other) -> Self = {
            let (quotient, zero) = (self / other, T::lit(0));
            let step = other.lt(zero).select(T::lit(1), T::lit(-1));
            (self - quotient * other).lt(zero).select(quotient + step, quotient)
        };
        /// How many bits are set.
        count_ones(self) -> Val<u32> = self.unary("math.ctpop").cast();
        /// How many bits above the highest set bit are clear.
        leading_zeros(self) -> Val<u32> = self.unary("math.ctlz").cast();
        /// How many bits below the lowest set bit are clear.
        trailing_zeros(self) -> Val<u32> = self.unary("math.cttz").cast();
    }

    /// Shifts left, and brings the bits that fall off back in on the right.
    #[track_caller]
    pub fn rotate_left(self, amount: impl IntoVal<u32>) -> Self {
        let amount = amount.into_val();
        let back = amount.wrapping_neg().cast::<T>() & T::lit(8 * size_of::<T>() - 1);
        (self << amount) | self.binary("arith.shrui", back)
    }

    /// Shifts right, and brings the bits that fall off back in on the left.
    #[track_caller]
    pub fn rotate_right(self, amount: impl IntoVal<u32>) -> Self {
        self.rotate_left(amount.into_val().wrapping_neg())
    }
}

macro_rules! functions {
    ($($name:ident $op:literal $doc:literal;)*) => {
        methods!($(#[doc = $doc] $name(self) -> Self = self.unary(concat!("math.", $op));)*);
    };
}

impl<T: Float> Val<T> {
    functions! {
        sqrt "sqrt" "The square root, correctly rounded.";
        rsqrt "rsqrt" "One over the square root.";
        cbrt "cbrt" "The cube root.";
        exp "exp" "e to this power.";
        exp2 "exp2" "2 to this power.";
        exp_m1 "expm1" "`self.exp() - 1`, accurate near zero.";
        ln "log" "The natural logarithm.";
        ln_1p "log1p" "`(1 + self).ln()`, accurate near zero.";
        log2 "log2" "The logarithm to base 2.";
        log10 "log10" "The logarithm to base 10.";
        sin "sin" "The sine.";
        cos "cos" "The cosine.";
        tan "tan" "The tangent.";
        asin "asin" "The arcsine.";
        acos "acos" "The arccosine.";
        atan "atan" "The arctangent.";
        sinh "sinh" "The hyperbolic sine.";
        cosh "cosh" "The hyperbolic cosine.";
        tanh "tanh" "The hyperbolic tangent.";
        erf "erf" "The error function.";
        floor "floor" "Rounded down.";
        ceil "ceil" "Rounded up.";
        trunc "trunc" "Rounded towards zero.";
        round "round" "Rounded to the nearest integer, and away from zero on a tie.";
        round_ties_even "roundeven" "Rounded to the nearest integer, and to the even one on a tie.";
    }

    methods! {
        /// `self` to this power.
        powf(self, exponent) -> Self = self.binary("math.powf", exponent);
        /// The angle of the point (`x`, `self`).
        atan2(self, x) -> Self = self.binary("math.atan2", x);
        /// The magnitude of `self` with the sign of `sign`.
        copysign(self, sign) -> Self = self.binary("math.copysign", sign);
        /// One over `self`.
        recip(self) -> Self = T::lit(1) / self;
        /// `self - self.trunc()`
        fract(self) -> Self = self - self.trunc();
        /// Whether it is a NaN.
        is_nan(self) -> Val<bool> = self.ne(self);
        /// Whether it is an infinity.
        is_infinite(self) -> Val<bool> = self.abs().eq(T::lit(f64::INFINITY));
        /// Whether it is neither an infinity nor a NaN.
        is_finite(self) -> Val<bool> = self.abs().lt(T::lit(f64::INFINITY));
    }

    /// `self * factor + addend`, rounded once. Nothing else becomes a fused multiply-add.
    #[track_caller]
    pub fn mul_add(self, factor: impl IntoVal<T>, addend: impl IntoVal<T>) -> Self {
        Self::of(Op::trusted("math.fma").operands([self, factor.into_val(), addend.into_val()]))
    }

    /// `self` to an integer power.
    #[track_caller]
    pub fn powi(self, exponent: impl IntoVal<i32>) -> Self {
        Self::of(Op::trusted("math.fpowi").operand(self).operand(exponent.into_val()))
    }
}

macro_rules! approximations {
    ($($name:ident $op:literal $doc:literal;)*) => {$(
        #[doc = concat!($doc, ", in one instruction that is right to about 22 bits. Subnormal numbers count as zero.")]
        #[track_caller]
        pub fn $name(self) -> Self {
            Self::of(Op::trusted($op).operand(self).attribute("fastmath", "#arith.fastmath<afn>"))
        }
    )*};
}

impl Val<f32> {
    approximations! {
        exp2_approx "math.exp2" "2 to this power";
        log2_approx "math.log2" "The logarithm to base 2";
        rsqrt_approx "math.rsqrt" "One over the square root";
    }

    /// The hyperbolic tangent, in one instruction that is right to about 11 bits.
    #[track_caller]
    pub fn tanh_approx(self) -> Self {
        Self::of(Op::trusted("math.tanh").operand(self).attribute("mosaic.approximate", ""))
    }

    /// One over it, right to about 22 bits. Unlike an exact division, it has no branch and no call.
    #[track_caller]
    pub fn recip_approx(self) -> Self {
        let divide = Op::trusted("arith.divf").operand(Self::constant(1.0)).operand(self);
        Self::of(divide.attribute("fastmath", "#arith.fastmath<afn>"))
    }
}
