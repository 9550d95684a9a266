//! The library on candle's tensors, against candle's own ops. With `mosaic/candle-cuda` it runs on the first GPU.

use std::sync::LazyLock;

use mosaic::Engine;
use mosaic::candle::Operators;
use mosaic::candle::candle_core::{D, DType, Device, Result, Tensor, Var};
use mosaic_kernels::Library;

static DEVICE: LazyLock<Device> = LazyLock::new(|| Device::cuda_if_available(0).unwrap());
static OPERATORS: LazyLock<Operators> = LazyLock::new(|| {
    let library = Library::new(&Engine::new(&mosaic::candle::device(&DEVICE).unwrap()));
    Operators::new(&DEVICE, library.runner(), mosaic_kernels::operators()).unwrap()
});

fn waves(shape: &[usize], frequency: f64) -> Result<Tensor> {
    (Tensor::arange(0.0, shape.iter().product::<usize>() as f32, &DEVICE)? * frequency)?.sin()?.reshape(shape)
}

#[track_caller]
fn assert_close(got: &Tensor, expected: &Tensor) {
    let error = (got - expected).and_then(|it| it.abs()?.sum_all()?.to_scalar::<f32>()).unwrap();
    assert!(error < 1e-3, "{got} is not {expected}");
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, part: &str) {
    let message = result.err().expect("it was accepted").to_string();
    assert!(message.contains(part), "{message}");
}

fn rms_norm(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + 1.0)?.sqrt()?)?.broadcast_mul(weight)
}

fn softmax(x: &Tensor) -> Result<Tensor> {
    x.exp()?.broadcast_div(&x.exp()?.sum_keepdim(D::Minus1)?)
}

#[test]
fn views_with_offsets_and_strides_are_read_in_place() -> Result<()> {
    let all = waves(&[9, 7], 1.0)?;
    let (x, residual) = (all.narrow(0, 1, 6)?.t()?, all.get(2)?.narrow(0, 1, 6)?.broadcast_left(7)?);
    let [y, sum] =
        OPERATORS.call("add_rms_norm").tensor("x", &x).tensor("residual", &residual).set("epsilon", 1).run_all()?;
    assert_close(&sum, &(&x + &residual)?);
    assert_close(&y, &rms_norm(&sum, &Tensor::ones(6, DType::F32, &DEVICE)?)?);
    assert_eq!(OPERATORS.call("softmax").tensor("x", &all.narrow(0, 9, 0)?).run()?.dims(), [0, 7]);
    Ok(())
}

#[test]
fn gradients_are_those_of_candles_own_ops() -> Result<()> {
    let [x, weight] = [&[3, 8][..], &[8]].map(|shape| Var::from_tensor(&waves(shape, 0.7).unwrap()).unwrap());
    let normed = OPERATORS.call("rms_norm").tensor("x", &x).tensor("weight", &weight).set("epsilon", 1.0).run()?;
    let results = [OPERATORS.call("softmax").tensor("x", &normed).run()?, softmax(&rms_norm(&x, &weight)?)?];
    let [ours, theirs] = results.map(|y| (y * waves(&[3, 8], 2.0)?)?.sum_all()?.backward());
    let (ours, theirs) = (ours?, theirs?);
    [&x, &weight].into_iter().for_each(|it| assert_close(ours.get(it).unwrap(), theirs.get(it).unwrap()));

    let [y, _] = OPERATORS.call("add_rms_norm").tensor("x", &x).tensor("residual", &x).run_all()?;
    assert_refused(y.backward(), "has one result");
    assert_refused(OPERATORS.call("gemv").tensor("weights", &x).tensor("x", &weight).run()?.backward(), "gemv");
    Ok(())
}

#[test]
fn a_cache_is_updated_in_place() -> Result<()> {
    let (token, angles) = (waves(&[1, 1, 1, 8], 1.0)?, Tensor::ones((4, 4), DType::F32, &DEVICE)?);
    let append = |k_cache: &Tensor, v_cache: &Tensor, position: i64| {
        let call = OPERATORS.call("rope_append").tensor("q", &token).tensor("k", &token).tensor("v", &token);
        let call =
            call.tensor("cos", &angles).tensor("sin", &angles).tensor("k_cache", k_cache).tensor("v_cache", v_cache);
        let rotated = call.tensor("positions", &Tensor::new(&[position], &DEVICE)?).run()?;
        OPERATORS.synchronize().map(|()| rotated)
    };
    let [k_cache, v_cache] = [(); 2].map(|()| Tensor::zeros((1, 1, 4, 8), DType::F32, &DEVICE).unwrap());
    let rotated = append(&k_cache, &v_cache, 2)?;
    assert_close(&k_cache, &rotated.pad_with_zeros(2, 2, 1)?);
    assert_close(&v_cache, &token.pad_with_zeros(2, 2, 1)?);
    assert_refused(append(&k_cache, &k_cache, 0), "`k_cache` and `v_cache` share their storage");
    assert_refused(append(&k_cache, &v_cache, 4), "has the position 4");
    Ok(())
}

#[test]
fn mistakes_are_named() -> Result<()> {
    let (x, call) = (waves(&[2, 4], 1.0)?, || OPERATORS.call("softmax"));
    assert_refused(OPERATORS.call("softmix").run(), "no operator `softmix`");
    assert_refused(call().tensor("z", &x).run(), "`z`");
    assert_refused(call().tensor("x", &x).tensor("y", &x).run(), "`y` is a result");
    assert_refused(call().tensor("x", &x.to_dtype(DType::F64)?).run(), "f64");
    assert_refused(call().tensor("x", &x).run_all::<2>(), "has 1 results, and not 2");
    Ok(())
}
