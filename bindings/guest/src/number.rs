use mosaic_abi::{DType, bf16, f16};
use mosaic_runtime::Scalar;

/// The value of a scalar argument, whose type in the framework need not be its parameter's.
#[derive(Clone, Copy, Debug)]
pub enum Number {
    /// An integer, or a truth value as 0 or 1.
    Integer(i128),
    /// A float.
    Float(f64),
}

impl Number {
    /// The value of a scalar, unless it is a float of 8 bits.
    pub fn of(scalar: Scalar) -> Option<Self> {
        let (bits, unused) = (scalar.bits(), 64 - 8 * scalar.dtype().size());
        Some(match scalar.dtype() {
            DType::F16 => Self::Float(f16::from_bits(bits as u16).into()),
            DType::BF16 => Self::Float(bf16::from_bits(bits as u16).into()),
            DType::F32 => Self::Float(f32::from_bits(bits as u32).into()),
            DType::F64 => Self::Float(f64::from_bits(bits)),
            DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
                Self::Integer(((bits << unused) as i64 >> unused).into())
            }
            other if other.is_float() => return None,
            _ => Self::Integer(bits.into()),
        })
    }

    /// It as a `dtype`. An integer must fit, with or without a sign, since MLIR's types do not say which.
    #[inline]
    pub fn to(self, dtype: DType) -> Option<Scalar> {
        let float = match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        };
        match (dtype, self) {
            (DType::F16, _) => Some(f16::from_f64(float).into()),
            (DType::BF16, _) => Some(bf16::from_f64(float).into()),
            (DType::F32, _) => Some((float as f32).into()),
            (DType::F64, _) => Some(float.into()),
            (DType::Bool, Self::Integer(value @ (0 | 1))) => Some(Scalar::from_bool(value == 1)),
            (_, Self::Integer(value)) if !dtype.is_float() && dtype != DType::Bool => {
                let bits = 8 * dtype.size();
                let least = if dtype.signless() == dtype { -(1 << (bits - 1)) } else { 0 };
                (least..1 << bits).contains(&value).then(|| Scalar::from_bits(dtype, value as u64))
            }
            _ => None,
        }
    }
}
