//! What the examples that multiply matrices use to check their answers.

use anyhow::ensure;
use mosaic::prelude::*;
use mosaic::runtime::{View, ViewMut};

/// Scattered integers from -2 to 2, so that every sum of products is exact.
fn scattered(count: usize, seed: usize) -> Vec<bf16> {
    let byte = |index: usize| ((index + seed).wrapping_mul(2_654_435_761) >> 12) as u8;
    (0..count).map(|index| bf16::from_f32(f32::from(byte(index) % 5) - 2.0)).collect()
}

/// Has `multiply` compute `c = a * b` for these sizes, and compares with the host. Of a large product it checks as many
/// elements as take about a second.
pub fn check_product(
    stream: &Stream,
    [m, n, k]: [usize; 3],
    multiply: impl FnOnce(View<'_, bf16, 2>, View<'_, bf16, 2>, ViewMut<'_, bf16, 2>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (a, b) = (scattered(m * k, 1), scattered(k * n, 77));
    let (device_a, device_b) = (stream.upload(&a)?.reshape([m, k])?, stream.upload(&b)?.reshape([k, n])?);
    let mut c = stream.upload(&vec![bf16::NAN; m * n])?.reshape([m, n])?;
    multiply(device_a.view(), device_b.view(), c.view_mut())?;

    let c = stream.download(&c)?;
    let checked = (0..m * n).step_by((m * n * k / 20_000_000) | 1);
    for (row, column) in checked.clone().map(|index| (index / n, index % n)) {
        let sum: f32 = (0..k).map(|i| a[row * k + i].to_f32() * b[i * n + column].to_f32()).sum();
        let got = c[row * n + column];
        ensure!(got == bf16::from_f32(sum), "{m}x{n}x{k}: c[({row}, {column})] is {got}, and should be {sum}");
    }
    println!("{m}x{n}x{k}: all {} elements checked are right on {}", checked.len(), stream.device().info().name);
    Ok(())
}
