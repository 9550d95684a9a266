//! Sorting, top-k and histograms.

use super::*;

#[test]
fn a_sort_is_stable_and_puts_what_is_absent_last() {
    for ((scope, threads), (axis, size, across, present)) in SCOPES.into_iter().cycle().zip(LINES) {
        let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
            let tile = x.load_tile(scope.tile(oriented(axis, size, across)), (0, 0));
            let (sorted, order) = tile.sort(axis);
            let payload = (tile * 1000 + Tile::<i32>::iota(tile.shape(), axis)).take(order, axis);
            store_in_turn(y, axis, &[sorted, payload, (sorted + 1).reduce(Reduction::Add, axis)]);
        };
        for (got, line) in lines(threads, [present, 2 * size + 1].map(|it| oriented(axis, it, across)), axis, body) {
            let mut pairs: Vec<(i32, i32)> = line.iter().copied().zip(0..).collect();
            pairs.sort();
            pairs.resize(size, (0, 0));
            let wanted = pairs.iter().map(|it| it.0).chain(pairs.iter().map(|it| it.0 * 1000 + it.1));
            assert_eq!(got, Vec::from_iter(wanted.chain([line.iter().map(|x| x + 1).sum()])), "{size} along {axis}");
        }
    }
}

#[test]
fn top_k_is_the_start_of_a_sort() {
    let cases = SCOPES.into_iter().cycle().zip(LINES).zip([5, 64, 1, 32, 24, 50, 8, 1]);
    for (((scope, threads), (axis, size, across, present)), k) in cases {
        let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
            let tile = x.load_tile(scope.tile(oriented(axis, size, across)), (0, 0));
            let (best, at) = tile.cast::<bf16>().top_k(k, axis);
            store_in_turn(y, axis, &[best.cast(), at.cast(), tile.cast::<u32>().bottom_k(k, axis).0.cast()]);
        };
        for (got, line) in lines(threads, [present, 3 * k].map(|it| oriented(axis, it, across)), axis, body) {
            let (mut order, mut unsigned) = (Vec::from_iter(0..present), line.clone());
            order.sort_by_key(|&at| -line[at]);
            unsigned.sort_by_key(|&x| x as u32);
            let parts =
                [order.iter().map(|&at| line[at]).collect(), order.iter().map(|&at| at as i32).collect(), unsigned];
            let first = |part: Vec<i32>| part.into_iter().chain(std::iter::repeat(0)).take(k);
            assert_eq!(got, Vec::from_iter(parts.into_iter().flat_map(first)), "{k} of {size} along {axis}");
        }
    }
}

#[test]
fn floats_sort_in_their_total_order() {
    let mut values = [0.0, f64::NAN, -1e-310, f64::INFINITY, -0.0, 2.5, -f64::NAN, f64::NEG_INFINITY, -3.0, 1e300];
    let sorted = |x: &Matrix<f64>, y: &mut Matrix<f64>| {
        let tile = x.load_tile([1, 16], (0, 0));
        let (sorted, order) = tile.sort_descending(1);
        y.store_tile((0, 0), sorted.concat(tile.take(order, 1), 0));
    };
    let got = run([1, 32], ([1, 10], |_, at| values[at]), [2, 10], sorted).unwrap();
    values.sort_by(|a, b| b.total_cmp(a));
    assert_eq!(Vec::from_iter(got.into_iter().map(f64::to_bits)), values.map(f64::to_bits).repeat(2));
}

#[test]
fn a_histogram_counts_what_is_present() {
    for ((scope, threads), bins) in SCOPES.into_iter().zip([23, 256, 32, 37]) {
        let count = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
            y.store_tile((0, 0), (x.load_tile(scope.tile([4, 24]), (0, 0)) + 11).histogram(bins).cast());
        };
        let wanted =
            table([1, bins], |_, bin| table([3, 19], jumbled).iter().filter(|&&x| x + 11 == bin as i32).count() as i32);
        assert_eq!(run([1, threads], ([3, 19], jumbled), [1, bins], count).unwrap(), wanted);
    }
    let error =
        run([1, 32], ([1, 9], label), [1, 8], |x, y| y.store_tile((0, 0), x.load_tile([1, 32], (0, 0)).histogram(8)));
    assert!(error.unwrap_err().to_string().contains("8 is outside a histogram of 8 bins"));
}

#[test]
fn a_running_top_k_keeps_its_mask_round_a_loop() {
    #[kernel(threads = 64)]
    fn greatest(x: &Tensor<i32>, y: &mut Tensor<i32>) {
        let mut best = x.load_tile([1, 64], 0).top_k(8, 1).0;
        for start in (64..x.len()).step_by(64) {
            best = best.concat(x.load_tile([1, 64], start).top_k(8, 1).0, 1).top_k(8, 1).0;
        }
        y.store_tile(0, (best - 1).row_sum());
    }
    let (stream, kernel) = crate::dsl::load(greatest);
    for length in [5, 64, 131] {
        let mut values = table([1, length], |_, at| jumbled(3, at) - 20);
        let (x, mut y) = (stream.upload(&values).unwrap(), stream.zeros([1]).unwrap());
        kernel.launch(&stream, Grid::new(1, 64), (&x, &mut y)).unwrap();
        values.sort();
        assert_eq!(stream.download(&y).unwrap(), [values.iter().rev().take(8).map(|it| it - 1).sum::<i32>()]);
    }
}
