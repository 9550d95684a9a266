//! The bytes per second of the checked saxpy, against those of the driver's copy.

use std::time::Duration;

use anyhow::{Result, ensure};
use mosaic::Engine;
use mosaic::runtime::{self, Buffer, Device, Grid, Stream};

use crate::kernels::{WIDTH, saxpy, saxpy_vectors};
use crate::measure::{Target, medians, report};

/// A gibibyte in each array, so that the L2 cache does not matter.
const LEN: usize = 1 << 28;
const REPEATS: usize = 4;
const ROUNDS: usize = 21;

/// The device time of `REPEATS` runs. One more goes ahead of them, so that the device never waits for the host.
fn device_time(stream: &Stream, mut submit: impl FnMut() -> Result<()>) -> Result<Duration> {
    submit()?;
    let start = stream.record()?;
    (0..REPEATS).try_for_each(|_| submit())?;
    Ok(stream.record()?.since(&start)?)
}

pub fn run(threads: usize) -> Result<bool> {
    let device = Device::cuda(0)?;
    let (stream, engine) = (device.stream()?, Engine::new(&device));
    let (vectors, scalars) = (engine.load(saxpy_vectors)?, engine.load(saxpy)?);
    let (ratio, details) =
        compare(&stream, |x, y| vectors.launch(&stream, Grid::covering(LEN / WIDTH, threads), (2.0, x, y)))?;
    let met = report("saxpy with vector loads / device copy", ratio, Target::AtLeast(0.97), &details);
    let (ratio, details) = compare(&stream, |x, y| scalars.launch(&stream, Grid::covering(LEN, threads), (2.0, x, y)))?;
    report("  with one element for each thread", ratio, Target::None, &details);
    Ok(met)
}

/// The ratio, and what it was made of. `saxpy` adds twice its first argument to its second.
fn compare(
    stream: &Stream,
    saxpy: impl Fn(&Buffer<f32>, &mut Buffer<f32>) -> runtime::Result<()>,
) -> Result<(f64, String)> {
    let [mut x, mut y, mut copy] = [stream.zeros([LEN])?, stream.zeros([LEN])?, stream.zeros([LEN])?];
    stream.fill(&mut x, 1f32)?;
    let mut launches = 0u16;
    let mut launch = || {
        launches += 1;
        Ok(saxpy(&x, &mut y)?)
    };
    let mut ours = || device_time(stream, &mut launch);
    let mut baseline = || device_time(stream, || Ok(stream.copy(&mut copy, &x)?));
    let [ours, baseline] = medians(ROUNDS, [&mut ours, &mut baseline])?;
    ensure!(stream.download(&y)?.iter().all(|&value| value == 2.0 * f32::from(launches)), "saxpy's result is wrong");

    // Saxpy reads two arrays and writes one. A copy reads one and writes one.
    let rate = |arrays: usize, seconds: f64| (arrays * REPEATS * LEN * size_of::<f32>()) as f64 / seconds / 1e9;
    let (ours, baseline) = (rate(3, ours), rate(2, baseline));
    let details = format!("{ours:.0} and {baseline:.0} GB/s on {}", stream.device().info().name);
    Ok((ours / baseline, details))
}
