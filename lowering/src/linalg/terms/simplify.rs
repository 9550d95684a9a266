//! Applies ops to terms, and simplifies where that is exact.

use std::rc::Rc;

use super::{CHECK, Kind, Operator, Term, Terms};
use crate::ir::{PREDICATES, Type};

impl Terms<'_> {
    /// One result of an op.
    pub fn apply(&self, operator: &Rc<Operator>, operands: &[Term], result: usize) -> Term {
        let ty = operator.types[result];
        self.simpler(operator, operands, ty).or_else(|| self.on_indices(operator, operands, ty)).unwrap_or_else(|| {
            self.intern(Kind::Apply { operator: operator.clone(), operands: operands.to_vec(), result }, ty)
        })
    }

    /// Its value, if it is a constant float.
    pub fn number(&self, term: Term) -> Option<f64> {
        if let Kind::Constant(value) = *self.kind(term) { value.float() } else { None }
    }

    fn simpler(&self, operator: &Operator, operands: &[Term], ty: Type) -> Option<Term> {
        let [yes, no] = [true, false].map(|holds| self.truth(holds));
        let is_zero_unless = |term: Term, condition: Term| matches!(*self.kind(term), Kind::Load { guard, .. } if guard == Some(condition));
        match (operator.name, operands) {
            ("arith.addi", &[left, right]) if ty.is_index() => Some(self.add(left, right)),
            ("arith.subi", &[left, right]) if ty.is_index() => Some(self.sub(left, right)),
            ("arith.muli", &[left, right]) if self.fixed(left).or(self.fixed(right)).is_some() => {
                Some(self.mul(left, right))
            }
            ("arith.cmpi", &[left, right]) if self.ty(left).is_index() => {
                let predicate = PREDICATES.get(operator.predicate()?)?;
                match predicate.strip_prefix('u').filter(|_| self.is_natural(left) && self.is_natural(right)) {
                    Some(test) => Some(self.compare(&format!("s{test}"), left, right)),
                    None => Some(self.truth(self.decide(predicate, left, right)?)),
                }
            }
            ("arith.xori", &[test, by]) if by == yes && [yes, no].contains(&test) => Some(self.truth(test == no)),
            ("arith.andi", &[left, right]) if left == yes || right == no || left == right => Some(right),
            ("arith.andi", &[left, right]) if right == yes || left == no => Some(left),
            ("arith.select", &[condition, first, second]) if condition == yes || first == second => Some(first),
            ("arith.select", &[condition, _, second]) if condition == no => Some(second),
            ("arith.select", &[condition, first, second]) if second == no => Some(self.all([condition, first])),
            ("arith.select", &[condition, first, second]) if is_zero_unless(first, condition) => {
                (second == self.zero(ty)).then_some(first)
            }
            ("arith.extf", &[narrow]) => self.number(narrow).filter(|it| !it.is_nan()).map(|it| self.float(ty, it)),
            ("arith.maximumf", &[floor, own] | &[own, floor]) if self.number(floor) == Some(f64::NEG_INFINITY) => {
                Some(own)
            }
            (CHECK, &[holds, guard, ..]) if guard == no => Some(holds),
            (CHECK, &[holds, guard, ..]) if self.implies(guard, holds) => Some(yes),
            _ => None,
        }
    }

    /// The tests that all hold where this one does, each with its outcome. It is taken apart a few levels deep.
    pub(super) fn conjuncts(&self, test: Term, holds: bool, depth: usize) -> Vec<(Term, bool)> {
        let joint = self.operands_of(test, &[if holds { "arith.andi" } else { "arith.ori" }]).filter(|_| depth > 0);
        match (joint, self.operands_of(test, &["arith.xori"])) {
            (Some(sides), _) => sides.into_iter().flat_map(|side| self.conjuncts(side, holds, depth - 1)).collect(),
            (_, Some(sides)) if sides[1] == self.truth(true) => self.conjuncts(sides[0], !holds, depth),
            _ => vec![(test, holds)],
        }
    }

    /// An index that is not negative just where a comparison of indices has this outcome.
    pub(super) fn slack(&self, test: Term, holds: bool) -> Option<Term> {
        let Kind::Apply { operator, operands, .. } = &*self.kind(test) else { return None };
        if operator.name != "arith.cmpi" || !self.ty(operands[0]).is_index() || self.reads(test) {
            return None;
        }
        let (more, less) = (self.sub(operands[0], operands[1]), self.sub(operands[1], operands[0]));
        match (*PREDICATES.get(operator.predicate()?)?, holds) {
            ("sge", true) | ("slt", false) => Some(more),
            ("sle", true) | ("sgt", false) => Some(less),
            ("sgt", true) | ("sle", false) => Some(self.sub(more, self.int(1))),
            ("slt", true) | ("sge", false) => Some(self.sub(less, self.int(1))),
            _ => None,
        }
    }

    fn implies(&self, premise: Term, test: Term) -> bool {
        let known: Vec<Term> =
            self.conjuncts(premise, true, 4).into_iter().filter_map(|it| self.slack(it.0, it.1)).collect();
        let follows = |(test, holds): (Term, bool)| {
            let slack = self.slack(test, holds).filter(|&slack| self.range(slack).iter().any(|end| end.is_finite()));
            test == self.truth(holds)
                || slack.is_some_and(|slack| known.iter().any(|&it| self.is_natural(self.sub(slack, it))))
        };
        self.conjuncts(test, true, 1).into_iter().all(follows)
    }

    fn fits(&self, index: Term, ty: Type) -> bool {
        !self.reads(index) && (ty.int_width() == Some(64) || ty.int_width() == Some(32) && self.fits_32_bits(index))
    }

    /// The index that an integer equals.
    fn as_index(&self, term: Term) -> Option<Term> {
        let index = match *self.kind(term) {
            Kind::Constant(value) => self.int(value.int()?),
            _ => self.operands_of(term, &["arith.index_cast"])?[0],
        };
        self.fits(index, self.ty(term)).then_some(index)
    }

    /// Does arithmetic on integers that equal indices as arithmetic on those. So a mask that is made of iotas can be read.
    fn on_indices(&self, operator: &Rc<Operator>, operands: &[Term], ty: Type) -> Option<Term> {
        let is_signed = operator.predicate().and_then(|it| PREDICATES.get(it)).is_some_and(|it| !it.starts_with('u'));
        let indices = || operands.iter().map(|&it| self.as_index(it)).collect::<Option<Vec<_>>>();
        let index = match operator.name {
            "arith.index_cast" if ty.is_index() => return self.as_index(operands[0]),
            "arith.cmpi" if is_signed => return Some(self.apply(operator, &indices()?, 0)),
            "arith.addi" => self.total(indices()?),
            "arith.subi" => indices().map(|sides| self.sub(sides[0], sides[1]))?,
            "arith.muli" => self.product(&indices().filter(|all| all.iter().any(|&it| self.fixed(it).is_some()))?),
            _ => return None,
        };
        self.fits(index, ty).then(|| match self.fixed(index) {
            Some(value) => self.constant(self.cx.int_attr(ty, value), ty),
            None => self.op("arith.index_cast", &[index], ty),
        })
    }
}
