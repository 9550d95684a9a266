//! The vectors that flow into and out of a contraction, if the lanes of a warp can share all of them.

use std::collections::{HashMap, HashSet};

use super::CONTRACT;
use super::warps::Warps;
use crate::ir::{AffineExpr, Attr, Op, Type, Value};

type Tried<T> = Result<T, String>;

/// A contraction that is a product of matrices.
pub(super) struct Product {
    /// For each axis of the result: the operand that has it, and whether that has the summed axis first.
    pub sides: [(usize, bool); 2],
}

impl Product {
    pub fn of(op: Op) -> Tried<Self> {
        let axis = |expr: &AffineExpr| if let AffineExpr::Input(axis) = expr { Some(*axis) } else { None };
        let pair = |map: Attr| match &map.affine_results()?[..] {
            [first, second] => Some([axis(first)?, axis(second)?]),
            _ => None,
        };
        let maps: Option<Vec<[usize; 2]>> =
            op.attr("indexing_maps").and_then(Attr::elements).into_iter().flatten().map(pair).collect();
        let sides = maps.and_then(|maps| {
            let side = |of: usize| {
                (0..2)
                    .find(|&at| maps[at].contains(&of) && !maps[1 - at].contains(&of))
                    .map(|at| (at, maps[at][1] == of))
            };
            Some([side(maps[2][0])?, side(maps[2][1])?]).filter(|[rows, columns]| rows.0 != columns.0)
        });
        let sums = op.attr("kind").is_none_or(|kind| kind.case() == "add");
        let sides = sides.filter(|_| sums).ok_or("it is no product of two matrices")?;
        let fits = |it: &Value| has_blocks(it.ty());
        op.operands()
            .iter()
            .all(fits)
            .then_some(Self { sides })
            .ok_or_else(|| "its sizes are not all multiples of 8".to_owned())
    }
}

/// Whether the matrix is whole blocks of numbers.
pub(super) fn has_blocks(ty: Type) -> bool {
    let is_number = ty.element().width().is_some_and(|bits| (8..=64).contains(&bits)) && !ty.element().is_index();
    is_number && !ty.is_scalable_vector() && ty.shape().into_iter().flatten().all(|size| size % 8 == 0)
}

/// Whether a lane can make any part of the op's result by itself.
pub(super) fn is_leaf(op: Op) -> bool {
    matches!(op.name(), "vector.transfer_read" | "vector.load" | "arith.constant" | "vector.broadcast")
}

pub(super) fn is_write(op: Op) -> bool {
    matches!(op.name(), "vector.transfer_write" | "vector.store")
}

pub(super) fn is_elementwise(op: Op) -> bool {
    matches!(op.dialect(), "arith" | "math") || op.name() == "vector.fma"
}

fn is_loop(op: Op) -> bool {
    matches!(op.name(), "scf.for" | "affine.for")
}

pub(super) struct Group {
    /// Those that take its vectors, in the order of the program.
    pub ops: Vec<Op>,
    /// For each vector but the results of leaves, whether the rows of its fragments are its columns.
    pub flipped: HashMap<Value, bool>,
}

/// The values that one carried value of a loop is, at its start, in its body, at the body's end and afterwards.
pub(super) fn carried(op: Op, at: usize) -> [Value; 4] {
    let (operands, ops) = (op.operands(), op.children());
    let inside = op.defined_values()[at + 1];
    [operands[operands.len() - op.results().len() + at], inside, ops[ops.len() - 1].operand(at), op.result(at)]
}

/// The vectors that `op` gives the layout of `value`, each with whether it is the transpose.
fn alike(op: Op, value: Value) -> Option<Vec<(Value, bool)>> {
    let op = if op.name().ends_with(".yield") { op.parent().filter(|&it| is_loop(it))? } else { op };
    let same = |values: Vec<Value>| values.into_iter().filter(|it| it.ty().is_vector()).map(|it| (it, false)).collect();
    Some(match op.name() {
        CONTRACT if [op.operand(2), op.result(0)].contains(&value) => same(vec![op.operand(2), op.result(0)]),
        CONTRACT => Vec::new(),
        "vector.transpose" => {
            let swaps = op.attr("permutation").and_then(Attr::ints)? == [1, 0];
            vec![(if value == op.result(0) { op.operand(0) } else { op.result(0) }, swaps)]
        }
        _ if is_write(op) && op.operand(0) == value => Vec::new(),
        _ if is_elementwise(op) => same([op.operands(), op.results()].concat()),
        _ if is_loop(op) => {
            same((0..op.results().len()).map(|at| carried(op, at)).filter(|it| it.contains(&value)).flatten().collect())
        }
        _ => return None,
    })
}

fn neighbours(value: Value) -> Vec<Op> {
    value.definer().or_else(|| value.owner()?.parent()).into_iter().chain(value.users()).collect()
}

fn is_from_leaf(value: Value) -> bool {
    value.definer().is_some_and(is_leaf)
}

impl Group {
    /// `seed` is a contraction, or the write of a matrix.
    pub fn around(seed: Op, warps: &Warps) -> Tried<Self> {
        let first = if is_write(seed) { seed.operand(0) } else { Product::of(seed).map(|_| seed.result(0))? };
        if !warps.are_full {
            return Err("a warp of its kernel may not have all 32 lanes".to_owned());
        }
        let (mut open, mut seen, mut ops) = (vec![first], HashSet::new(), HashSet::from([seed]));
        check(seed, warps)?;
        while let Some(value) = open.pop() {
            if !seen.insert(value) {
                continue;
            } else if let Some(leaf) = value.definer().filter(|&op| is_leaf(op)) {
                check(leaf, warps)?;
                continue;
            }
            for op in neighbours(value) {
                let refusal = || format!("lanes cannot share the `{}`{}", op.name(), op.on_line());
                open.extend(alike(op, value).ok_or_else(refusal)?.into_iter().map(|(value, _)| value));
                if op.name() == CONTRACT {
                    Product::of(op).map_err(|_| refusal())?;
                    open.extend(op.operands().into_iter().chain(op.results()));
                }
                let op = if op.name().ends_with(".yield") { op.parent().unwrap_or(op) } else { op };
                if ops.insert(op) {
                    check(op, warps)?;
                }
            }
        }
        let kernel = seed.ancestors().find(|outer| outer.name() == "gpu.func").unwrap_or(seed);
        let mut group =
            Self { ops: kernel.walk().into_iter().filter(|op| ops.contains(op)).collect(), flipped: HashMap::new() };
        for op in group.ops.clone().into_iter().rev().filter(|op| op.name() == CONTRACT) {
            group.orient(op.result(0), group.flipped.get(&op.result(0)).copied().unwrap_or(false))?;
            Product::of(op)?.sides.into_iter().try_for_each(|(at, flipped)| group.orient(op.operand(at), flipped))?;
        }
        if !group.flipped.contains_key(&first) {
            group.orient(first, false)?;
        }
        Ok(group)
    }

    fn orient(&mut self, value: Value, flipped: bool) -> Tried<()> {
        let mut open = vec![(value, flipped)];
        while let Some((value, flipped)) = open.pop() {
            match (!is_from_leaf(value)).then(|| self.flipped.insert(value, flipped)) {
                Some(Some(old)) if old != flipped => {
                    return Err("one of its vectors is needed both as it is and transposed".to_owned());
                }
                Some(None) => {
                    let others = neighbours(value).into_iter().filter_map(|op| alike(op, value)).flatten();
                    open.extend(others.map(|(other, swaps)| (other, flipped != swaps)));
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// Fails unless all lanes run the op, with the same operands outside the group.
fn check(op: Op, warps: &Warps) -> Tried<()> {
    let what = || format!("the `{}`{}", op.name(), op.on_line());
    let is_plain_loop = || op.body().and_then(|body| body.terminator()).is_some_and(|exit| warps.are_together(exit));
    if op.name() != "arith.constant" && !warps.are_together(op) || is_loop(op) && !is_plain_loop() {
        return Err(format!("some lanes of a warp may not run {}", what()));
    } else if is_loop(op) {
        return Ok(());
    }
    let others: Vec<Value> = op.operands().into_iter().skip(is_write(op).into()).collect();
    let is_access = others.iter().any(|it| it.ty().is_memref() || it.ty().is_tensor());
    if is_access && others.iter().any(|it| it.ty().is_vector() || it.ty().is_tensor() || it.ty().element().is_vector())
    {
        return Err(format!("{} has a mask, or a memref of vectors", what()));
    } else if !others.into_iter().filter(|it| is_leaf(op) || !it.ty().is_vector()).all(|it| warps.agree_on(it)) {
        return Err(format!("the lanes of a warp may differ in the operands of {}", what()));
    }
    Ok(())
}
