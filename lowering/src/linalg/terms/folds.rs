//! What a fold computes, and so in which orders it may run.
//!
//! An iterator that is called `reduction` promises nothing about the body. Only a fold that is recognised here is
//! reordered, and any other runs step by step.

use std::collections::HashMap;

use super::{Fold, Kind, Term, Terms};
use crate::ir::{PREDICATES, Type};

const ASSOCIATIVE: [&str; 15] = [
    "arith.addf",
    "arith.addi",
    "arith.mulf",
    "arith.muli",
    "arith.maximumf",
    "arith.minimumf",
    "arith.maxnumf",
    "arith.minnumf",
    "arith.maxsi",
    "arith.minsi",
    "arith.maxui",
    "arith.minui",
    "arith.andi",
    "arith.ori",
    "arith.xori",
];
pub(super) const MAXIMA: [&str; 2] = ["arith.maximumf", "arith.maxnumf"];

/// A fold of one value, which an associative and commutative op joins with each element.
#[derive(Clone, Copy)]
pub(in crate::linalg) struct Join {
    pub name: &'static str,
    pub element: Term,
}

impl Join {
    pub fn is_maximum(self) -> bool {
        MAXIMA.contains(&self.name)
    }
}

/// What a function that only compares and selects can tell about a value.
#[derive(Clone, Copy)]
enum Known {
    Truth(bool),
    /// Which of the carried values it competes with, and its place in their order.
    Rank(usize, f64),
}

impl Terms<'_> {
    /// What the fold over `var` carries in the place that begins as `start`.
    pub fn carried(&self, var: Term, number: usize, start: Term) -> Term {
        self.intern(Kind::Carried { var, number }, self.ty(start))
    }

    pub fn result(&self, fold: Fold, number: usize) -> Term {
        let [first, own] = [0, number].map(|at| self.ty(fold.starts[at]));
        self.intern(Kind::Part(self.intern(Kind::Fold(fold), first), number), own)
    }

    /// `start`, joined with the element at each value of `vars`.
    pub fn reduction(&self, vars: &[Term], start: Term, Join { name, element }: Join) -> Term {
        let step = self.op(name, &[self.carried(vars[vars.len() - 1], 0, start), element], self.ty(start));
        self.result(Fold { vars: vars.to_vec(), starts: vec![start], steps: vec![step] }, 0)
    }

    pub fn join(&self, fold: &Fold) -> Option<Join> {
        let (&[start], &[step]) = (&fold.starts[..], &fold.steps[..]) else { return None };
        let (kind, carried) = (self.kind(step), self.carried(fold.innermost(), 0, start));
        let Kind::Apply { operator, operands, .. } = &*kind else { return None };
        let element = operands.iter().copied().find(|&operand| !self.carries(operand))?;
        (ASSOCIATIVE.contains(&operator.name) && operands.contains(&carried))
            .then_some(Join { name: operator.name, element })
    }

    /// What changes nothing when the op `name` joins it.
    pub fn identity(&self, name: &str, ty: Type) -> Term {
        let least = i64::MIN >> (64 - ty.width().unwrap_or(64).min(64));
        let int = |value: i64| self.constant(self.cx.int_attr(ty, value), ty);
        match name.trim_start_matches("arith.") {
            "addf" => self.float(ty, -0.0),
            "mulf" => self.float(ty, 1.0),
            "maximumf" => self.float(ty, f64::NEG_INFINITY),
            "minimumf" => self.float(ty, f64::INFINITY),
            "maxnumf" | "minnumf" => self.float(ty, f64::NAN),
            "muli" => int(1),
            "maxsi" => int(least),
            "minsi" => int(!least),
            "minui" | "andi" => int(-1),
            _ => int(0),
        }
    }

    /// The two operands of a sum of products that `mosaic.dot` has types for, as narrow as they can be taken. One may be
    /// `f32` and the other `bf16`.
    pub fn factors(&self, fold: &Fold) -> Option<[Term; 2]> {
        let join = self.join(fold).filter(|join| matches!(join.name, "arith.addf" | "arith.addi"))?;
        let wide: [Term; 2] = self.operands_of(join.element, &["arith.mulf", "arith.muli"])?.try_into().ok()?;
        let narrow = wide.map(|it| self.operands_of(it, &["arith.extf", "arith.extsi"]).map_or(it, |inner| inner[0]));
        let [sum, left, right] = [join.element, narrow[0], narrow[1]].map(|term| self.ty(term).to_string());
        match (sum.as_str(), left.as_str(), right.as_str()) {
            ("f32", "f16" | "bf16", _) | ("i32", "i8", _) if left == right => Some(narrow),
            ("f32", "f32", "bf16") | ("f32", "bf16", "f32") => Some(narrow),
            ("f32" | "f64", ..) => Some(wide),
            _ => None,
        }
    }

    /// The variables that each of two factors has to itself, if both have some. Those of `summed` do not count.
    pub fn sides(&self, factors: &[Term], summed: &[Term]) -> Option<[Vec<Term>; 2]> {
        let own = |at: usize| {
            let is_own = |var: &Term| !summed.contains(var) && !self.depends(factors[1 - at], *var);
            self.vars(factors[at]).iter().copied().filter(is_own).collect::<Vec<_>>()
        };
        Some([0, 1].map(own)).filter(|sides| sides.iter().all(|side| !side.is_empty()))
    }

    /// The same for a reduction of products of any type.
    pub fn sides_of(&self, join: Join, fold: &Fold) -> Option<[Vec<Term>; 2]> {
        self.sides(&self.operands_of(join.element, &["arith.mulf", "arith.muli"])?, &fold.vars)
    }

    /// The [factors](Self::factors) of a product of matrices, and their [sides](Self::sides).
    pub fn operands(&self, fold: &Fold) -> Option<([Term; 2], [Vec<Term>; 2])> {
        let factors = self.factors(fold)?;
        Some((factors, self.sides(&factors, &fold.vars)?))
    }

    /// The element that competes with each carried value, if the fold only compares and selects, as an argmax does, and is
    /// associative. Such a function sees no more than how its arguments are ordered, so trying each order is a proof.
    pub fn competitors(&self, fold: &Fold) -> Option<Vec<Term>> {
        let count = Some(fold.starts.len()).filter(|&count| count <= 2)?;
        let elements: Vec<Term> = fold.steps.iter().map(|&step| self.competitor(step)).collect::<Option<_>>()?;
        let mut items: Vec<Vec<f64>> = vec![Vec::new()];
        for &start in &fold.starts {
            let ranks = &[0.0, 1.0, 2.0, f64::NAN][..3 + usize::from(self.ty(start).float_width().is_some())];
            items =
                items.iter().flat_map(|item| ranks.iter().map(move |&rank| [&item[..], &[rank]].concat())).collect();
        }
        let join = |first: &[f64], second: &[f64]| {
            let mut known = HashMap::new();
            for at in 0..count {
                known.insert(self.carried(fold.innermost(), at, fold.starts[at]), Known::Rank(at, first[at]));
                known.insert(elements[at], Known::Rank(at, second[at]));
            }
            let rank = |at: usize| match self.compete(fold.steps[at], &mut known)? {
                Known::Rank(own, rank) if own == at => Some(rank.to_bits()),
                _ => None,
            };
            let joined: Vec<u64> = (0..count).map(rank).collect::<Option<_>>()?;
            items.iter().position(|item| item.iter().map(|rank| rank.to_bits()).eq(joined.iter().copied()))
        };
        let row = |first: &Vec<f64>| items.iter().map(|second| join(first, second)).collect();
        let table: Vec<Vec<usize>> = items.iter().map(row).collect::<Option<_>>()?;
        let all = || 0..items.len();
        all().all(|a| all().all(|b| all().all(|c| table[table[a][b]][c] == table[a][table[b][c]]))).then_some(elements)
    }

    fn competitor(&self, step: Term) -> Option<Term> {
        let mut open = vec![step];
        // A choice among two values needs few selects.
        for _ in 0..16 {
            let term = open.pop()?;
            if !self.carries(term) {
                return Some(term);
            }
            open.extend(self.kind(term).children().into_iter().rev().take(2));
        }
        None
    }

    fn compete(&self, term: Term, known: &mut HashMap<Term, Known>) -> Option<Known> {
        use Known::{Rank, Truth};
        if let Some(&value) = known.get(&term) {
            return Some(value);
        }
        let kind = self.kind(term);
        let Kind::Apply { operator, operands, .. } = &*kind else {
            return [true, false].into_iter().find(|&holds| term == self.truth(holds)).map(Truth);
        };
        let operands: Vec<Known> = operands.iter().map(|&it| self.compete(it, known)).collect::<Option<_>>()?;
        let value = match (operator.name.strip_prefix("arith.")?, &operands[..]) {
            ("select", &[Truth(holds), yes, no]) => [no, yes][usize::from(holds)],
            ("andi", &[Truth(a), Truth(b)]) => Truth(a && b),
            ("ori", &[Truth(a), Truth(b)]) => Truth(a || b),
            ("xori", &[Truth(a), Truth(b)]) => Truth(a != b),
            (name, &[Rank(own, a), Rank(other, b)]) if own == other => {
                let is_unordered = a.is_nan() || b.is_nan();
                match (name, operator.predicate()) {
                    ("maximumf" | "minimumf", _) if is_unordered => Rank(own, f64::NAN),
                    ("maximumf" | "maxnumf" | "maxsi", _) => Rank(own, a.max(b)),
                    ("minimumf" | "minnumf" | "minsi", _) => Rank(own, a.min(b)),
                    ("cmpi", Some(predicate)) => {
                        let holds = [("eq", a == b), ("ne", a != b), ("slt", a < b), ("sle", a <= b), ("sgt", a > b)];
                        let mut holds = holds.into_iter().chain([("sge", a >= b)]);
                        Truth(holds.find(|(name, _)| Some(name) == PREDICATES.get(predicate))?.1)
                    }
                    // 1 to 7 are ordered, and 8 to 13 the same tests or unordered.
                    ("cmpf", Some(predicate @ 1..=14)) if is_unordered => Truth(predicate > 7),
                    ("cmpf", Some(predicate @ 1..=14)) => {
                        Truth([a == b, a > b, a >= b, a < b, a <= b, a != b, predicate == 7][(predicate - 1) % 7])
                    }
                    _ => return None,
                }
            }
            _ => return None,
        };
        known.insert(term, value);
        Some(value)
    }
}
