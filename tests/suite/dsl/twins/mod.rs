//! The same text gives the same answers as a kernel and on the host, or the kernel is refused.
//!
//! The build script makes a test of each case in this folder's text files. A case has eight `i32` in `x` and in `o`.

use mosaic::dsl::KernelDef;
use mosaic::prelude::*;

type Case = KernelDef<(&'static Tensor<i32, 1>, &'static mut Tensor<i32, 1>)>;

const INPUTS: [[i32; 8]; 6] = [
    [1, 2, 3, 4, 5, 6, 7, 8],
    [8, 7, 6, 5, 4, 3, 2, 1],
    [3, -1, 4, -1, 5, -9, 2, 6],
    [0, 5, -3, 0, 2, 2, -7, 1],
    [2, 9, 0, 3, -4, 1, 1, 5],
    [5, -128, 127, 255, -1, i32::MIN, i32::MAX, 77],
];

/// What the host gives for each input. A debug build panics at an overflow, and so has nothing to say of that input.
fn answers(host: fn(&[i32], &mut [i32])) -> Vec<([i32; 8], [i32; 8])> {
    let answer = |x: [i32; 8]| {
        let mut o = [0; 8];
        std::panic::catch_unwind(move || (host(&x, &mut o), (x, o)).1).ok()
    };
    let answers: Vec<_> = INPUTS.into_iter().filter_map(answer).collect();
    assert!(answers.len() + 1 >= INPUTS.len(), "only the last input may overflow");
    answers
}

fn right(kernel: Case, host: fn(&[i32], &mut [i32])) {
    let (stream, kernel) = super::load(kernel);
    for (x, expected) in answers(host) {
        let mut o = stream.zeros([8]).unwrap();
        kernel.launch(&stream, Grid::new(1, 1), (&stream.upload(&x).unwrap(), &mut o)).unwrap();
        assert_eq!(stream.download(&o).unwrap(), expected, "for {x:?}");
    }
}

/// The text runs on the host, and the kernel's error has `message` and points at `code`.
fn refused(kernel: Case, host: fn(&[i32], &mut [i32]), source: &str, code: &str, message: &str) {
    answers(host);
    let error = kernel.mlir().expect_err("it is not refused");
    let line = source.lines().nth(error.location().line as usize - 1).unwrap_or_default();
    let pointed_at = line.get(error.location().column as usize - 1..).unwrap_or_default();
    assert!(error.message().contains(message) && pointed_at.starts_with(code), "{error}\nat: {pointed_at}");
}

macro_rules! cases {
    ($($file:ident)*) => {$(
        #[allow(warnings, clippy::all, reason = "the cases do odd things on purpose")]
        mod $file {
            const SOURCE: &str = include_str!(concat!(env!("OUT_DIR"), "/", stringify!($file), ".rs"));
            include!(concat!(env!("OUT_DIR"), "/", stringify!($file), ".rs"));
        }
    )*};
}

cases!(ordinary references comptime order);
