//! Direct launches, and the checks on their arguments.

use mosaic::Status;
use mosaic::runtime::{Arg, Grid, TensorMap, TensorMapOptions, View};

use super::{Fixture, refusal};

#[test]
fn a_kernel_gets_offsets_and_strides() {
    let f = Fixture::new();
    let from = f.stream.upload(&[0, 1, 2, 3, 4, 5]).unwrap().reshape([2, 3]).unwrap();
    let mut to = f.stream.zeros::<i32, 2>([3, 3]).unwrap();
    let turned = from.view().transpose().reverse(0).unwrap();
    let mut right = to.view_mut().slice(1, 1..).unwrap();
    f.launch("copy", Grid::new(3, 2), &[turned.raw().into(), right.raw().into()]).unwrap();
    assert_eq!(f.stream.download(&to).unwrap(), [0, 2, 5, 0, 1, 4, 0, 0, 3]);
}

#[test]
fn each_kind_of_launch_runs() {
    let f = Fixture::new();
    let (mut data, grid) = (f.stream.zeros::<i32, 1>([512]).unwrap(), Grid::covering(512, 32));
    f.add("add", Grid::new([4, 0], 32), &mut data, 1).unwrap();
    f.add("add", grid.cluster(2), &mut data, 10).unwrap();
    f.add("add", grid.cluster(16), &mut data, 100).unwrap();
    f.add("add", grid.cooperative(), &mut data, 1000).unwrap();
    (0..8).for_each(|_| f.add("add_after", grid.programmatic(), &mut data, 10_000).unwrap());
    assert_eq!(f.stream.download(&data).unwrap(), [81_110; 512]);
}

#[test]
fn all_of_the_shared_memory_just_works() {
    let f = Fixture::new();
    let (mut data, bytes) = (f.stream.upload(&[42, 0]).unwrap(), f.stream.device().info().max_shared_bytes);
    let grid = Grid::new(1, 1).shared_bytes(bytes);
    f.launch("through_shared", grid, &[data.view_mut().raw().into(), Arg::scalar(bytes - 4)]).unwrap();
    assert_eq!(f.stream.download(&data).unwrap(), [42, 42]);
}

#[test]
fn a_tensor_map_describes_a_strided_view() {
    let f = Fixture::new();
    let matrix = f.stream.upload(&(0..16 * 32).collect::<Vec<i32>>()).unwrap().reshape([16, 32]).unwrap();
    let part = matrix.view().slice(0, 2..12).unwrap().slice(1, 4..22).unwrap();
    let map = TensorMap::new(f.stream.device(), part, [8, 8], TensorMapOptions::default()).unwrap();
    let mut to = f.stream.zeros::<i32, 2>([8, 8]).unwrap();
    let args = &[Arg::TensorMap(&map), Arg::scalar(5usize), Arg::scalar(12usize)];
    f.launch("fetch_box", Grid::new(1, [8, 8]), &[&args[..], &[to.view_mut().raw().into()]].concat()).unwrap();
    let element = |row, column| if row < 10 && column < 18 { (row + 2) * 32 + column + 4 } else { 0 };
    let expected: Vec<i32> = (0..64).map(|index| element(5 + index / 8, 12 + index % 8)).collect();
    assert_eq!(f.stream.download(&to).unwrap(), expected);
}

#[test]
fn arguments_that_do_not_fit_are_refused() {
    let f = Fixture::new();
    let (mut data, floats) = (f.stream.zeros::<i32, 1>([32]).unwrap(), f.stream.zeros::<f32, 1>([32]).unwrap());
    let refused = |kernel: &str, args: &[Arg<'_>], parts: &[&str]| {
        let error = refusal(f.launch(kernel, Grid::new(1, 32), args), Status::INVALID_ARGUMENT, parts);
        assert_eq!(error.kernel(), Some(kernel));
    };
    let (all, one) = (data.view(), Arg::scalar(1));
    let matrix = all.reshape([4, 8]).unwrap();
    refused("add", &[one], &["takes 2 arguments (i32[?], i32), and got 1"]);
    refused("add", &[all.raw().into(), Arg::scalar(1f32)], &["argument 1", "expected i32, and got f32"]);
    refused("add", &[floats.view().raw().into(), one], &["argument 0", "f32[32]"]);
    refused("add", &[matrix.raw().into(), one], &["expected i32[?], and got i32[4, 8]"]);
    refused("add", &[all.step_by(0, 2).unwrap().raw().into(), one], &["contiguous"]);
    refused("fussy", &[all.reshape([8, 4]).unwrap().raw().into()], &["i32[4, ?]"]);
    refused("fussy", &[matrix.slice(1, 1..).unwrap().raw().into()], &["misaligned", "16"]);
    refused("fussy", &[all.slice(0, ..24).unwrap().reshape([4, 6]).unwrap().raw().into()], &["24 bytes"]);
    refused("fussy", &[matrix.step_by(1, 2).unwrap().raw().into()], &["stride 2"]);
    refused("copy", &[matrix.raw().into(), matrix.raw().into()], &["`to`", "read-only"]);
    refusal(f.launch("fussy", Grid::new(1, 64), &[matrix.raw().into()]), Status::INVALID_ARGUMENT, &["32x1x1"]);
    refusal(f.program.kernel("absent"), Status::NOT_FOUND, &["kernels::add"]);

    // SAFETY: it is all of the buffer.
    let alias = unsafe { View::<i32, 2>::from_raw(data.address(), [4, 8], [8, 1]) }.unwrap();
    refused("copy", &[alias.raw().into(), data.view_mut().reshape([4, 8]).unwrap().raw().into()], &["overlaps"]);
    f.assert_a_launch_works();
}
