//! The offsets that a kernel accesses, and which loops lie together in them.

use crate::linalg::terms::{Fold, Kind, Term, Terms};

pub(super) struct Accesses<'a, 'c> {
    terms: &'a Terms<'c>,
    pub offsets: Vec<Term>,
    guards: Vec<Term>,
}

impl<'a, 'c> Accesses<'a, 'c> {
    pub fn of(terms: &'a Terms<'c>, roots: &[Term]) -> Self {
        let load =
            |term| if let Kind::Load { offset, guard, .. } = *terms.kind(term) { Some((offset, guard)) } else { None };
        let (offsets, guards): (_, Vec<Option<Term>>) = terms.walk(roots).into_iter().filter_map(load).unzip();
        Self { terms, offsets, guards: guards.into_iter().flatten().collect() }
    }

    pub fn stride(&self, offset: Term, var: Term) -> Term {
        self.terms.linear(offset).strides.get(&var).copied().unwrap_or_else(|| self.terms.int(0))
    }

    /// How many of the last of `vars` become one: those that lie together in all memory with no padding
    /// between, or whose extent `is_poor` alone.
    pub fn run(&self, vars: &[Term], is_poor: impl Fn(i64) -> bool) -> usize {
        let terms = self.terms;
        let continues = |&count: &usize| {
            let (outer, inner) = (vars[vars.len() - count - 1], &vars[vars.len() - count..]);
            let follows = |&offset: &Term| {
                self.stride(offset, outer) == terms.mul(self.stride(offset, inner[0]), terms.extent(inner[0]))
            };
            let is_guarded = self.guards.iter().any(|&guard| terms.depends(guard, outer));
            terms.fixed(terms.count(inner)).is_some_and(&is_poor) || !is_guarded && self.offsets.iter().all(follows)
        };
        (1..vars.len()).take_while(continues).count() + usize::from(!vars.is_empty())
    }

    /// Whether some access is contiguous along `var`, and goes across memory along one of `others`.
    pub fn is_across(&self, var: Term, others: &[Term]) -> bool {
        let terms = self.terms;
        self.offsets.iter().any(|&it| {
            self.stride(it, var) == terms.int(1) && others.iter().any(|&other| other != var && terms.depends(it, other))
        })
    }

    /// A factor of the extent of `var` by which an offset divides it, as after a reshape.
    pub fn divisor(&self, var: Term) -> Option<Term> {
        let (terms, extent) = (self.terms, self.terms.extent(var));
        let divisor = |term: Term| match *terms.kind(term) {
            Kind::Quotient(dividend, by) if dividend == var && terms.divide(extent, by)[1] == terms.int(0) => Some(by),
            _ => None,
        };
        let all = terms.walk(&self.offsets).into_iter().filter_map(divisor);
        all.max_by(|&a, &b| terms.estimate(a).total_cmp(&terms.estimate(b)))
    }

    /// The loops of a fold, each with the variables that it stands for. Where the order is free, it is that of memory.
    pub fn loops(terms: &'a Terms<'c>, fold: &Fold, is_poor: impl Fn(i64) -> bool) -> Vec<Vec<Term>> {
        let (this, mut vars) = (Self::of(terms, &fold.steps), fold.vars.clone());
        let reach =
            |var: Term| this.offsets.iter().map(|&offset| terms.estimate(this.stride(offset, var))).sum::<f64>();
        if terms.join(fold).is_some() {
            vars.sort_by(|&a, &b| reach(b).total_cmp(&reach(a)));
        }
        let inner = vars.split_off(vars.len() - this.run(&vars, is_poor));
        vars.into_iter().map(|var| vec![var]).chain([inner]).collect()
    }
}
