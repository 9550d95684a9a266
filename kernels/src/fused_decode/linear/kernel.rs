//! A block multiplies a few rows of weights by each token. The norm's factor is the same for a whole row, so the squares are
//! summed beside the products, and it is applied last.

use mosaic::dsl::flow;
use mosaic::operator::Access;
use mosaic::prelude::*;

use crate::activation::Activation;
use crate::fused_decode::pieces::{self, PIECE_WORDS, Piece, Words, add_products, unpack};
use crate::fused_decode::tuning::{MOST_TOKENS, Tiling};

/// For each token, a sum for each row and then that of the squares.
type Sums = [[Val<f32>; MOST_SUMS]; MOST_TOKENS];
const MOST_SUMS: usize = 17;
/// The most of a row that is prefetched.
const MOST_WORDS: usize = 1 << 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Config {
    pub tiling: Tiling,
    pub tokens: usize,
    pub has_norm: bool,
    pub gate: Option<Activation>,
    /// Whether a row may be longer than one step.
    pub has_steps: bool,
}

/// A thread's pieces of the norm's weight, and of each row.
#[derive(Debug)]
struct Held {
    gains: Vec<Piece>,
    rows: Vec<Vec<Piece>>,
}

/// The warp's sum of each of `values`, in adjacent lanes. Each exchange halves the values that a lane is left with.
fn sum_over_lanes(mut values: Vec<Val<f32>>) -> Val<f32> {
    for mask in [16usize, 8, 4, 2, 1] {
        let (lower, upper) = values.split_at(values.len() / 2);
        let is_upper = (warp::lane() & mask).ne(0);
        let exchange = |(&a, &b)| is_upper.select(b, a) + warp::shuffle_xor::<f32>(is_upper.select(a, b), mask);
        values = match lower {
            [] => vec![upper[0] + warp::shuffle_xor(upper[0], mask)],
            _ => lower.iter().zip(upper).map(exchange).collect(),
        };
    }
    values[0]
}

impl Config {
    /// The elements of a token's result that a block makes.
    pub fn outputs(self) -> usize {
        self.tiling.rows / if self.gate.is_some() { 2 } else { 1 }
    }

    pub fn resident(self) -> usize {
        if self.tokens == 1 { self.tiling.resident } else { self.tiling.resident.div_ceil(2) }
    }

    /// The matrix and the row in it, for each of a block's rows.
    fn rows(self, weights: [&Words<2>; 2], block: Val<usize>) -> impl Iterator<Item = (&Words<2>, Val<usize>)> {
        let outputs = self.outputs();
        (0..self.tiling.rows).map(move |row| (weights[row / outputs], block * outputs + row % outputs))
    }

    fn pieces(self, from: &Words<2>, row: Val<usize>, start: Val<usize>) -> Vec<Piece> {
        let column = |piece: usize| start + (thread::index() + piece * self.tiling.threads) * PIECE_WORDS;
        (0..self.tiling.pieces).map(|piece| pieces::load(from, [row, column(piece)], val(true))).collect()
    }

    /// The rest of a block's rows, from `start` on. The warps share them out, since each takes tens of instructions.
    fn prefetch(self, weights: [&Words<2>; 2], block: Val<usize>, start: usize) {
        let (outputs, warps) = (self.outputs(), self.tiling.threads / warp::SIZE);
        for from in &weights[..self.tiling.rows / outputs] {
            for row in (0..outputs).step_by(warps).map(|first| warp::index() + first) {
                flow::when(row.lt(outputs), || from.prefetch(Scope::Warp, (block * outputs + row, start), MOST_WORDS));
            }
        }
    }

    fn fetch(self, weights: [&Words<2>; 2], gains: &Words<2>, start: Val<usize>) -> Held {
        let rows = self.rows(weights, block::index()).map(|(from, row)| self.pieces(from, row, start)).collect();
        Held { rows, gains: if self.has_norm { self.pieces(gains, val(0), start) } else { Vec::new() } }
    }

    fn accumulate<T: Float>(self, mut sums: Sums, held: &Held, x: &Words<2>, start: Val<usize>) -> Sums {
        let tokens: Vec<_> = (0..self.tokens).map(|token| self.pieces(x, val(token), start)).collect();
        for piece in 0..self.tiling.pieces {
            let mut inputs: Vec<_> = tokens.iter().map(|pieces| unpack::<T>(pieces[piece])).collect();
            for (inputs, sums) in inputs.iter_mut().zip(&mut sums).filter(|_| self.has_norm) {
                sums[self.tiling.rows] = add_products(sums[self.tiling.rows], *inputs, *inputs);
                inputs.iter_mut().zip(unpack::<T>(held.gains[piece])).for_each(|(input, gain)| *input *= gain);
            }
            for (row, pieces) in held.rows.iter().enumerate() {
                let weights = unpack::<T>(pieces[piece]);
                inputs
                    .iter()
                    .zip(&mut sums)
                    .for_each(|(inputs, sums)| sums[row] = add_products(sums[row], weights, *inputs));
            }
        }
        sums
    }
}

/// The blocks before `prefetching` bring rows into the L2 cache: those of the next `wave` of blocks if the weights are constant, and
/// else their own.
#[kernel(threads = config.tiling.threads, resident = config.resident())]
pub(super) fn decode_linear<T: Float>(
    #[comptime] config: Config,
    (x, gains, weights): (&Words<2>, &Words<2>, [&Words<2>; 2]),
    (bias, residual): (&Tensor<T, 1>, &Tensor<T, 2>),
    (epsilon, is_constant): (f32, bool),
    [prefetching, wave]: [usize; 2],
    y: &mut Tensor<T, 2>,
) {
    let (Tiling { threads, rows, .. }, outputs) = (config.tiling, config.outputs());
    let (token, first, warps) = (warp::index(), block::index() * outputs, threads / warp::SIZE);
    for constant in [gains, weights[0], weights[1]] {
        grid::allow_early_reads(constant);
    }
    if !is_constant {
        if block::index() < prefetching {
            config.prefetch(weights, block::index(), 0);
        }
        grid::wait_for_previous();
    }
    grid::start_next();
    let held = config.fetch(weights, gains, val(0));
    if config.has_steps {
        config.prefetch(weights, block::index(), config.tiling.step());
    }
    if is_constant & (block::index() < prefetching) {
        config.prefetch(weights, block::index() + wave, 0);
    }
    grid::wait_for_previous();

    let row = warp::tile([1, outputs]);
    let added = [bias.load_tile_or(row, first, T::lit(0.0)), residual.load_tile_or(row, (token, first), T::lit(0.0))];
    let mut sums = config.accumulate::<T>([[val(0.0f32); MOST_SUMS]; MOST_TOKENS], &held, x, val(0));
    if config.has_steps {
        for start in (val(config.tiling.step())..x.dim(1)).step_by(config.tiling.step()) {
            sums = config.accumulate::<T>(sums, &config.fetch(weights, gains, start), x, start);
        }
    }

    let (sums, lanes) = (sums, warp::SIZE / rows);
    let mut products = Shared::<f32, 3>::new([config.tokens, warps, rows]);
    let mut squares = Shared::<f32, 3>::new([config.tokens, warps, 1]);
    for each in 0..config.tokens {
        let product = sum_over_lanes(comptime!(sums[each][..rows].to_vec()));
        let square = if config.has_norm { warp::sum(sums[each][rows]) } else { val(0.0f32) };
        if warp::lane() % lanes == 0 {
            products[[val(each), warp::index() % warps, warp::lane() / lanes]] = product;
        }
        if config.has_norm && warp::lane() == 0 {
            squares[[val(each), warp::index() % warps, val(0)]] = square;
        }
    }
    block::sync();

    if token < config.tokens {
        let total = |parts: &Tensor<f32, 3>, #[comptime] width: usize| {
            let parts = parts.load_tile_or(warp::tile([warps, width]), (token, 0, 0), 0.0);
            parts.with_layout(Access::ELEMENTS).reduce(Reduction::Add, 0)
        };
        let mut totals = total(&products, rows);
        if config.has_norm {
            totals *= (total(&squares, 1) * ((2 * x.dim(1)) as f32).recip_approx() + epsilon).rsqrt_approx();
        }
        let result = match config.gate {
            Some(activation) => {
                let [gate, up] = totals.split(1);
                activation.apply(gate) * up
            }
            None => totals + added[0] as f32 + added[1] as f32,
        };
        y.store_tile((token, first), result as T);
    }
}
