//! Cuts variables into pieces, within which accesses are regular.

use std::collections::BTreeSet;

use super::accesses::Accesses;
use crate::linalg::terms::{Fold, Kind, Term, Terms};

const MOST_PIECES: i64 = 4;

const MOST_CUTS: usize = 4;

/// Makes two variables of each that an offset divides, so that the offset is linear. With each variable comes the one of
/// `vars` that it is a part of. Folds are cut too, if they hold no others.
pub(super) fn undivided(terms: &Terms<'_>, vars: &[Term], stores: &[[Term; 2]]) -> (Vec<[Term; 2]>, Vec<[Term; 2]>) {
    let (mut vars, mut stores): (Vec<[Term; 2]>, _) = (vars.iter().map(|&var| [var; 2]).collect(), stores.to_vec());
    let in_fold = |fold: &Fold, var: Term| {
        Accesses::of(terms, &fold.steps).divisor(var).filter(|_| terms.folds(&fold.steps).is_empty())
    };
    for _ in 0..MOST_CUTS {
        let (accesses, mut taken) = (Accesses::of(terms, &stores.concat()), vars.concat());
        let (mut old, mut new) = (Vec::new(), Vec::new());
        let cut = |[var, whole]: [Term; 2]| {
            let Some(length) = accesses.divisor(var) else { return vec![[var, whole]] };
            let parts = [terms.quotient(terms.extent(var), length), length].map(|it| terms.fresh(it, &mut taken));
            old.push(var);
            new.push(terms.add(terms.mul(parts[0], length), parts[1]));
            parts.map(|part| [part, whole]).to_vec()
        };
        vars = vars.iter().copied().flat_map(cut).collect();
        let has_cut = |fold: &Fold| fold.vars.iter().any(|&var| in_fold(fold, var).is_some());
        if old.is_empty() && !terms.folds(&stores.concat()).iter().any(has_cut) {
            break;
        }
        let mut substitution = terms.substitution(&old, &new).cutting(&in_fold);
        stores = stores.iter().map(|store| store.map(|term| substitution.of(term))).collect();
    }
    (vars, stores)
}

/// The variables and the stores of a map that computes the equal parts of a concatenation side by side. So none is masked,
/// and they share their loads.
pub(super) fn side_by_side(terms: &Terms<'_>, vars: &[Term], stores: &[[Term; 2]]) -> (Vec<Term>, Vec<[Term; 2]>) {
    let differences: Vec<Term> =
        terms.walk(&stores.concat()).into_iter().filter_map(|it| difference(terms, it)).collect();
    let pieces = |at: usize| {
        let extent = terms.fixed(terms.extent(vars[at]))?;
        let cuts: BTreeSet<i64> = differences.iter().filter_map(|&it| terms.fixed(terms.sub(vars[at], it))).collect();
        let fits = |count: &i64| extent % count == 0 && cuts.iter().all(|cut| cut % (extent / count) == 0);
        let count = (2..=MOST_PIECES).filter(|&count| extent > count && !cuts.is_empty()).find(fits)?;
        Some((at, count, extent / count))
    };
    let Some((at, count, length)) = (0..vars.len()).rev().find_map(pieces) else {
        return (vars.to_vec(), stores.to_vec());
    };
    let mut new = vars.to_vec();
    new[at] = terms.fresh(terms.int(length), &mut vars.to_vec());
    let piece = |number: i64| {
        let mut moved = terms.substitution(&vars[at..=at], &[terms.add(new[at], terms.int(number * length))]);
        stores.iter().map(|store| store.map(|term| moved.of(term))).collect::<Vec<_>>()
    };
    let stores = (0..count).flat_map(piece).collect();
    (new, stores)
}

/// The left side of a comparison of indices, less its right side.
fn difference(terms: &Terms<'_>, term: Term) -> Option<Term> {
    let Kind::Apply { operator, operands, .. } = &*terms.kind(term) else { return None };
    (operator.name == "arith.cmpi" && terms.ty(operands[0]).is_index()).then(|| terms.sub(operands[0], operands[1]))
}
