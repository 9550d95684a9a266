//! The examples' kernels, on ragged sizes and odd views.

#[path = "../../../examples/histogram/kernels.rs"]
pub mod histogram;
#[path = "../../../examples/reduction/kernels.rs"]
pub mod reduction;
#[path = "../../../examples/saxpy/kernels.rs"]
mod saxpy;
#[path = "../../../examples/transpose/kernels.rs"]
pub mod transpose;

use mosaic::prelude::*;

use super::{load, ptx};

fn ramp(n: usize) -> Vec<f32> {
    (0..n).map(|i| i as f32).collect()
}

#[test]
fn saxpy_takes_any_stride() {
    let (stream, kernel) = load(saxpy::saxpy);
    let (x, mut y) = (stream.upload(&ramp(300)).unwrap(), stream.upload(&ramp(600)).unwrap());
    let views = (2.0, x.view().reverse(0).unwrap(), y.view_mut().step_by(0, 2).unwrap());
    kernel.launch(&stream, Grid::covering(300, 128), views).unwrap();
    let expected: Vec<f32> = (0..600).map(|i| if i % 2 == 0 { 598.0 } else { i as f32 }).collect();
    assert_eq!(stream.download(&y).unwrap(), expected);
}

#[test]
fn vector_saxpy_handles_every_tail() {
    let text = ptx(saxpy::saxpy_vectors);
    let count = |op: &str| text.lines().filter(|line| line.contains(op) && line.contains(".v")).count();
    assert_eq!((count("ld.global"), count("st.global") > 0), (2, true), "{text}");

    let (stream, kernel) = load(saxpy::saxpy_vectors);
    for n in [0usize, 1, 3, 4, 5, 1022, 1024] {
        let (x, mut y) = (stream.upload(&ramp(n)).unwrap(), stream.upload(&ramp(n)).unwrap());
        kernel.launch(&stream, Grid::covering(n.div_ceil(saxpy::WIDTH), 64), (2.0, &x, &mut y)).unwrap();
        assert_eq!(stream.download(&y).unwrap(), ramp(n).iter().map(|x| 3.0 * x).collect::<Vec<_>>());
    }
}

#[test]
fn reduction_sums() {
    for threads in [32, 256] {
        let (stream, kernel) = load(reduction::sum::<f32>(threads));
        let (x, mut total) = (stream.upload(&ramp(3001)).unwrap(), stream.zeros([1]).unwrap());
        kernel.launch(&stream, Grid::new(3, threads), (&x, &mut total)).unwrap();
        assert_eq!(stream.download(&total).unwrap(), [3001.0 * 1500.0]);
    }
    assert_eq!(reduction::sum::<f32>(48).mlir().unwrap_err().message(), "a block cannot have 48 threads");
}

#[test]
fn transpose_handles_ragged_tiles() {
    let (stream, kernel) = load(transpose::transpose::<f32>);
    let from = stream.upload(&ramp(45 * 70)).unwrap().reshape([45, 70]).unwrap();
    let mut to = stream.zeros([70, 45]).unwrap();
    kernel.launch(&stream, Grid::new([3, 2], [transpose::TILE, transpose::ROWS]), (&from, &mut to)).unwrap();
    assert_eq!(stream.download(&to).unwrap(), (0..45 * 70).map(|i| (i % 45 * 70 + i / 45) as f32).collect::<Vec<_>>());

    let error = kernel.launch(&stream, Grid::new(1, 256), (&from, &mut to)).unwrap_err();
    assert!(error.to_string().contains("compiled for a block of 32x8x1"), "{error}");
}

#[test]
fn histogram_counts() {
    let (stream, kernel) = load(histogram::histogram);
    let data: Vec<u8> = (0..5000u32).map(|i| (i * i / 3) as u8).collect();
    let (bytes, mut counts) = (stream.upload(&data).unwrap(), stream.zeros([histogram::BINS]).unwrap());
    kernel.launch(&stream, Grid::new(3, histogram::BINS), (&bytes, &mut counts)).unwrap();
    let expected: Vec<u32> = (0..=255).map(|bin| data.iter().filter(|&&byte| byte == bin).count() as u32).collect();
    assert_eq!(stream.download(&counts).unwrap(), expected);
}
