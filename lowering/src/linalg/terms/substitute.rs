//! Rewriting terms.
//!
//! A fold's own variables are chosen anew each time: they are the first of their extents that the fold does not use from
//! outside. So none is captured, and equal folds are one term. The sum of a row even takes the variable of the row's
//! columns, and shares their loads.

use std::collections::HashMap;

use super::{Fold, Kind, Term, Terms};

/// The new loops of a fold, outermost first, each with the variables that it stands for.
type Merging<'a> = &'a dyn Fn(&Fold) -> Vec<Vec<Term>>;

/// The length of the pieces that a variable of a fold is cut into, if any.
type Cutting<'a> = &'a dyn Fn(&Fold, Term) -> Option<Term>;

fn unmerged(fold: &Fold) -> Vec<Vec<Term>> {
    fold.vars.iter().map(|&var| vec![var]).collect()
}

pub(in crate::linalg) struct Substitution<'a, 'c> {
    terms: &'a Terms<'c>,
    map: HashMap<Term, Term>,
    guard: Option<Term>,
    merging: Merging<'a>,
    cutting: Cutting<'a>,
}

impl<'a> Substitution<'a, '_> {
    /// The results will be used only where `guard` holds. The terms have no folds.
    pub fn under(self, guard: Option<Term>) -> Self {
        Self { guard, ..self }
    }

    pub fn merging(self, merging: Merging<'a>) -> Self {
        Self { merging, ..self }
    }

    pub fn cutting(self, cutting: Cutting<'a>) -> Self {
        Self { cutting, ..self }
    }

    pub fn of(&mut self, term: Term) -> Term {
        if let Some(&known) = self.map.get(&term) {
            return known;
        }
        let (terms, kind) = (self.terms, self.terms.kind(term));
        let new = match &*kind {
            Kind::Host { .. } => terms.equal.borrow().get(&term).map_or(term, |&other| self.of(other)),
            Kind::Fold(fold) => self.fold(fold),
            Kind::Read { .. } | Kind::Apply { .. } => {
                let guard = self.guard;
                terms.under(guard, terms.rebuild(term, &mut |child| self.of(child)))
            }
            _ => terms.rebuild(term, &mut |child| self.of(child)),
        };
        self.map.insert(term, new);
        new
    }

    fn fold(&mut self, fold: &Fold) -> Term {
        let terms = self.terms;
        let starts: Vec<Term> = fold.starts.iter().map(|&start| self.of(start)).collect();
        let mut map: HashMap<Term, Term> = terms.outer_vars(fold).into_iter().map(|var| (var, self.of(var))).collect();
        let mut taken = terms.vars_of(&map.values().copied().collect::<Vec<_>>());
        let mut vars = Vec::new();
        for group in &(self.merging)(fold) {
            let extents: Vec<Term> = terms.extents(group).into_iter().map(|extent| self.of(extent)).collect();
            let (count, length) = (terms.product(&extents), (self.cutting)(fold, group[0]));
            let shape = length.map_or(vec![count], |length| vec![terms.quotient(count, length), length]);
            let own: Vec<Term> = shape.iter().map(|&extent| terms.fresh(extent, &mut taken)).collect();
            map.extend(group.iter().copied().zip(terms.indices(terms.offset(&own, &terms.strides(&shape)), &extents)));
            vars.extend(own);
        }
        for (number, &start) in starts.iter().enumerate() {
            let [old, new] = [fold.innermost(), vars[vars.len() - 1]].map(|var| terms.carried(var, number, start));
            map.insert(old, new);
        }
        let mut inside = Substitution { terms, map, guard: None, merging: self.merging, cutting: self.cutting };
        let steps = fold.steps.iter().map(|&step| inside.of(step)).collect();
        let ty = terms.ty(starts[0]);
        terms.intern(Kind::Fold(Fold { vars, starts, steps }), ty)
    }
}

impl<'c> Terms<'c> {
    /// Replaces each of `old` by its counterpart in `new`, all at once. Constants among `old` are left alone.
    pub fn substitution<'a>(&'a self, old: &[Term], new: &[Term]) -> Substitution<'a, 'c> {
        let pairs = old.iter().copied().zip(new.iter().copied()).filter(|&(old, _)| self.fixed(old).is_none());
        Substitution { terms: self, map: pairs.collect(), guard: None, merging: &unmerged, cutting: &|_, _| None }
    }

    /// A size, in terms of as few of the host's values as are known to do.
    pub fn resolve(&self, size: Term) -> Term {
        if self.fixed(size).is_some() { size } else { self.substitution(&[], &[]).of(size) }
    }

    /// Notes that two resolved sizes are equal.
    pub fn equate(&self, left: Term, right: Term) {
        let is_free = |&(size, other): &(Term, Term)| {
            matches!(*self.kind(size), Kind::Host { .. }) && !self.walk(&[other]).contains(&size)
        };
        let (earlier, later) = (left.min(right), left.max(right));
        self.equal.borrow_mut().extend([(later, earlier), (earlier, later)].into_iter().find(is_free));
    }

    /// The same kind of term over other children, simplified anew.
    pub fn rebuild(&self, term: Term, change: &mut dyn FnMut(Term) -> Term) -> Term {
        let mut each = |terms: &[Term]| terms.iter().map(|&term| change(term)).collect::<Vec<_>>();
        let needed = |guard: Vec<Term>| guard.first().copied().filter(|&guard| guard != self.truth(true));
        let kind = match &*self.kind(term) {
            Kind::Var { .. } | Kind::Host { .. } | Kind::Constant(_) | Kind::Whole(_) | Kind::Carried { .. } => {
                return term;
            }
            Kind::Sum(_) if self.fixed(term).is_some() => return term,
            Kind::Sum(sum) => {
                let part = |(factors, &by): (&Vec<Term>, &i64)| self.mul(self.product(&each(factors)), self.int(by));
                return self.total(sum.iter().map(part));
            }
            Kind::Quotient(dividend, divisor) => {
                let sides = each(&[*dividend, *divisor]);
                return self.quotient(sides[0], sides[1]);
            }
            Kind::Apply { operator, operands, result } => return self.apply(operator, &each(operands), *result),
            Kind::Read { node, indices, guard } => {
                Kind::Read { node: *node, indices: each(indices), guard: needed(each(guard.as_slice())) }
            }
            Kind::Load { node, offset, guard } => {
                Kind::Load { node: *node, offset: each(&[*offset])[0], guard: needed(each(guard.as_slice())) }
            }
            Kind::Fold(Fold { vars, starts, steps }) => {
                Kind::Fold(Fold { vars: vars.clone(), starts: each(starts), steps: each(steps) })
            }
            Kind::Opaque { op, inputs } => Kind::Opaque {
                op: *op,
                inputs: inputs.iter().map(|&(value, term)| (value, each(&[term])[0])).collect(),
            },
            Kind::Part(whole, number) => Kind::Part(each(&[*whole])[0], *number),
        };
        self.intern(kind, self.ty(term))
    }
}
