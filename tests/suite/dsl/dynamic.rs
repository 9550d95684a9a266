//! The builder whose element types and ranks are values.

use mosaic::dsl::{DynParams, DynType, DynVal, KernelDef, Steps, flow};
use mosaic::prelude::*;
use mosaic::runtime::Arg;
use mosaic::{DType, Element};

use super::load;

/// `out = max(x / by, 2) as U`, for tensors of any one rank.
fn divide(from: DType, to: DType, rank: usize) -> KernelDef<DynParams> {
    let types = [DynType::Tensor(from, rank), DynType::Scalar(from), DynType::TensorMut(to, rank)];
    KernelDef::trace_dyn("divide", &types, |params| {
        let (x, out, i) = (params.tensor(0), params.tensor(2), thread::global_index());
        flow::when(i.lt(out.len()), || {
            let at = out.unravel(i);
            out.store(&at, (x.load(&at) / params.scalar(1)).max(DynVal::constant(from, 2)).cast(to));
        });
    })
}

fn divided<T: Element, U: Element, const N: usize>(x: &[T], shape: [usize; N], by: T) -> Vec<U> {
    let (stream, kernel) = load(divide(T::DTYPE, U::DTYPE, N));
    let (x, mut out) = (stream.upload(x).unwrap().reshape(shape).unwrap(), stream.zeros::<U, N>(shape).unwrap());
    let (x, mut written) = (x.view(), out.view_mut());
    let args = [x.raw().into(), Arg::scalar(by), written.raw().into()];
    kernel.launch(&stream, Grid::new(1, 32), &args[..]).unwrap();
    stream.download(&out).unwrap()
}

#[test]
fn one_trace_serves_every_type_and_rank() {
    assert_eq!(divided::<f32, f64, 0>(&[9.0], [], 2.0), [4.5]);
    assert_eq!(divided::<u8, i32, 1>(&[250, 3, 128], [3], 2), [125, 2, 64]);
    assert_eq!(divided::<i8, f32, 2>(&[-6, 3, -128, 9, -9, 1], [2, 3], -3), [2.0, 2.0, 42.0, 2.0, 3.0, 2.0]);
    let halves = [1.0, 7.0, 300.0, 5.0, 4.0, 3.0].map(bf16::from_f32);
    assert_eq!(divided::<bf16, u8, 7>(&halves, [1, 3, 1, 1, 2, 1, 1], bf16::from_f32(0.5)), [2, 14, 255, 10, 8, 6]);
}

#[test]
fn tiles_loops_and_typed_views() {
    let types = [DynType::Tensor(DType::U16, 2), DynType::TensorMut(DType::U32, 2), DynType::TensorMut(DType::U32, 1)];
    let (stream, kernel) = load(KernelDef::trace_dyn("sums", &types, |params| {
        mosaic::dsl::require::threads(32);
        let (x, sums, count) = (params.tensor(0), params.tensor(1), params.tensor(2));
        let total = Var::new(DynVal::from(Tile::<u32>::zeros(block::tile([4, 1]))));
        flow::for_each(Steps::new(0usize, x.dim(1).div_ceil(8)), |step| {
            let tile = x.load_tile(block::tile([4, 8]), &[val(0), step * 8]).cast(sums.dtype());
            let limit = DynVal::constant(tile.dtype(), 60_000);
            total.set(total.get() + tile.gt(limit).select(limit, tile).reduce(Reduction::Add, 1));
        });
        sums.store_tile(&[val(0), val(0)], total.get());
        flow::when(thread::index().eq(0), || {
            count.typed_mut::<u32, 1>().store(0, x.typed::<u16, 2>().len().cast::<u32>())
        });
    }));
    let values = Vec::from_iter((0..33u16).map(|i| i * 2000));
    let x = stream.upload(&values).unwrap().reshape([3, 11]).unwrap();
    let (mut sums, mut count) = (stream.zeros::<u32, 2>([3, 1]).unwrap(), stream.zeros::<u32, 1>([1]).unwrap());
    let (x, mut sums_view, mut count_view) = (x.view(), sums.view_mut(), count.view_mut());
    let args = [x.raw(), sums_view.raw(), count_view.raw()].map(Arg::from);
    let refusal = |args: &[Arg<'_>]| kernel.launch(&stream, Grid::new(1, 32), args).unwrap_err().to_string();
    assert!(refusal(&args[..2]).contains("takes 3 arguments"));
    assert!(refusal(&[args[0], args[2], args[1]]).contains("(`params[1]`): expected i32[?, ?]"));
    assert!(refusal(&[args[0], args[1], args[1]]).contains("1 and 2 are the same writable view"));
    kernel.launch(&stream, Grid::new(1, 32), &args[..]).unwrap();
    let expected = values.chunks(11).map(|row| row.iter().map(|&it| u32::from(it.min(60_000))).sum::<u32>());
    assert_eq!(stream.download(&sums).unwrap(), Vec::from_iter(expected));
    assert_eq!(stream.download(&count).unwrap(), [33]);
}

#[test]
fn an_index_out_of_bounds_is_a_failed_check() {
    let (stream, kernel) = load(divide(DType::F32, DType::F32, 2));
    let (x, mut out) = (stream.zeros::<f32, 2>([2, 3]).unwrap(), stream.zeros::<f32, 2>([2, 4]).unwrap());
    let (x, mut out) = (x.view(), out.view_mut());
    kernel.launch(&stream, Grid::new(1, 8), &[x.raw().into(), Arg::scalar(1f32), out.raw().into()][..]).unwrap();
    let error = stream.synchronize().unwrap_err().to_string();
    assert!(error.contains("index 3 is out of bounds for axis 1 of size 3"), "{error}");
}

#[test]
fn mistakes_fail_the_trace_at_their_line() {
    let types = [DynType::Scalar(DType::I32), DynType::Scalar(DType::U32), DynType::Tensor(DType::F32, 1)];
    type Body = fn(&DynParams);
    let mistakes: [(Body, &str); 10] = [
        (|it| _ = it.scalar(0) + it.scalar(1), "needs i32, and has an operand of u32"),
        (|it| _ = it.scalar(0).exp(), "i32 has no operation `exp`"),
        (|it| _ = it.scalar(2), "no scalar at position 2"),
        (|it| _ = it.tensor(3).load(&[]), "no tensor at position 3"),
        (|it| _ = it.tensor(2).load(&[]), "1 axes needs as many indices, and got 0"),
        (|it| it.tensor(2).store(&[val(0)], val(1f32)), "only read"),
        (|it| _ = it.tensor(2).typed::<f32, 2>(), "with 2 axes, and got one of f32 with 1"),
        (|it| _ = it.tensor(2).load(&[val(0)]).to_tile::<f32>(), "expected a tile of f32, and got a scalar"),
        (|it| Var::new(it.scalar(0)).set(it.scalar(1)), "run-time values"),
        (|it| _ = flow::branch(thread::index().eq(0), || it.scalar(0), || it.scalar(1)), "run-time values"),
    ];
    for (body, expected) in mistakes {
        let error = KernelDef::trace_dyn("wrong", &types, body).mlir().unwrap_err();
        assert!(
            error.message().contains(expected) && error.location().file.ends_with("suite/dsl/dynamic.rs"),
            "{error}"
        );
    }
}
