//! What happens to the products of queries and keys before the softmax, and to the weights after it. Every kernel, forward and
//! backward, takes that from here.

use std::f32::consts::LOG2_E;

use mosaic::DType;
use mosaic::dsl::{DynVal, Philox};
use mosaic::prelude::*;

use super::formula::Arguments;
use super::rule::{Input, Rule};
use super::sequence::{Rows, Sequence};

/// A finite score below this would overflow in base two. Masks of "the least float" are common.
const LEAST: f32 = -2e38;

/// The first element of a tile of scores. The head is one of the queries.
#[device]
#[derive(Clone, Copy)]
pub(super) struct Corner {
    pub sequence: Sequence,
    pub head: u32,
    pub row: i32,
    pub column: i32,
}

impl Rows {
    pub fn at(self, column: Val<i32>) -> Corner {
        Corner { sequence: self.sequence, head: self.head, row: self.row, column }
    }
}

/// Every bit of the result depends on every bit of `bits`.
fn scramble(bits: Tile<u32>) -> Tile<u32> {
    let bits = (bits ^ (bits >> 16)) * 0x85eb_ca6b;
    let bits = (bits ^ (bits >> 13)) * 0xc2b2_ae35;
    bits ^ (bits >> 16)
}

impl Rule<'_> {
    /// What turns [`logits`](Self::logits) into exponents of two.
    pub fn factor(self) -> Val<f32> {
        match self.variant.changes_scores() {
            true => val(1.0),
            false => self.scalar(Input::Softcap).unwrap_or_else(|| self.given::<f32>(Input::Scale)) * LOG2_E,
        }
    }

    /// The scores of these products, up to [`factor`](Self::factor), and their derivatives by the scaled products if those are
    /// not one. `T` is the type of the queries.
    pub fn logits<T: Float>(self, products: Tile<f32>, at: Corner) -> (Tile<f32>, Option<Tile<f32>>) {
        let (scale, cap, shape) =
            (self.given::<f32>(Input::Scale), self.scalar::<f32>(Input::Softcap), products.shape());
        let squashed = cap.map(|cap| products * (scale / cap));
        let squashed = squashed.map(|x| if T::DTYPE == DType::F32 { x.tanh() } else { x.tanh_approx() });
        let mut slope = squashed.map(|tanh| tanh.mul_add(-tanh, 1.0));
        if !self.variant.changes_scores() {
            return (squashed.unwrap_or(products), slope);
        }
        let mut scores = squashed.zip(cap).map_or_else(|| products * scale, |(tanh, cap)| tanh * cap);
        if let Some(formula) = &self.variant.score_mod {
            let counts = self.in_pattern(shape, at).into_iter().fold(self.in_reach(shape, at), |both, one| both & one);
            let (changed, derivative) = formula.scores(self, self.arguments(shape, at, counts), scores);
            (scores, slope) = (changed, derivative.into_iter().chain(slope).reduce(|outer, inner| outer * inner));
        }
        if let Some(bias) = self.element_of(Input::Bias, shape, at) {
            scores += bias.cast(DType::F32).to_tile::<f32>();
        }
        ((scores.lt(LEAST) & scores.gt(f32::NEG_INFINITY)).select(LEAST, scores) * LOG2_E, slope)
    }

    /// The tile of the bias or the mask. Every element is present.
    fn element_of(self, input: Input, shape: Shape, at: Corner) -> Option<DynVal> {
        let origin = [at.sequence.index.cast(), at.head.cast(), at.row.cast(), at.column.cast()];
        Some(self.tensor(input)?.load_tile_or_zero(shape, &origin))
    }

    /// The tile's rows as a column, and its columns as a row.
    fn positions(shape: Shape, at: Corner) -> [Tile<i32>; 2] {
        let ([rows, columns], scope) = (shape.sizes(), shape.scope());
        [Tile::iota(scope.tile([rows, 1]), 0) + at.row, Tile::iota(scope.tile([1, columns]), 1) + at.column]
    }

    /// The positions of the queries, and of the keys.
    fn queries_and_keys(self, shape: Shape, at: Corner) -> [Tile<i32>; 2] {
        let [rows, columns] = Self::positions(shape, at);
        if self.is_by_queries() { [rows, columns] } else { [columns, rows] }
    }

    fn arguments(self, shape: Shape, at: Corner, counts: Tile<bool>) -> Arguments {
        let ([query, key], Sequence { index, queries, keys, .. }) = (self.queries_and_keys(shape, at), at.sequence);
        let is_real = queries.gt(0) & keys.gt(0);
        Arguments {
            batch: index.cast(),
            head: at.head.cast(),
            query: query.min(queries - 1),
            key: key.min(keys - 1),
            firsts: if self.is_by_queries() { [at.row, at.column] } else { [at.column, at.row] },
            is_real,
            counts,
        }
    }

    /// Which scores count, by their distance.
    pub fn in_reach(self, shape: Shape, at: Corner) -> Tile<bool> {
        let ((before, after, columns), [rows, _]) = (self.band(at.sequence), Self::positions(shape, at));
        let mut end = after.map_or_else(|| Tile::full(rows.shape(), columns), |after| (rows + after).min(columns));
        if !self.is_by_queries() {
            end = rows.lt(at.sequence.keys).select(end, 0);
        }
        let across = Tile::<i32>::iota(shape, 1);
        before.into_iter().fold(across.lt(end - at.column), |all, before| all & across.ge(rows + (before - at.column)))
    }

    /// Which scores the mask and its formula let through, if there are those.
    pub fn in_pattern(self, shape: Shape, at: Corner) -> Option<Tile<bool>> {
        let mask = self.element_of(Input::Mask, shape, at).map(|mask| mask.cast(DType::Bool).to_tile());
        let formula = self.variant.mask_mod.as_ref();
        let formula = formula.map(|formula| formula.mask(self, self.arguments(shape, at, self.in_reach(shape, at))));
        mask.into_iter().chain(formula).reduce(|both, one| both & one)
    }

    /// Which weights dropout keeps. Each depends only on the seed and its place, so the backward pass finds the same.
    pub fn kept(self, shape: Shape, at: Corner) -> Option<Tile<bool>> {
        let seed = self.tensor(Input::Seed)?.load_tile_or_zero(shape.scope().tile([1, 1]), &[val(0)]);
        let stream = Philox::new(seed.cast(DType::U64).to_tile::<u64>().to_scalar());
        let words = stream.subsequence(at.sequence.index.cast::<u64>()).words(at.head.cast::<u64>());
        // A run of Philox for each weight would cost more than its share of both products.
        let [query, key] = self.queries_and_keys(shape, at).map(|positions| positions.cast::<u32>());
        let bits = scramble((scramble(query ^ words[0]) + words[1]) ^ (scramble(key ^ words[2]) + words[3]));
        Some(bits.ge(self.given::<u32>(Input::Dropped)))
    }

    /// The weights that dropout keeps, and zeros.
    pub fn thin(self, weights: Tile<f32>, at: Corner) -> Tile<f32> {
        self.kept(weights.shape(), at).map_or(weights, |kept| kept.select(weights, 0.0))
    }

    /// `values` times the factor of the weights that dropout keeps.
    pub fn boosted(self, values: Tile<f32>) -> Tile<f32> {
        self.scalar::<f32>(Input::Boost).map_or(values, |boost| values * boost)
    }

    /// The logit of a head's sink, in a column.
    pub fn sink(self, column: Shape, head: Val<u32>) -> Option<Tile<f32>> {
        let sink = self.tensor(Input::Sinks)?.load_tile_or_zero(column.scope().tile([1, 1]), &[head.cast()]);
        Some(Tile::full(column, sink.cast(DType::F32).to_tile::<f32>().to_scalar() * LOG2_E))
    }
}

#[device]
impl Rule<'_> {
    /// Whether some of a tile's scores may be out of reach.
    pub fn crosses_edge(self, #[comptime] [rows, columns]: [usize; 2], at: Corner) -> bool {
        let last = at.row + (rows as i32 - 1);
        let starts_early = self.band(at.sequence).0.is_some() && at.column < self.reach(at.sequence, last).0;
        let ends_late = at.column + columns as i32 > self.reach(at.sequence, at.row).1;
        starts_early | ends_late | (!self.is_by_queries() && last >= at.sequence.keys)
    }

    /// Gives minus infinity to the scores that do not count. The pattern is known to let all through unless `is_mixed`.
    pub fn conceal(self, logits: Tile<f32>, at: Corner, is_mixed: bool) -> Tile<f32> {
        let (shape, mut logits) = (logits.shape(), logits);
        if self.crosses_edge(shape.sizes(), at) {
            logits = self.in_reach(shape, at).select(logits, f32::NEG_INFINITY);
        }
        if self.variant.has_pattern() && is_mixed {
            if let Some(pattern) = self.in_pattern(shape, at) {
                logits = pattern.select(logits, f32::NEG_INFINITY);
            }
        }
        logits
    }
}
