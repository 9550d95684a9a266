//! Sizes and indices, as polynomials.
//!
//! There is no remainder: `i % n` is `i - n * (i / n)`. So splitting an index and joining it again cancels by plain
//! algebra, whether the sizes are static or not, and a reshape of contiguous memory costs nothing.

use std::collections::BTreeMap;

use super::{Kind, Term, Terms};
use crate::ir::{AffineExpr, Value};

/// The coefficient of each product of terms. The factors are in order, and none is a sum.
pub(in crate::linalg) type Polynomial = BTreeMap<Vec<Term>, i64>;

/// What a choice of tiles takes a dynamic size to be.
const TYPICAL_SIZE: f64 = 4096.0;
const ANY: [f64; 2] = [f64::NEG_INFINITY, f64::INFINITY];

/// An offset as `base + Σ stride · variable + rest`. The host knows the base and the strides, which are not negative.
pub(in crate::linalg) struct Linear {
    pub base: Term,
    pub strides: BTreeMap<Term, Term>,
    pub rest: Term,
}

fn add_to(sum: &mut Polynomial, factors: Vec<Term>, coefficient: i64) {
    let own = sum.entry(factors).or_default();
    *own = own.wrapping_add(coefficient);
}

fn times(left: [f64; 2], right: [f64; 2]) -> [f64; 2] {
    let corners = left.map(|a| right.map(|b| if a == 0.0 || b == 0.0 { 0.0 } else { a * b })).concat();
    [corners.iter().copied().fold(ANY[1], f64::min), corners.into_iter().fold(ANY[0], f64::max)]
}

/// `factors` without each of `removed`, if it has them all.
fn without(factors: &[Term], removed: &[Term]) -> Option<Vec<Term>> {
    let mut left = factors.to_vec();
    for factor in removed {
        left.remove(left.iter().position(|own| own == factor)?);
    }
    Some(left)
}

impl Terms<'_> {
    pub fn int(&self, value: i64) -> Term {
        *self.ints.borrow_mut().entry(value).or_insert_with(|| self.sum(Polynomial::from([(Vec::new(), value)])))
    }

    pub fn host_size(&self, value: Value) -> Term {
        self.intern(Kind::Host { value, is_size: true }, value.ty())
    }

    /// Its value, if it is a constant index.
    pub fn fixed(&self, term: Term) -> Option<i64> {
        match &*self.kind(term) {
            Kind::Sum(sum) if sum.keys().all(Vec::is_empty) => Some(sum.values().sum()),
            _ => None,
        }
    }

    fn polynomial(&self, term: Term) -> Polynomial {
        match &*self.kind(term) {
            Kind::Sum(sum) => sum.clone(),
            _ => Polynomial::from([(vec![term], 1)]),
        }
    }

    fn sum(&self, mut sum: Polynomial) -> Term {
        sum.retain(|_, coefficient| *coefficient != 0);
        match sum.first_key_value() {
            Some((factors, 1)) if sum.len() == 1 && factors.len() == 1 => factors[0],
            _ => self.intern(Kind::Sum(sum), self.cx.ty("index")),
        }
    }

    pub fn total(&self, parts: impl IntoIterator<Item = Term>) -> Term {
        let mut sum = Polynomial::new();
        for (factors, coefficient) in parts.into_iter().flat_map(|part| self.polynomial(part)) {
            add_to(&mut sum, factors, coefficient);
        }
        self.sum(sum)
    }

    pub fn add(&self, left: Term, right: Term) -> Term {
        self.total([left, right])
    }

    pub fn sub(&self, left: Term, right: Term) -> Term {
        self.add(left, self.mul(right, self.int(-1)))
    }

    pub fn mul(&self, left: Term, right: Term) -> Term {
        let (mut sum, right) = (Polynomial::new(), self.polynomial(right));
        for (own, coefficient) in self.polynomial(left) {
            for (other, by) in &right {
                let mut factors = [&own[..], other].concat();
                factors.sort_unstable();
                add_to(&mut sum, factors, coefficient.wrapping_mul(*by));
            }
        }
        self.sum(sum)
    }

    pub fn product(&self, factors: &[Term]) -> Term {
        factors.iter().fold(self.int(1), |all, &next| self.mul(all, next))
    }

    /// `[q, r]` such that `dividend = q · divisor + r`, where `q` has all the plain multiples of the divisor.
    pub fn divide(&self, dividend: Term, divisor: Term) -> [Term; 2] {
        let (by, mut parts) = (self.polynomial(divisor), [Polynomial::new(), Polynomial::new()]);
        let Some((removed, &step)) = by.first_key_value().filter(|&(_, &step)| by.len() == 1 && step > 0) else {
            return [self.int(0), dividend];
        };
        for (factors, coefficient) in self.polynomial(dividend) {
            match without(&factors, removed).filter(|_| coefficient % step == 0 || factors.is_empty()) {
                Some(left) => {
                    add_to(&mut parts[0], left, coefficient.div_euclid(step));
                    add_to(&mut parts[1], factors, coefficient.rem_euclid(step));
                }
                None => add_to(&mut parts[1], factors, coefficient),
            }
        }
        parts.map(|part| self.sum(part))
    }

    pub fn quotient(&self, dividend: Term, divisor: Term) -> Term {
        let [whole, rest] = self.divide(dividend, divisor);
        let is_small = self.range(rest)[0] >= 0.0 && self.decide("slt", rest, divisor) == Some(true);
        if is_small || rest == self.int(0) || divisor == self.int(0) {
            return whole;
        }
        let fraction = match *self.kind(rest) {
            Kind::Quotient(inner, first) => self.quotient(inner, self.mul(first, divisor)),
            _ => self.intern(Kind::Quotient(rest, divisor), self.cx.ty("index")),
        };
        self.add(whole, fraction)
    }

    /// How many pieces of this length cover `size`.
    pub fn pieces(&self, size: Term, length: Term) -> Term {
        self.quotient(self.total([size, length, self.int(-1)]), length)
    }

    /// The strides of a row-major tensor.
    pub fn strides(&self, shape: &[Term]) -> Vec<Term> {
        (0..shape.len()).map(|axis| self.product(&shape[axis + 1..])).collect()
    }

    pub fn offset(&self, indices: &[Term], strides: &[Term]) -> Term {
        self.total(indices.iter().zip(strides).map(|(&index, &stride)| self.mul(index, stride)))
    }

    /// The indices of the element at this offset in a row-major tensor.
    pub fn indices(&self, offset: Term, shape: &[Term]) -> Vec<Term> {
        let mut outer = self.int(0);
        let index = |(&size, stride): (&Term, Term)| {
            let own = if size == self.int(1) { outer } else { self.quotient(offset, stride) };
            self.sub(own, self.mul(size, std::mem::replace(&mut outer, own)))
        };
        shape.iter().zip(self.strides(shape)).map(index).collect()
    }

    /// The first variable of this extent that is not `taken`. It is taken afterwards.
    pub fn fresh(&self, extent: Term, taken: &mut Vec<Term>) -> Term {
        let mut number = 0;
        loop {
            let var = self.intern(Kind::Var { extent, number }, self.cx.ty("index"));
            if !taken.contains(&var) {
                taken.push(var);
                return var;
            }
            number += 1;
        }
    }

    /// An index for each axis: a variable, or 0 where the size is 1.
    pub fn axes(&self, shape: &[Term]) -> Vec<Term> {
        let mut taken = Vec::new();
        shape.iter().map(|&size| if size == self.int(1) { self.int(0) } else { self.fresh(size, &mut taken) }).collect()
    }

    /// How many values a variable takes. Any other index has one.
    pub fn extent(&self, var: Term) -> Term {
        if let Kind::Var { extent, .. } = *self.kind(var) { extent } else { self.int(1) }
    }

    pub fn extents(&self, vars: &[Term]) -> Vec<Term> {
        vars.iter().map(|&var| self.extent(var)).collect()
    }

    /// How many values these variables take together.
    pub fn count(&self, vars: &[Term]) -> Term {
        self.product(&self.extents(vars))
    }

    /// The least and the greatest value of an index.
    pub fn range(&self, term: Term) -> [f64; 2] {
        self.entries.borrow()[term.0].range
    }

    pub fn fits_32_bits(&self, term: Term) -> bool {
        self.range(term).iter().all(|end| end.abs() < f64::from(i32::MAX))
    }

    pub(super) fn find_range(&self, kind: &Kind) -> [f64; 2] {
        let [least, most] = match kind {
            Kind::Var { extent, .. } => [0.0, (self.range(*extent)[1] - 1.0).max(0.0)],
            Kind::Host { is_size: true, .. } => [0.0, ANY[1]],
            Kind::Sum(sum) => sum.iter().fold([0.0; 2], |[least, most], (factors, &coefficient)| {
                let own = factors.iter().fold([coefficient as f64; 2], |all, &next| times(all, self.range(next)));
                [least + own[0], most + own[1]]
            }),
            Kind::Quotient(dividend, divisor) => match (self.range(*dividend), self.fixed(*divisor)) {
                (range, Some(by)) => range.map(|end| (end / by as f64).floor()),
                ([least, most], None) => [least.min(0.0), most.max(0.0)],
            },
            Kind::Apply { operator, operands, .. } if operator.types[0].is_index() && operands.len() == 2 => {
                let [left, right] = [0, 1].map(|at| self.range(operands[at]));
                match operator.name {
                    "arith.maxsi" => [0, 1].map(|end| left[end].max(right[end])),
                    "arith.minsi" => [0, 1].map(|end| left[end].min(right[end])),
                    _ => ANY,
                }
            }
            _ => ANY,
        };
        // Beyond this a float is not exact, and an index may wrap.
        let is_exact = |end: f64| end.is_infinite() || end.abs() < 2f64.powi(52);
        if is_exact(least) && is_exact(most) { [least, most] } else { ANY }
    }

    /// A guess at a size, for choices that change no result.
    pub fn estimate(&self, size: Term) -> f64 {
        match &*self.kind(size) {
            Kind::Sum(sum) => {
                let part = |(factors, &by): (&Vec<Term>, &i64)| {
                    factors.iter().fold(by as f64, |all, &next| all * self.estimate(next))
                };
                sum.iter().map(part).sum()
            }
            Kind::Quotient(dividend, divisor) => self.estimate(*dividend) / self.estimate(*divisor).max(1.0),
            _ => TYPICAL_SIZE,
        }
    }

    /// Whether an index is certainly not negative.
    pub fn is_natural(&self, term: Term) -> bool {
        if self.range(term)[0] >= 0.0 {
            return true;
        }
        // It is least where each variable that it subtracts is greatest.
        let greatest = |&factor: &Term| match *self.kind(factor) {
            Kind::Var { extent, .. } => Some(self.sub(extent, self.int(1))),
            _ => (self.range(factor)[0] >= 0.0).then_some(factor),
        };
        let least = |(factors, coefficient): (Vec<Term>, i64)| {
            let factors = if coefficient < 0 { factors.iter().map(greatest).collect::<Option<_>>()? } else { factors };
            Some(self.mul(self.product(&factors), self.int(coefficient)))
        };
        let parts: Option<Vec<Term>> = self.polynomial(term).into_iter().map(least).collect();
        parts.is_some_and(|parts| self.range(self.total(parts))[0] >= 0.0)
    }

    /// The outcome of a comparison of indices, if it is always the same.
    pub fn decide(&self, predicate: &str, left: Term, right: Term) -> Option<bool> {
        // Arithmetic on data may wrap.
        if self.reads(left) || self.reads(right) || [left, right].iter().any(|&side| self.range(side) == ANY) {
            return (left == right && predicate == "eq").then_some(true);
        }
        let is_less = || self.is_natural(self.sub(self.sub(right, left), self.int(1)));
        let is_not_less = || self.is_natural(self.sub(left, right));
        match predicate {
            "slt" if is_less() => Some(true),
            "slt" if is_not_less() => Some(false),
            "sge" => self.decide("slt", left, right).map(|holds| !holds),
            "sgt" => self.decide("slt", right, left),
            "sle" => self.decide("sge", right, left),
            "eq" => self.fixed(self.sub(left, right)).map(|difference| difference == 0),
            _ => None,
        }
    }

    /// Whether `0 <= index < size`.
    pub fn is_inside(&self, index: Term, size: Term) -> Term {
        self.all([self.compare("sge", index, self.int(0)), self.compare("slt", index, size)])
    }

    /// Whether that is so for certain, as for an index that has been clamped.
    pub fn is_always_inside(&self, index: Term, size: Term) -> bool {
        let [least, most] = self.range(index);
        let is_clamp = self.operands_of(index, &["arith.minsi", "arith.maxsi"]).is_some();
        is_clamp && least >= 0.0 && most < self.range(size)[0] || self.is_inside(index, size) == self.truth(true)
    }

    pub fn linear(&self, offset: Term) -> Linear {
        let (mut base, mut strides) = (Polynomial::new(), BTreeMap::<Term, Polynomial>::new());
        for (factors, coefficient) in self.polynomial(offset) {
            let (known, others): (Vec<Term>, Vec<Term>) = factors.iter().partition(|&&it| self.is_on_host(it));
            match others[..] {
                [] => add_to(&mut base, known, coefficient),
                [var] if matches!(*self.kind(var), Kind::Var { .. }) => {
                    add_to(strides.entry(var).or_default(), known, coefficient)
                }
                _ => {}
            }
        }
        let strides = strides.into_iter().map(|(var, stride)| (var, self.sum(stride)));
        let strides: BTreeMap<Term, Term> = strides.filter(|&(_, stride)| self.range(stride)[0] >= 0.0).collect();
        let base = self.sum(base);
        let regular = self.total(strides.iter().map(|(&var, &stride)| self.mul(var, stride)).chain([base]));
        Linear { base, strides, rest: self.sub(offset, regular) }
    }

    /// The least and the greatest value of an index that adds up constant multiples of variables.
    pub fn corners(&self, index: Term) -> Option<[Term; 2]> {
        let mut ends = [self.int(0); 2];
        for (factors, coefficient) in self.polynomial(index) {
            match factors[..] {
                [] => ends = ends.map(|end| self.add(end, self.int(coefficient))),
                [var] if matches!(*self.kind(var), Kind::Var { .. }) => {
                    let (end, last) =
                        (&mut ends[usize::from(coefficient > 0)], self.sub(self.extent(var), self.int(1)));
                    *end = self.add(*end, self.mul(last, self.int(coefficient)));
                }
                _ => return None,
            }
        }
        Some(ends)
    }

    /// An affine expression of these dimensions and symbols, unless it divides by anything but a positive constant.
    pub fn affine(&self, expr: &AffineExpr, inputs: &[Term]) -> Option<Term> {
        let (name, sides) = match expr {
            AffineExpr::Input(position) => return inputs.get(*position).copied(),
            AffineExpr::Constant(value) => return Some(self.int(*value)),
            AffineExpr::Binary(name, sides) => (*name, sides),
        };
        let (left, right) = (self.affine(&sides[0], inputs)?, self.affine(&sides[1], inputs)?);
        match name {
            "+" => Some(self.add(left, right)),
            "*" => Some(self.mul(left, right)),
            _ if !self.is_safe(right) => None,
            "floordiv" => Some(self.quotient(left, right)),
            "ceildiv" => Some(self.pieces(left, right)),
            _ => Some(self.sub(left, self.mul(right, self.quotient(left, right)))),
        }
    }
}
