//! The padding of a ragged tile never changes a reduction, or the kernel is refused.

use mosaic::dsl::KernelDef;
use mosaic::prelude::*;

use crate::support;

const W: usize = 32;
const LENGTH: usize = 40;

/// Each kernel here is one warp. It gets one row of negative numbers, and gives one number.
type Row = Tensor<f32, 2>;

fn row() -> Vec<f32> {
    (0..LENGTH).map(|at| -5.0 - (at * 7 % 11) as f32).collect()
}

fn greatest(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().fold(f32::MIN, f32::max)
}

fn run(kernel: KernelDef<(&Row, &mut Row)>) -> mosaic::Result<f32> {
    let stream = support::stream();
    let (x, mut out) = (stream.upload(&row())?.reshape([1, LENGTH])?, stream.zeros([1, 1])?);
    Engine::new(stream.device()).load(kernel)?.launch(&stream, Grid::new(1, 32), (&x, &mut out))?;
    Ok(stream.download(&out)?[0])
}

macro_rules! gives {
    ($wanted:expr => $($kernel:expr),*) => {$(
        let (got, wanted) = (run($kernel).unwrap(), $wanted);
        assert!((got - wanted).abs() <= 1e-5 * wanted.abs(), "{} gives {got}, not {wanted}", stringify!($kernel));
    )*};
}

/// A kernel whose answer is the 1×1 tile that `body` gives.
fn traced(body: impl FnOnce(&Row) -> Tile<f32>) -> KernelDef<(&'static Row, &'static mut Row)> {
    KernelDef::<(&Row, &mut Row)>::trace("traced", &["x", "o"], |(x, o)| {
        mosaic::dsl::require::threads(32);
        o.store_tile((0, 0), body(x));
    })
}

fn load(x: &Row, width: usize, start: isize) -> Tile<f32> {
    x.load_tile(warp::tile([1, width]), (0, start))
}

#[kernel(threads = 32)]
fn max_reduce_in_loop(x: &Row, o: &mut Row) {
    let mut m = Tile::full(warp::tile([1, 1]), f32::NEG_INFINITY);
    for c in (0..x.dim(1)).step_by(W) {
        m = m.max(x.load_tile(warp::tile([1, W]), (0, c)).row_max());
    }
    o.store_tile((0, 0), m);
}
#[kernel(threads = 32)]
fn max_reduce_after_loop(x: &Row, o: &mut Row) {
    let mut m = Tile::full(warp::tile([1, W]), f32::NEG_INFINITY);
    for c in (0..x.dim(1)).step_by(W) {
        m = m.max(x.load_tile(warp::tile([1, W]), (0, c)));
    }
    o.store_tile((0, 0), m.row_max());
}
#[kernel(threads = 32)]
fn max_unrolled(x: &Row, o: &mut Row) {
    let s = warp::tile([1, W]);
    o.store_tile((0, 0), x.load_tile(s, (0, 0)).max(x.load_tile(s, (0, W))).row_max());
}
#[kernel(threads = 32)]
fn lse_online(x: &Row, o: &mut Row) {
    let one = warp::tile([1, 1]);
    let (mut m, mut l) = (Tile::full(one, f32::NEG_INFINITY), Tile::<f32>::zeros(one));
    for c in (0..x.dim(1)).step_by(W) {
        let t = x.load_tile(warp::tile([1, W]), (0, c));
        let n = m.max(t.row_max());
        l = l * (m - n).exp() + (t - n).exp().row_sum();
        m = n;
    }
    o.store_tile((0, 0), m + l.ln());
}
#[kernel(threads = 32)]
fn lse_prefetch(x: &Row, o: &mut Row) {
    let one = warp::tile([1, 1]);
    let (mut m, mut l) = (Tile::full(one, f32::NEG_INFINITY), Tile::<f32>::zeros(one));
    let mut next = x.load_tile(warp::tile([1, W]), (0, 0));
    for c in (0..x.dim(1)).step_by(W) {
        let t = next;
        next = x.load_tile(warp::tile([1, W]), (0, c + W));
        let n = m.max(t.row_max());
        l = l * (m - n).exp() + (t - n).exp().row_sum();
        m = n;
    }
    o.store_tile((0, 0), m + l.ln());
}
#[kernel(threads = 32)]
fn var_after_loop(x: &Row, o: &mut Row) {
    let s = warp::tile([1, W]);
    let n = x.dim(1) as f32;
    let mut a = Tile::<f32>::zeros(s);
    for c in (0..x.dim(1)).step_by(W) {
        a += x.load_tile(s, (0, c));
    }
    let mean = a.row_sum() / n;
    let mut v = Tile::<f32>::zeros(s);
    for c in (0..x.dim(1)).step_by(W) {
        let d = x.load_tile(s, (0, c)) - mean;
        v += d * d;
    }
    o.store_tile((0, 0), v.row_sum() / n);
}
#[kernel(threads = 32)]
fn max_optional_scale(x: &Row, o: &mut Row) {
    let mut t = x.load_tile(warp::tile([1, 64]), (0, 0));
    if x.dim(0) > 100 {
        t = t * 2.0;
    } // never taken
    o.store_tile((0, 0), t.row_max());
}
#[kernel(threads = 32)]
fn max_after_early_return(x: &Row, o: &mut Row) {
    let mut t = x.load_tile(warp::tile([1, 64]), (0, 0));
    if x.dim(0) > 100 {
        return;
    }
    t = t * 1.0;
    o.store_tile((0, 0), t.row_max());
}
#[device]
fn pass(t: Tile<f32>, #[comptime] skip: bool) -> Tile<f32> {
    if skip {
        return t;
    }
    t * 1.0
}
#[kernel(threads = 32)]
fn max_helper_comptime_return(x: &Row, o: &mut Row) {
    o.store_tile((0, 0), pass(x.load_tile(warp::tile([1, 64]), (0, 0)), true).row_max());
}
#[kernel(threads = 32)]
fn max_broadcast_rows(x: &Row, o: &mut Row) {
    // a column of 4 queries (all zero) against a ragged row of points
    let q = Tile::<f32>::zeros(warp::tile([4, 1]));
    o.store_tile((0, 0), (x.load_tile(warp::tile([1, 64]), (0, 0)) - q).row_max());
}
#[kernel(threads = 32)]
fn max_broadcast_one_row(x: &Row, o: &mut Row) {
    let q = Tile::<f32>::zeros(warp::tile([1, 1]));
    o.store_tile((0, 0), (x.load_tile(warp::tile([1, 64]), (0, 0)) - q).row_max());
}
#[kernel(threads = 32)]
fn max_scan_negative_origin(x: &Row, o: &mut Row) {
    let t = x.load_tile(warp::tile([1, 64]), (0, -3)).scan(Reduction::Max);
    o.store_tile((0, 0), t.slice([1, 1], [0, 3 + 39]));
}
#[kernel(threads = 32)]
fn max_both_axes(x: &Row, o: &mut Row) {
    o.store_tile((0, 0), x.load_tile(warp::tile([4, 64]), (0, 0)).row_max().reduce(Reduction::Max, 0));
}
#[kernel(threads = 32)]
fn max_via_scalar_select(x: &Row, o: &mut Row) {
    let t = x.load_tile(warp::tile([1, 64]), (0, 0));
    let both = [t, t * 1.0];
    o.store_tile((0, 0), both[x.dim(0)].row_max());
}
#[kernel(threads = 32)]
fn max_plus_loop_tile(x: &Row, o: &mut Row) {
    let s = warp::tile([1, 64]);
    let mut bias = Tile::<f32>::zeros(s);
    if x.dim(0) > 100 {
        bias = Tile::full(s, 1.0);
    }
    o.store_tile((0, 0), (x.load_tile(s, (0, 0)) + bias).row_max());
}

#[test]
fn a_mask_travels_through_loops_branches_broadcasts_and_scans() {
    gives!(greatest(row()) =>
        max_reduce_in_loop(), max_reduce_after_loop(), max_unrolled(), max_optional_scale(), max_after_early_return(),
        max_helper_comptime_return(), max_broadcast_rows(), max_broadcast_one_row(), max_scan_negative_origin(),
        max_both_axes(), max_via_scalar_select(), max_plus_loop_tile());
    gives!(row().into_iter().map(f32::exp).sum::<f32>().ln() => lse_online(), lse_prefetch(), lse_by_lane());
    let mean = row().iter().sum::<f32>() / LENGTH as f32;
    gives!(row().iter().map(|it| (it - mean).powi(2)).sum::<f32>() / LENGTH as f32 => var_after_loop(), var_by_welford());
    gives!(row().iter().sum::<f32>() + (LENGTH * LENGTH) as f32 => sum_after_steps());
}

#[kernel(threads = 32)]
fn sum_after_steps(x: &Row, o: &mut Row) {
    let mut row = x.load_tile(warp::tile([1, 64]), (0, 0));
    for _ in 0..x.dim(1) {
        row += 1.0;
    }
    o.store_tile((0, 0), row.row_sum());
}

/// Each lane has a maximum and a sum of its own, and the ragged tile comes first.
#[kernel(threads = 32)]
fn lse_by_lane(x: &Row, o: &mut Row) {
    let shape = warp::tile([1, W]);
    let (mut max, mut sum) = (Tile::full(shape, f32::MIN), Tile::<f32>::zeros(shape));
    for start in (0..x.dim(1)).step_by(W).rev() {
        let next = x.load_tile(shape, (0, start));
        let raised = max.max(next);
        sum = sum.mul_add((max - raised).exp(), (next - raised).exp());
        max = raised;
    }
    o.store_tile((0, 0), max.row_max() + (sum * (max - max.row_max()).exp()).row_sum().ln());
}

/// The first tile starts before the row, so later ones bring lanes that it lacks.
#[kernel(threads = 32)]
fn var_by_welford(x: &Row, o: &mut Row) {
    let zeros = Tile::<f32>::zeros(warp::tile([1, W]));
    let (mut count, mut mean, mut spread) = (zeros, zeros, zeros);
    for start in (-27..x.dim(1) as isize).step_by(W) {
        let next = x.load_tile(zeros.shape(), (0, start));
        let distance = next - mean;
        count += next * 0.0 + 1.0;
        mean += distance / count;
        spread += distance * (next - mean);
    }
    let off = mean - (count * mean).row_sum() / count.row_sum();
    o.store_tile((0, 0), (spread + count * off * off).row_sum() / count.row_sum());
}

#[kernel(threads = 32)]
fn softmax(#[comptime] rows: usize, #[comptime] form: u32, cap: bool, x: &Row, bias: &Tensor<f32, 1>, y: &mut Row) {
    let mut scores = x.load_tile(warp::tile([rows, 32]), (0, 0));
    if form == 1 {
        scores += bias.load_tile(warp::tile([1, 32]), 0);
    }
    if form == 2 && cap {
        scores = scores.min(30.0);
    }
    y.store_tile((0, 0), scores.exp() / scores.exp().row_sum());
}

#[test]
fn a_softmax_is_the_same_at_any_height_beside_a_longer_bias_and_after_a_branch() -> mosaic::Result<()> {
    let stream = support::stream();
    for (rows, form) in [(1, 0), (2, 1), (1, 1), (1, 2)] {
        let (x, bias, mut y) = (stream.zeros([1, 4])?, stream.zeros([32])?, stream.zeros([1, 4])?);
        Engine::new(stream.device()).load(softmax(rows, form))?.launch(
            &stream,
            Grid::new(1, 32),
            (false, &x, &bias, &mut y),
        )?;
        assert_eq!(stream.download(&y)?, [0.25; 4], "rows {rows}, form {form}");
    }
    Ok(())
}

#[test]
fn a_fill_or_a_select_counts() {
    let (shape, sum) = (warp::tile([1, 64]), row().iter().sum::<f32>());
    gives!(sum + 24.0 => traced(|x| x.load_tile_or(shape, (0, 0), 1.0).row_sum()));
    gives!(sum + 24.0 => traced(|x| Tile::<usize>::iota(shape, 1).lt(LENGTH).select(load(x, 64, 0), 1.0).row_sum()));
    // This condition is absent itself.
    gives!(LENGTH as f32 => traced(|x| load(x, 64, 0).le(0.0).select(1.0, 2.0).row_sum()));
}

#[test]
fn products_and_differences_of_shifted_tiles_need_both() {
    let pairs = || row().into_iter().zip(row().into_iter().skip(3));
    gives!(pairs().map(|(a, b)| a * b).sum::<f32>() => traced(|x| (load(x, 64, 0) * load(x, 64, 3)).row_sum()));
    gives!(greatest(pairs().map(|(a, b)| b - a)) => traced(|x| (load(x, 64, 3) - load(x, 64, 0) - 20.0).row_max() + 20.0));
}

#[test]
fn a_row_outside_the_tensor_stays_out_of_a_running_maximum() {
    let of_row = |x: &Row, row: usize| x.load_tile(warp::tile([1, 64]), (row, 0)).row_max();
    gives!(greatest(row()) => traced(|x| of_row(x, 0).max(of_row(x, 1))));
}

#[test]
fn rounding_an_odd_width_up_changes_no_result() {
    let sum = row().into_iter().map(f32::exp).sum::<f32>();
    gives!(sum => traced(|x| load(x, 4099, 0).exp().row_sum()));
    // The tensor goes on past the tile, and the tile is all there is to count.
    gives!(row()[..37].iter().sum::<f32>() + 37.0 => traced(|x| (load(x, 37, 0) + 1.0).row_sum()));
    gives!(37.0f32 => traced(|_| Tile::full(warp::tile([1, 37]), 1.0).row_sum()));
    for (whole, offset, part) in [(578, 0, 577), (578, 1, 577), (64, 25, 37), (39, 2, 37)] {
        let wanted = row().into_iter().skip(offset).take(part).map(|value| value + 1.0).sum::<f32>();
        gives!(wanted => traced(|x| (load(x, whole, 0).slice([1, part], [0, offset]) + 1.0).row_sum()));
    }
}

#[test]
fn a_comparison_and_a_select_are_a_maximum() {
    let places = |start: isize| Tile::<i32>::iota(warp::tile([1, W]), 1).cast::<f32>() + start as f32;
    let search = |x: &Row, starts: [isize; 2]| {
        let seeds = (Tile::full(warp::tile([1, W]), f32::MIN), places(0));
        starts.into_iter().fold(seeds, |(best, at), start| {
            let next = load(x, W, start);
            let is_better = next.gt(best);
            (is_better.select(next, best), is_better.select(places(start), at))
        })
    };
    for starts in [[0, 32], [32, 0], [-24, 8]] {
        gives!(greatest(row()) => traced(|x| search(x, starts).0.row_max()));
        let lanes = (0..W as isize).map(|lane| starts.map(|start| start + lane));
        let winner = |pair: [isize; 2]| {
            let inside = pair.into_iter().filter_map(|at| Some((at, *row().get(usize::try_from(at).ok()?)?)));
            inside.reduce(|best, next| if next.1 > best.1 { next } else { best }).unwrap().0 as f32
        };
        gives!(lanes.map(winner).sum::<f32>() => traced(|x| search(x, starts).1.row_sum()));
    }
}

/// The first element of `a · bᵀ`, for two rows.
fn dot(a: Tile<f32>, b: Tile<f32>) -> Tile<f32> {
    let [a, b] = [a, b].map(|row| (row + Tile::zeros(warp::tile([16, 64]))).cast::<f16>());
    let shared = SharedTile::new([16, 64]);
    shared.store(b);
    warp::sync();
    Accumulator::zeros(warp::tile([16, 16])).mma(a, shared.transposed()).wait().slice([1, 1], [0, 0])
}

#[test]
fn a_product_leaves_out_what_is_absent_along_k() {
    let (shifted, ones) = (|x: &Row| load(x, 64, 0) - 1.0, || Tile::full(warp::tile([1, 64]), 1.0));
    gives!(row().iter().map(|value| (value - 1.0).powi(2)).sum::<f32>() => traced(|x| dot(shifted(x), shifted(x))));
    let sum = row().iter().map(|value| value - 1.0).sum::<f32>();
    gives!(sum => traced(|x| dot(shifted(x), ones())), traced(|x| dot(ones(), shifted(x))));
}

#[kernel(threads = 32)]
fn mean_by_rounds(x: &Row, o: &mut Row) {
    let zeros = Tile::<f32>::zeros(warp::tile([1, W]));
    let (mut count, mut mean) = (zeros, zeros);
    for start in (0..x.dim(1)).step_by(W) {
        count += 1.0;
        mean += (x.load_tile(zeros.shape(), (0, start)) - mean) * (1.0 / count);
    }
    o.store_tile((0, 0), (count * mean).row_sum());
}

fn through_shared(tile: Tile<f32>) -> Tile<f32> {
    let shared = SharedTile::new(tile.shape().sizes());
    shared.store(tile);
    warp::sync();
    shared.load(Scope::Warp)
}

/// Each kernel stands on one line.
macro_rules! fails {
    ($($words:literal => $kernel:expr;)*) => {$(
        let error = run($kernel).expect_err($words);
        let at = error.location().unwrap_or_else(|| panic!("no location: {error}"));
        assert!(error.to_string().contains($words) && at.file.ends_with("masks.rs"), "{error}");
    )*};
}

#[test]
fn what_is_ambiguous_or_cannot_be_followed_is_refused() {
    let sum = |x: &Row, width: usize| through_shared(load(x, W, 0).slice([1, width], [0, 0])) + load(x, width, 20);
    let iota = |axis: usize| Tile::<i32>::iota(warp::tile([1, 64]), axis);
    fails! {
        "would count the padding" => traced(|x| through_shared(load(x, 64, 0)).row_max());
        "would count the padding" => traced(|x| (through_shared(load(x, 64, 0)) + 1.0).row_sum());
        "unclear what a reduction" => traced(|x| sum(x, W).row_max());
        "would count the padding" => traced(|x| (through_shared(load(x, 64, 0)) + iota(1).cast::<f32>()).row_max());
        "would count the padding" => traced(|x| iota(1).ge(iota(0)).select(through_shared(load(x, 64, 0)), -99.0).row_max());
        "the matrix multiplication on line" => traced(|x| dot(through_shared(load(x, 64, 0)) + 1.0, Tile::full(warp::tile([1, 64]), 1.0)));
        "unclear what a reduction" => traced(|x| load(x, W, 0).abs().gt(load(x, W, 32).abs()).select(load(x, W, 0), load(x, W, 32)).row_max());
        "counts the rounds" => mean_by_rounds();
    }
    // Whole tiles, zeros in a sum and a mask by hand leave no doubt.
    gives!(greatest((0..16).map(|at| row()[at] + row()[at + 20])) => traced(|x| sum(x, 16).row_max()));
    gives!(greatest(row()[..W].to_vec()) => traced(|x| through_shared(load(x, W, 0)).row_max()));
    gives!(row().iter().sum::<f32>() => traced(|x| through_shared(load(x, 64, 0)).row_sum()));
    let is_inside = || Tile::<usize>::iota(warp::tile([1, 64]), 1).lt(LENGTH);
    gives!(greatest(row()) => traced(|x| is_inside().select(through_shared(load(x, 64, 0)), f32::MIN).row_max()));
}

#[test]
fn the_threads_of_a_tile_must_agree_on_its_operands() {
    let one = warp::tile([1, 1]);
    fails! {
        "the origin of a tile must be the same in a whole warp" => traced(|x| x.load_tile(one, (0, thread::index())));
        "a scalar operand of a tile must be the same" => traced(|_| Tile::full(one, warp::lane()).cast());
        "the origin of a tile differs between the threads" => traced(|x| x.load_tile(one, (0, thread::global_index())));
        "a scalar operand of a tile differs" => traced(|x| load(x, 1, 0) * x.load((0, warp::lane())));
    }
    gives!(row()[0] => traced(|x| x.load_tile(one, (0, thread::global_index() / 32))));
}

#[kernel(threads = 64)]
fn gather_pages(#[comptime] allows: bool, pages: &Tensor<f32, 3>, table: &Tensor<i32, 1>, o: &mut Row) {
    let (shape, page) = (block::tile([2, 4]), table[thread::global_index() / 64]);
    let tile = if allows { pages.load_tile(shape, (masked(page), 0, 0)) } else { pages.load_tile(shape, (page, 0, 0)) };
    o.store_tile((0, 0), tile);
}

#[test]
fn a_leading_index_is_checked_unless_it_is_masked() -> mosaic::Result<()> {
    let stream = support::stream();
    let (pages, mut out) = (stream.upload(&[1.0f32; 24])?.reshape([3, 2, 4])?, stream.zeros([2, 4])?);
    let mut gather = |allows: bool, page: i32| -> mosaic::Result<Vec<f32>> {
        let kernel = Engine::new(stream.device()).load(gather_pages(allows))?;
        kernel.launch(&stream, Grid::new(1, 64), (&pages, &stream.upload(&[page])?, &mut out))?;
        Ok(stream.download(&out)?)
    };
    assert_eq!((gather(false, 2)?, gather(true, 3)?), (vec![1.0; 8], vec![0.0; 8]));
    for page in [3, -1] {
        let error = gather(false, page).unwrap_err();
        let message = format!("index {page} is outside axis 0, whose size is 3");
        assert!(error.to_string().contains(&message), "{error}");
    }
    Ok(())
}

#[kernel(threads = 32)]
fn sum_of_squares(#[comptime] reduction: Reduction, x: &Row, o: &mut Row) {
    let mut sums = Tile::<f32>::zeros(warp::tile([1, 256]));
    for start in (0..x.dim(1)).step_by(256) {
        let next = x.load_tile(sums.shape(), (0, start));
        sums = next.mul_add(next, sums);
    }
    o.store_tile((0, 0), sums.reduce(reduction, 1));
}

#[test]
fn a_sum_of_zero_padding_needs_no_mask() {
    let selects = |reduction| {
        let source = mosaic::compiler::Source::new("squares.mlir", sum_of_squares(reduction).mlir().unwrap());
        mosaic::compiler::compile(&source, &Default::default()).unwrap().artifact.ptx().matches("selp.f32").count()
    };
    assert!(selects(Reduction::Add) == 0 && selects(Reduction::Min) > 0);
    gives!(25.0f32 => sum_of_squares(Reduction::Min));
}
