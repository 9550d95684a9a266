//! Indices of any type, and parts of tensors.

use mosaic::compiler::{self, Options, Source};
use mosaic::prelude::*;

use super::load;

#[test]
fn an_index_has_any_integer_type_and_is_not_negative() {
    #[kernel]
    fn pick(row: i8, column: u8, item: i64, x: &Tensor<i32, 2>, out: &mut Tensor<i32>) {
        let mut items = [10, 20, 30];
        items[item] += 1;
        out[item as u16] = x[(row, column)] + x[[item, item]] + items[item as i32];
        out.atomic_add(row, 1000);
    }
    let (stream, kernel) = load(pick);
    let x = stream.upload(&Vec::from_iter(0..300 * 250)).unwrap().reshape([300, 250]).unwrap();
    let mut out = stream.zeros([3]).unwrap();
    kernel.launch(&stream, Grid::new(1, 1), (1, 200, 2, &x, &mut out)).unwrap();
    assert_eq!(stream.download(&out).unwrap(), [0, 1000, 450 + 502 + 31]);
    for (row, item, message) in [
        (-1, 0, "index -1 is out of bounds for axis 0 of size 300"),
        (0, -2, "index -2 is out of bounds for length 3"),
        (0, 1 << 32, "index 4294967296 is out of bounds for length 3"),
    ] {
        kernel.launch(&stream, Grid::new(1, 1), (row, 0, item, &x, &mut out)).unwrap();
        let error = stream.synchronize().unwrap_err().to_string();
        assert!(error.contains(message) && error.contains("dsl/views.rs"), "{error}");
    }
}

#[device]
fn total(line: &Tensor<i32>) -> i32 {
    let mut sum = 0;
    for i in 0..line.len() {
        sum += line[i];
    }
    sum
}

#[device]
fn bump(line: &mut Tensor<i32>, at: usize) {
    line.atomic(at, MemoryScope::Device).fetch_add(10_000, MemoryOrder::Relaxed);
}

#[kernel(threads = 32)]
fn parts([plane, start, length]: [i32; 3], x: &Tensor<i32, 3>, out: &mut Tensor<i32, 2>) {
    let (matrix, i, mut staged) = (x.select(1, plane), thread::index(), Shared::<i32, 2>::new([32, 3]));
    let (band, mut column) = (matrix.narrow(1, start, length), out.select_mut(1, 2));
    let sums = band.load_tile([4, 16], (0, 0)).row_sum();
    staged.select_mut(1, 1)[i] = if i < band.dim(0) { total(&band.select(0, i)) } else { 0 };
    block::sync();
    for at in (i..column.len()).step_by(32) {
        column[at] = staged.narrow(0, 0, 4)[(at, 1)];
        bump(&mut column, at);
    }
    if i == 0 {
        bump(&mut out.select_mut(0, 0), 1);
    }
    let mut corner = out.narrow_mut(0, 1, 2);
    corner.store_tile((0, 0), sums);
}

#[test]
fn parts_of_parts_have_their_own_edges() {
    let (stream, kernel) = load(parts);
    let element = |i: i32, j: i32, k: i32| (i * 35 + j * 7 + k).pow(2) % 101;
    let all = Vec::from_iter((0..4 * 5 * 7).map(|at| element(0, 0, at)));
    let (x, mut out) = (stream.upload(&all).unwrap().reshape([4, 5, 7]).unwrap(), stream.zeros([4, 3]).unwrap());
    kernel.launch(&stream, Grid::new(1, 32), ([3, 2, 4], x.view().reverse(0).unwrap(), &mut out)).unwrap();
    let sum = |row: i32| (2..6).map(|k| element(3 - row, 3, k)).sum::<i32>();
    let wanted = (0..4)
        .flat_map(|row| [if row % 3 == 0 { 0 } else { sum(row - 1) }, 10_000 * i32::from(row == 0), 10_000 + sum(row)]);
    assert_eq!(stream.download(&out).unwrap(), Vec::from_iter(wanted));

    for (numbers, message) in [
        ([5, 0, 1], "index 5 is out of bounds for axis 1 of size 5"),
        ([0, 4, 4], "4 elements from index 4 on do not fit axis 1, of size 7"),
        ([0, -1, 2], "2 elements from index -1 on do not fit"),
        ([0, 2, -1], "-1 elements from index 2 on do not fit"),
    ] {
        kernel.launch(&stream, Grid::new(1, 32), (numbers, &x, &mut out)).unwrap();
        let error = stream.synchronize().unwrap_err().to_string();
        assert!(error.contains(message) && error.contains("dsl/views.rs"), "{error}");
    }
}

#[test]
fn a_part_keeps_its_layout_or_is_refused() {
    #[kernel]
    fn read(#[comptime] axis: usize, start: u32, x: &Tensor<f32, 2, Aligned>, out: &mut Tensor<f32, 1, Aligned>) {
        out.store_vector(0, x.narrow(1, start, 4).select(axis, 1).load_vector::<4>(0));
    }
    assert!(read(1).mlir().unwrap_err().to_string().contains("would lose its layout"));
    assert!(read(2).mlir().unwrap_err().to_string().contains("has no axis 2"));
    let (stream, kernel) = load(read(0));
    let x = stream.upload(&Vec::from_iter((0..16u8).map(f32::from))).unwrap().reshape([2, 8]).unwrap();
    let mut out = stream.zeros([4]).unwrap();
    kernel.launch(&stream, Grid::new(1, 1), (4, &x, &mut out)).unwrap();
    assert_eq!(stream.download(&out).unwrap(), [12.0, 13.0, 14.0, 15.0]);
    kernel.launch(&stream, Grid::new(1, 1), (2, &x, &mut out)).unwrap();
    assert!(stream.synchronize().unwrap_err().to_string().contains("cannot start at index 2"));
}

#[test]
fn a_product_of_parts_is_right_and_is_pipelined_if_only_leading_axes_are_fixed() {
    #[device]
    fn multiply(a: &Tensor<bf16, 2>, b: &Tensor<bf16, 2>, c: &mut Tensor<f32, 2>) {
        let mut sums = Tile::zeros([64, 64]);
        for k in (0..a.dim(1)).step_by(32) {
            sums = dot(a.load_tile([64, 32], (0, k)), b.load_tile([32, 64], (k, 0)), sums);
        }
        c.store_tile((0, 0), sums);
    }
    #[kernel(threads = 128)]
    fn batched(#[comptime] depth: Option<usize>, a: &Tensor<bf16, 4>, b: &Tensor<bf16, 3>, c: &mut Tensor<f32, 3>) {
        let (batch, last) = (block::index(), a.select(1, 1));
        let (a, b, mut c) = (last.select(0, batch), b.select(0, batch), c.select_mut(0, batch));
        match depth {
            Some(depth) => multiply(&a.narrow(1, 3, depth), &b.narrow(0, 3, depth), &mut c),
            None => multiply(&a, &b, &mut c),
        }
    }
    let [m, n, k] = [40, 48, 72];
    let number = |at: usize| (at * at % 7) as f32 - 3.0;
    for depth in [None, Some(41)] {
        let source = Source::new("traced.mlir", batched(depth).mlir().unwrap());
        let notes = format!("{:?}", compiler::compile(&source, &Options::default()).unwrap().diagnostics);
        assert_eq!([notes.contains("is pipelined"), !notes.contains("not pipelined")], [depth.is_none(); 2], "{notes}");

        let (stream, kernel) = load(batched(depth));
        let upload = |count: usize| stream.upload(&Vec::from_iter((0..count).map(number).map(bf16::from_f32))).unwrap();
        let (a, b) = (upload(4 * m * k).reshape([2, 2, m, k]).unwrap(), upload(2 * k * n).reshape([2, k, n]).unwrap());
        let mut c = stream.zeros([2, m, n]).unwrap();
        kernel.launch(&stream, Grid::new(2, 128), (&a, &b, &mut c)).unwrap();
        let element = |at: usize| {
            let (batch, row, column) = (at / (m * n), at / n % m, at % n);
            let term = |i: usize| number(((2 * batch + 1) * m + row) * k + i) * number((batch * k + i) * n + column);
            depth.map_or(0..k, |depth| 3..3 + depth).map(term).sum::<f32>()
        };
        assert_eq!(stream.download(&c).unwrap(), Vec::from_iter((0..2 * m * n).map(element)));
    }
}
