//! saxpy on the simulator, with all its checks, against a scalar loop; how its time grows with the grid; and what
//! it costs to run it from its PTX.

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Result, ensure};
use mosaic::Engine;
use mosaic::runtime::{Device, Grid, SimOptions};

use crate::measure::{Target, medians, report, timed};

const LEN: usize = 1_000_000;
const ROUNDS: usize = 15;

fn simulated(len: usize, through_ptx: bool) -> Result<impl FnMut() -> Result<Duration>> {
    let device = Device::simulator(SimOptions::default().through_ptx(through_ptx));
    let (stream, saxpy) = (device.stream()?, Engine::new(&device).load(crate::kernels::saxpy)?);
    let (x, mut y) = (stream.upload(&vec![1f32; len])?, stream.zeros::<f32, 1>([len])?);
    Ok(move || {
        stream.fill(&mut y, 1.0)?;
        let time = timed(|| {
            saxpy.launch(&stream, Grid::covering(len, 256), (2.0, &x, &mut y))?;
            Ok(stream.synchronize()?)
        })?;
        ensure!(stream.download(&y)?.iter().all(|&value| value == 3.0), "saxpy gave a wrong answer");
        Ok(time)
    })
}

pub fn run() -> Result<bool> {
    let (x, mut y) = (vec![1f32; LEN], vec![0f32; LEN]);
    let mut scalar = || {
        timed(|| {
            // Hiding the index keeps the loop scalar, and its bounds checks in.
            (0..LEN).map(black_box).for_each(|index| y[index] += 2.0 * x[index]);
            black_box(&mut y);
            Ok(())
        })
    };
    let [ours, theirs] = medians(ROUNDS, [&mut simulated(LEN, false)?, &mut scalar])?;
    let details = format!("{:.1} ms against {:.2} ms", ours * 1e3, theirs * 1e3);
    let is_quick = report("simulated saxpy / scalar loop", ours / theirs, Target::AtMost(100.0), &details);

    let [ptx, direct] = medians(ROUNDS, [&mut simulated(LEN, true)?, &mut simulated(LEN, false)?])?;
    let details = format!("{:.1} ms against {:.1} ms", ptx * 1e3, direct * 1e3);
    let is_quick = is_quick & report("the same through its PTX / without", ptx / direct, Target::AtMost(2.0), &details);

    let [large, small] = medians(ROUNDS / 3, [&mut simulated(8 * LEN, false)?, &mut simulated(LEN, false)?])?;
    let details = format!("{:.0} ms against {:.1} ms", large * 1e3, small * 1e3);
    Ok(is_quick & report("time per element, at 8 times the grid", large / small / 8.0, Target::AtMost(1.25), &details))
}
