//! Softmaxes that are computed as they go: in attention, and along a row that no tile holds.

use super::folds::{Round, reduce_rows};
use super::halves::{exp, number};
use super::products::dot;
use super::{At, Binding, Emitted, Emitter};
use crate::ir::{Builder, Value};
use crate::linalg::schedule::Style;
use crate::linalg::terms::{Bound, Fold, Scores, Term};

const ORDERED_EQUAL: i64 = 1;
const SIGNED_LESS_OR_EQUAL: i64 = 3;
/// Further than a bound changes within a tile.
const FAR: i64 = 1 << 30;

/// Takes in a tile of `scale · scores`. It gives the greatest score of each row so far, the weights beside that, and what
/// the earlier weights must be multiplied by.
fn weigh(b: Builder<'_>, before: Value, scores: Value, scale: f64) -> [Value; 3] {
    let greatest = b.alike("arith.maximumf", &[before, reduce_rows(b, "arith.maximumf", scores)]);
    // A row may have had only masked keys so far.
    let is_empty = b.compared("arith.cmpf", ORDERED_EQUAL, greatest, number(b, f64::NEG_INFINITY));
    let shift = b.alike("arith.select", &[is_empty, number(b, 0.0), greatest]);
    // One fused multiply-add would round the shift, and overflow for huge scores.
    let [weights, decay] = [scores, before].map(|it| exp(b, b.alike("arith.subf", &[it, shift]), scale));
    [greatest, weights, decay]
}

/// The least and the greatest that so many steps add.
fn reach(step: i64, length: i64) -> [i64; 2] {
    [0.min(step * (length - 1)), 0.max(step * (length - 1))]
}

impl<'a, 'c> Emitter<'a, 'c> {
    /// The total of a fold that is one of `m = max s` and `Σ exp(s - m)`, if it takes a loop. Both come from one pass.
    pub(super) fn with_its_shift(
        &mut self,
        scope: usize,
        fold: &Fold,
        at: &At,
        shape: [i64; 2],
    ) -> Emitted<Option<Value>> {
        let (b, terms, schedule) = (self.scopes[scope], self.terms, self.schedule);
        let is_outer = |var: &Term| schedule.batch.contains(var) || schedule.row == Some(*var);
        let takes_loop = terms.fixed(terms.count(&fold.vars)).is_none_or(|count| count > shape[1]);
        if self.totals.contains_key(fold) || schedule.style != Style::Rows || !takes_loop {
            return Ok(self.totals.get(fold).copied());
        }
        let pair = |sum: Fold| Some([terms.shift_of(&sum)?, sum]).filter(|pair| pair.contains(fold));
        let pair = terms.folds(&schedule.stores.concat()).into_iter().find_map(pair);
        let is_new =
            |pair: &[Fold; 2]| !self.totals.contains_key(&pair[0]) && terms.outer_vars(fold).iter().all(is_outer);
        let Some([greatest, sum]) = pair.filter(is_new) else { return Ok(None) };
        let (scores, lowest) = (terms.join(&greatest).ok_or("it is no maximum")?.element, number(b, f64::NEG_INFINITY));
        let round: Round<'_, 'a, 'c> = &|this, b, at, carried| {
            let scores = b.spread(b.unless_outside(this.edge(b, at, 1)?, this.value(scores, at)?, lowest), shape);
            let [greatest, weights, decay] = weigh(b, carried[0], scores, 1.0);
            Ok(vec![greatest, b.alike("math.fma", &[carried[1], decay, weights])])
        };
        let starts = [b.spread(lowest, [shape[0], 1]), b.spread(number(b, 0.0), shape)];
        let ends = self.sweep(scope, at, (&fold.vars, shape[1]), &starts, round)?;
        // The elements are NaN where the greatest is infinite, unless there are none.
        let total =
            b.alike("arith.addf", &[reduce_rows(b, "arith.addf", ends[1]), b.alike("arith.subf", &[ends[0]; 2])]);
        let has_any = b.test("slt", b.index(0), self.size(b, terms.count(&fold.vars)));
        self.totals.extend([(greatest, ends[0]), (sum, b.unless_outside(Some(has_any), total, number(b, 0.0)))]);
        Ok(self.totals.get(fold).copied())
    }

    /// `softmax(scores) · values`, in one pass over the keys that the block's rows can see.
    pub(super) fn attend(
        &mut self,
        scope: usize,
        at: &At,
        [scores, values]: [Term; 2],
        [row, key, column]: [Term; 3],
        depth: i64,
        zeros: Value,
    ) -> Emitted<Value> {
        let (b, terms) = (self.scopes[scope], self.terms);
        let (Scores { raw, scale, mut bounds }, keys) = (terms.scores(scores, [row, key]), terms.extent(key));
        let shape = [self.shape([Some(row), None], at)[0], depth];
        let range = self.keys_seen(b, at, &bounds, [row, key], shape)?;
        if terms.divide(keys, terms.int(depth))[1] != terms.int(0) {
            bounds.push(Bound { slack: terms.sub(terms.sub(keys, terms.int(1)), key), steps: [0, -1] });
        }
        let round: Round<'_, 'a, 'c> = &|this, b, at, carried| {
            let scores = b.spread(this.value(raw, &at.framed([Some(row), Some(key)]))?, shape);
            let scores = this.within(b, at, &bounds, [row, key], scores)?;
            let [greatest, weights, decay] = weigh(b, carried[0], scores, scale);
            let total = b.alike("math.fma", &[carried[1], decay, reduce_rows(b, "arith.addf", weights)]);
            let values = this.operand(b, values, &at.framed([Some(key), Some(column)]), 0)?;
            let weights = b.converted(weights, values.ty().element(), "arith.extf");
            Ok(vec![greatest, total, dot(b, weights, values, b.alike("arith.mulf", &[carried[2], decay]))])
        };
        let [lowest, nothing] = [f64::NEG_INFINITY, 0.0].map(|it| b.spread(number(b, it), [shape[0], 1]));
        let ends = match self.bind_whole(at, key, depth) {
            Some(at) => round(self, b, &at, &[lowest, nothing, zeros])?,
            None => self.counted(scope, at, (key, depth), range, &[lowest, nothing, zeros], round)?,
        };
        // With no keys, the sum is empty.
        let (has_keys, one) = (b.test("slt", b.index(0), self.size(b, keys)), number(b, 1.0));
        let total = b.unless_outside(Some(has_keys), ends[1], one);
        Ok(b.alike("arith.mulf", &[ends[2], b.alike("arith.divf", &[one, total])]))
    }

    /// The value of an index at the first element of the tile, as an `i64`.
    fn at_corner(&mut self, index: Term, at: &At, vars: &[Term]) -> Emitted<Value> {
        let mut corner = at.clone();
        for &var in vars {
            let Binding { start, scope, .. } = self.bindings[self.binding(var, at)?];
            corner = self.bind(&corner, var, Binding { start, length: 1, scope, carried: Vec::new() });
        }
        self.value(index, &corner)
    }

    /// The keys outside which the bounds hide all from these rows. The first is a multiple of the tile's width.
    fn keys_seen(
        &mut self,
        b: Builder<'c>,
        at: &At,
        bounds: &[Bound],
        [row, key]: [Term; 2],
        shape: [i64; 2],
    ) -> Emitted<[Value; 2]> {
        let (terms, [mut first, mut end]) = (self.terms, [b.index(0), self.size(b, self.terms.extent(key))]);
        for bound in bounds {
            let slack = terms.substitution(&[key], &[terms.int(0)]).of(bound.slack);
            let most = self.at_corner(terms.add(slack, terms.int(reach(bound.steps[0], shape[0])[1])), at, &[row])?;
            let most = b.value("arith.index_cast", &[most], first.ty());
            if bound.steps[1] < 0 {
                end = b.binary("arith.minsi", end, b.binary("arith.addi", most, b.index(1)));
            } else {
                let seen = b.binary("arith.andi", b.binary("arith.subi", b.index(0), most), b.index(-shape[1]));
                first = b.binary("arith.maxsi", first, seen);
            }
        }
        Ok([first, end])
    }

    /// Masks the scores, in the tiles that a bound goes through.
    fn within(&mut self, b: Builder<'c>, at: &At, bounds: &[Bound], vars: [Term; 2], scores: Value) -> Emitted<Value> {
        let (word, shape) = (self.cx.ty("i32"), self.shape(vars.map(Some), at));
        let mut corners = Vec::new();
        for bound in bounds {
            let slack = self.at_corner(bound.slack, at, &vars)?;
            let [least, most] = [-FAR, FAR].map(|end| b.integer(slack.ty(), end));
            corners.push(b.converted(b.binary("arith.minsi", b.binary("arith.maxsi", slack, least), most), word, ""));
        }
        let cuts = bounds.iter().zip(&corners).map(|(bound, &corner)| {
            let least: i64 = (0..2).map(|axis| reach(bound.steps[axis], shape[axis])[0]).sum();
            b.test("slt", corner, b.integer(word, -least))
        });
        let Some(is_cut) = cuts.reduce(|any, next| b.binary("arith.ori", any, next)) else { return Ok(scores) };
        let masked = |b: Builder<'c>| {
            let holds = bounds.iter().zip(&corners).map(|(&Bound { steps, .. }, &corner)| {
                let [down, across] = [(0, steps[0]), (1, -steps[1])].map(|(axis, step)| {
                    b.alike("arith.muli", &[self.iota(b, axis, shape[axis], word), b.integer(word, step)])
                });
                b.compared("arith.cmpi", SIGNED_LESS_OR_EQUAL, across, b.alike("arith.addi", &[down, corner]))
            });
            let holds = holds.fold(None, |all, next| b.both(all, Some(next)));
            vec![b.unless_outside(holds, scores, number(b, f64::NEG_INFINITY))]
        };
        Ok(b.choose(is_cut, &[scores.ty()], masked, |_| vec![scores])[0])
    }
}
