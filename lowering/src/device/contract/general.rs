//! A contraction that joins its products by another op than a sum, which upstream does not lower.

use crate::Result;
use crate::ir::{AffineExpr, Attr, Builder, Op};

/// Multiplies the operands over all iterations, and reduces that.
pub(super) fn expand(b: Builder<'_>, op: Op) -> Result<()> {
    let input = |expr: AffineExpr| if let AffineExpr::Input(axis) = expr { Some(axis) } else { None };
    let maps = op.attr("indexing_maps").and_then(Attr::elements).unwrap_or_default().into_iter();
    let maps: Vec<Vec<usize>> =
        maps.map(|map| map.affine_results().into_iter().flatten().filter_map(input).collect()).collect();
    let count = op.attr("iterator_types").and_then(Attr::elements).map_or(0, |all| all.len());
    let lacking = |map: &[usize]| (0..count).filter(|it| !map.contains(it)).collect::<Vec<_>>();
    // The result's axes come first.
    let (order, result) = ([maps[2].clone(), lacking(&maps[2])].concat(), op.result(0).ty());
    let size =
        |of: usize| (0..2).find_map(|at| op.operand(at).ty().shape()[maps[at].iter().position(|&it| it == of)?]);
    let vector = |axes: &[usize], element: &str| {
        format!("vector<{}{element}>", axes.iter().map(|&of| format!("{}x", size(of).unwrap_or(1))).collect::<String>())
    };
    let element = result.element().to_string();
    let (all, mut body) = (vector(&order, &element), String::new());
    for (at, name) in ["left", "right"].into_iter().enumerate() {
        let axes = [lacking(&maps[at]), maps[at].clone()].concat();
        let moves: Vec<usize> = order.iter().filter_map(|of| axes.iter().position(|it| it == of)).collect();
        let (own, wide) = (op.operand(at).ty(), vector(&axes, &element));
        body += &format!("%wide_{name} = vector.broadcast %{name} : {own} to {wide}\n");
        body += &format!("%all_{name} = vector.transpose %wide_{name}, {moves:?} : {wide} to {all}\n");
    }
    let multiply = if result.element().float_width().is_some() { "arith.mulf" } else { "arith.muli" };
    body += &format!("%products = {multiply} %all_left, %all_right : {all}\n");
    let (kind, reduced) = (op.attr("kind").map(Attr::case).unwrap_or_default(), Vec::from_iter(maps[2].len()..count));
    let mut reduce = format!("vector.multi_reduction <{kind}>, %products, %start {reduced:?} : {all} to {result}");
    let mut inputs: Vec<_> = ["left", "right", "start"].into_iter().zip(op.operands()).collect();
    let whole = op.parent().filter(|outer| outer.name() == "vector.mask").unwrap_or(op);
    if whole != op {
        let mask = vector(&order, "i1");
        inputs.push(("mask", whole.operand(0)));
        body += &format!("%moved = vector.transpose %mask, {order:?} : {} to {mask}\n", whole.operand(0).ty());
        reduce = format!("vector.mask %moved {{ {reduce} }} : {mask} -> {result}");
    }
    whole.replace_with(&b.splice(
        &inputs,
        &[result],
        &format!("{body}%result = {reduce}\nreturn %result : {result}"),
    )?);
    Ok(())
}
