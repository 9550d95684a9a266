//! The example GEMM with its regions recording in every block, against the same GEMM compiled without them.

use std::time::Duration;

use anyhow::{Result, ensure};
use mosaic::compiler::Options;
use mosaic::profile::{self, Method, ProfileOptions, Profiler};
use mosaic::runtime::{Buffer, Device};
use mosaic::{Engine, bf16};

use crate::gemm::example::kernels::Config;
use crate::gemm::example::launch::Gemm;
use crate::gemm::normal;
use crate::measure::{Target, medians, report};

const ROUNDS: usize = 21;
const BATCH: u32 = 10;

pub fn run() -> Result<bool> {
    let device = Device::cuda(0)?;
    let engine = |regions| Engine::with_options(&device, Options::new(device.target()).regions(regions));
    let (timed, plain) = (Gemm::load(&engine(true), Config::HOPPER)?, Gemm::load(&engine(false), Config::HOPPER)?);
    let (stream, mut random, mut all_met) = (device.stream()?, fastrand::Rng::with_seed(1), true);
    for size in [2048, 4096, 8192] {
        // The same random rows over and over: what matters is that the tensor cores draw their usual power.
        let mut matrix = || -> Result<Buffer<bf16, 2>> {
            let (rows, mut matrix) = (normal(&stream, &mut random, [128, size])?, stream.zeros([size; 2])?);
            for start in (0..size).step_by(128) {
                stream.copy(&mut matrix.view_mut().slice(0, start..start + 128)?, &rows)?;
            }
            Ok(matrix)
        };
        let (a, b, mut first, mut second) = (matrix()?, matrix()?, stream.zeros([size; 2])?, stream.zeros([size; 2])?);
        let time = |gemm: &Gemm, c: &mut Buffer<bf16, 2>| -> Result<Duration> {
            let batch = || (0..BATCH).try_for_each(|_| gemm.launch(&stream, a.view(), b.view(), c.view_mut()));
            let measured = profile::measure(&stream, batch)?;
            ensure!(measured.method == Method::Cupti, "CUPTI gave no time");
            Ok(measured.time / BATCH)
        };
        let profiler = Profiler::with_options(&device, ProfileOptions::default().region_blocks(usize::MAX))?;
        let [on, off] = medians(ROUNDS, [&mut || time(&timed, &mut first), &mut || time(&plain, &mut second)])?;
        let profile = profiler.finish()?;
        let passes = profile.regions().iter().map(|region| region.passes).sum::<usize>() / 2;
        ensure!(passes > 0 && profile.warnings().is_empty(), "{profile}");
        ensure!(stream.download(&first)? == stream.download(&second)?, "regions changed the product");
        let details = format!("{:.1} and {:.1} µs, {passes} passes, on {}", 1e6 * on, 1e6 * off, device.info().name);
        all_met &= report(&format!("GEMM {size}³ with regions / without"), on / off, Target::AtMost(1.05), &details);
    }
    Ok(all_met)
}
