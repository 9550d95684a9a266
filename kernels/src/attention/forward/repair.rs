//! Does a job again, slowly, if its result has a NaN that it may not deserve. So the main loops pay nothing for two rare cases:
//!
//! - The tensor cores multiply a masked value by a weight of zero, which gives a NaN if the value is not finite. That
//!   spoils a column in every row of the job.
//! - A row whose scores are too large for a fused multiply-add is all NaNs.

use mosaic::prelude::*;

use crate::attention::Element;
use crate::attention::pages::load_keys;
use crate::attention::rule::{Rule, Side};
use crate::attention::sequence::{Heads, Rows};
use crate::attention::softmax::Softmax;

/// The keys of a step, and the columns of them that are multiplied at a time.
const KEYS: usize = 16;
pub(super) const PIECE: usize = 32;

pub(super) struct Repair<'a, T> {
    pub rule: Rule<'a>,
    pub inputs: [&'a Heads<T>; 3],
    /// That of the queries and the keys.
    pub head_dim: usize,
    /// The part of the result that it gives at a time.
    pub sums: Shape,
    /// Shared memory of the scope's own, as wide as that, for a kernel that has none left for the compiler.
    pub room: Option<SharedTile<T>>,
}

impl<T: Element> Repair<'_, T> {
    fn tile(&self, sizes: [usize; 2]) -> Shape {
        self.sums.scope().tile(sizes)
    }

    /// `sums + a · b`, or that with the transpose of `b`.
    fn multiply(&self, a: Tile<T>, (b, transposes): (Tile<T>, bool), sums: Tile<f32>) -> Tile<f32> {
        let Some(room) = self.room else { return dot(a, if transposes { b.transpose() } else { b }, sums) };
        let (place, sums) = (room.part(b.shape().sizes(), (0, 0)), Accumulator::new(sums));
        place.store(b);
        self.sums.scope().sync();
        let sums = if transposes { sums.mma(a, place.transposed()) } else { sums.mma(a, place) }.wait();
        self.sums.scope().sync();
        sums
    }
}

#[device]
impl<T: Element> Repair<'_, T> {
    /// The softmax of some rows, and their weighted sums of the values from `column` on. `head` is that of the keys.
    pub fn run(&self, rows: Rows, head: u32, column: i32) -> (Softmax, Tile<f32>) {
        let (rule, [q, k, v], [height, width]) = (self.rule, self.inputs, self.sums.sizes());
        let (mut softmax, mut sums) = (Softmax::empty(self.tile([height, 1])), Tile::zeros(self.sums));
        let (walk, mut spoilt) = (rule.walk(rows, [height, KEYS]), Tile::<f32>::zeros(self.sums));
        for step in 0..walk.steps {
            let (row, is_mixed) = rule.step(rows, walk, step, KEYS);
            let (theirs, at) = (Rows { head, row, ..rows }, rows.at(row));
            let mut products = Tile::zeros(self.tile([height, KEYS]));
            for piece in 0..val((self.head_dim / PIECE) as i32) {
                let queries =
                    q.load_tile(self.tile([height, PIECE]), rule.origin(Side::Queries, rows, piece * PIECE as i32));
                let keys = load_keys(rule, 0, k, theirs, self.tile([KEYS, PIECE]), piece * PIECE as i32);
                products = self.multiply(queries, (keys, true), products);
            }
            let scores = rule.conceal(rule.logits::<T>(products, at).0 * rule.factor(), at, is_mixed);
            let (extended, weights, decay) = softmax.extend(scores, val(1.0));
            let values = load_keys(rule, 1, v, theirs, self.tile([KEYS, width]), column).cast::<f32>();
            let finite = values.is_finite().select(values, 0.0).cast::<T>();
            (softmax, sums) = (extended, self.multiply(rule.thin(weights, at).cast(), (finite, false), sums * decay));

            // A NaN counts as both infinities, whose sum it is.
            let is_seen = (scores != f32::NEG_INFINITY).select(1.0f32, 0.0).cast::<T>();
            for infinity in [f32::INFINITY, f32::NEG_INFINITY] {
                let has_it = (values.is_nan() | (values == infinity)).select(1.0f32, 0.0).cast::<T>();
                spoilt += (self.multiply(is_seen, (has_it, false), Tile::zeros(self.sums)) > 0.0).select(infinity, 0.0);
            }
        }
        (softmax, sums + spoilt)
    }
}
