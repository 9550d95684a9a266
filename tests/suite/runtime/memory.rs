//! Buffers, views, copies, fills, pinned memory and events.

use mosaic::runtime::{Buffer, Device, Stream, View, ViewMut};
use mosaic::{Element, Status};

use super::refusal;
use crate::support;

const SHAPE: [usize; 3] = [3, 4, 5];

fn counting(stream: &Stream) -> Buffer<i32, 3> {
    stream.upload(&(0..60).collect::<Vec<i32>>()).unwrap().reshape(SHAPE).unwrap()
}

/// Cuts, steps, reverses and permutes as `seed` says. Gives too where in the buffer each element of the result lies.
fn scramble<A>(mut view: View<'_, i32, 3, A>, mut seed: usize) -> (View<'_, i32, 3, A>, Vec<usize>) {
    let mut pick = |choices: usize| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 33) % choices
    };
    let mut offsets: [Vec<usize>; 3] = [0, 1, 2].map(|axis| (0..SHAPE[axis]).map(|i| i * [20, 5, 1][axis]).collect());
    for (axis, offsets) in offsets.iter_mut().enumerate() {
        let (start, step) = (pick(2), 1 + pick(3) / 2);
        view = view.slice(axis, start..).unwrap().step_by(axis, step).unwrap();
        *offsets = offsets[start..].iter().copied().step_by(step).collect();
        if pick(4) == 0 {
            view = view.reverse(axis).unwrap();
            offsets.reverse();
        }
    }
    let order = [[0, 1, 2], [0, 1, 2], [1, 0, 2], [2, 0, 1], [0, 2, 1]][pick(5)];
    let outer_sum = |sums: Vec<usize>, axis: usize| {
        sums.iter().flat_map(|sum| offsets[axis].iter().map(move |offset| sum + offset)).collect()
    };
    (view.permute(order).unwrap(), order.into_iter().fold(vec![0], outer_sum))
}

#[test]
fn strided_reads_writes_fills_and_copies_touch_the_right_elements() {
    let stream = support::stream();
    for seed in 0..60 {
        let mut buffer = counting(&stream);
        let (view, places) = scramble(buffer.view(), seed);
        let values: Vec<i32> = places.iter().map(|&place| place as i32).collect();
        assert_eq!(stream.download(&view).unwrap(), values, "read {view:?}");
        let mut dense = stream.zeros::<i32, 3>(view.shape()).unwrap();
        stream.copy(&mut dense, &view).unwrap();
        assert_eq!(stream.download(&dense).unwrap(), values, "copy from {view:?}");

        let with = |new: &dyn Fn(i32) -> i32| -> Vec<i32> {
            (0..60).map(|old| if values.contains(&old) { new(old) } else { old }).collect()
        };
        stream.fill(&mut scramble(buffer.view_mut(), seed).0, -1).unwrap();
        assert_eq!(stream.download(&buffer).unwrap(), with(&|_| -1), "fill, seed {seed}");
        let negated: Vec<i32> = values.iter().map(|value| -value).collect();
        stream.write(&mut scramble(buffer.view_mut(), seed).0, &negated).unwrap();
        assert_eq!(stream.download(&buffer).unwrap(), with(&|old| -old), "write, seed {seed}");
        stream.copy(&mut scramble(buffer.view_mut(), seed).0, &dense).unwrap();
        assert_eq!(stream.download(&buffer).unwrap(), with(&|old| old), "copy to, seed {seed}");
    }
}

#[test]
fn fills_work_for_every_element_size() {
    fn check<T: Element>(stream: &Stream, value: T) {
        let (mut buffer, zero) = (stream.zeros::<T, 1>([7]).unwrap(), T::zeroed());
        stream.fill(&mut buffer.view_mut().slice(0, 1..).unwrap().step_by(0, 3).unwrap(), value).unwrap();
        stream.fill(&mut buffer.view_mut().slice(0, 5..).unwrap(), value).unwrap();
        assert_eq!(stream.download(&buffer).unwrap(), [zero, value, zero, zero, value, value, value]);
    }
    let stream = support::stream();
    check(&stream, 0xabu8);
    check(&stream, mosaic::f16::from_f32(1.5));
    check(&stream, -2.5f32);
    check(&stream, 0x0123_4567_89ab_cdefu64);
    check(&stream, -1i64);
}

#[test]
fn views_split_broadcast_and_may_be_empty() {
    let stream = support::stream();
    let mut buffer = stream.upload(&[1, 2, 3, 4]).unwrap();
    let (mut left, right) = buffer.view_mut().split_at(0, 2).unwrap();
    stream.copy(&mut left, &right.reverse(0).unwrap()).unwrap();
    let rows = buffer.view().reshape([1, 4]).unwrap().broadcast(0, 2).unwrap();
    assert_eq!(stream.download(&rows).unwrap(), [4, 3, 3, 4, 4, 3, 3, 4]);

    let mut empty = stream.zeros::<f32, 2>([0, 3]).unwrap();
    stream.write(&mut empty, &[]).unwrap();
    assert!(stream.download(&empty).unwrap().is_empty());
    assert_eq!(stream.download(&stream.zeros::<i32, 0>([]).unwrap()).unwrap(), [0]);
}

#[test]
fn bad_views_and_copies_are_refused() {
    let stream = support::stream();
    let (mut buffer, invalid) = (counting(&stream), Status::INVALID_ARGUMENT);
    refusal(buffer.view().slice(1, 2..5), invalid, &["2..5", "size 4"]);
    refusal(buffer.view().slice(3, ..), invalid, &["no axis 3"]);
    refusal(buffer.view().step_by(0, 0), invalid, &["zero"]);
    refusal(buffer.view().permute([0, 0, 1]), invalid, &["once"]);
    refusal(buffer.view().reshape([7]), invalid, &["differ"]);
    refusal(buffer.view().transpose().reshape([60]), invalid, &["not contiguous"]);
    refusal(stream.write(&mut buffer, &[0; 59]), invalid, &["59", "[3, 4, 5]"]);
    refusal(stream.copy(&mut buffer, &counting(&stream).view().transpose()), invalid, &["[5, 4, 3]"]);
    refusal(stream.zeros::<f64, 2>([usize::MAX, 2]), Status::OUT_OF_MEMORY, &["more than any memory"]);

    let address = buffer.address();
    // SAFETY: all of these lie in the buffer.
    unsafe {
        refusal(View::<i32>::from_raw(address + 2, [4], [1]), invalid, &["misaligned"]);
        refusal(ViewMut::<i32, 2>::from_raw_mut(address, [4, 4], [2, 1]), invalid, &["overlap itself"]);
        let mut shifted = ViewMut::<i32>::from_raw_mut(address + 4, [8], [1]).unwrap();
        refusal(stream.copy(&mut shifted, &View::from_raw(address, [8], [1]).unwrap()), invalid, &["overlap"]);
    }
}

#[test]
fn pinned_memory_waits_for_its_own_copies() {
    let first = support::stream();
    let (second, len) = (first.device().stream().unwrap(), 1 << 20);
    let mut pinned = first.device().pinned::<u32>(len).unwrap();
    assert!(pinned.as_slice().unwrap().iter().all(|&value| value == 0));
    let (mut from, mut to) = (first.zeros::<u32, 1>([len]).unwrap(), second.zeros::<u32, 1>([len]).unwrap());
    first.fill(&mut from, 7).unwrap();
    first.read_async(&mut pinned, &from).unwrap();
    second.write_async(&mut to, &mut pinned).unwrap();
    pinned.as_mut_slice().unwrap().fill(9);
    assert!(second.download(&to).unwrap().iter().all(|&value| value == 7));
    assert!(first.device().pinned::<f32>(0).unwrap().as_slice().unwrap().is_empty());
}

#[test]
fn an_event_orders_two_streams() {
    let first = support::stream();
    let second = first.device().stream().unwrap();
    let mut data = first.zeros::<u32, 1>([1 << 20]).unwrap();
    let start = first.record().unwrap();
    (1..=20).for_each(|value| first.fill(&mut data, value).unwrap());
    let filled = first.record().unwrap();
    second.wait(&filled).unwrap();
    assert!(second.download(&data).unwrap().iter().all(|&value| value == 20));
    assert!(filled.is_done().unwrap());
    assert!(!filled.since(&start).unwrap().is_zero() && start.since(&filled).unwrap().is_zero());
}

/// The driver's header says only that they may.
#[test]
#[ignore = "needs a GPU"]
fn freeing_waits_for_the_work_that_was_submitted() {
    let stream = Device::cuda(0).unwrap().stream().unwrap();
    let (mut large, small) = (stream.zeros::<u32, 1>([1 << 28]).unwrap(), stream.zeros::<u32, 1>([1]).unwrap());
    let pinned = stream.device().pinned::<u32>(1).unwrap();
    for owner in [Box::new(small) as Box<dyn Send>, Box::new(pinned)] {
        (0..200).for_each(|value| stream.fill(&mut large, value).unwrap());
        let filled = stream.record().unwrap();
        drop(owner);
        assert!(filled.is_done().unwrap());
    }
}

#[test]
fn a_raw_view_overlaps_its_own_copy() {
    let stream = support::stream();
    let mut data = stream.upload(&[1, 2]).unwrap();
    let mut view = data.view_mut();
    let raw = view.raw();
    refusal(stream.copy_raw(raw, raw), Status::INVALID_ARGUMENT, &["overlap"]);
}
