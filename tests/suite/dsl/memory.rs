//! Tensors, views and launches.

use mosaic::prelude::*;
use mosaic::runtime::View;

use super::{load, ptx};
use crate::heap;

#[test]
fn strides_of_any_rank() {
    #[kernel]
    fn add<const N: usize>(from: &Tensor<i32, N>, scalar: &Tensor<i32, 0>, to: &mut Tensor<i32, N>) {
        let mut rest = thread::global_index();
        if rest >= to.len() {
            return;
        }
        let mut at = [0; N];
        for axis in 0..N {
            (at[axis], rest) = (rest % to.dim(axis), rest / to.dim(axis));
        }
        to[at] += from[at] + scalar[()];
    }
    let (stream, kernel) = load(add::<3>);
    let from = stream.upload(&[0, 1, 2, 3, 4, 5]).unwrap().reshape([3, 1, 2]).unwrap();
    let scalar = stream.upload(&[10]).unwrap().reshape([]).unwrap();
    let mut to = stream.zeros([2, 2, 3]).unwrap();
    let view = from.view().broadcast(1, 2).unwrap().transpose().reverse(2).unwrap();
    kernel.launch(&stream, Grid::new(1, 32), (view, &scalar, &mut to)).unwrap();
    assert_eq!(stream.download(&to).unwrap(), [14, 12, 10, 14, 12, 10, 15, 13, 11, 15, 13, 11]);
}

#[test]
fn offsets_past_two_to_the_31() {
    #[kernel]
    fn read(far: &Tensor<u8, 2>, row: usize, out: &mut Tensor<u8, 1>) {
        out[0] = far[(row, 1)];
    }
    let (stream, kernel) = load(read);
    // The view reaches far below `near`, so `out` must lie above it.
    let mut buffers = [(); 2].map(|()| stream.upload(&[5u8, 6]).unwrap());
    buffers.sort_by_key(|buffer| buffer.address());
    let [near, mut out] = buffers;
    for (rows, stride) in [(4, 1usize << 30), (1 << 32 | 4, 2)] {
        let base = near.address().wrapping_sub(((rows - 1) * stride) as u64);
        // SAFETY: only the last row is read, and that is `near`.
        let far = unsafe { View::from_raw(base, [rows, 2], [stride as isize, 1]) }.unwrap();
        stream.fill(&mut out, 0).unwrap();
        kernel.launch(&stream, Grid::new(1, 1), (far, rows - 1, &mut out)).unwrap();
        assert_eq!(stream.download(&out).unwrap(), [6, 0]);
    }
}

#[kernel]
fn reverse_vectors(from: &Tensor<f16, 2, Aligned>, to: &mut Tensor<f16, 2, Aligned>) {
    let (mut staged, row) = (Shared::<f16, 2>::new([2, 8]), thread::index());
    staged.store_vector((row, 0), from.load_vector::<8>((row, 0)));
    block::sync();
    let mut items = staged.load_vector::<8>((1 - row, 0));
    items.reverse();
    to.store_vector((row, 0), items);
}

#[test]
fn vectors_in_global_and_shared_memory() {
    assert!(ptx(reverse_vectors).contains("ld.shared.v"));
    let (stream, kernel) = load(reverse_vectors);
    let numbers: Vec<f16> = (0..16u8).map(f16::from).collect();
    let (from, mut to) = (stream.upload(&numbers).unwrap().reshape([2, 8]).unwrap(), stream.zeros([2, 8]).unwrap());
    kernel.launch(&stream, Grid::new(1, 2), (&from, &mut to)).unwrap();
    assert!(stream.download(&to).unwrap().iter().eq(numbers.iter().rev()));
}

#[test]
fn a_launch_refuses_misaligned_and_overlapping_views() {
    let (stream, kernel) = load(reverse_vectors);
    let (wide, odd) = (stream.zeros::<f16, 2>([2, 16]).unwrap(), stream.zeros::<f16, 2>([2, 9]).unwrap());
    let mut to = stream.zeros([2, 8]).unwrap();
    // SAFETY: the launch that gets it is refused.
    let same = unsafe { View::from_raw(to.address(), [2, 8], [8, 1]) }.unwrap();
    for (view, reason) in [
        (wide.view().slice(1, 1..9).unwrap(), "is misaligned"),
        (odd.view(), "axis 0 is misaligned"),
        (wide.view().step_by(1, 2).unwrap(), "has the stride 2"),
        (same, "overlaps argument 0 (`from`)"),
    ] {
        let error = kernel.launch(&stream, Grid::new(1, 2), (view, &mut to)).unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
    }
}

#[test]
fn grouped_parameters_and_unchecked_access() {
    #[kernel]
    unsafe fn mix((negate, scale): (bool, i8), inputs: [&Tensor<i64, 1, UnitStride>; 2], out: &mut Tensor<i64, 1>) {
        // SAFETY: the caller's promise that no tensor is empty.
        unsafe {
            let sum = (inputs[0].load_unchecked(0) + inputs[1].load_unchecked(0)) * scale as i64;
            out.store_unchecked(0, if negate { -sum } else { sum });
        }
    }
    // SAFETY: the one launch has no empty tensor.
    let definition = unsafe { mix() };
    assert!(!definition.mlir().unwrap().contains("mosaic.assert"));
    let (stream, kernel) = load(definition);
    let [a, b, mut out] = [3i64, 4, 0].map(|value| stream.upload(&[value]).unwrap());
    kernel.launch(&stream, Grid::new(1, 1), ((true, -2), [&a, &b], &mut out)).unwrap();
    assert_eq!(stream.download(&out).unwrap(), [14]);
}

#[test]
fn a_typed_launch_allocates_nothing() {
    // A launch does allocate while any thread of the process profiles.
    if crate::support::ran_in_a_process_of_its_own() {
        return;
    }
    let (stream, kernel) = load(reverse_vectors);
    let (from, mut to) = (stream.zeros([2, 8]).unwrap(), stream.zeros([2, 8]).unwrap());
    // The simulator allocates to run a block, so there the launch has none.
    let grid = Grid::new(usize::from(stream.cuda_stream().is_some()), 2);
    let before = heap::allocations();
    kernel.launch(&stream, grid, (&from, &mut to)).unwrap();
    assert_eq!(heap::allocations(), before);
}

#[test]
fn more_than_48_kib_of_shared_memory() {
    const WORDS: usize = 25_000;
    #[device]
    fn neighbour(_block: u32, value: u32) -> u32 {
        let mut large = Shared::<u32, 1>::new([WORDS]);
        large[WORDS - 1 - thread::index()] = value;
        block::sync();
        large[WORDS - 1 - (thread::index() ^ 1)]
    }
    super::compare((vec![0], (0..32).collect()), |_, value| value ^ 1, neighbour);
}
