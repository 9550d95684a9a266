//! What threads do together.

use mosaic::prelude::*;

use super::{compare, load, ptx};

/// Two blocks, each of two warps. A thread's inputs are its block's index and its own.
fn two_blocks() -> (Vec<u32>, Vec<u32>) {
    (vec![0, 1], (0..64).collect())
}

#[test]
fn coordinates_in_three_dimensions() {
    #[kernel]
    fn locate(out: &mut Tensor<usize, 4>) {
        let ([x, y, z], [width, height, depth]) = (thread::global_index_xyz(), grid::threads_xyz());
        out[[z, y, x, 0]] = width + 100 * height + 10_000 * depth + 1_000_000 * grid::blocks();
        out[(z, y, x, 1)] = warp::index() * warp::SIZE + warp::lane();
    }
    let (stream, kernel) = load(locate);
    let mut out = stream.zeros([6, 4, 16, 2]).unwrap();
    kernel.launch(&stream, Grid::new([2, 1, 2], [8, 4, 3]), (&mut out,)).unwrap();
    let expected = (0..6 * 4 * 16).flat_map(|i| [2_060_416, i % 8 + i / 16 % 12 * 8]);
    assert_eq!(stream.download(&out).unwrap(), expected.collect::<Vec<usize>>());
}

#[test]
fn shuffles() {
    compare(two_blocks(), |_, t| (t & 32 | 5) as f64, |_, t| warp::shuffle(t.cast::<f64>(), 37));
    compare(two_blocks(), |_, t| (t ^ 9) as u8, |_, t| warp::shuffle_xor(t.cast::<u8>(), 9));
    compare(two_blocks(), |_, t| if t % 32 < 3 { t } else { t - 3 }, |_, t| warp::shuffle_up(t, 3));
    compare(two_blocks(), |_, t| if t % 32 > 28 { t } else { t + 3 }, |_, t| warp::shuffle_down(t, 3));
}

#[test]
fn votes() {
    compare(two_blocks(), |_, t| if t < 32 { !0 } else { 0xff }, |_, t| warp::ballot(t.lt(40)));
    let traced = |_, t: Val<u32>| warp::any(t.eq(40)).cast::<u8>() + 2 * warp::all(t.ne(40)).cast::<u8>();
    compare(two_blocks(), |_, t| if t < 32 { 2 } else { 1 }, traced);
}

#[test]
fn reductions() {
    let traced = |_, t: Val<u32>| warp::sum(t) + 10_000 * warp::max(t - 1) + warp::min(t.cast::<i32>() - 1).cast();
    let host = |_, t: u32| if t < 32 { 495u32.wrapping_sub(10_000) } else { 1520 + 620_000 + 31 };
    compare(two_blocks(), host, traced);
    let traced = |b: Val<u32>, t: Val<u32>| block::sum((b + t).cast::<f32>()) + block::min(-t.cast::<f32>());
    compare(two_blocks(), |b, _| (2016 + 64 * b - 63) as f32, traced);
}

#[test]
fn barriers_in_a_loop_with_swapped_buffers() {
    #[device]
    fn prefix_sum(_block: u32, value: u32) -> u32 {
        let (mut from, mut to) = (Shared::<u32, 1>::new([64]), Shared::<u32, 1>::new([64]));
        let (i, mut distance) = (thread::index(), 1);
        from[i] = value;
        block::sync();
        while distance < block::size() {
            to[i] = from[i] + if i >= distance { from[i - distance] } else { 0 };
            block::sync();
            (from, to) = (to, from);
            distance *= 2;
        }
        from[i].max(0)
    }
    compare(two_blocks(), |_, t| t * (t + 1) / 2, prefix_sum);
}

#[test]
fn atomics() {
    #[kernel]
    fn contend(ints: &mut Tensor<i32, 1>, floats: &mut Tensor<f32, 1>, tickets: &mut Tensor<u32, 1>) {
        let i = thread::global_index() as i32;
        tickets[ints.atomic_add(0, 1) as usize] = 1;
        ints.atomic_max(1, i - 100);
        ints.atomic_min(2, -i);
        ints.atomic_or(3, 1 << (i % 7));
        ints.atomic_and(4, !(1 << (i % 3)));
        ints.atomic_xor(5, i + 1);
        if ints.atomic_compare_swap(6, 0, 9) == 0 && ints.atomic_swap(7, 4) == 0 {
            ints.atomic_add(8, 1);
        }
        grid::fence();
        warp::sync();
        floats.atomic_add(0, 0.5);
        floats.atomic_max(1, i as f32);
    }
    let (stream, kernel) = load(contend);
    let mut ints = stream.upload(&[0, -500, 0, 0, 255, 0, 0, 0, 0]).unwrap();
    let (mut floats, mut tickets) = (stream.zeros([2]).unwrap(), stream.zeros([128]).unwrap());
    kernel.launch(&stream, Grid::new(2, 64), (&mut ints, &mut floats, &mut tickets)).unwrap();
    assert_eq!(stream.download(&ints).unwrap(), [128, 27, -127, 127, 248, 128, 9, 4, 1]);
    assert_eq!(stream.download(&floats).unwrap(), [64.0, 127.0]);
    assert_eq!(stream.download(&tickets).unwrap(), [1; 128]);
}

#[test]
fn printing_and_launch_demands_reach_the_ptx() {
    #[kernel(threads = 64, cluster = 2)]
    fn greet(#[comptime] name: &str, x: f16, flag: bool) {
        println!("{name}: {} 100% {x:.2} {{{flag}}}", thread::index() as i8);
    }
    assert!(greet("hi").mlir().unwrap().contains(r#""hi: %lld 100%% %.2f {%llu}\0A""#));
    let text = ptx(greet("hi"));
    assert!(text.contains("vprintf") && text.contains("ntid 64") && text.contains(".reqnctapercluster 2"), "{text}");
}

#[test]
fn a_kernel_that_starts_early_sees_the_results_of_the_one_before() {
    #[kernel]
    fn reversed(x: &Tensor<u32>, y: &mut Tensor<u32>) {
        grid::start_next();
        grid::wait_for_previous();
        y[thread::global_index()] = x[x.len() - 1 - thread::global_index()] + 1;
    }
    let (stream, kernel) = load(reversed);
    let [mut x, mut y] = [(); 2].map(|()| stream.upload(&Vec::from_iter(0..1024u32)).unwrap());
    for _ in 0..20 {
        kernel.launch(&stream, Grid::new(8, 128).programmatic(), (&x, &mut y)).unwrap();
        std::mem::swap(&mut x, &mut y);
    }
    assert_eq!(stream.download(&x).unwrap(), Vec::from_iter(20..1044));
    assert!(super::ptx(reversed).contains("griddepcontrol.wait"));
}
