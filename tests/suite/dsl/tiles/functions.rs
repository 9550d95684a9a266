//! Scans in each direction, argmax, and reductions and scans by a function.

use super::*;

/// `x * scale + shift`. Composing two does not commute.
#[device]
#[derive(Clone, Copy)]
struct Affine {
    scale: Tile<i32>,
    shift: Tile<i32>,
}

fn compose(first: Affine, second: Affine) -> Affine {
    Affine { scale: first.scale * second.scale, shift: first.shift * second.scale + second.shift }
}

/// The shift of each running composition.
fn shifts<'a>(line: impl Iterator<Item = &'a i32>) -> Vec<i32> {
    let next = |shift: &mut i32, x: &i32| {
        *shift = shift.wrapping_mul(2 * x + 3).wrapping_add(x + 1);
        Some(*shift)
    };
    line.scan(0, next).collect()
}

#[test]
fn functions_keep_the_order_and_leave_out_what_is_absent() {
    for ((scope, threads), (axis, size, across, present)) in SCOPES.into_iter().cycle().zip(LINES) {
        let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
            let tile = x.load_tile(scope.tile(oriented(axis, size, across)), (0, 0));
            let steps = Affine { scale: 2 * tile + 3, shift: tile + 1 };
            let (least, greatest) =
                reduce_commutative(((tile + 20).cast::<u8>(), tile.cast::<f64>() - 20.0), axis, |a, b| {
                    (a.0.min(b.0), a.1.max(b.1))
                });
            let [up, down, all] = [
                scan_with(steps, axis, compose),
                scan_reversed_with(steps, axis, compose),
                reduce_with(steps, axis, compose),
            ];
            store_in_turn(y, axis, &[up.shift, down.shift, all.shift, least.cast(), greatest.cast()]);
        };
        for (got, line) in lines(threads, [present, 2 * size + 3].map(|it| oriented(axis, it, across)), axis, body) {
            let (up, mut down) = (shifts(line.iter()), shifts(line.iter().rev()));
            down.reverse();
            assert_eq!((&got[..present], &got[size..][..present]), (&up[..], &down[..]), "{size} along {axis}");
            let (least, greatest) = (line.iter().min().unwrap(), line.iter().max().unwrap());
            assert_eq!(got[2 * size..], [up[present - 1], least + 20, greatest - 20], "{size} along {axis}");
        }
    }
}

/// The odd factor of the number of warps shares the axis out too.
#[test]
fn a_function_that_commutes_is_joined_across_any_number_of_warps() {
    for (threads, axis, size, across) in [(96, 1, 768, 1), (192, 1, 1536, 2), (320, 1, 2560, 1), (96, 0, 24, 64)] {
        let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
            let tile = x.load_tile(oriented(axis, size, across), (0, 0));
            store_in_turn(y, axis, &reduce_commutative([tile, tile * tile], axis, |a, b| [a[0] + b[0], a[1] + b[1]]));
        };
        for (got, line) in lines(threads, [size - 3, 2].map(|it| oriented(axis, it, across)), axis, body) {
            assert_eq!(got, [line.iter().sum(), line.iter().map(|x| x * x).sum::<i32>()], "{threads} threads");
        }
    }
}

#[test]
fn scans_and_searches_go_along_either_axis() {
    for ((scope, threads), (axis, size, across, present)) in SCOPES.into_iter().cycle().zip(LINES) {
        let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
            let tile = x.load_tile(scope.tile(oriented(axis, size, across)), (0, 0));
            let [up, down] =
                [(tile + 1).scan_along(Reduction::Add, axis), (tile + 1).scan_reversed(Reduction::Add, axis)];
            // The padding is zero, and would win both.
            let found = [(-tile.abs()).argmax(axis), tile.cast::<f32>().abs().argmin(axis)];
            store_in_turn(y, axis, &[up, down, found[0].cast(), found[1].cast()]);
        };
        for (got, line) in lines(threads, [present, 2 * size + 2].map(|it| oriented(axis, it, across)), axis, body) {
            let sum = |part: &[i32]| part.iter().map(|x| x + 1).sum::<i32>();
            assert!(
                (0..present).all(|at| got[at] == sum(&line[..=at]) && got[size + at] == sum(&line[at..])),
                "{got:?}"
            );
            assert_eq!(got[2 * size..], [(0..present).min_by_key(|&at| line[at].abs()).unwrap() as i32; 2]);
        }
    }
}

#[test]
fn argmax_passes_over_nans() {
    let element = |row: usize, column: usize| if row == 0 || column != 5 { f32::NAN } else { f32::NEG_INFINITY };
    let found =
        run([1, 32], ([2, 9], element), [2, 1], |x, y| y.store_tile((0, 0), x.load_tile([2, 16], (0, 0)).argmax(1)));
    assert_eq!(found.unwrap(), [0, 5]);
}

#[test]
fn a_function_may_use_scalars_and_checks_but_no_tile() {
    #[kernel(threads = 64)]
    fn product(x: &Tensor<u32>, y: &mut Tensor<u32>, modulus: u32) {
        // A padded zero would fail the division's check.
        y.store_tile(0, reduce_with(x.load_tile([1, 128], 0), 1, |a, b| a * b % modulus * (b / b)));
    }
    let (stream, kernel) = crate::dsl::load(product);
    let (x, mut y) = (stream.upload(&Vec::from_iter(1..=100u32)).unwrap(), stream.zeros([1]).unwrap());
    kernel.launch(&stream, Grid::new(1, 64), (&x, &mut y, 101)).unwrap();
    assert_eq!(stream.download(&y).unwrap(), [100], "Wilson's theorem");

    let captures = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
        let tile = x.load_tile([1, 32], (0, 0));
        y.store_tile((0, 0), scan_with(tile, 1, |a, _| a + tile));
    };
    let error = run([1, 32], ([1, 32], label), [1, 32], captures).unwrap_err().to_string();
    assert!(error.contains("works on single elements"), "{error}");
}
