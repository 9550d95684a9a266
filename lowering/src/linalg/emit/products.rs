//! Sums of products, as loops around `mosaic.dot`.

use mosaic_dialect::Opcode;

use super::folds::Round;
use super::{At, Binding, Emitted, Emitter, divide, widened};
use crate::ir::{Builder, Value};
use crate::linalg::fusion::WIDEST;
use crate::linalg::schedule::{Style, length};
use crate::linalg::terms::{Fold, Kind, Term};

const UNORDERED: i64 = 14;
/// The bits of an `f32` that a `bf16` has.
const BF16_BITS: i64 = -1 << 16;

/// Multiplies `f32` by `bf16` on the tensor cores with no loss, as the former is the sum of three of the latter. The
/// first of `sums` takes the largest part.
fn mixed_dot(b: Builder<'_>, mut operands: [Value; 2], sums: &[Value]) -> Vec<Value> {
    let (side, word) = (usize::from(operands[1].ty().element().width() == Some(32)), b.cx.ty("i32"));
    let (whole, [wide, narrow]) = (operands[side], [side, 1 - side].map(|at| operands[at].ty().element()));
    let cut = |tile: Value| {
        let bits =
            b.alike("arith.andi", &[b.each("arith.bitcast", &[tile], &[word]).result(0), b.integer(word, BF16_BITS)]);
        b.each("arith.bitcast", &[bits], &[wide]).result(0)
    };
    let high = b.alike("arith.select", &[b.compared("arith.cmpf", UNORDERED, whole, whole), whole, cut(whole)]);
    let rest = b.alike("arith.subf", &[whole, high]);
    let middle = cut(rest);
    let parts = [high, middle, b.alike("arith.subf", &[rest, middle])].map(|part| b.converted(part, narrow, ""));
    let mut sums = sums.to_vec();
    for (part, at) in parts.into_iter().zip([0, 1, 1]) {
        operands[side] = part;
        sums[at] = dot(b, operands[0], operands[1], sums[at]);
    }
    sums
}

pub(super) fn dot(b: Builder<'_>, left: Value, right: Value, sums: Value) -> Value {
    b.value(Opcode::Dot.name(), &[left, right, sums], sums.ty())
}

impl<'a, 'c> Emitter<'a, 'c> {
    /// The sum of a fold's products, without its start.
    pub(super) fn product(&mut self, scope: usize, fold: &Fold, at: &At, [row, column]: [Term; 2]) -> Emitted<Value> {
        let (b, terms, style) = (self.scopes[scope], self.terms, self.schedule.style);
        let ordered =
            |[left, right]: [Term; 2]| if terms.depends(left, column) { [right, left] } else { [left, right] };
        let factors = terms.factors(fold).filter(|_| style != Style::Rows).ok_or("it reduces along a third axis")?;
        let (factors, k, ty) = (ordered(factors), fold.innermost(), terms.ty(fold.starts[0]));
        let bits = factors.iter().filter_map(|&it| terms.ty(it).width()).max().map_or(32, i64::from);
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
        if let Some(scores) = terms.softmax(factors[0], k).filter(|_| fold.vars.len() == 1 && ty == self.cx.ty("f32")) {
            let is_narrower = terms.ty(factors[1]).width() < terms.ty(factors[0]).width();
            let values = if is_narrower { terms.op("arith.extf", &factors[1..], ty) } else { factors[1] };
            return self.attend(scope, at, [scores, values], [row, k, column], depth, zeros);
        }
        let frames = [[Some(row), Some(k)], [Some(k), Some(column)]];
        let operands = |this: &mut Self, b: Builder<'c>, at: &At| {
            Ok([
                this.operand(b, factors[0], &at.framed(frames[0]), 1)?,
                this.operand(b, factors[1], &at.framed(frames[1]), 0)?,
            ])
        };
        if terms.ty(factors[0]) != terms.ty(factors[1]) {
            let round: Round<'_, 'a, 'c> = &|this, b, at, sums| Ok(mixed_dot(b, operands(this, b, at)?, sums));
            let totals = self.main_loop(scope, at, (&fold.vars, depth), &[zeros; 2], round)?;
            // An infinity leaves a NaN in the small sum, and the large one has all that it means.
            let is_lost = b.compared("arith.cmpf", UNORDERED, totals[1], totals[1]);
            return Ok(b.alike("arith.addf", &[totals[0], b.alike("arith.select", &[is_lost, zeros, totals[1]])]));
        }
        let round: Round<'_, 'a, 'c> =
            &|this, b, at, sums| operands(this, b, at).map(|[left, right]| vec![dot(b, left, right, sums[0])]);
        Ok(self.main_loop(scope, at, (&fold.vars, depth), &[zeros], round)?[0])
    }

    /// [`sweep`](Self::sweep) in one loop, so that the pipeline does not drain in between.
    fn main_loop(
        &mut self,
        scope: usize,
        at: &At,
        (vars, depth): (&[Term], i64),
        starts: &[Value],
        round: Round<'_, 'a, 'c>,
    ) -> Emitted<Vec<Value>> {
        let (b, terms, word) = (self.scopes[scope], self.terms, self.cx.ty("i32"));
        let length = |var: Term| if Some(&var) == vars.last() { depth } else { 1 };
        let counts: Vec<Term> =
            vars.iter().map(|&var| terms.pieces(terms.extent(var), terms.int(length(var)))).collect();
        let rounds = terms.product(&counts);
        if vars.len() == 1 || !terms.fits_32_bits(rounds) {
            return self.sweep(scope, at, (vars, depth), starts, round);
        }
        let counter = terms.fresh(rounds, &mut at.bindings.iter().map(|it| it.0).chain(vars.iter().copied()).collect());
        let split: Round<'_, 'a, 'c> = &|this, b, at, carried| {
            let (mut at, scope) = (at.clone(), this.scopes.len() - 1);
            let mut rest = b.value("arith.index_cast", &[this.bindings[this.binding(counter, &at)?].start], word);
            for (&var, &count) in vars.iter().zip(&counts).rev() {
                let [outer, own] = divide(b, rest, b.value("arith.index_cast", &[this.size(b, count)], word));
                let (start, length) = (b.binary("arith.muli", widened(b, own), b.index(length(var))), length(var));
                (rest, at) = (outer, this.bind(&at, var, Binding { start, length, scope, carried: Vec::new() }));
            }
            round(this, b, &at, carried)
        };
        let range = [b.index(0), self.size(b, rounds)];
        self.counted(scope, at, (counter, 1), range, starts, split)
    }

    /// A whole tile, with zeros past the edge of the axis that is summed.
    pub(super) fn operand(&mut self, b: Builder<'c>, term: Term, at: &At, summed: usize) -> Emitted<Value> {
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
}
