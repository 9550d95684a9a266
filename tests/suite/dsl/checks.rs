//! A failed check is an error with the Rust line, and the device works afterwards.

use mosaic::Status;
use mosaic::prelude::*;

use super::load;

const FIRST_CASE: u32 = line!() + 7;

#[kernel]
fn fails(case: u32, zero: i32, x: &mut Tensor<f32, 1, Aligned>, matrix: &Tensor<f32, 2>) {
    let (i, n) = (zero as usize, x.len());
    // One line each, in the order of `MESSAGES`.
    match case {
        0 => x[n] = 1.0,
        1 => x[0] = x[i - 1],
        2 => x[0] = matrix[(0, 3)],
        3 => x[0] = (7 / zero) as f32,
        4 => x[0] = (i32::MIN % (zero - 1)) as f32,
        5 => x[0] = x.load_vector::<4>(i + 1)[0],
        6 => x[0] = x.load_vector::<4>(i + 4)[0],
        7 => x[0] = [1.0, 2.0][i + 2],
        8 => assert!(zero > 0),
        9 => assert!(x[1] < 0.0, "{} is not below {zero}, in {}", x[1] - 1.5 + 2.0, "case nine"),
        10 => assert_eq!(zero - 3, 4),
        11 => x[0] = if zero == 0 { panic!("no value for {}", zero as i8 - 1) } else { 1.0 },
        12 => x[0] = step_by_zero(n, i),
        _ => x[0] = if i + 9 < n && x[i + 9] > 0.0 { 1.0 } else { 2.0 },
    }
    block::sync();
    x[5] = 1.0;
}

#[track_caller]
fn step_by_zero(end: Val<usize>, step: Val<usize>) -> Val<f32> {
    mosaic::dsl::flow::for_each(mosaic::dsl::Steps::new(0, end).step_by(step), |_| ());
    val(1.0)
}

const MESSAGES: [&str; 13] = [
    "index 6 is out of bounds for length 6",
    "index 18446744073709551615 is out of bounds for length 6",
    "index 3 is out of bounds for axis 1 of size 3",
    "attempt to divide by zero",
    "attempt to calculate the remainder with overflow",
    "a vector of 4 elements is misaligned at index 1: the index must be a multiple of 4",
    "a vector of 4 elements at index 4 is out of bounds for length 6",
    "index 2 is out of bounds for length 2",
    "assertion failed: zero > 0",
    "0.5 is not below 0, in case nine",
    "assertion failed: zero - 3 == 4 (left: -3, right: 4)",
    "no value for -1",
    "the step of a range is zero",
];

#[test]
fn each_names_its_values_and_its_line() {
    let (stream, kernel) = load(fails);
    let (mut x, matrix) = (stream.zeros([6]).unwrap(), stream.zeros([2, 3]).unwrap());
    let mut run = |case: u32| {
        kernel.launch(&stream, Grid::new(1, 1), (case, 0, &mut x, &matrix)).and_then(|()| stream.download(&x))
    };
    for (case, message) in (0..).zip(MESSAGES) {
        let error = run(case).unwrap_err();
        assert_eq!((error.status(), error.message(), error.kernel()), (Status::CHECK_FAILED, message, Some("fails")));
        let location = error.location().unwrap();
        assert_eq!((location.file.as_str(), location.line), (file!(), FIRST_CASE + case), "{message}");
    }
    assert_eq!(run(99).unwrap(), [2.0, 0.0, 0.0, 0.0, 0.0, 1.0]);
}

#[test]
fn a_failed_thread_writes_nothing_more() {
    #[kernel]
    fn shift(x: &Tensor<u32, 1>, y: &mut Tensor<u32, 1>) {
        let next = x[thread::index() + 1];
        block::sync();
        y[thread::index()] = next + 1;
    }
    let (stream, kernel) = load(shift);
    let (x, mut y) = (stream.upload(&[7u32; 64]).unwrap(), stream.zeros([64]).unwrap());
    let error = kernel.launch(&stream, Grid::new(1, 64), (&x, &mut y)).and_then(|()| stream.synchronize()).unwrap_err();
    assert!(error.to_string().contains("thread [63, 0, 0]"), "{error}");
    assert_eq!(stream.download(&y).unwrap()[63], 0);
}

#[test]
fn a_divisor_that_is_at_least_one_needs_no_check() {
    #[kernel]
    fn divide(#[comptime] least: i32, x: i32, y: i32, out: &mut Tensor<i32>) {
        // SAFETY: it is never launched.
        unsafe { out.store_unchecked(0, x / y.max(least)) };
    }
    for (least, is_checked) in [(1, false), (i32::MAX, false), (0, true), (-1, true)] {
        assert_eq!(divide(least).mlir().unwrap().contains("mosaic.assert"), is_checked, "for {least}");
    }
}
