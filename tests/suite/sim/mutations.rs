//! Taking any one barrier or wait out of a correct kernel is caught.

use anyhow::Result;
use mosaic::compiler::Source;
use mosaic::dsl::IntoKernelDef;
use mosaic::runtime::{Arg, Error, Grid, Stream};
use mosaic::{Element, Status, bf16, f16};
use regex::Regex;

use super::stream;
use crate::conformance::{Probe, noise};
use crate::dsl::examples::{histogram, reduction, transpose};
use crate::dsl::tiles::examples::{attention, gemm, pipelined_matmul};
use crate::support::{self, mlir_files};

/// Runs `text` whole, and then without each line that matches `pattern`. Gives how many there are.
fn mutate(text: &str, pattern: &str, run: impl Fn(&Stream, String) -> Result<()>) -> usize {
    let (lines, pattern): (Vec<&str>, _) = (text.lines().collect(), Regex::new(pattern).unwrap());
    let chosen: Vec<usize> = (0..lines.len()).filter(|&at| pattern.is_match(lines[at])).collect();
    for seed in (0..2).filter(|_| !chosen.is_empty()) {
        run(&stream(seed), text.to_owned()).unwrap();
        for &gone in &chosen {
            let outcome = run(&stream(seed), [&lines[..gone], &[""], &lines[gone + 1..]].concat().join("\n"));
            let status = outcome.as_ref().err().and_then(|error| error.downcast_ref().map(Error::status));
            let caught = [Status::DATA_RACE, Status::DEADLOCK, Status::UNINITIALIZED_READ, Status::ILLEGAL_INSTRUCTION]
                .map(Some)
                .contains(&status);
            assert!(caught, "without line {} ({}), seed {seed}: {outcome:?}", gone + 1, lines[gone].trim());
        }
    }
    chosen.len()
}

#[test]
fn in_the_shared_cases() {
    let pattern = r"^\s*(gpu\.barrier|nvvm\.cluster\.|nvgpu\.mbarrier\.(try_wait|arrive)|nvgpu\.device_async_wait|nvvm\.fence\.proxy|nvvm\.cp\.async\.bulk\.(wait|commit))";
    let run = |stream: &Stream, text: String| support::run_main(stream, &Source::new("case.mlir", text)).map(drop);
    let counts =
        mlir_files("cases/run").into_iter().map(|file| mutate(&std::fs::read_to_string(file).unwrap(), pattern, run));
    assert!(counts.sum::<usize>() >= 15);
}

/// Mutates a kernel that reads one tensor and writes another.
fn mutate_example<A: Element + From<u8>, B: Element, const N: usize>(
    kernel: impl IntoKernelDef,
    grid: Grid,
    shapes: [[usize; N]; 2],
) -> usize {
    let kernel = kernel.into_kernel_def();
    mutate(kernel.mlir().unwrap(), r"gpu\.barrier", |stream, text| {
        let values: Vec<A> = (0..shapes[0].iter().product()).map(|at| A::from(noise(at) as u8)).collect();
        let (from, mut to) = (stream.upload(&values)?.reshape(shapes[0])?, stream.zeros::<B, N>(shapes[1])?);
        let loaded = support::load(stream, &Source::new("example.mlir", text))?.kernel(kernel.name())?;
        // SAFETY: the kernel checks its indices.
        unsafe { loaded.launch(stream, grid, &[Arg::from(from.view().raw()), to.view_mut().raw().into()])? };
        Ok(stream.synchronize()?)
    })
}

#[test]
fn in_the_examples() {
    let tile = Grid::new([2, 2], [transpose::TILE, transpose::ROWS]);
    assert_eq!(mutate_example::<f32, f32, 1>(reduction::sum::<f32>(128), Grid::new(2, 128), [[999], [1]]), 1);
    assert_eq!(mutate_example::<f32, f32, 2>(transpose::transpose::<f32>, tile, [[40, 50], [50, 40]]), 1);
    let bins = histogram::BINS;
    assert_eq!(mutate_example::<u8, u32, 1>(histogram::histogram, Grid::new(2, bins), [[999], [bins]]), 2);
}

/// Mutates a tile kernel whose last tensor is its result.
fn mutate_tiles<T: Element, const N: usize>(kernel: impl IntoKernelDef, grid: Grid, shapes: &[[usize; N]]) -> usize {
    let kernel = kernel.into_kernel_def();
    mutate(
        kernel.mlir().unwrap(),
        r#"^\s*"(mosaic\.(barrier_wait|barrier_arrive|\w+_wait)|gpu\.barrier)""#,
        |stream, text| {
            let mut buffers = shapes.iter().map(|&shape| stream.zeros::<T, N>(shape)).collect::<Result<Vec<_>, _>>()?;
            let mut views: Vec<_> = buffers.iter_mut().map(|buffer| buffer.view_mut()).collect();
            let args: Vec<Arg<'_>> = views.iter_mut().map(|view| view.raw().into()).collect();
            let loaded = support::load(stream, &Source::new("example.mlir", text))?.kernel(kernel.name())?;
            // SAFETY: tiles are clipped to their tensors.
            unsafe { loaded.launch(stream, grid, &args)? };
            Ok(stream.synchronize()?)
        },
    )
}

#[test]
fn in_the_tile_examples() {
    let config = gemm::kernels::Config { tile: [128, 128], depth: 64, stages: 2, cluster: 2 };
    let counts = [
        mutate_tiles::<bf16, 2>(pipelined_matmul::matmul, Grid::new(1, 256), &[[64, 320], [320, 64], [64, 64]]),
        mutate_tiles::<f16, 3>(attention::attention, Grid::new(1, 256), &[64, 256, 256, 64].map(|rows| [1, rows, 64])),
        mutate_tiles::<bf16, 2>(gemm::kernels::gemm(config), Grid::new(2, 384), &[[256, 192], [192, 384], [256, 384]]),
    ];
    assert!(counts.iter().all(|&count| count >= 4), "{counts:?}");
}

#[test]
fn in_the_example_gemm() {
    let text = std::fs::read_to_string(support::path("../examples/gemm.mlir")).unwrap();
    let run = |stream: &Stream, text: String| support::run_main(stream, &Source::new("gemm.mlir", text)).map(drop);
    assert_eq!(mutate(&text, r#"^\s*"mosaic\.(barrier_wait|barrier_arrive|mma_wait)""#, run), 5);
}

#[test]
fn in_a_warp_specialised_pipeline() {
    let count = mutate(include_str!("pipeline.probe"), "// needed$", |stream, text| {
        let probe = Probe::new(160, text).cluster(2).grid(|grid| grid.shared_bytes(8224));
        let outcome = probe.data(f16::ONE.to_le_bytes().repeat(1536)).run_on(stream)?;
        assert_eq!(outcome.data[2048..], 112f32.to_le_bytes().repeat(256));
        Ok(())
    });
    assert_eq!(count, 13);
}
