//! What the pipeliner says, what it does with shared memory, and how its kernels fail.

use mosaic::compiler::{self, Options, Source};
use mosaic::dsl::{KernelDef, Steps, flow, require};
use mosaic::prelude::*;
use mosaic::{Arch, Target};

use super::Matrix;
use super::dot::{engine, number, product, remarks, upload};
use crate::support;

/// A loop that adds up dots, whose left operands come from `left`. The other operands can always be pipelined.
fn looping(threads: usize, left: impl Fn(&Matrix<f16>, &mut Matrix<f16>, Val<usize>) -> Tile<f16>) -> Source {
    type Params<'a> = (&'a Matrix<f16>, &'a mut Matrix<f16>, &'a mut Matrix<f32>);
    let kernel = KernelDef::<Params<'_>>::trace("looping", &["a", "written", "c"], |(a, written, c)| {
        require::threads(threads);
        let sums = Var::new(Tile::zeros([64, 16]));
        flow::for_each(Steps::new(0, a.dim(1)).step_by(16), |k| {
            sums.set(dot(left(a, written, k), a.load_tile([16, 16], (k, 0)), sums.get()));
        });
        c.store_tile((0, 0), sums.get());
    });
    Source::new("looping.mlir", kernel.mlir().unwrap())
}

fn notes(source: &Source) -> Vec<String> {
    let compiled = compiler::compile(source, &Options::new(Target::simulated(Arch::SM_90A)));
    compiled.unwrap_or_else(|error| panic!("{error}")).diagnostics.into_iter().map(|it| it.message).collect()
}

#[track_caller]
fn check_remark(source: &Source, wanted: &str) {
    let all = notes(source);
    let says = |message: &String| message.starts_with("this load is not pipelined: ") && message.contains(wanted);
    assert!(all.iter().any(says), "no remark has \"{wanted}\": {all:#?}");
}

#[test]
fn a_remark_says_what_keeps_one_load_from_the_pipeline() {
    type Left = fn(&Matrix<f16>, &mut Matrix<f16>, Val<usize>) -> Tile<f16>;
    let cases: [(Left, &str); 8] = [
        (|a, _, k| a.load_tile_or([64, 16], (0, k), f16::ONE), "its fill is not zero"),
        (|a, _, k| a.narrow(0, 1, 64).load_tile([64, 16], (0, k)), "its tensor is no parameter of the kernel"),
        (
            |a, _, k| a.load_tile([64, 16], (0, k)) * a.load_tile([64, 1], (0, k)),
            "64x1xf16 is neither a multiple of 8 rows of 32 bytes, nor one row of 16-byte pieces",
        ),
        (|a, _, k| a.load_tile([64, 768], (0, k)).slice([64, 16], [0, 0]), "shared memory has no room"),
        (
            |a, _, k| a.load_tile([64, 16], (0, k)) * a.load_tile(warp::tile([1, 8]), (0, k)).row_max().to_scalar(),
            "its tile is a warp's, and not the block's",
        ),
        (
            |a, _, k| a.load_tile([64, 16], (a.load_tile([1, 4], (0, k)).row_sum().to_scalar().cast::<i32>(), k)),
            "which producer warps cannot compute ahead",
        ),
        (
            |_, written, k| {
                written.store_tile((64, k), Tile::zeros([8, 16]));
                written.load_tile([64, 16], (0, k))
            },
            "its tensor is not read-only, and may change on line",
        ),
        (
            |a, written, k| {
                written.store_tile((64, k), Tile::zeros([8, 16]));
                a.load_tile([64, 16], (written.load_tile([1, 1], (0, k)).to_scalar().cast::<i32>(), k))
            },
            ", whose tensor is not read-only",
        ),
    ];
    cases.into_iter().for_each(|(left, wanted)| check_remark(&looping(128, left), wanted));
}

#[test]
fn a_remark_says_what_keeps_a_kernel_from_having_producers() {
    let plain = |a: &Matrix<f16>, _: &mut Matrix<f16>, k: Val<usize>| a.load_tile([64, 16], (0, k));
    check_remark(&looping(1024, plain), "at most 896 threads");
    let summing = looping(128, |a, _, k| a.load_tile([64, 16], (0, block::max(k))));
    check_remark(&summing, "may count on the block having no producer warps");
    check_remark(&Source::new("kernel", square(0).mlir().unwrap()), "`stages` is 0");
}

#[kernel(threads = 256, stages = stages)]
fn square(#[comptime] stages: usize, a: &Matrix<bf16>, b: &Matrix<bf16>, c: &mut Matrix<f32>) {
    let mut sums = Tile::zeros([128, 128]);
    for k in (0..a.dim(1)).step_by(64) {
        sums = dot(a.load_tile([128, 64], (0, k)), b.load_tile([64, 128], (k, 0)), sums);
    }
    c.store_tile((0, 0), sums);
}

fn operands(stream: &Stream, [m, n, k]: [usize; 3]) -> [Buffer<bf16, 2>; 2] {
    [(1, [m, k]), (2, [k, n])]
        .map(|(seed, sizes)| upload(stream, sizes, |row, column| bf16::from_f64(number(seed, row, column))))
}

fn download(stream: &Stream, c: &Buffer<f32, 2>) -> Vec<f64> {
    stream.download(c).unwrap().into_iter().map(f64::from).collect()
}

#[test]
fn the_last_store_reuses_the_memory_of_the_stages() {
    // Seven stages take 224 KiB of the 227, and the store needs 32 more.
    let (stream, sizes) = (support::stream(), [128, 128, 520]);
    let ([a, b], mut c) = (operands(&stream, sizes), stream.zeros([128, 128]).unwrap());
    engine(&stream, Arch::SM_90A)
        .load(square(7))
        .unwrap()
        .launch(&stream, Grid::new(1, 256), (&a, &b, &mut c))
        .unwrap();
    assert!(download(&stream, &c) == product(sizes));
    let ptx = support::ptx(&Source::new("kernel", square(7).mlir().unwrap()));
    assert!(ptx.contains("cp.async.bulk.tensor.2d.global.shared"));
}

#[test]
fn successive_loops_share_their_stages() {
    #[kernel(threads = 256, stages = 5)]
    fn halves(a: &Matrix<bf16>, b: &Matrix<bf16>, c: &mut Matrix<f32>) {
        let mut sums = Tile::zeros([128, 128]);
        for half in 0..2 {
            for k in (64 * half..a.dim(1)).step_by(128) {
                sums = dot(a.load_tile([128, 64], (0, k)), b.load_tile([64, 128], (k, 0)), sums);
            }
        }
        c.store_tile((0, 0), sums);
    }
    // Each loop's stages take 160 KiB.
    let (stream, sizes) = (support::stream(), [100, 128, 440]);
    let ([a, b], mut c) = (operands(&stream, sizes), stream.zeros([100, 128]).unwrap());
    engine(&stream, Arch::SM_90A).load(halves).unwrap().launch(&stream, Grid::new(1, 256), (&a, &b, &mut c)).unwrap();
    assert!(download(&stream, &c) == product(sizes));
    assert!(!remarks(&halves()).contains("not pipelined"));
}

/// Who meets the index that is out of bounds.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Culprit {
    Lane,
    Warp,
    /// It gives a load's origin, so the producers read it too.
    Producer,
    /// It gives the number of rounds.
    Bound,
}

/// Each entry of `table` is its own index. Round `bad` reads past its end.
#[kernel(threads = 256, stages = 2)]
fn failing(
    #[comptime] (culprit, is_cluster): (Culprit, bool),
    bad: usize,
    [a, b]: [&Matrix<bf16>; 2],
    table: &Tensor<u32, 1>,
    c: &mut Matrix<f32>,
) {
    if is_cluster {
        require::cluster(2);
    }
    let entry = |round: usize| table[if round == bad { table.len() } else { round }] as usize;
    let rounds = if culprit == Culprit::Bound { entry(val(7)) + 5 } else { val(12) };
    let mut sums = Tile::zeros([128, 16]);
    for round in 0..rounds {
        if culprit == Culprit::Lane && thread::index() == 133 || culprit == Culprit::Warp && warp::index() == 2 {
            assert_eq!(entry(round), round);
        }
        let k = 16 * if culprit == Culprit::Producer { entry(round) } else { round };
        sums = dot(a.load_tile([128, 16], (0, k)), b.load_tile([16, 16], (k, 0)), sums);
    }
    c.store_tile((128 * block::index(), 0), sums);
}

#[test]
fn a_failed_check_is_an_error_and_the_device_goes_on() {
    let (stream, sizes) = (support::stream(), [128, 16, 192]);
    let ([a, b], table) = (operands(&stream, sizes), stream.upload(&Vec::from_iter(0..12u32)).unwrap());
    for culprit in [Culprit::Lane, Culprit::Warp, Culprit::Producer, Culprit::Bound] {
        for (arch, is_cluster) in [(Arch::SM_90A, false), (Arch::SM_90A, true), (Arch::SM_80, false)] {
            let all = remarks(&failing((culprit, is_cluster)));
            assert!(!all.contains("not pipelined") && all.contains("multicast") == is_cluster, "{culprit:?}: {all}");
            let kernel = engine(&stream, arch).load(failing((culprit, is_cluster))).unwrap();
            let run = |bad: usize| {
                let mut c = stream.zeros([256, 16])?;
                kernel.launch(&stream, Grid::new(2, 256), (bad, [&a, &b], &table, &mut c))?;
                stream.synchronize()?;
                mosaic::Result::<_>::Ok(download(&stream, &c))
            };
            for &bad in if culprit == Culprit::Bound { &[7][..] } else { &[0, 7, 11] } {
                let error = run(bad).unwrap_err().to_string();
                assert!(error.contains("index 12"), "{culprit:?} in round {bad} for {arch}: {error}");
                assert!(run(usize::MAX).unwrap() == product(sizes).repeat(2), "{culprit:?} for {arch}");
            }
        }
    }
}

#[test]
fn a_ragged_load_masks_a_product_although_another_tile_shares_its_buffer() {
    #[kernel(threads = 32, stages = 0)]
    fn chained(b: &Matrix<f32>, c: &mut Matrix<f32>) {
        let load = || b.load_tile([16, 16], (0, 0));
        let inner = dot(load(), load(), Tile::zeros([16, 16]));
        let outer = dot(load(), inner.max(0.0), Tile::zeros([16, 16]));
        c.store_tile((0, 0), dot(inner.max(0.0), load(), outer));
    }
    let stream = support::stream();
    let (b, mut c) = (upload(&stream, [11, 11], |_, _| 1f32), stream.zeros([11, 11]).unwrap());
    engine(&stream, Arch::SM_90A).load(chained).unwrap().launch(&stream, Grid::new(1, 32), (&b, &mut c)).unwrap();
    assert_eq!(download(&stream, &c), [242.0; 121]);
}

#[test]
fn tiles_that_are_too_large_for_two_stages_get_one_or_none() {
    /// Each of a round's dots has 64 KiB of operands, and none shares a ring.
    #[kernel(threads = 256)]
    fn unrolled(#[comptime] dots: usize, a: &Matrix<bf16>, b: &Matrix<bf16>, c: &mut Matrix<f32>) {
        let mut sums = Tile::zeros([128, 128]);
        for start in (0..a.dim(1)).step_by(128 * dots) {
            for part in 0..dots {
                let k = start + 128 * part;
                sums = dot(a.load_tile([128, 128], (0, k)), b.load_tile([128, 128], (k, 0)), sums);
            }
        }
        c.store_tile((0, 0), sums);
    }
    let (stream, sizes) = (support::stream(), [24, 16, 600]);
    let ([a, b], mut c) = (operands(&stream, sizes), stream.zeros([24, 16]).unwrap());
    for (dots, remark) in [(2, "is pipelined, with 1 stages"), (4, "shared memory has no room for one stage")] {
        let kernel = engine(&stream, Arch::SM_90A).load(unrolled(dots)).unwrap();
        kernel.launch(&stream, Grid::new(1, 256), (&a, &b, &mut c)).unwrap();
        assert!(download(&stream, &c) == product(sizes));
        let source = Source::new("kernel", unrolled(dots).mlir().unwrap());
        let all = notes(&source).join("\n");
        assert!(all.contains(remark) && all.contains("is pipelined") == (dots == 2), "{all}");
    }
}
