//! `dot`, and the loops that pipeline themselves around it.

use mosaic::Arch;
use mosaic::compiler::{self, Options, Source};
use mosaic::dsl::KernelDef;
use mosaic::dsl::mma::Multiplies;
use mosaic::prelude::*;

use crate::support;

#[derive(Clone, Copy, Debug)]
struct Config {
    threads: usize,
    cluster: usize,
    /// M, N and K.
    tile: [usize; 3],
    stages: usize,
    /// Whether A and B are stored transposed.
    transposed: [bool; 2],
}

const USUAL: Config = Config { threads: 128, cluster: 1, tile: [64, 64, 32], stages: 3, transposed: [false; 2] };

#[kernel(threads = config.threads, cluster = config.cluster, stages = config.stages)]
fn matmul<T: Storable + Multiplies<T, Sum = S>, S: Number + Storable>(
    #[comptime] config: Config,
    a: &Tensor<T, 2>,
    b: &Tensor<T, 2>,
    c: &mut Tensor<S, 2>,
) {
    let ([m, n, k], [a_is_transposed, b_is_transposed]) = (config.tile, config.transposed);
    for (row, column) in Scheduler::new(c.shape(), [m, n]) {
        let mut sums = Tile::zeros([m, n]);
        for at in (0..a.dim(if a_is_transposed { 0 } else { 1 })).step_by(k) {
            let left = if a_is_transposed {
                a.load_tile([k, m], (at, row)).transpose()
            } else {
                a.load_tile([m, k], (row, at))
            };
            let right = if b_is_transposed {
                b.load_tile([n, k], (column, at)).transpose()
            } else {
                b.load_tile([k, n], (at, column))
            };
            sums = dot(left, right, sums);
        }
        c.store_tile((row, column), sums);
    }
}

/// A small whole number, so that every sum is exact.
pub(super) fn number(seed: usize, row: usize, column: usize) -> f64 {
    ((row * 31 + column * 17 + seed * 7 + row * column) % 7) as f64 - 3.0
}

pub(super) fn upload<T: mosaic::Element>(
    stream: &Stream,
    [rows, columns]: [usize; 2],
    at: impl Fn(usize, usize) -> T,
) -> Buffer<T, 2> {
    let all: Vec<T> = (0..rows * columns).map(|index| at(index / columns, index % columns)).collect();
    stream.upload(&all).unwrap().reshape([rows, columns]).unwrap()
}

pub(super) fn product([m, n, k]: [usize; 3]) -> Vec<f64> {
    (0..m * n).map(|at| (0..k).map(|k| number(1, at / n, k) * number(2, k, at % n)).sum()).collect()
}

/// What the compiler remarks on, for sm_90a. It must have no warning.
pub(super) fn remarks<S>(kernel: &KernelDef<S>) -> String {
    let compiled = compiler::compile(&Source::new("kernel", kernel.mlir().unwrap()), &Options::default()).unwrap();
    assert_eq!(compiled.artifact.warnings, [""; 0]);
    compiled.diagnostics.iter().map(|it| format!("{}\n", it.message)).collect()
}

pub(super) fn engine(stream: &Stream, arch: Arch) -> Engine {
    Engine::with_options(stream.device(), crate::support::options_for(stream.device(), arch))
        .on_warning(|warning| assert!(!warning.contains("wgmma"), "{warning}"))
}

fn check<T, S>(config: Config, arch: Arch, sizes: &[[usize; 3]], element: fn(f64) -> T)
where
    T: Storable + Multiplies<T, Sum = S> + mosaic::Element,
    S: Number + Storable + mosaic::Element + Into<f64>,
{
    let stream = support::stream();
    let kernel = engine(&stream, arch).load(matmul::<T, S>(config)).unwrap();
    for &[m, n, k] in sizes {
        let operand = |seed: usize, [rows, columns]: [usize; 2]| match config.transposed[seed - 1] {
            true => upload(&stream, [columns, rows], |column, row| element(number(seed, row, column))),
            false => upload(&stream, [rows, columns], |row, column| element(number(seed, row, column))),
        };
        let (a, b, mut c) = (operand(1, [m, k]), operand(2, [k, n]), stream.zeros::<S, 2>([m, n]).unwrap());
        kernel.launch(&stream, Grid::new(2, config.threads), (&a, &b, &mut c)).unwrap();
        let got: Vec<f64> = stream.download(&c).unwrap().into_iter().map(Into::into).collect();
        assert!(got == product([m, n, k]), "{config:?} for {arch}, of {m}x{n}x{k}");
    }
}

/// Aligned and ragged, unaligned, and with nothing to add.
const SIZES: [[usize; 3]; 3] = [[144, 80, 176], [67, 69, 71], [5, 8, 0]];

#[test]
fn a_matmul_is_right_for_any_layout_and_any_depth() {
    for (stages, transposed) in [(3, [false, false]), (2, [true, false]), (1, [false, true]), (0, [true, true])] {
        check(Config { stages, transposed, ..USUAL }, Arch::SM_90A, &SIZES, bf16::from_f64);
    }
    check(USUAL, Arch::SM_80, &SIZES, f16::from_f64);
    assert!(remarks(&matmul::<bf16, f32>(USUAL)).contains("is pipelined, with 3 stages and 4 producer warps"));
}

#[test]
fn transposed_views_are_multiplied() {
    let stream = support::stream();
    let kernel = engine(&stream, Arch::SM_90A).load(matmul::<bf16, f32>(Config { tile: [64; 3], ..USUAL })).unwrap();
    for [m, n, k] in [[144, 83, 168], [67, 69, 71]] {
        let operand = |seed, sizes| upload(&stream, sizes, |column, row| bf16::from_f64(number(seed, row, column)));
        let (a, b, mut c) = (operand(1, [k, m]), operand(2, [n, k]), stream.zeros([m, n]).unwrap());
        kernel.launch(&stream, Grid::new(2, 128), (a.view().transpose(), b.view().transpose(), &mut c)).unwrap();
        assert!(stream.download(&c).unwrap().into_iter().map(f64::from).eq(product([m, n, k])), "{m}x{n}x{k}");
    }
}

#[test]
fn a_cluster_shares_the_tiles_that_its_blocks_have_in_common() {
    let config = Config { cluster: 2, ..USUAL };
    assert_eq!(remarks(&matmul::<bf16, f32>(config)).matches("is multicast").count(), 1);
    assert!(!remarks(&matmul::<bf16, f32>(USUAL)).contains("is multicast"));
    check(config, Arch::SM_90A, &SIZES, bf16::from_f64);
}

#[test]
fn any_tile_suits_any_block() {
    let shapes = [(256, [128, 32, 16]), (32, [16, 8, 16]), (64, [48, 24, 32]), (128, [8, 64, 16]), (256, [32, 32, 16])];
    for (threads, tile) in shapes.into_iter().chain([(96, [48, 16, 16]), (384, [192, 16, 16]), (96, [32, 16, 16])]) {
        check(Config { threads, tile, ..USUAL }, Arch::SM_90A, &[[56, 40, 72]], bf16::from_f64);
    }
    // Three warps divide N or K, and not M.
    for (tile, stages) in [([32, 24, 16], 2), ([32, 16, 48], 0)] {
        check(Config { threads: 96, tile, stages, ..USUAL }, Arch::SM_90A, &[[56, 40, 72]], bf16::from_f64);
    }
}

#[test]
fn every_type_of_element_is_multiplied() {
    for transposed in [[false, true], [true, false]] {
        let (config, sizes) = (Config { transposed, tile: [64, 32, 32], ..USUAL }, [[80, 48, 80]]);
        check(config, Arch::SM_90A, &sizes, |value| value as f32);
        check(config, Arch::SM_90A, &sizes, |value| value);
        check(config, Arch::SM_90A, &sizes, |value| value as i8);
        check(config, Arch::SM_90A, &sizes, |value| f8e4m3::from_f32(value as f32));
    }
    // The tensor cores cannot read this B as it lies, so it goes from its stage through registers.
    let all = remarks(&matmul::<i8, i32>(USUAL));
    assert!(all.contains("is pipelined") && !all.contains("not pipelined"), "{all}");
}

#[test]
fn each_precision_of_f32_keeps_its_bits() {
    #[kernel(threads = 128)]
    fn once(#[comptime] passes: usize, a: &Tensor<f32, 2>, b: &Tensor<f32, 2>, c: &mut Tensor<f32, 2>) {
        let multiply = [dot, dot_tf32, dot, dot_tf32x3][passes];
        c.store_tile((0, 0), multiply(a.load_tile([64, 8], (0, 0)), b.load_tile([8, 8], (0, 0)), Tile::zeros([64, 8])));
    }
    let (stream, fine) = (support::stream(), 1.0 + 2f32.powi(-15) + 2f32.powi(-20));
    let a = upload(&stream, [2, 1], |row, _| [fine, f32::INFINITY][row]);
    let (b, mut c) = (upload(&stream, [1, 1], |_, _| 3f32), stream.zeros([2, 1]).unwrap());
    for (passes, wanted) in [(0, 3.0 * fine), (1, 3.0), (3, 3.0 * fine)] {
        let kernel = engine(&stream, Arch::SM_90A).load(once(passes)).unwrap();
        kernel.launch(&stream, Grid::new(1, 128), (&a, &b, &mut c)).unwrap();
        assert_eq!(stream.download(&c).unwrap(), [wanted, f32::INFINITY], "{passes}");
    }
}

#[test]
fn blocks_of_k_have_their_own_scales() {
    #[kernel(threads = 128)]
    fn scaled(a: &Tensor<f8e4m3, 2>, b: &Tensor<f8e4m3, 2>, scales: &Tensor<f32, 2>, c: &mut Tensor<f32, 2>) {
        let mut sums = Tile::zeros([64, 16]);
        for block in 0..scales.dim(1) {
            let left = (a.load_tile([64, 32], (0, 32 * block)), scales.load_tile([64, 1], (0, block)));
            let right = (b.load_tile([16, 32], (0, 32 * block)).transpose(), Tile::full([1, 1], 0.5));
            sums = dot_scaled(left, right, sums);
        }
        c.store_tile((0, 0), sums);
    }
    let (stream, fp8) = (support::stream(), |value: f64| f8e4m3::from_f32(value as f32));
    let a = upload(&stream, [60, 96], |row, k| fp8(number(1, row, k)));
    let b = upload(&stream, [16, 96], |column, k| fp8(number(2, k, column)));
    let (scales, mut c) = (upload(&stream, [60, 3], |row, at| (row + at) as f32), stream.zeros([60, 16]).unwrap());
    let kernel = engine(&stream, Arch::SM_90A).load(scaled).unwrap();
    kernel.launch(&stream, Grid::new(1, 128), (&a, &b, &scales, &mut c)).unwrap();
    let term = |at: usize, k: usize| number(1, at / 16, k) * number(2, k, at % 16) * (at / 16 + k / 32) as f64 / 2.0;
    let wanted: Vec<f32> = (0..60 * 16).map(|at| (0..96).map(|k| term(at, k)).sum::<f64>() as f32).collect();
    assert_eq!(stream.download(&c).unwrap(), wanted);
}

#[test]
fn two_dots_with_work_between_them_are_attention() {
    #[kernel(threads = 128)]
    fn attend(q: &Tensor<f16, 2>, k: &Tensor<f16, 2>, v: &Tensor<f16, 2>, out: &mut Tensor<f32, 2>) {
        for (row, _) in Scheduler::new(out.shape(), [64, 32]) {
            let queries = q.load_tile([64, 32], (row, 0));
            let (mut greatest, mut total) = (Tile::full([64, 1], f32::MIN), Tile::<f32>::zeros([64, 1]));
            let mut sums = Tile::zeros([64, 32]);
            for start in (0..k.dim(0)).step_by(16) {
                let scores = dot(queries, k.load_tile([16, 32], (start, 0)).transpose(), Tile::zeros([64, 16]));
                let seen = Tile::<i32>::iota([1, 16], 1) < (k.dim(0) - start) as i32;
                let scores = seen.select(scores * 0.125, f32::NEG_INFINITY);
                let raised = greatest.max(scores.row_max());
                let (weights, decay) = ((scores - raised).exp2(), (greatest - raised).exp2());
                (greatest, total) = (raised, total * decay + weights.row_sum());
                sums = dot(weights as f16, v.load_tile([16, 32], (start, 0)), sums * decay);
            }
            out.store_tile((row, 0), sums / total.max(1e-9));
        }
    }
    let stream = support::stream();
    for (arch, keys) in [(Arch::SM_90A, 150), (Arch::SM_90A, 9), (Arch::SM_90A, 0), (Arch::SM_80, 70)] {
        let matrix =
            |seed: usize, rows: usize| upload(&stream, [rows, 32], |row, at| f16::from_f64(number(seed, row, at)));
        let (q, k, v, mut out) = (matrix(1, 130), matrix(2, keys), matrix(3, keys), stream.zeros([130, 32]).unwrap());
        engine(&stream, arch).load(attend).unwrap().launch(&stream, Grid::new(1, 128), (&q, &k, &v, &mut out)).unwrap();
        for (at, got) in stream.download(&out).unwrap().into_iter().enumerate() {
            let weight =
                |key: usize| ((0..32).map(|d| number(1, at / 32, d) * number(2, key, d)).sum::<f64>() / 8.0).exp2();
            let [mixed, total] = [true, false].map(|it| {
                (0..keys).map(|key| weight(key) * if it { number(3, key, at % 32) } else { 1.0 }).sum::<f64>()
            });
            assert!(
                (f64::from(got) - mixed / total.max(1e-300)).abs() < 0.01,
                "{got} at {at} of {keys} keys for {arch}"
            );
        }
    }
    assert!(!remarks(&attend()).contains("not pipelined"));
}

#[kernel(threads = 128)]
fn paged(
    #[comptime] form: usize,
    a: &Tensor<bf16, 2>,
    b: &Tensor<bf16, 3>,
    pages: &Tensor<i32, 1>,
    c: &mut Tensor<f32, 2>,
) {
    let (mut sums, mut step) = (Tile::zeros([64, 32]), 0usize);
    while step < pages.len() {
        let page = match form {
            0 | 3 => pages[step],
            1 => pages.load_tile([1, 1], step).to_scalar(),
            _ => block::max(pages[step]),
        };
        if page >= 0 {
            let right = b.load_tile([16, 32], (page, 0, 0));
            sums =
                dot(a.load_tile([64, 16], (0, 16 * step)), if form == 3 { right + right - right } else { right }, sums);
        }
        step += 1;
        block::sync();
    }
    c.store_tile((0, 0), sums);
    if thread::global_index() == block::size() - 1 {
        c[(64, 0)] = 1.0;
    }
}

#[test]
fn producers_follow_branches_loops_and_tables() {
    let stream = support::stream();
    let a = upload(&stream, [64, 176], |row, k| bf16::from_f64(number(1, row, k)));
    let b = upload(&stream, [48, 32], |k, column| bf16::from_f64(number(2, k, column))).reshape([3, 16, 32]).unwrap();
    let table = [2, -1, 0, 0, 1, -1, -1, 2, 1, 0, 2];
    let term = |at: usize, k: usize| {
        usize::try_from(table[k / 16])
            .map_or(0.0, |page| number(1, at / 32, k) * number(2, 16 * page + k % 16, at % 32))
    };
    let mut wanted: Vec<f32> = (0..64 * 32).map(|at| (0..176).map(|k| term(at, k)).sum::<f64>() as f32).collect();
    wanted.extend((0..32).map(|at| f32::from(at == 0)));
    let remarked = ["is pipelined", "is pipelined", "the `gpu.all_reduce` on line", "is pipelined"];
    for (form, remark) in remarked.into_iter().enumerate() {
        let (kernel, mut c) =
            (engine(&stream, Arch::SM_90A).load(paged(form)).unwrap(), stream.zeros([65, 32]).unwrap());
        let mut run = |table: &[i32]| {
            kernel.launch(&stream, Grid::new(1, 128), (&a, &b, &stream.upload(table)?, &mut c))?;
            stream.download(&c).map_err(mosaic::Error::from)
        };
        assert!(run(&[0, 3, 1]).unwrap_err().to_string().contains("index 3 is outside axis 0"));
        assert!(run(&table).unwrap() == wanted, "{form}");
        let all = remarks(&paged(form));
        assert!(all.contains(remark) && all.contains("not pipelined") == (form == 2), "{all}");
    }
}

#[test]
fn a_tensor_that_the_loop_writes_is_not_read_ahead() {
    #[kernel(threads = 128)]
    fn powers(rounds: u32, by: &Tensor<f16, 2>, x: &mut Tensor<f16, 2>) {
        for _ in 0..rounds {
            let next = dot(x.load_tile([64, 16], (0, 0)), by.load_tile([16, 16], (0, 0)), Tile::zeros([64, 16]));
            block::sync();
            x.store_tile((0, 0), next as f16);
            block::sync();
        }
    }
    let stream = support::stream();
    let by = upload(&stream, [16, 16], |row, column| f16::from_f32(if (row + 1) % 16 == column { 2.0 } else { 0.0 }));
    let mut x = upload(&stream, [64, 16], |row, column| f16::from_f64(number(1, row, column)));
    engine(&stream, Arch::SM_90A).load(powers).unwrap().launch(&stream, Grid::new(1, 128), (5, &by, &mut x)).unwrap();
    let wanted: Vec<f16> = (0..64 * 16).map(|at| f16::from_f64(32.0 * number(1, at / 16, (at + 11) % 16))).collect();
    assert_eq!(stream.download(&x).unwrap(), wanted);
    assert!(remarks(&powers()).contains("its tensor is not read-only, and may change on line"));
}
