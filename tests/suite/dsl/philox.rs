//! Random numbers.

use mosaic::prelude::*;

use super::{load, ptx};

/// The vectors that come with the authors' Random123: the counter, the key, and the result.
#[test]
fn the_published_answers() {
    #[kernel]
    fn words([low, high]: [u64; 2], key: u64, out: &mut Tensor<u32>) {
        for (at, word) in Philox::new(key).subsequence(high).words(low).into_iter().enumerate() {
            out[at] = word;
        }
    }
    let (stream, kernel) = load(words);
    let pi = ([0x85a3_08d3_243f_6a88, 0x0370_7344_1319_8a2e], 0x299f_31d0_a409_3822);
    for ((counter, key), wanted) in [
        (([0u64; 2], 0u64), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8u32]),
        (([!0; 2], !0), [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]),
        (pi, [0xd16c_fe09, 0x94fd_cceb, 0x5001_e420, 0x2412_6ea1]),
    ] {
        let mut out = stream.zeros([4]).unwrap();
        kernel.launch(&stream, Grid::new(1, 1), (counter, key, &mut out)).unwrap();
        assert_eq!(stream.download(&out).unwrap(), wanted);
    }
}

#[test]
fn a_position_has_one_number_in_a_tile_and_in_a_thread() {
    #[kernel(threads = 32)]
    fn draw(first: u64, out: &mut Tensor<u32, 2>) {
        let (random, i) = (Philox::new(99).subsequence(3), thread::index());
        let (position, positions) = (first + i as u64, Tile::<u64>::iota([1, 256], 1) + first);
        out[(0, i)] = random.words(position / 4)[position as usize % 4];
        out[(1, i)] = random.bits(position);
        out.store_tile((2, 0), random.bits(positions));
        out[(3, i)] = random.normal(position).to_bits();
        out.store_tile((4, 0), random.normal(positions).to_bits());
    }
    let (stream, kernel) = load(draw);
    for first in [0u64, 5, (1 << 34) - 14] {
        let mut out = stream.zeros([5, 32]).unwrap();
        kernel.launch(&stream, Grid::new(1, 32), (first, &mut out)).unwrap();
        let out = stream.download(&out).unwrap();
        let rows = Vec::from_iter(out.chunks(32));
        assert_eq!((rows[1], rows[2], rows[4]), (rows[0], rows[0], rows[3]));
        assert_eq!(std::collections::HashSet::<_>::from_iter(rows[0]).len(), 32);
    }
}

#[test]
fn the_distributions() {
    const COUNT: usize = 1 << 15;
    #[kernel]
    fn draw(uniform: &mut Tensor<f32>, normal: &mut Tensor<f32>) {
        let (random, i) = (Philox::new(2024), thread::global_index());
        (uniform[i], normal[i]) = (random.uniform(i), random.normal(i));
    }
    let (stream, kernel) = load(draw);
    let [mut uniform, mut normal] = [(); 2].map(|()| stream.zeros([COUNT]).unwrap());
    kernel.launch(&stream, Grid::covering(COUNT, 256), (&mut uniform, &mut normal)).unwrap();
    let [uniform, normal] = [uniform, normal].map(|numbers| stream.download(&numbers).unwrap());
    assert!(uniform.iter().all(|number| (0.0..1.0).contains(number)) && normal.iter().all(|number| number.is_finite()));
    // Each tolerance is about four standard errors.
    let quantiles = [(0.0228, -2.0), (0.1587, -1.0), (0.5, 0.0), (0.6915, 0.5), (0.9332, 1.5)];
    for (share, quantile) in quantiles {
        for (numbers, bound) in [(&uniform, share), (&normal, quantile)] {
            let below = numbers.iter().filter(|&&number| number < bound).count() as f32 / COUNT as f32;
            assert!((below - share).abs() < 0.011, "{below} of them lie below {bound}");
        }
    }
    let correlation = normal.windows(2).map(|pair| pair[0] * pair[1]).sum::<f32>() / COUNT as f32;
    assert!(correlation.abs() < 0.022, "{correlation}");
}

#[test]
fn a_tile_uses_all_four_words_of_a_run() {
    #[kernel(threads = 32)]
    fn draw(seed: u64, out: &mut Tensor<f32>) {
        let start = block::index() * 256;
        out.store_tile(start, Philox::new(seed).uniform(Tile::<usize>::iota([1, 256], 1) + start));
    }
    // A thread has eight numbers, and each of a run's ten rounds has one product with this multiplier.
    let text = ptx(draw);
    let products = text.lines().filter(|line| line.contains("3528531795") || line.contains("-766435501")).count();
    assert!((10..=40).contains(&products), "{products} products in {text}");
}
