//! What a kernel must ask for: block scales, pairs of blocks and cluster launch control.

use mosaic::Arch;
use mosaic::compiler::{self, Options, Source};
use mosaic::dsl::mma::ScaledBy;
use mosaic::dsl::{IntoKernelDef, KernelDef, require};
use mosaic::prelude::*;

use super::{check_equal, compile, load, product, samples, scattered, sm_100a, small, transposed, upload};

/// Some numbers of a format, and their values.
struct Coded<T> {
    codes: Vec<T>,
    values: Vec<f32>,
}

fn fp8<T>(narrow: fn(f32) -> T) -> impl Fn(usize, usize) -> Coded<T> {
    move |count, seed| Coded { codes: small(count, seed).into_iter().map(narrow).collect(), values: small(count, seed) }
}

fn fp4(count: usize, seed: usize) -> Coded<u8> {
    let codes = scattered(count, seed, 16);
    let value = |&code: &usize| [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code % 8] * if code < 8 { 1.0 } else { -1.0 };
    Coded {
        codes: codes.chunks(2).map(|pair| (pair[0] | pair[1] << 4) as u8).collect(),
        values: codes.iter().map(value).collect(),
    }
}

fn exponents(count: usize, seed: usize) -> Coded<u8> {
    let steps = scattered(count, seed, 3);
    Coded {
        codes: steps.iter().map(|&it| 126 + it as u8).collect(),
        values: steps.iter().map(|&it| [0.5, 1.0, 2.0][it]).collect(),
    }
}

fn fractions(count: usize, seed: usize) -> Coded<f8e4m3> {
    let values: Vec<f32> = scattered(count, seed, 5).into_iter().map(|step| 0.5 + step as f32 / 4.0).collect();
    Coded { codes: values.iter().copied().map(f8e4m3::from_f32).collect(), values }
}

type Scaled<'a, T, S> = ([&'a Tensor<T, 2>; 2], [&'a Tensor<S, 2>; 2], &'a mut Tensor<f32, 2>);

/// One product of a whole `c`, by so many threads.
fn in_one_step<T: ScaledBy<S>, S: Storable>(
    threads: usize,
    [m, n]: [usize; 2],
    [bytes, count]: [usize; 2],
) -> KernelDef<Scaled<'static, T, S>> {
    KernelDef::<Scaled<'static, T, S>>::trace("scaled", &[], |(operands, scales, c)| {
        require::threads(threads);
        let [left, right] = [(0, m), (1, n)].map(|(side, rows)| {
            let tiles = (SharedTile::new([rows, bytes]), SharedTile::new([rows, count]));
            tiles.0.store(operands[side].load_tile([rows, bytes], (0, 0)));
            tiles.1.store(scales[side].load_tile([rows, count], (0, 0)));
            tiles
        });
        block::sync();
        c.store_tile((0, 0), Accumulator::zeros(block::tile([m, n])).mma_scaled(left, right).wait());
    })
}

/// `block` elements share a scale. `forms` are for sm_100a and for sm_120a.
fn check_format<T: ScaledBy<S>, S: Storable>(
    elements: impl Fn(usize, usize) -> Coded<T>,
    scales: impl Fn(usize, usize) -> Coded<S>,
    block: usize,
    forms: [&str; 2],
) {
    let per_byte = 2 / elements(2, 0).codes.len();
    let check = |arch: Arch,
                 form: &str,
                 kernel: KernelDef<Scaled<'static, T, S>>,
                 threads: usize,
                 [m, n, bytes]: [usize; 3]| {
        let ((stream, kernel, _), k) = (load(arch, kernel, &[form]), bytes * per_byte);
        let [a, b] = [(m, 1), (n, 2)].map(|(rows, seed)| {
            let (own, factors) = (elements(rows * k, seed), scales(rows * k / block, seed + 2));
            let values = Vec::from_iter(own.values.iter().enumerate().map(|(at, it)| it * factors.values[at / block]));
            let own = stream.upload(&own.codes).unwrap().reshape([rows, bytes]).unwrap();
            (own, stream.upload(&factors.codes).unwrap().reshape([rows, k / block]).unwrap(), values)
        });
        let mut c = stream.zeros([m, n]).unwrap();
        kernel.launch(&stream, Grid::new(1, threads), ([&a.0, &b.0], [&a.1, &b.1], &mut c)).unwrap();
        check_equal(&stream, &c, &product([m, n, k], &a.2, &transposed([n, k], &b.2)));
    };
    let (sm_120a, count) = ("sm_120a".parse().unwrap(), |bytes: usize| bytes * per_byte / block);
    let looping = || samples::scaled::<T, S>(count(128)).into_kernel_def();
    check(sm_100a(), forms[0], looping(), 256, [128, 128, 256]);
    check(sm_120a, forms[1], looping(), 256, [128, 128, 256]);
    for (arch, form, threads, [m, n, bytes]) in [
        (sm_100a(), forms[0], 256, [128, 256, 96]),
        ("sm_100f".parse().unwrap(), forms[0], 256, [256, 128, 32]),
        (sm_120a, forms[1], 96, [48, 24, 96]),
    ] {
        check(arch, form, in_one_step(threads, [m, n], [bytes, count(bytes)]), threads, [m, n, bytes]);
    }
}

#[test]
fn mxfp8_is_right() {
    let forms = ["tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale", "kind::mxf8f6f4.block_scale.scale_vec::1X"];
    check_format(fp8(f8e4m3::from_f32), exponents, 32, forms);
    check_format(fp8(f8e5m2::from_f32), exponents, 32, forms);
}

#[test]
fn mxfp4_is_right() {
    check_format(
        fp4,
        exponents,
        32,
        ["tcgen05.mma.cta_group::1.kind::mxf4.block_scale", "kind::mxf4nvf4.block_scale.scale_vec::2X"],
    );
}

#[test]
fn nvfp4_is_right() {
    let forms = ["tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale", "kind::mxf4nvf4.block_scale.scale_vec::4X"];
    check_format(fp4, fractions, 16, forms);
}

#[test]
fn a_form_that_cannot_be_had_is_refused() {
    let scaled = |threads, shape, count| in_one_step::<u8, u8>(threads, shape, [64, count]).mlir().unwrap().to_string();
    let paired = samples::paired().mlir().unwrap().to_string();
    for (arch, mlir, why) in [
        (Arch::SM_90A, scaled(128, [128, 128], 4), "sm_90a has no `mosaic.mma_scaled`"),
        (sm_100a(), scaled(128, [64, 128], 4), "M is no multiple of 128"),
        (sm_100a(), scaled(128, [128, 64], 4), "N is neither 128 nor 256"),
        (sm_100a(), scaled(128, [128, 128], 2), "needs 128x4 and 128x4 scales"),
        (Arch::SM_90A, paired.clone(), "by a pair of blocks"),
        (sm_100a(), paired.replace("array<i32: 2, 1, 1>", "array<i32: 1, 2, 1>"), "no even number of blocks along x"),
    ] {
        let error = compile(arch, &mlir).err().unwrap_or_else(|| panic!("nothing says: {why}")).to_string();
        assert!(error.contains(why), "{error}");
    }
}

#[test]
fn a_pair_of_blocks_shares_a_product() {
    let forms = ["tcgen05.mma.cta_group::2.kind::f16", "tcgen05.alloc.cta_group::2", "multicast::cluster"];
    let (stream, kernel, _) = load(sm_100a(), samples::paired(), &forms);
    for sizes @ [m, n, k] in [[300, 136, 648], [256, 128, 8]] {
        let (a, b, mut c) = (small(m * k, 1), small(k * n, 2), stream.zeros([m, n]).unwrap());
        let (left, right) = (upload(&stream, [m, k], &a, bf16::from_f32), upload(&stream, [k, n], &b, bf16::from_f32));
        kernel
            .launch(&stream, Grid::new([2 * m.div_ceil(256), n.div_ceil(128)], 160), (&left, &right, &mut c))
            .unwrap();
        check_equal(&stream, &c, &product(sizes, &a, &b));
    }
}

/// The threads store the operands, and the second product takes the first one's sums from registers.
#[kernel(threads = 256, cluster = 4)]
fn chained_pairs(a: &Tensor<f8e4m3, 2>, b: &Tensor<f8e4m3, 2>, c: &mut Tensor<f32, 2>) {
    let (left, first, second) = (SharedTile::new([128, 32]), SharedTile::new([16, 32]), SharedTile::new([32, 16]));
    let (row, half) = (128 * block::index(), 16 * (cluster::rank() % 2));
    left.store(a.load_tile([128, 32], (row, 0)));
    first.store(b.load_tile([16, 32], (half, 0)));
    second.store(b.load_tile([32, 16], (0, half)) as f16);
    block::sync();
    let sums = Accumulator::zeros(block::tile([128, 32])).mma_pair(left, first.transposed()).wait();
    c.store_tile((row, 0), Accumulator::new(sums).mma_pair(sums as f16, second).wait());
}

#[test]
fn each_pair_of_a_cluster_takes_operands_from_its_threads() {
    let (stream, kernel, _) =
        load(sm_100a(), chained_pairs(), &["cta_group::2.kind::f8f6f4", "cta_group::2.kind::f16"]);
    let (a, b, mut c) = (small(512 * 32, 1), small(32 * 32, 2), stream.zeros([512, 32]).unwrap());
    let (left, right) =
        (upload(&stream, [512, 32], &a, f8e4m3::from_f32), upload(&stream, [32, 32], &b, f8e4m3::from_f32));
    kernel.launch(&stream, Grid::new(4, 256), (&left, &right, &mut c)).unwrap();
    let first = product([512, 32, 32], &a, &transposed([32, 32], &b));
    let both = product([512, 32, 32], &first, &b).into_iter().zip(&first).map(|(second, first)| first + second);
    check_equal(&stream, &c, &Vec::from_iter(both));
}

#[kernel(threads = 256, cluster = 2)]
fn steered_pair(rounds: &Tensor<u32>) {
    let tile = SharedTile::<f16>::new([128, 64]);
    for _ in 0..rounds.load(0) {
        _ = Accumulator::zeros(block::tile([128, 256])).mma_pair(tile, tile.transposed());
    }
}

#[test]
fn a_pair_that_a_failed_check_could_part_is_refused() {
    let error = compile(sm_100a(), steered_pair().mlir().unwrap()).err().unwrap().to_string();
    assert!(error.contains("a failed check could end one block of a pair early"), "{error}");
}

#[kernel(threads = 128, cluster = blocks)]
fn many_columns(#[comptime] blocks: usize) {
    let tile = SharedTile::<f16>::new([128, 16]);
    let started = [(); 3].map(|()| Accumulator::zeros(block::tile([128, 128])).mma(tile, tile.transposed()));
    for sums in started {
        _ = sums.mma(tile, tile.transposed());
    }
}

#[test]
fn no_more_blocks_of_clusters_fit_a_multiprocessor_than_have_columns() {
    let two_fit = |blocks: usize| {
        let artifact = compile(sm_100a(), many_columns(blocks).mlir().unwrap()).unwrap().artifact;
        assert!(artifact.ptx().contains("address, 512;"));
        2 * (artifact.modules[0].kernels[0].dynamic_shared_bytes + 1024) <= 228 << 10
    };
    assert_eq!([1, 2].map(two_fit), [true, false]);
}

#[test]
fn a_pipelined_kernel_takes_over_other_blocks() {
    let asks = ["clusterlaunchcontrol.try_cancel", "tcgen05.mma", "cp.async.bulk.tensor"];
    for (arch, blocks, forms) in [(sm_100a(), 1, &asks[..]), (sm_100a(), 2, &asks), (Arch::SM_90A, 1, &["wgmma"])] {
        let (sizes @ [m, n, k], (stream, kernel, _)) =
            ([1500, 64, 136], load(arch, samples::persistent(blocks), forms));
        let (a, b, mut c) = (small(m * k, 1), small(k * n, 2), stream.zeros([m, n]).unwrap());
        let (left, right) = (upload(&stream, [m, k], &a, bf16::from_f32), upload(&stream, [k, n], &b, bf16::from_f32));
        kernel.launch(&stream, Grid::new(m.div_ceil(128), 128), (&left, &right, &mut c)).unwrap();
        check_equal(&stream, &c, &product(sizes, &a, &b));
    }
}

/// Counts how often each block's work is done, and in the last element how many blocks start.
#[kernel(threads = 64, cluster = cluster)]
fn count_work(#[comptime] cluster: [usize; 2], counts: &mut Tensor<u32>) {
    let ([x, y, z], [wide, high, deep]) = (block::index_xyz(), grid::blocks_xyz());
    let (mut work, all) = (x + wide * (y + high * z), wide * high * deep);
    counts.atomic_add(all, 1);
    while work < all {
        counts.atomic_add(work, 1);
        work = grid::next_block();
    }
    // Nobody may ask the hardware again.
    assert!(grid::next_block() == all);
}

#[test]
fn the_work_of_each_block_is_done_once() {
    for (arch, cluster, takes_over) in [("sm_100", [1, 1], true), ("sm_120a", [2, 2], true), ("sm_100", [2, 1], false)]
    {
        let (stream, kernel, _) = load(arch.parse().unwrap(), count_work(cluster), &[]);
        let mut counts = stream.zeros([601]).unwrap();
        kernel.launch(&stream, Grid::new([20, 6, 5], 64), (&mut counts,)).unwrap();
        let counts = stream.download(&counts).unwrap();
        assert_eq!((&counts[..600], counts[600] < 600 * 64), (&[64; 600][..], takes_over), "{arch}");
    }
}

/// The model is confirmed on Triton's spelling, which family targets lack.
#[test]
fn both_spellings_of_a_block_size_assemble_alike() {
    let kernels = [
        (in_one_step::<f8e4m3, u8>(128, [128, 128], [32, 1]).mlir().unwrap().to_string(), ".block32", "1X"),
        (in_one_step::<u8, u8>(128, [128, 128], [32, 2]).mlir().unwrap().to_string(), ".block32", "2X"),
        (in_one_step::<u8, f8e4m3>(128, [128, 128], [32, 4]).mlir().unwrap().to_string(), ".block16", "4X"),
    ];
    for (mlir, ours, theirs) in kernels {
        let ptx = compile(sm_100a(), &mlir).unwrap().artifact.ptx();
        let cubin = |text: &str| {
            let compiled = compiler::compile(&Source::new("scaled.ptx", text), &Options::new(sm_100a()));
            compiled.unwrap().artifact.modules.remove(0).cubin.unwrap()
        };
        assert!(ptx.contains(ours) && cubin(&ptx) == cubin(&ptx.replace(ours, &format!(".scale_vec::{theirs}"))));
    }
}
