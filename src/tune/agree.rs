//! Whether two candidates wrote the same, but for rounding.

use mosaic_abi::{DType, bf16, f8e4m3, f8e5m2, f16};
use mosaic_runtime::Scalar;

/// How many elements the typical magnitude is taken from.
const SAMPLE: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    pub relative: f64,
    pub absolute: f64,
}

/// Where two tensors differ.
pub struct Difference {
    /// The first such element.
    pub at: usize,
    pub count: usize,
    pub expected: String,
    pub got: String,
}

fn scalar(dtype: DType, element: &[u8]) -> Scalar {
    let mut bits = [0; 8];
    bits[..element.len()].copy_from_slice(element);
    Scalar::from_bits(dtype, u64::from_le_bytes(bits))
}

fn float(dtype: DType, element: &[u8]) -> Option<f64> {
    let scalar = scalar(dtype, element);
    match dtype {
        DType::F8E4M3 => scalar.get::<f8e4m3>().map(|value| value.to_f32().into()),
        DType::F8E5M2 => scalar.get::<f8e5m2>().map(|value| value.to_f32().into()),
        DType::F16 => scalar.get::<f16>().map(f64::from),
        DType::BF16 => scalar.get::<bf16>().map(f64::from),
        DType::F32 => scalar.get::<f32>().map(f64::from),
        DType::F64 => scalar.get(),
        _ => None,
    }
}

impl Tolerance {
    /// A few roundings of the element, or of a typical one, since a sum that nearly cancels keeps its terms' errors.
    /// That is the median, which a few huge values such as masks do not move.
    fn usual(dtype: DType, expected: &[u8]) -> Self {
        let relative = match dtype {
            DType::F64 => 1e-9,
            DType::F32 => 1e-3,
            DType::F16 => 4e-3,
            DType::BF16 => 2e-2,
            _ => 0.25,
        };
        let elements = expected.chunks_exact(dtype.size());
        let step = (elements.len() / SAMPLE) | 1;
        let magnitudes = elements.step_by(step).filter_map(|element| float(dtype, element)).map(f64::abs);
        let mut magnitudes: Vec<f64> = magnitudes.filter(|value| value.is_finite() && *value > 0.0).collect();
        magnitudes.sort_by(f64::total_cmp);
        let typical = magnitudes.get(magnitudes.len().saturating_sub(1) / 2).copied().unwrap_or(0.0);
        Self { relative, absolute: relative * typical }
    }

    fn accepts(self, expected: f64, got: f64) -> bool {
        if expected.is_finite() && got.is_finite() {
            (expected - got).abs() <= self.relative * expected.abs() + self.absolute
        } else {
            expected == got || expected.is_nan() && got.is_nan()
        }
    }
}

/// Integers must be equal, and so must infinities. A NaN agrees with any NaN, and with nothing else.
pub fn compare(dtype: DType, expected: &[u8], got: &[u8], tolerance: Option<Tolerance>) -> Option<Difference> {
    if expected == got {
        return None;
    }
    let tolerance = tolerance.unwrap_or_else(|| Tolerance::usual(dtype, expected));
    let is_close = |a, b| float(dtype, a).zip(float(dtype, b)).is_some_and(|(a, b)| tolerance.accepts(a, b));
    let pairs = expected.chunks_exact(dtype.size()).zip(got.chunks_exact(dtype.size())).enumerate();
    let mut different = pairs.filter(|&(_, (a, b))| a != b && !is_close(a, b));
    let (at, (expected, got)) = different.next()?;
    let show = |element| match float(dtype, element) {
        Some(value) if dtype.size() == 1 => value.to_string(),
        _ => scalar(dtype, element).to_string(),
    };
    Some(Difference { at, count: 1 + different.count(), expected: show(expected), got: show(got) })
}
