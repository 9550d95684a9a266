//! Host functions with arguments and results.

use mosaic::runtime::{Arg, Result, Scalar, Value, View};
use mosaic::{Status, bf16, f16};

use super::{Fixture, refusal};

fn call(f: &Fixture, name: &str, args: &[Arg<'_>]) -> Result<Vec<Value>> {
    // SAFETY: each function stays inside its arguments, and those that it reads on the host are pinned.
    unsafe { f.program.entry(name)?.call(&f.stream, args) }
}

#[test]
fn scalars_of_each_type_go_in_and_out() {
    let f = Fixture::new();
    let (half, brain) = (f16::from_f32(1.5).into(), bf16::from_f32(-3.0).into());
    let values = [Scalar::from_bool(true), (-7i8).into(), half, brain, 0.1f32.into(), 0.1f64.into(), i64::MIN.into()];
    let reversed: Vec<Value> = values.into_iter().rev().map(Value::Scalar).collect();
    assert_eq!(call(&f, "reverse", &values.map(Arg::Scalar)).unwrap(), reversed);
}

#[test]
fn a_function_launches_kernels_on_its_arguments() {
    let f = Fixture::new();
    let mut data = f.stream.upload(&[1, 2, 3, 4]).unwrap();
    let results = call(&f, "add_twice", &[data.view_mut().slice(0, 1..).unwrap().raw().into(), Arg::scalar(5)]);
    assert_eq!(results.unwrap(), [Value::Scalar(3i64.into())]);
    assert_eq!(f.stream.download(&data).unwrap(), [1, 12, 13, 14]);
    refusal(call(&f, "add_twice", &[]), Status::INVALID_ARGUMENT, &["`add_twice`", "takes 2"]);
    refusal(call(&f, "absent", &[]), Status::NOT_FOUND, &["add_twice, reverse"]);
}

#[test]
fn a_memref_result_is_copied_in_row_major_order() {
    let f = Fixture::new();
    let data = f.stream.upload(&[1, 2, 3, 4, 5, 6]).unwrap().reshape([2, 3]).unwrap();
    let results = call(&f, "transposed", &[data.view().raw().into()]).unwrap();
    let [Value::Tensor(tensor)] = results.as_slice() else { panic!("{results:?}") };
    assert_eq!((tensor.shape.clone(), tensor.to_vec()), (vec![3, 2], Some(vec![1, 4, 2, 5, 3, 6])));
}

#[test]
fn host_code_reads_pinned_memory_and_survives_a_division_by_zero() {
    let f = Fixture::new();
    let mut pinned = f.stream.device().pinned::<i32>(2).unwrap();
    // SAFETY: it is all of the pinned memory.
    let view = unsafe { View::<i32>::from_raw(pinned.address(), [2], [1]) }.unwrap();
    refusal(call(&f, "quotient", &[view.raw().into()]), Status::CHECK_FAILED, &["kernels.mlir:", "zero"]);
    pinned.as_mut_slice().unwrap().copy_from_slice(&[-42, 5]);
    assert_eq!(call(&f, "quotient", &[view.raw().into()]).unwrap(), [Value::Scalar((-8).into())]);
}

#[test]
#[ignore = "needs a GPU"]
fn host_code_is_refused_device_memory() {
    let f = Fixture::gpu();
    let data = f.stream.upload(&[6, 3]).unwrap();
    refusal(call(&f, "quotient", &[data.view().raw().into()]), Status::INVALID_ARGUMENT, &["argument 0", "pinned"]);
}
