//! The cross-entropy loss of each row of logits, and its gradient, in one kernel.

mod kernel;

use mosaic::prelude::*;

use super::Variants;
use super::support::{compare, scattered, upload};

/// For each vocabulary: the logits in a warp, the warps in a block, and the blocks in a cluster.
const SPLITS: [(usize, [[usize; 3]; 4]); 3] = [
    (32000, [[2048, 8, 2], [2048, 4, 4], [1024, 8, 4], [1024, 16, 2]]),
    (50257, [[1792, 8, 4], [1792, 4, 8], [1280, 8, 5], [1280, 5, 8]]),
    (128256, [[2048, 8, 8], [1024, 16, 8], [4096, 4, 8], [4096, 8, 4]]),
];

pub fn variants() -> anyhow::Result<Variants> {
    let variant = |(classes, split @ [n, warps, blocks]): (usize, [usize; 3])| {
        let label = format!("cross_entropy,classes={classes},n={n},warps={warps},blocks={blocks}");
        Ok((label, kernel::cross_entropy(split).mlir()?.into()))
    };
    SPLITS.into_iter().flat_map(|(classes, splits)| splits.map(|split| (classes, split))).map(variant).collect()
}

pub fn check(engine: &Engine, stream: &Stream) -> anyhow::Result<()> {
    let (shape @ [rows, classes], targets) = ([5, 1501], [0, 1500, 509, 510, 1020]);
    let logits = Vec::from_iter(scattered(rows * classes, 1).into_iter().map(|logit| 4.0 * logit - 16.0));
    let (mut losses, mut gradients) = (stream.zeros([rows])?, stream.zeros(shape)?);
    let inputs = (&upload(stream, &logits, shape)?, &stream.upload(&targets.map(|target: usize| target as i64))?);
    let cross_entropy = engine.load(kernel::cross_entropy([512, 2, 2]))?;
    cross_entropy.launch(stream, Grid::new(2 * rows, 64), (inputs, (&mut losses, &mut gradients)))?;
    let totals = Vec::from_iter(logits.chunks(classes).map(|row| row.iter().map(|logit| logit.exp()).sum::<f64>()));
    let loss = |row: usize| totals[row].ln() - logits[row * classes + targets[row]];
    compare("losses", stream.download(&losses)?, &Vec::from_iter((0..rows).map(loss)), 1e-5)?;
    // Most are small, so they are compared at a scale where they are about 1.
    let slope = |at: usize| logits[at].exp() / totals[at / classes] - f64::from(at % classes == targets[at / classes]);
    let got = stream.download(&gradients)?.into_iter().map(|slope| 1e4 * f64::from(slope)).collect();
    compare("gradients", got, &Vec::from_iter((0..logits.len()).map(|at| 1e4 * slope(at))), 4e-3)
}
