//! Sums of products as loops around `mosaic.dot`, and attention with a softmax that is computed as it goes.

use mosaic_dialect::Opcode;

use super::folds::{Round, reduce_rows};
use super::{At, Emitted, Emitter};
use crate::ir::{Builder, Value};
use crate::linalg::fusion::WIDEST;
use crate::linalg::schedule::{Style, length};
use crate::linalg::terms::{Fold, Kind, Term};

const ORDERED_EQUAL: i64 = 1;

fn dot(b: Builder<'_>, left: Value, right: Value, sums: Value) -> Value {
    b.value(Opcode::Dot.name(), &[left, right, sums], sums.ty())
}

impl<'a, 'c> Emitter<'a, 'c> {
    /// The sum of a fold's products, without its start.
    pub(super) fn product(&mut self, scope: usize, fold: &Fold, at: &At, [row, column]: [Term; 2]) -> Emitted<Value> {
        let (b, terms, style) = (self.scopes[scope], self.terms, self.schedule.style);
        let mut factors =
            terms.factors(fold).filter(|_| style != Style::Rows).ok_or("it reduces along a third axis")?;
        if terms.depends(factors[0], column) {
            factors.reverse();
        }
        let (k, ty, bits) =
            (fold.innermost(), terms.ty(fold.starts[0]), i64::from(terms.ty(factors[0]).width().unwrap_or(32)));
        let most = match style {
            Style::Attention
                if terms.folds(&factors).is_empty() && terms.fixed(terms.extent(k)) <= Some(WIDEST / 2) =>
            {
                WIDEST / 2
            }
            Style::Attention => self.schedule.chunk,
            _ => 1024 / bits,
        };
        let depth = length(terms, terms.extent(k), (256 / bits).max(16), most);
        let zeros = b.spread(self.value(terms.zero(ty), at)?, self.shape([Some(row), Some(column)], at));
        let frames = [[Some(row), Some(k)], [Some(k), Some(column)]];
        if let Some(scores) = terms.softmax(factors[0], k).filter(|_| fold.vars.len() == 1 && ty == self.cx.ty("f32")) {
            return self.attend(scope, at, [scores, factors[1]], [row, k, column], depth, zeros);
        }
        let round: Round<'_, 'a, 'c> = &|this, b, at, sums| {
            let left = this.operand(b, factors[0], &at.framed(frames[0]), 1)?;
            Ok(vec![dot(b, left, this.operand(b, factors[1], &at.framed(frames[1]), 0)?, sums[0])])
        };
        Ok(self.sweep(scope, at, (&fold.vars, depth), &[zeros], round)?[0])
    }

    /// A whole tile, with zeros past the edge of the axis that is summed.
    fn operand(&mut self, b: Builder<'c>, term: Term, at: &At, summed: usize) -> Emitted<Value> {
        let (terms, mut tile) = (self.terms, self.value(term, at)?);
        let shape = self.shape(at.frame, at);
        let is_loaded =
            matches!(*terms.kind(term), Kind::Load { .. }) && at.frame[summed].is_some_and(|k| terms.depends(term, k));
        if !is_loaded {
            tile = b.unless_outside(self.edge(b, at, summed)?, tile, self.value(terms.zero(terms.ty(term)), at)?);
        } else if self.schedule.style == Style::Product && super::shape_of(tile) == Some(shape) {
            tile = self.gathered.get(&tile).copied().unwrap_or(tile);
        }
        Ok(b.spread(tile, shape))
    }

    /// `softmax(scores) · values`, in one pass over the keys.
    fn attend(
        &mut self,
        scope: usize,
        at: &At,
        [scores, values]: [Term; 2],
        [row, key, column]: [Term; 3],
        depth: i64,
        zeros: Value,
    ) -> Emitted<Value> {
        let (b, terms, single) = (self.scopes[scope], self.terms, self.cx.ty("f32"));
        let number = |value: f64| b.op("arith.constant").attr("value", b.cx.float_attr(single, value)).value(single);
        let [lowest, zero, one, log2_e] = [f64::NEG_INFINITY, 0.0, 1.0, std::f64::consts::LOG2_E].map(number);
        let height = self.shape([Some(row), None], at)[0];
        let round: Round<'_, 'a, 'c> = &|this, b, at, carried| {
            let across = at.framed([Some(row), Some(key)]);
            let scores = b.converted(this.value(scores, &across)?, single, "arith.extf");
            let scores = b.spread(b.unless_outside(this.edge(b, &across, 1)?, scores, lowest), [height, depth]);
            let greatest = b.alike("arith.maximumf", &[carried[0], reduce_rows(b, "arith.maximumf", scores)]);
            // A row may have had only masked keys so far.
            let shift =
                b.alike("arith.select", &[b.compared("arith.cmpf", ORDERED_EQUAL, greatest, lowest), zero, greatest]);
            let [weights, decay] = [scores, carried[0]].map(|it| {
                let power = b.each(
                    "math.exp2",
                    &[b.alike("arith.mulf", &[b.alike("arith.subf", &[it, shift]), log2_e])],
                    &[single],
                );
                power.set_attr("fastmath", b.cx.attr("#arith.fastmath<afn>"));
                power.result(0)
            });
            let total = b.alike("math.fma", &[carried[1], decay, reduce_rows(b, "arith.addf", weights)]);
            let values = this.operand(b, values, &at.framed([Some(key), Some(column)]), 0)?;
            let weights = b.converted(weights, values.ty().element(), "arith.extf");
            Ok(vec![greatest, total, dot(b, weights, values, b.alike("arith.mulf", &[carried[2], decay]))])
        };
        let starts = [b.spread(lowest, [height, 1]), b.spread(zero, [height, 1]), zeros];
        let ends = self.sweep(scope, at, (&[key], depth), &starts, round)?;
        // With no keys, the sum is empty.
        let has_keys = b.test("slt", b.index(0), self.size(b, terms.extent(key)));
        let total = b.unless_outside(Some(has_keys), ends[1], one);
        Ok(b.alike("arith.mulf", &[ends[2], b.alike("arith.divf", &[one, total])]))
    }
}
