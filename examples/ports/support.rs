//! Inputs for the ports, and the comparison with the host's answers.

use anyhow::ensure;
use mosaic::prelude::*;

/// Scattered multiples of 1/8 from -1 to 1, which every float type holds exactly.
pub fn scattered(count: usize, seed: usize) -> Vec<f64> {
    let byte = |index: usize| ((index + 1000 * seed).wrapping_mul(2_654_435_761) >> 12) as u8;
    (0..count).map(|index| f64::from(byte(index) % 17) / 8.0 - 1.0).collect()
}

pub fn upload<const N: usize>(stream: &Stream, values: &[f64], shape: [usize; N]) -> anyhow::Result<Buffer<bf16, N>> {
    Ok(stream.upload(&Vec::from_iter(values.iter().copied().map(bf16::from_f64)))?.reshape(shape)?)
}

/// Fails unless each element is within `tolerance` of the host's, relative to that or to 1.
pub fn compare<T: Into<f64>>(what: &str, got: Vec<T>, wanted: &[f64], tolerance: f64) -> anyhow::Result<()> {
    ensure!(got.len() == wanted.len(), "{what} has {} elements, and should have {}", got.len(), wanted.len());
    for (at, (got, &wanted)) in got.into_iter().map(T::into).zip(wanted).enumerate() {
        ensure!(
            (got - wanted).abs() <= tolerance * wanted.abs().max(1.0),
            "{what}[{at}] is {got}, and should be {wanted}"
        );
    }
    Ok(())
}

/// The sum of `term` for each index below `count`.
pub fn sum(count: usize, term: impl Fn(usize) -> f64) -> f64 {
    (0..count).map(term).sum()
}
