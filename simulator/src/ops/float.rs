//! The GPU's float formats, in software.

use mosaic_abi::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rounding {
    NearestEven,
    NearestAway,
    Zero,
    Up,
    Down,
}

impl Rounding {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "" | "none" | "rn" => Self::NearestEven,
            "rna" => Self::NearestAway,
            "rz" => Self::Zero,
            "rp" | "ru" => Self::Up,
            "rm" | "rd" => Self::Down,
            _ => return None,
        })
    }

    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::NearestEven => value.round_ties_even(),
            Self::NearestAway => value.round(),
            Self::Zero => value.trunc(),
            Self::Up => value.ceil(),
            Self::Down => value.floor(),
        }
    }
}

/// The widths of a format's exponent and mantissa.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Format(u32, u32);

impl Format {
    pub const F64: Self = Self(11, 52);
    pub const F32: Self = Self(8, 23);
    /// In 19 bits. A register holds it 13 bits further up.
    pub const TF32: Self = Self(8, 10);
    pub const F16: Self = Self(5, 10);
    pub const BF16: Self = Self(8, 7);
    /// It has no infinities, and only the largest magnitude is NaN.
    pub const E4M3: Self = Self(4, 3);
    pub const E5M2: Self = Self(5, 2);
    /// These three have neither infinities nor NaN.
    pub const E3M2: Self = Self(3, 2);
    pub const E2M3: Self = Self(2, 3);
    pub const E2M1: Self = Self(2, 1);
    /// A power of two, with no sign and no zero. All ones are NaN.
    pub const UE8M0: Self = Self(8, 0);

    /// The format of an MLIR or a PTX type, or of a vector's elements.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name.trim_end_matches('>').rsplit('x').next()? {
            "f64" => Self::F64,
            "f32" => Self::F32,
            "f16" => Self::F16,
            "bf16" => Self::BF16,
            "e4m3" | "f8E4M3FN" => Self::E4M3,
            "e5m2" | "f8E5M2" => Self::E5M2,
            "e3m2" => Self::E3M2,
            "e2m3" => Self::E2M3,
            "e2m1" => Self::E2M1,
            "ue8m0" => Self::UE8M0,
            _ => return None,
        })
    }

    pub fn of(dtype: DType) -> Option<Self> {
        Self::named(dtype.mlir_name())
    }

    pub fn bits(self) -> u32 {
        u32::from(self != Self::UE8M0) + self.0 + self.1
    }

    /// The significant bits of a normal value.
    pub fn precision(self) -> u32 {
        self.1 + 1
    }

    fn bias(self) -> i32 {
        (1 << (self.0 - 1)) - 1
    }

    /// The GPU's one NaN.
    fn nan(self) -> u64 {
        u64::MAX >> (65 - self.bits())
    }

    /// The bits just past the largest finite value.
    fn overflow(self) -> u64 {
        match self.bits() {
            ..8 => self.nan() + 1,
            _ if self == Self::E4M3 => self.nan(),
            _ => ((1 << self.0) - 1) << self.1,
        }
    }

    /// The value of the low bits.
    #[inline]
    pub fn decode(self, bits: u64) -> f64 {
        match self {
            Self::F64 => return f64::from_bits(bits),
            Self::F32 => return f32::from_bits(bits as u32).into(),
            Self::UE8M0 if bits as u8 == u8::MAX => return f64::NAN,
            Self::UE8M0 => return libm::scalbn(1.0, i32::from(bits as u8) - 127),
            _ => {}
        }
        let (magnitude, is_negative) = (bits & self.nan(), bits >> (self.bits() - 1) & 1 == 1);
        let value = if magnitude < self.overflow() {
            let exponent = (magnitude >> self.1).max(1);
            let unit = f64::from_bits((exponent + 1023 - self.bias() as u64 - u64::from(self.1)) << 52);
            (magnitude - ((exponent - 1) << self.1)) as i64 as f64 * unit
        } else if magnitude == self.overflow() && self != Self::E4M3 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if is_negative { -value } else { value }
    }

    #[inline]
    pub fn encode(self, value: f64) -> u64 {
        match self {
            Self::F32 if !value.is_nan() => (value as f32).to_bits().into(),
            _ => self.round(value, Rounding::NearestEven, false),
        }
    }

    /// With `saturates`, what is too large becomes the largest finite value.
    pub fn round(self, value: f64, rounding: Rounding, saturates: bool) -> u64 {
        if self == Self::F64 {
            return value.to_bits();
        }
        if self == Self::UE8M0 {
            let (mantissa, exponent) = libm::frexp(value.abs().clamp(libm::scalbn(1.0, -127), f64::MAX));
            let power = exponent + 126 + i32::from(rounding == Rounding::Up && mantissa > 0.5);
            return if value.is_nan() { 255 } else { power.min(255 - i32::from(saturates)) as u64 };
        }
        if value.is_nan() {
            return self.nan();
        }
        let exponent = ((value.to_bits() >> 52 & 0x7ff) as i32 - 1023).clamp(1 - self.bias(), self.bias() + 2);
        let units = rounding.to_integer(libm::scalbn(value, self.1 as i32 - exponent)).abs() as u64;
        let magnitude = units.saturating_add(((exponent + self.bias() - 1) as u64) << self.1);
        let toward_zero = if value < 0.0 { Rounding::Up } else { Rounding::Down };
        let stays_finite =
            saturates || self.bits() < 8 || (value.is_finite() && [Rounding::Zero, toward_zero].contains(&rounding));
        u64::from(value.is_sign_negative()) << (self.bits() - 1)
            | magnitude.min(self.overflow() - u64::from(stays_finite))
    }

    /// Zero in place of a subnormal value.
    pub fn flush(self, value: f64) -> f64 {
        if value.abs() < libm::scalbn(1.0, 1 - self.bias()) { 0f64.copysign(value) } else { value }
    }
}

/// The lesser, as PTX has it: a number wins over NaN, and -0 is less than +0.
pub(super) fn minimum(a: f64, b: f64) -> f64 {
    if a.is_nan() || (!b.is_nan() && b.total_cmp(&a).is_lt()) { b } else { a }
}

pub(super) fn maximum(a: f64, b: f64) -> f64 {
    -minimum(-a, -b)
}

#[test]
fn halves_agree_with_the_half_crate() {
    for bits in 0..=u16::MAX {
        let expected =
            [(Format::F16, half::f16::from_bits(bits).to_f64()), (Format::BF16, half::bf16::from_bits(bits).to_f64())];
        for (format, value) in expected.into_iter().filter(|(_, value)| !value.is_nan()) {
            assert_eq!(format.decode(bits.into()).to_bits(), value.to_bits());
            assert_eq!(format.encode(value), bits.into());
        }
        let single = f32::from_bits(u32::from(bits) << 16 | u32::from(bits % 5) << 12);
        if !single.is_nan() {
            assert_eq!(Format::F16.encode(single.into()), half::f16::from_f32(single).to_bits().into());
            assert_eq!(Format::BF16.encode(single.into()), half::bf16::from_f32(single).to_bits().into());
        }
    }
}
