//! Recognises a softmax, and the scale and the mask of its scores.

use super::folds::MAXIMA;
use super::{Fold, Kind, Term, Terms};

/// Beside any score that a model has, a key that is masked with this or less has the weight zero.
const AS_GOOD_AS_MASKED: f64 = -1e30;
/// So that a bound changes by less than 2³⁰ within a tile.
const STEEPEST: i64 = 1 << 16;

/// A key counts only where `slack` is not negative. That changes by `steps` with the row and with the key.
#[derive(Clone, Copy)]
pub(in crate::linalg) struct Bound {
    pub slack: Term,
    /// The second is 1 or -1.
    pub steps: [i64; 2],
}

/// `scale · raw` within all the bounds, and else minus infinity.
pub(in crate::linalg) struct Scores {
    /// An `f32`.
    pub raw: Term,
    /// It is positive.
    pub scale: f64,
    pub bounds: Vec<Bound>,
}

impl Terms<'_> {
    fn uncast(&self, term: Term) -> Term {
        let is_precise = |inner: &Vec<Term>| [term, inner[0]].iter().all(|&it| self.ty(it).float_width() >= Some(16));
        let inner = self.operands_of(term, &["arith.extf", "arith.truncf"]).filter(is_precise);
        inner.map_or(term, |inner| self.uncast(inner[0]))
    }

    /// The scores `s` of `exp(s - max s) / Σ exp(s - max s)` along `var`, with any casts among floats of 16 bits or more.
    pub fn softmax(&self, weights: Term, var: Term) -> Option<Term> {
        let operands = |term: Term, name: &str| self.operands_of(self.uncast(term), &[name]);
        let is_number = |term: Term, value: f64| self.uncast(term) == self.float(self.ty(self.uncast(term)), value);
        // The element of a reduction along `var`.
        let reduced = |term: Term, names: &[&str], start: f64| {
            let Kind::Part(whole, _) = *self.kind(self.uncast(term)) else { return None };
            let Kind::Fold(fold) = &*self.kind(whole) else { return None };
            let join = self.join(fold).filter(|join| names.contains(&join.name) && is_number(fold.starts[0], start))?;
            let is_along = self.extents(&fold.vars) == [self.extent(var)] && !self.depends(term, var);
            is_along.then(|| self.uncast(self.substitution(&fold.vars, &[var]).of(join.element)))
        };
        let quotient = operands(weights, "arith.divf")?;
        let difference = operands(operands(quotient[0], "math.exp")?[0], "arith.subf")?;
        let greatest = match self.operands_of(self.uncast(difference[1]), &MAXIMA).as_deref() {
            Some(&[floor, own] | &[own, floor]) if is_number(floor, f64::NEG_INFINITY) => own,
            _ => difference[1],
        };
        let canonical = |term: Term| Some(self.uncast(self.resolve(term)));
        (reduced(greatest, &MAXIMA, f64::NEG_INFINITY) == canonical(difference[0])
            && reduced(quotient[1], &["arith.addf"], 0.0) == canonical(quotient[0]))
        .then_some(difference[0])
    }

    /// The fold that gives `m`, if this one is `Σ exp(s - m)` in `f32`, and `m` is the greatest of the same `s`.
    pub fn shift_of(&self, sum: &Fold) -> Option<Fold> {
        let join = self.join(sum).filter(|it| it.name == "arith.addf" && self.ty(it.element) == self.cx.ty("f32"))?;
        let difference = self.operands_of(self.operands_of(join.element, &["math.exp"])?[0], &["arith.subf"])?;
        let Kind::Part(whole, _) = *self.kind(difference[1]) else { return None };
        let Kind::Fold(fold) = &*self.kind(whole) else { return None };
        let is_greatest = self.join(fold).is_some_and(|it| it.name == "arith.maximumf" && it.element == difference[0]);
        (is_greatest && fold.vars == sum.vars && self.number(fold.starts[0]) == Some(f64::NEG_INFINITY))
            .then(|| fold.clone())
    }

    /// Takes apart the scores of attention, whose row and key are `vars`.
    pub fn scores(&self, term: Term, vars: [Term; 2]) -> Scores {
        self.scores_under(term, vars, false)
    }

    /// `is_masked` is whether another mask will be laid over them.
    fn scores_under(&self, term: Term, vars: [Term; 2], is_masked: bool) -> Scores {
        let (term, single) = (self.uncast(term), self.cx.ty("f32"));
        let factor = |term: Term| self.number(self.uncast(term)).filter(|it| (1e-18..1e18).contains(it));
        let scaled = match (self.operands_of(term, &["arith.mulf"]), self.operands_of(term, &["arith.divf"])) {
            (Some(sides), _) => (0..2).find_map(|at| Some((sides[1 - at], factor(sides[at])?))),
            (_, Some(sides)) => factor(sides[1]).map(|by| (sides[0], 1.0 / by)),
            _ => None,
        };
        let scaled = scaled.map(|(inner, by)| (self.scores_under(inner, vars, is_masked), by));
        if let Some((inner, by)) = scaled.filter(|(inner, by)| (1e-18..1e18).contains(&(inner.scale * by))) {
            return Scores { scale: inner.scale * by, ..inner };
        }
        let name = if self.ty(term).float_width() > Some(32) { "arith.truncf" } else { "arith.extf" };
        let raw = if self.ty(term) == single { term } else { self.op(name, &[term], single) };
        self.masked(term, vars, is_masked).unwrap_or(Scores { raw, scale: 1.0, bounds: Vec::new() })
    }

    fn masked(&self, term: Term, vars: [Term; 2], is_masked: bool) -> Option<Scores> {
        // The condition, whether it holds where the scores stay, the scores, and what the others become.
        let choice = |term: Term| {
            let parts = self.operands_of(self.uncast(term), &["arith.select"])?;
            let fill = |at: usize| self.number(self.uncast(parts[at])).filter(|&it| it <= AS_GOOD_AS_MASKED);
            [2, 1].into_iter().find_map(|at| Some((parts[0], at == 2, parts[3 - at], fill(at)?)))
        };
        let (condition, keeps, inner, fill) = choice(term).or_else(|| {
            let sides = self.operands_of(term, &["arith.addf"])?;
            let bias = |at: usize| choice(sides[at]).filter(|it| self.number(self.uncast(it.2)) == Some(0.0));
            (0..2).find_map(|at| bias(at).map(|(condition, keeps, _, fill)| (condition, keeps, sides[1 - at], fill)))
        })?;
        let (mut bounds, mut others) = (Vec::new(), Vec::new());
        for (test, holds) in self.conjuncts(condition, keeps, 3) {
            match self.bound(test, holds, vars) {
                Some(bound) => bounds.push(bound),
                None if holds => others.push(test),
                None => others.push(self.op("arith.xori", &[test, self.truth(true)], self.ty(test))),
            }
        }
        let mut scores = self.scores_under(inner, vars, true);
        // A finite fill shares the weight out evenly where a row has no other key.
        let is_seen = |key: Term| {
            let slack = |bound: &Bound| self.substitution(&vars[1..], &[key]).of(bound.slack);
            let is_key = key == self.int(0) || self.decide("slt", key, self.extent(vars[1])) == Some(true);
            is_key && bounds.iter().all(|bound| self.is_natural(slack(bound)))
        };
        let is_only_mask = !is_masked && others.is_empty() && scores.bounds.is_empty() && self.is_product(scores.raw);
        let offset = self.sub(self.extent(vars[1]), self.extent(vars[0]));
        let keys = [self.int(0), vars[0], self.add(vars[0], offset)];
        if fill.is_finite() && !(is_only_mask && keys.into_iter().any(|key| self.is_natural(key) && is_seen(key))) {
            return None;
        }
        scores.raw = self.select(self.all(others), scores.raw, self.float(self.ty(scores.raw), f64::NEG_INFINITY));
        scores.bounds.extend(bounds);
        Some(scores)
    }

    /// Whether scores come from a product alone, with no other mask and no bias.
    fn is_product(&self, scores: Term) -> bool {
        let Kind::Part(whole, _) = *self.kind(self.uncast(scores)) else { return false };
        matches!(&*self.kind(whole), Kind::Fold(fold) if self.factors(fold).is_some() && self.number(fold.starts[0]) == Some(0.0))
    }

    /// The bound within which a comparison of indices has this outcome.
    fn bound(&self, test: Term, holds: bool, vars: [Term; 2]) -> Option<Bound> {
        let slack = self.slack(test, holds)?;
        let step = |var: Term| {
            let [step, rest] = self.divide(slack, var);
            self.fixed(step).filter(|step| step.abs() <= STEEPEST && !self.depends(rest, var))
        };
        Some(Bound { slack, steps: [step(vars[0])?, step(vars[1]).filter(|step| step.abs() == 1)?] })
    }
}
