//! The two 8-bit floats. The host only stores and converts them.

use std::fmt;

/// The value of the bits below the sign, if they are finite, in a format with this many bits of mantissa.
fn magnitude(code: u8, mantissa: u32) -> f32 {
    let (exponent, fraction) = (i32::from(code >> mantissa), code & ((1 << mantissa) - 1));
    let bias = (1 << (6 - mantissa)) - 1;
    let significand = if exponent == 0 { fraction } else { fraction | 1 << mantissa };
    f32::from(significand) * 2f32.powi(exponent.max(1) - bias - mantissa as i32)
}

/// The code up to `largest` whose value is nearest, and the even one on a tie.
fn nearest(value: f32, mantissa: u32, largest: u8) -> u8 {
    let (mut low, mut high) = (0, largest);
    while low < high {
        let code = low.midpoint(high);
        let boundary = magnitude(code, mantissa).midpoint(magnitude(code + 1, mantissa));
        if value < boundary || (value == boundary && code % 2 == 0) { high = code } else { low = code + 1 }
    }
    low
}

macro_rules! formats {
    ($($(#[$doc:meta])* $name:ident $mantissa:literal $largest:literal $infinity:expr;)*) => {$(
        $(#[$doc])*
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// The greatest finite value.
            pub const MAX: Self = Self($largest);

            /// The float with this representation.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// Its representation.
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// The nearest finite value, as a cast in a kernel gives it. A NaN stays one.
            pub fn from_f32(value: f32) -> Self {
                let sign = u8::from(value.is_sign_negative()) << 7;
                Self(if value.is_nan() { 0x7f } else { sign | nearest(value.abs(), $mantissa, $largest) })
            }

            /// Its value, exactly.
            pub fn to_f32(self) -> f32 {
                let size = match self.0 & 0x7f {
                    code @ ..=$largest => magnitude(code, $mantissa),
                    code if Some(code) == $infinity => f32::INFINITY,
                    _ => f32::NAN,
                };
                if self.0 < 0x80 { size } else { -size }
            }
        }

        impl From<$name> for f32 {
            fn from(value: $name) -> Self {
                value.to_f32()
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.to_f32().fmt(f)
            }
        }
    )*};
}

formats! {
    /// A float with 4 bits of exponent and 3 of mantissa. It reaches 448, and has no infinities.
    f8e4m3 3 0x7e None;
    /// A float with 5 bits of exponent and 2 of mantissa. It reaches 57,344.
    f8e5m2 2 0x7b Some(0x7c);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e5m2_is_the_high_byte_of_f16() {
        for bits in 0..=u8::MAX {
            let expected = half::f16::from_bits(u16::from(bits) << 8).to_f32();
            assert_eq!(format!("{:?}", f8e5m2::from_bits(bits)), format!("{expected:?}"));
        }
    }

    #[test]
    fn conversions_round_to_even_and_saturate() {
        let cases = [(17.0, 16.0), (19.0, 20.0), (-17.1, -18.0), (1e9, 448.0), (0.001, 0.001953125), (0.0009, 0.0)];
        for (value, expected) in cases {
            assert_eq!(f8e4m3::from_f32(value).to_f32(), expected);
        }
        assert_eq!(f8e5m2::from_f32(f32::NEG_INFINITY).to_f32(), -57344.0);
        assert!(f8e4m3::from_f32(f32::NAN).to_f32().is_nan());
        for bits in (0..=u8::MAX).filter(|bits| bits & 0x7f != 0x7f) {
            assert_eq!(f8e4m3::from_f32(f8e4m3::from_bits(bits).to_f32()).to_bits(), bits);
        }
    }
}
