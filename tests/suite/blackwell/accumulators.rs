//! `dot` and `mma` with their accumulators in tensor memory.

use mosaic::compiler::Source;
use mosaic::dsl::mma::Multiplies;
use mosaic::dsl::{KernelDef, Steps, flow, require};
use mosaic::prelude::*;
use mosaic::runtime::Arg;

use super::{assemble, check_equal, compile, engine, load, product, sm_100a, small, transposed, upload};

type Operands<T> = (&'static Tensor<T, 2>, &'static Tensor<T, 2>, &'static mut Tensor<f32, 2>);
type Dot<T> = fn(Tile<T>, Tile<T>, Tile<f32>) -> Tile<f32>;
const TCGEN05: &str = "tcgen05.mma.cta_group::1";

/// A plain loop over a ragged K. `flipped` says which operands are stored the other way round.
fn looping<T: Storable>(
    threads: usize,
    [m, n, depth]: [usize; 3],
    flipped: [bool; 2],
    multiply: Dot<T>,
) -> KernelDef<Operands<T>> {
    KernelDef::<Operands<T>>::trace("looping", &["a", "b", "c"], |(a, b, c)| {
        require::threads(threads);
        let sums = Var::new(Tile::full([m, n], 1.0));
        flow::for_each(Steps::new(0, a.dim(usize::from(!flipped[0]))).step_by(depth), |k| {
            let left =
                if flipped[0] { a.load_tile([depth, m], (k, 0)).transpose() } else { a.load_tile([m, depth], (0, k)) };
            let right =
                if flipped[1] { b.load_tile([n, depth], (0, k)).transpose() } else { b.load_tile([depth, n], (k, 0)) };
            sums.set(multiply(left, right, sums.get()));
        });
        c.store_tile((0, 0), sums.get());
    })
}

fn check_loop<T: Storable + Multiplies<T, Sum = f32>>(
    (narrow, multiply): (fn(f32) -> T, Dot<T>),
    threads: usize,
    tile @ [m, n, depth]: [usize; 3],
    flipped: [bool; 2],
) {
    let (stream, kernel, remarks) = load(sm_100a(), looping(threads, tile, flipped, multiply), &[TCGEN05]);
    assert!(!remarks.iter().any(|it| it.contains("mma.sync")), "{remarks:#?}");
    let k = 5 * depth + 16;
    let (a, b, mut c) = (small(m * k, 1), small(k * n, 2), stream.zeros([m, n]).unwrap());
    let [left, right] = [(0, [m, k], &a), (1, [k, n], &b)].map(|(side, shape, values)| match flipped[side] {
        true => upload(&stream, [shape[1], shape[0]], &transposed(shape, values), narrow),
        false => upload(&stream, shape, values, narrow),
    });
    kernel.launch(&stream, Grid::new(1, threads), (&left, &right, &mut c)).unwrap();
    check_equal(&stream, &c, &Vec::from_iter(product([m, n, k], &a, &b).into_iter().map(|sum| sum + 1.0)));
}

#[test]
fn a_plain_loop_is_right_for_each_shape() {
    for (threads, tile, flipped) in [
        (128, [64, 24, 16], [false, true]),
        (128, [128, 48, 32], [true, false]),
        (128, [256, 32, 64], [true, true]),
        (256, [128, 40, 64], [false, true]),
        (384, [192, 64, 32], [false, false]),
        (512, [256, 64, 32], [false, false]),
        (128, [64, 384, 16], [false, false]),
    ] {
        check_loop((f16::from_f32, dot), threads, tile, flipped);
    }
}

#[test]
fn a_plain_loop_is_right_for_each_type() {
    check_loop((f8e4m3::from_f32, dot), 128, [128, 64, 64], [false, true]);
    check_loop((f8e5m2::from_f32, dot), 128, [64, 32, 32], [true, false]);
    check_loop((|value| value, dot_tf32), 256, [128, 32, 16], [false, true]);
    check_loop((|value| value, dot_tf32x3), 128, [64, 32, 16], [false, false]);
}

#[test]
fn a_loop_that_only_accumulates_leaves_its_sums_in_tensor_memory() {
    let kernel = looping::<bf16>(128, [128, 64, 64], [false; 2], dot);
    let ptx = compile(sm_100a(), kernel.mlir().unwrap()).unwrap().artifact.ptx();
    // A thread writes its 64 sums before the loop and reads them after it, 32 at a time.
    assert_eq!(["tcgen05.st.", "tcgen05.mma", "tcgen05.ld."].map(|name| ptx.matches(name).count()), [2, 4, 2]);
}

/// Runs `body` on two shared tiles of 128×64 and 64×64. It must give `times` their product, and this gives the remarks.
#[track_caller]
fn check_explicit(
    times: f32,
    form: &str,
    body: impl Fn(SharedTile<f16>, SharedTile<f16>, Val<usize>) -> Tile<f32>,
) -> String {
    let kernel = KernelDef::<Operands<f16>>::trace("explicit", &["a", "b", "c"], |(a, b, c)| {
        require::threads(256);
        let (left, right) = (SharedTile::new([128, 64]), SharedTile::new([64, 64]));
        left.store(a.load_tile([128, 64], (0, 0)));
        right.store(b.load_tile([64, 64], (0, 0)));
        block::sync();
        c.store_tile((0, 0), body(left, right, b.dim(0) / 8));
    });
    let (stream, kernel, remarks) = load(sm_100a(), kernel, &[form]);
    let (a, b, mut c) = (small(128 * 64, 1), small(64 * 64, 2), stream.zeros([128, 64]).unwrap());
    let (left, right) = (upload(&stream, [128, 64], &a, f16::from_f32), upload(&stream, [64, 64], &b, f16::from_f32));
    kernel.launch(&stream, Grid::new(1, 256), (&left, &right, &mut c)).unwrap();
    check_equal(&stream, &c, &Vec::from_iter(product([128, 64, 64], &a, &b).into_iter().map(|sum| times * sum)));
    remarks.join("\n")
}

fn zeros() -> Accumulator<f32> {
    Accumulator::zeros(block::tile([128, 64]))
}

#[test]
fn columns_are_not_written_while_a_product_uses_them() {
    // More products than the ring has barriers, and each with its left operand in the same columns.
    check_explicit(16.0, TCGEN05, |a, b, eight| {
        let sums = Var::new(zeros());
        flow::for_each(Steps::new(0, eight), |_| sums.set(sums.get().mma(a, b)));
        flow::for_each(Steps::new(0, eight), |_| sums.set(sums.get().mma(a.load(Scope::Block), b)));
        sums.get().wait()
    });
    // Nothing waits for the first, whose columns the second takes, nor for the last.
    check_explicit(1.0, TCGEN05, |a, b, _| {
        _ = zeros().mma(a, b);
        let sums = Accumulator::new(Tile::full([128, 64], 1.0)).mma(a, b).wait();
        _ = zeros().mma(a, b);
        sums - 1.0
    });
    // A wait leaves its accumulator to be added to.
    check_explicit(3.0, TCGEN05, |a, b, _| {
        let first = zeros().mma(a, b);
        first.wait() + first.mma(a, b).wait()
    });
}

#[test]
fn what_does_not_suit_keeps_to_mma_sync() {
    let remarks = check_explicit(3.0, "mma.sync", |a, b, _| {
        let first = zeros().mma(a, b);
        first.mma(a, b).wait() + first.wait()
    });
    assert!(remarks.contains("two values of its accumulator are needed at once"), "{remarks}");
    let remarks = check_explicit(9.0, TCGEN05, |a, b, _| {
        let all = [(); 9].map(|()| zeros().mma(a, b));
        all.into_iter().map(Accumulator::wait).reduce(|sum, next| sum + next).unwrap()
    });
    assert!(remarks.contains("it would end at column 576, and its block has 512"), "{remarks}");
}

/// One thread's check fails in the second round. Loads steer the loops, so a thread that is muted would go its own way.
#[kernel(threads = 256)]
fn failing(a: &Tensor<f16, 2>, rounds: &Tensor<u32>, culprit: usize, c: &mut Tensor<f32, 2>) {
    let mut sums = Tile::zeros([128, 32]);
    for round in 0..rounds.load(0) {
        assert!((thread::index() != culprit) | (round != 1), "as planned");
        for k in 0..rounds.load(1) {
            sums = dot(a.load_tile([128, 32], (0, 32 * k)), a.load_tile([32, 32], (32 * k, 0)), sums);
        }
    }
    c.store_tile((0, 0), sums);
}

#[test]
fn a_failed_check_in_a_pipelined_kernel_is_reported() {
    let (stream, kernel, _) = load(sm_100a(), failing(), &[TCGEN05, "cp.async.bulk.tensor"]);
    let (values, rounds) = (small(128 * 128, 1), stream.upload(&[5, 4]).unwrap());
    let (a, mut c) = (upload(&stream, [128, 128], &values, f16::from_f32), stream.zeros([128, 32]).unwrap());
    for culprit in [0usize, 37, 255] {
        let launched = kernel.launch(&stream, Grid::new(1, 256), (&a, &rounds, culprit, &mut c));
        let error = launched.and_then(|()| stream.synchronize()).unwrap_err().to_string();
        assert!(error.contains("as planned"), "{error}");
    }
    kernel.launch(&stream, Grid::new(1, 256), (&a, &rounds, 256usize, &mut c)).unwrap();
    let right = Vec::from_iter(values.chunks(128).flat_map(|row| row[..32].iter().map(|value| 5.0 * value)));
    check_equal(&stream, &c, &product([128, 32, 128], &values, &right));
}

/// A failed check hides the simulator's later findings. So this runs the PTX as anyone's, with a fault slot of its own.
#[test]
fn a_failed_check_leaves_nobody_waiting_and_no_column_allocated() {
    let ptx = compile(sm_100a(), include_str!("failing.mlir")).unwrap().artifact.ptx();
    let has_failed = |ptx: &str, culprit: u64| -> anyhow::Result<bool> {
        let (engine, stream) = engine(sm_100a());
        let kernel = engine.load_source(&Source::new("failing.ptx", ptx))?.kernel("failing")?;
        let (counts, slot) = (stream.upload(&[5u64, 2])?, stream.zeros::<u64, 1>([32])?);
        let hidden = [slot.address(), 1, 0].map(u64::to_le_bytes).concat();
        let numbers = [counts.address(), counts.address(), 0, 2, 1, culprit].map(Arg::scalar);
        let arguments = Vec::from_iter(numbers.into_iter().chain([Arg::Bytes(&hidden)]));
        // SAFETY: the simulator checks each access.
        unsafe { kernel.launch(&stream, Grid::new(1, 160), &arguments)? };
        Ok(stream.download(&slot)?[0] != 0)
    };
    assert_eq!([0, 37, 160].map(|culprit| has_failed(&ptx, culprit).unwrap()), [true, true, false]);
    let leak = has_failed(&ptx.replace("tcgen05.dealloc", "// "), 37).unwrap_err().to_string();
    assert!(leak.contains("has not freed this tensor memory"), "{leak}");
}

#[test]
fn the_linalg_front_end_needs_no_change() {
    let text = "func.func @f(%a: memref<150x200xbf16>, %b: memref<200x72xbf16>, %c: memref<150x72xf32>) {
      linalg.matmul ins(%a, %b : memref<150x200xbf16>, memref<200x72xbf16>) outs(%c : memref<150x72xf32>)
      return
    }";
    assemble(sm_100a(), text, &[TCGEN05]);
    let (sizes @ [m, n, k], (engine, stream)) = ([150, 72, 200], engine(sm_100a()));
    let entry = engine.load_source(&Source::new("product.mlir", text)).unwrap().entry("f").unwrap();
    let (a, b, mut c) = (small(m * k, 1), small(k * n, 2), stream.zeros([m, n]).unwrap());
    let (left, right) = (upload(&stream, [m, k], &a, bf16::from_f32), upload(&stream, [k, n], &b, bf16::from_f32));
    // SAFETY: the buffers have the function's types.
    unsafe { entry.call(&stream, &[left.view().raw().into(), right.view().raw().into(), c.view_mut().raw().into()]) }
        .unwrap();
    check_equal(&stream, &c, &product(sizes, &a, &b));
}
