use super::scalar::Wide;
use crate::ir::Op;
use crate::{Float, IntoVal, Number, Scalar, Val};

impl<T: Scalar> Val<T> {
    #[track_caller]
    pub(crate) fn converted<U: Scalar>(self, op: &str) -> Val<U> {
        Val::of(Op::trusted(op).operand(self))
    }

    /// `self as U`. From a float to an integer it saturates, and a NaN gives zero.
    #[track_caller]
    pub fn cast<U: Number>(self) -> Val<U> {
        let grows = size_of::<U>() > size_of::<T>() || T::KIND == mosaic_abi::DType::Bool;
        match (T::KIND.is_float(), U::KIND.is_float()) {
            _ if T::KIND.signless() == U::KIND.signless() => Val::wrap(self.value),
            (false, false) if grows => self.converted(if T::IS_SIGNED { "arith.extsi" } else { "arith.extui" }),
            (false, false) => self.converted("arith.trunci"),
            (false, true) => self.converted(if T::IS_SIGNED { "arith.sitofp" } else { "arith.uitofp" }),
            (true, true) if grows => self.converted("arith.extf"),
            (true, true) if size_of::<T>() > size_of::<U>() => self.converted("arith.truncf"),
            // A constant condition keeps rustc from compiling the long case for every pair of types.
            _ if const { T::KIND.is_float() && size_of::<T>() > 2 && !U::KIND.is_float() } => self.saturated(),
            _ => self.converted::<f32>("arith.extf").cast(),
        }
    }

    /// From `f32` or `f64`, which hold the powers of two that bound any integer type exactly.
    #[track_caller]
    fn saturated<U: Number>(self) -> Val<U> {
        let magnitude = 8 * size_of::<U>() - usize::from(U::IS_SIGNED);
        let (low, high) = (if U::IS_SIGNED { -1i128 << magnitude } else { 0 }, 1i128 << magnitude);
        let [float_low, float_high] = [low, high].map(|bound| T::narrowed(Wide::Int(bound)));
        let [min, max] = [low, high - 1].map(|bound| U::narrowed(Wide::Int(bound)));
        let inside: Val<U> = self.converted(if U::IS_SIGNED { "arith.fptosi" } else { "arith.fptoui" });
        let below = self.eq(self).select(min, U::lit(0));
        self.ge(float_high).select(max, self.gt(float_low).select(inside, below))
    }
}

impl<T: Float> Val<T> {
    /// Its representation.
    #[track_caller]
    pub fn to_bits(self) -> Val<T::Bits> {
        self.converted("arith.bitcast")
    }

    /// The float with this representation.
    #[track_caller]
    pub fn from_bits(bits: impl IntoVal<T::Bits>) -> Self {
        bits.into_val().converted("arith.bitcast")
    }
}
