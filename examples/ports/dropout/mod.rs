//! Dropout that stores no mask: the seed and an element's position decide whether it is kept.

mod kernel;

use mosaic::prelude::*;

use super::Variants;
use super::support::{compare, scattered, upload};

pub fn variants() -> anyhow::Result<Variants> {
    let variant = |[n, threads]: [usize; 2]| {
        Ok((format!("dropout,n={n},threads={threads}"), kernel::dropout([n, threads]).mlir()?.into()))
    };
    [[1024, 128], [2048, 128], [4096, 256], [4096, 128]].into_iter().map(variant).collect()
}

/// The word of Philox4x32-10 at this position.
fn random_bits(seed: u64, position: usize) -> u32 {
    let mut words = [position as u32 / 4, 0, 0, 0];
    for round in 0..10u32 {
        let key = |half: u32, step: u32| ((seed >> (32 * half)) as u32).wrapping_add(step.wrapping_mul(round));
        let (first, second) = (u64::from(words[0]) * 0xD251_1F53, u64::from(words[2]) * 0xCD9E_8D57);
        let mixed = |product: u64, word: u32, key: u32| (product >> 32) as u32 ^ word ^ key;
        let [a, c] = [mixed(second, words[1], key(0, 0x9E37_79B9)), mixed(first, words[3], key(1, 0xBB67_AE85))];
        words = [a, second as u32, c, first as u32];
    }
    words[position % 4]
}

pub fn check(engine: &Engine, stream: &Stream) -> anyhow::Result<()> {
    let (count, p, seed) = (2501, 0.25, 0x1234_5678_9abc_def0);
    let (x, mut y, dropout) = (scattered(count, 1), stream.zeros([count])?, engine.load(kernel::dropout([1024, 128]))?);
    let grid = Grid::new(count.div_ceil(1024), 128);
    dropout.launch(stream, grid, (&upload(stream, &x, [count])?, &mut y, p as f32, seed))?;
    let is_kept = |at: usize| f64::from(random_bits(seed, at)) >= p * 2f64.powi(32);
    let wanted = Vec::from_iter((0..count).map(|at| if is_kept(at) { x[at] / (1.0 - p) } else { 0.0 }));
    compare("y", stream.download(&y)?, &wanted, 4e-3)
}
