//! Regions inside kernels, on the device under test.

use mosaic::compiler::{self, Options, Source};
use mosaic::dsl::IntoKernelDef;
use mosaic::prelude::*;
use mosaic::profile::{Profile, ProfileOptions};
use mosaic::{Arch, Artifact};

use super::{alone, profiled};
use crate::dsl::tiles::examples::gemm::kernels::{Config, gemm};
use crate::support;

pub fn timing_engine(device: &Device) -> Engine {
    Engine::with_options(device, Options::new(device.target()).regions(true))
}

#[kernel]
fn rounds(#[comptime] timed: bool, count: u32, out: &mut Tensor<u32, 1>) {
    let _whole = comptime!(timed.then(|| warpgroup::region("whole")));
    let mut sum = 0u32;
    for round in 0..count {
        let _round = comptime!(timed.then(|| warp::region("round")));
        if round % 2 == 1 {
            continue;
        }
        let _even = comptime!(timed.then(|| warp::region("even")));
        if round == 1000 {
            return;
        }
        sum += round;
    }
    let _after = comptime!(timed.then(|| warp::region("after")));
    out[thread::global_index()] = sum;
}

/// Launches three blocks of five warps, of which the last is not whole.
fn profile_rounds(options: ProfileOptions, count: u32, launches: usize) -> Profile {
    let stream = support::stream();
    let kernel = timing_engine(stream.device()).load(rounds(true)).unwrap();
    let mut out = stream.zeros::<u32, 1>([3 * 130]).unwrap();
    let launch = || (0..launches).for_each(|_| kernel.launch(&stream, Grid::new(3, 130), (count, &mut out)).unwrap());
    let profile = profiled(stream.device(), options, launch);
    assert_eq!(stream.download(&out).unwrap(), [(0..count).step_by(2).sum::<u32>(); 3 * 130]);
    profile
}

fn passes(profile: &Profile) -> Vec<(String, usize)> {
    profile.regions().into_iter().map(|region| (region.name, region.passes)).collect()
}

fn compiled(mlir: &str, options: Options) -> compiler::Result<Artifact> {
    compiler::compile(&Source::new("kernel.mlir", mlir), &options).map(|compiled| compiled.artifact)
}

#[test]
fn each_warp_or_warpgroup_records_each_pass() {
    alone(|| {
        let profile = profile_rounds(ProfileOptions::default().region_blocks(2), 5, 3);
        let expected = [("whole", 2), ("round", 5 * 5), ("even", 5 * 3), ("after", 5)];
        assert_eq!(passes(&profile), expected.map(|(name, in_block)| (name.to_owned(), 2 * 2 * in_block)));
        assert_eq!(profile.accesses().len(), usize::from(profile.is_simulated()), "only the kernel's own store counts");
        let runs: Vec<_> = profile.activities().iter().map(|it| (it, it.kernel().unwrap())).collect();
        assert!(runs[0].1.regions.is_empty(), "only the last two launches keep theirs");
        let whole = runs[2].1.regions.iter().filter(|span| span.per_warpgroup).map(|span| (span.block, span.warp));
        assert_eq!(whole.collect::<Vec<_>>(), [(0, 0), (0, 4), (1, 0), (1, 4)]);
        for (activity, run) in &runs[1..] {
            let inside =
                |start, duration| activity.start <= start && start + duration <= activity.start + activity.duration;
            let is_timed = |span: &mosaic::profile::RegionSpan| span.cycles > 0 && inside(span.start, span.duration);
            assert!(run.regions.iter().all(|span| is_timed(span) != profile.is_simulated()), "{activity:?}");
        }
    });
}

#[test]
fn a_full_buffer_is_reported_and_never_overrun() {
    alone(|| {
        let made = 3 * (2 + 5 * (40 + 20 + 1));
        for capacity in [0, 1, 7, 61, 62] {
            let profile = profile_rounds(ProfileOptions::default().region_capacity(capacity), 40, 1);
            let kept: usize = passes(&profile).iter().map(|(_, passes)| passes).sum();
            assert_eq!((kept + profile.dropped_regions() as usize, kept == made), (made, capacity == 62), "{capacity}");
            let remedy = format!("raise the region capacity from {capacity} to 62");
            assert_eq!(profile.to_string().contains(&remedy), capacity < 62, "{profile}");
        }
    });
}

/// Its tile lets the compiler see whether whole warps pass through its regions.
#[kernel(threads = 256)]
fn tiled(#[comptime] splits_warps: bool, count: u32, out: &mut Tensor<f32, 2>) {
    for round in 0..count {
        let _outer = warpgroup::region("outer");
        if round % 3 == 0 && (!splits_warps || warp::lane() % 2 == 0) {
            let _inner = warp::region("inner");
        }
    }
    out.store_tile((0, 0), Tile::zeros(block::tile([16, 16])));
}

#[test]
fn lanes_that_hold_passes_for_their_warp_store_the_same() {
    alone(|| {
        let stream = support::stream();
        let kernels = [false, true].map(|splits| timing_engine(stream.device()).load(tiled(splits)).unwrap());
        let [spread, direct] =
            kernels.each_ref().map(|it| it.untyped().program().artifact().ptx().matches("selp").count());
        assert!(spread > direct, "both were lowered in one way");
        let mut out = stream.zeros([16, 16]).unwrap();
        for (count, capacity) in [(0, 8), (1, 8), (24, 32), (48, 64), (100, 134), (100, 133), (100, 33), (100, 5)] {
            let [spread, direct] = kernels.each_ref().map(|kernel| {
                let launch = || kernel.launch(&stream, Grid::new(1, 256), (count, &mut out)).unwrap();
                let profile = profiled(stream.device(), ProfileOptions::default().region_capacity(capacity), launch);
                let spans = profile.activities()[0].kernel().unwrap().regions.iter();
                (spans.map(|span| (span.warp, span.name.to_string())).collect::<Vec<_>>(), profile.dropped_regions())
            });
            assert_eq!(spread, direct, "{count} rounds, room for {capacity}");
            assert_eq!(spread.0.len() as u64 + spread.1, u64::from(2 * count + 8 * count.div_ceil(3)));
        }
    });
}

#[test]
fn a_launch_without_a_buffer_still_runs() {
    alone(|| {
        let huge = profile_rounds(ProfileOptions::default().region_capacity(usize::MAX), 3, 1);
        assert!(passes(&huge).is_empty() && huge.warnings()[0].contains("cannot allocate"), "{huge}");

        let stream = support::stream();
        let (kernel, mut out) =
            (timing_engine(stream.device()).load(rounds(true)).unwrap(), stream.zeros([32]).unwrap());
        let mut commands = None;
        let profile = profiled(stream.device(), ProfileOptions::default(), || {
            let record = || kernel.launch(&stream, Grid::new(1, 32), (5, &mut out));
            commands = Some(stream.try_capture(record).unwrap());
        });
        assert!(profile.warnings()[0].contains("recorded into a graph"), "{profile}");
        commands.unwrap().replay(&stream).unwrap();
        assert_eq!(stream.download(&out).unwrap(), [6; 32]);
    });
}

#[test]
fn a_failed_check_is_still_reported() {
    alone(|| {
        let stream = support::stream();
        let (kernel, mut out) =
            (timing_engine(stream.device()).load(rounds(true)).unwrap(), stream.zeros([32]).unwrap());
        let launch = || kernel.launch(&stream, Grid::new(1, 64), (5, &mut out)).unwrap();
        assert_eq!(profiled(stream.device(), ProfileOptions::default(), launch).kernels()[0].calls, 1);
        let error = stream.synchronize().unwrap_err();
        assert_eq!((error.kernel(), error.stream()), (Some("rounds"), Some(&*stream.name())), "{error}");
    });
}

#[test]
fn regions_that_are_off_leave_the_ptx_as_it_is() {
    let ptx = |mlir: &str, regions| compiled(mlir, Options::default().regions(regions)).unwrap().ptx();
    let [timed, plain] = [true, false].map(|timed| rounds(timed).into_kernel_def().mlir().unwrap().to_owned());
    assert!(compiled(&plain, Options::default()).unwrap().modules[0].kernels[0].checked);
    assert_eq!([ptx(&timed, false), ptx(&plain, true)], [ptx(&plain, false), ptx(&plain, false)]);
    for mlir in [&timed, gemm(Config::HOPPER).mlir().unwrap(), include_str!("../../../examples/gemm.mlir")] {
        let without: Vec<&str> = mlir.lines().filter(|line| !line.contains("mosaic.region_")).collect();
        assert_eq!(ptx(mlir, false), ptx(&without.join("\n"), false));
        assert!(ptx(mlir, true).contains("%clock64") && !ptx(mlir, false).contains("%clock"));
    }
}

#[test]
fn regions_neither_spill_nor_serialise_the_gemm() {
    for (config, arch) in [(Config::HOPPER, Arch::SM_90A), (Config::PORTABLE, Arch::SM_80)] {
        let artifact = compiled(gemm(config).mlir().unwrap(), Options::new(arch).regions(true)).unwrap();
        assert_eq!(artifact.warnings, [""; 0]);
        let plain = compiled(gemm(config).mlir().unwrap(), Options::new(arch)).unwrap();
        let [on, off] = [artifact, plain].map(|it| it.modules[0].kernels[0].resources.unwrap());
        assert_eq!(on.stack_bytes, off.stack_bytes, "{arch}: {on:?}");
    }
}

#[test]
fn a_thread_that_jumps_ends_the_regions_that_it_leaves() {
    let mlir = rounds(true).into_kernel_def().mlir().unwrap().to_owned();
    let ends =
        |name: &str| mlir.lines().filter(|it| it.contains("region_end") && it.contains(&format!("{name:?}"))).count();
    assert_eq!(["whole", "round", "even", "after"].map(ends), [2, 3, 2, 1], "{mlir}");
}

const HELPERS: &str = r#"
module attributes {gpu.container_module} {
  gpu.module @kernels {
    func.func @inner(%x: i32) -> i32 {
      "mosaic.region_begin"() {name = "inner"} : () -> ()
      %y = arith.addi %x, %x : i32
      "mosaic.region_end"() {name = "inner"} : () -> ()
      return %y : i32
    }
    func.func @outer(%x: i32) -> i32 {
      %y = func.call @inner(%x) : (i32) -> i32
      %z = func.call @inner(%y) : (i32) -> i32
      return %z : i32
    }
    gpu.func @plain() kernel { gpu.return }
    gpu.func @calls(%x: i32) kernel {
      "mosaic.region_begin"() {name = "never ended"} : () -> ()
      %y = func.call @outer(%x) : (i32) -> i32
      %is_more = arith.cmpi sgt, %y, %x : i32
      cf.assert %is_more, "it did not grow"
      gpu.return
    }
  }
  func.func @main() {
    %c1 = arith.constant 1 : index
    %c8 = arith.constant 8 : index
    %x = arith.constant 3 : i32
    gpu.launch_func @kernels::@plain blocks in (%c1, %c1, %c1) threads in (%c1, %c1, %c1)
    gpu.launch_func @kernels::@calls blocks in (%c1, %c1, %c1) threads in (%c8, %c8, %c1) args(%x : i32)
    gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1) threads(%tx, %ty, %tz) in (%sx = %c1, %sy = %c1, %sz = %c1) {
      "mosaic.region_begin"() {name = "outlined", warpgroup} : () -> ()
      "mosaic.region_end"() {name = "outlined", warpgroup} : () -> ()
      gpu.terminator
    }
    return
  }
}"#;

#[test]
fn regions_work_in_helpers_and_through_host_code() {
    alone(|| {
        let stream = support::stream();
        let program = timing_engine(stream.device()).load_source(&Source::new("helpers.mlir", HELPERS)).unwrap();
        // SAFETY: it touches no memory.
        let call = || unsafe { program.entry("main").unwrap().call(&stream, &[]) }.map(drop).unwrap();
        call();
        let profile = profiled(stream.device(), ProfileOptions::default(), call);
        stream.synchronize().unwrap();
        let mut found = passes(&profile);
        found.sort();
        assert_eq!(found, [("inner", 4), ("never ended", 2), ("outlined", 1)].map(|(it, n)| (it.into(), n)));
    });
}

#[test]
fn mistakes_are_refused_even_with_regions_off() {
    for (from, to, message) in [
        (
            r#"region_end"() {name = "inner"}"#,
            r#"region_end"() {name = "iner"}"#,
            "\"iner\" ends here, and never begins",
        ),
        (r#"end"() {name = "outlined", warpgroup}"#, r#"end"() {name = "outlined"}"#, "never begins"),
        ("warpgroup}", "warpgrup}", "no attribute `warpgrup`"),
        (r#"{name = "never ended"}"#, "", "name"),
    ] {
        let error = compiled(&HELPERS.replace(from, to), Options::default()).unwrap_err().to_string();
        assert!(error.contains(message) && error.contains("kernel.mlir:"), "{error}");
    }
}
