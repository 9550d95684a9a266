//! The example GEMM with its regions recording in every block, against the same GEMM compiled without them.

use std::time::Duration;

use anyhow::{Result, ensure};
use mosaic::Engine;
use mosaic::compiler::Options;
use mosaic::profile::{ProfileOptions, Profiler};
use mosaic::runtime::Device;

use crate::gemm::example::kernels::Config;
use crate::gemm::example::launch::Gemm;
use crate::gemm::{normal, time};
use crate::measure::{Target, medians, report};

const ROUNDS: usize = 15;

pub fn run() -> Result<bool> {
    let device = Device::cuda(0)?;
    let load = |regions| {
        Gemm::load(&Engine::with_options(&device, Options::new(device.target()).regions(regions)), Config::HOPPER)
    };
    let (stream, timed, plain) = (device.stream()?, load(true)?, load(false)?);
    let (mut random, mut all_met) = (fastrand::Rng::with_seed(1), true);
    for size in [2048, 4096, 8192] {
        let (a, b) = (normal(&stream, &mut random, [size; 2])?, normal(&stream, &mut random, [size; 2])?);
        let (mut first, mut second) = (stream.zeros([size; 2])?, stream.zeros([size; 2])?);
        let batch = |gemm: &Gemm, c: &mut mosaic::runtime::Buffer<_, 2>| -> Result<Duration> {
            time(&stream, || gemm.launch(&stream, a.view(), b.view(), c.view_mut()))
        };
        // CUPTI slows every kernel a little, so the side with regions alone runs under the profiler.
        let mut passes = 0;
        let mut with_regions = || {
            let options = ProfileOptions::default().region_blocks(usize::MAX).region_launches(1);
            let profiler = Profiler::with_options(&device, options)?;
            let time = batch(&timed, &mut first)?;
            if passes == 0 {
                let profile = profiler.finish()?;
                ensure!(profile.warnings().is_empty(), "{profile}");
                passes = profile.regions().iter().map(|region| region.passes).sum();
            }
            Ok(time)
        };
        let [on, off] = medians(ROUNDS, [&mut with_regions, &mut || batch(&plain, &mut second)])?;
        ensure!(passes > 0 && stream.download(&first)? == stream.download(&second)?, "regions changed the product");
        let details = format!("{:.1} and {:.1} µs, {passes} passes, on {}", 1e6 * on, 1e6 * off, device.info().name);
        let target = if size >= 4096 { Target::AtMost(1.05) } else { Target::None };
        all_met &= report(&format!("GEMM {size}³ profiled / not profiled"), on / off, target, &details);
    }
    Ok(all_met)
}
