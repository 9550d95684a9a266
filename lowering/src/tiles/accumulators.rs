//! Keeps an accumulator that a loop only adds to in named PTX registers, which LLVM never sees.
//!
//! As values, its hundred elements would go through phis and the operands of every `wgmma`, and take a third of LLVM's time.

use std::collections::HashMap;
use std::iter::successors;

use mosaic_dialect::Opcode;

use super::ptx::assembly;
use crate::ir::{Block, Builder, Op, Value};

/// The values of one accumulator, from the start of its loop to the end of its wait.
pub(super) struct Accumulator {
    /// The ops that put it together for the first `wgmma`, last first.
    inserts: Vec<Op>,
    /// The arguments of the loop's head, and the elements that come out of the last `wgmma`.
    head: Vec<Value>,
    results: Vec<Value>,
    /// What stands behind the wait, and its results in the order of the others.
    pin: Op,
    awaited: Vec<Value>,
    /// The arguments in which the way through the loop meets the way around it, if there is one.
    merged: Option<Vec<Value>>,
    /// The branches before which it gets its first values, with those.
    starts: Vec<(Op, Vec<Value>)>,
}

/// Where to set the values that these edges bring: once before their fork, if they are the same.
fn starts(edges: Vec<(Op, Vec<Value>)>) -> Option<Vec<(Op, Vec<Value>)>> {
    let (first, values) = edges.first()?.clone();
    let is_fork = |&fork: &Op| {
        let is_arm =
            |branch: Op| branch == fork || branch.name() == "llvm.br" && predecessors(branch.block()) == [fork];
        let is_late =
            |value: &Value| fork != first && value.definer().map(Op::block).or(value.owner()) == Some(first.block());
        edges.iter().all(|edge| is_arm(edge.0) && edge.1 == values) && !values.iter().any(is_late)
    };
    match [first].into_iter().chain(predecessors(first.block())).find(is_fork) {
        Some(fork) => Some(vec![(fork, values)]),
        None => edges.iter().all(|edge| edge.0.name() == "llvm.br").then_some(edges),
    }
}

/// The branches to the block of `arguments`, each with what it hands to those.
fn edges(arguments: &[Value]) -> Vec<(Op, Vec<Value>)> {
    let blocks = arguments[0].owner().map(|block| block.region().blocks()).unwrap_or_default();
    let edge = |branch: Op| {
        let passed = branch.passed();
        let own = |argument: &Value| passed.iter().find(|pair| pair.0 == *argument).map(|pair| pair.1);
        Some((branch, arguments.iter().map(own).collect::<Option<_>>()?))
    };
    blocks.into_iter().filter_map(Block::terminator).filter_map(edge).collect()
}

/// The arguments that `values` become, if one branch is all that uses them.
fn continued(values: &[Value]) -> Option<Vec<Value>> {
    let &[branch] = &values[0].users()[..] else { return None };
    let passed = (branch.name() == "llvm.br").then(|| branch.passed())?;
    let next =
        |value: &Value| passed.iter().find(|pair| pair.1 == *value && value.users().len() == 1).map(|pair| pair.0);
    values.iter().map(next).collect()
}

impl Accumulator {
    /// That of a run of `wgmma`s, if it has this form.
    pub fn of(run: &[Op]) -> Option<Self> {
        let is_insert = |op: &Op| op.name() == "llvm.insertvalue" && op.result(0).users().len() == 1;
        let earlier = |op: &Op| op.operand(0).definer().filter(is_insert);
        let inserts: Vec<Op> = successors(earlier(&run[0]), earlier).collect();
        let head: Vec<Value> = inserts.iter().rev().map(|op| op.operand(1)).collect();
        let pin =
            head.first()?.users().into_iter().find(|op| op.is(Opcode::Pin) && op.results().len() == head.len())?;
        let pinned: HashMap<Value, Value> = pin.operands().into_iter().zip(pin.results()).collect();
        let awaited: Vec<Value> = head.iter().map(|sum| pinned.get(sum).copied()).collect::<Option<_>>()?;
        let mut extracts = run[run.len() - 1].result(0).users();
        extracts.sort_by_cached_key(|op| op.attr("position").and_then(|position| position.ints()));
        let results: Vec<Value> =
            extracts.iter().filter(|op| op.name() == "llvm.extractvalue").map(|op| op.result(0)).collect();
        let is_kernel = run[0].parent().is_some_and(crate::describe::is_kernel);
        let is_closed =
            results.len() == head.len() && extracts.len() == head.len() && continued(&results).as_ref() == Some(&head);
        if !is_kernel || !is_closed || head.iter().any(|sum| sum.users().len() != 2) {
            return None;
        }
        let merged = continued(&awaited);
        let around = merged.iter().flat_map(|it| edges(it)).filter(|edge| edge.1 != awaited);
        let starts = starts(edges(&head).into_iter().filter(|edge| edge.1 != results).chain(around).collect())?;
        Some(Self { inserts, head, results, pin, awaited, merged, starts })
    }

    /// Declares its registers, whose names begin with `name`, and moves it into them and out again. It gives those names.
    /// Only the run is left to be replaced, whose result has no use.
    pub fn name(self, b: Builder<'_>, first: Op, name: &str) -> Vec<String> {
        let (cx, ty, count) = (b.cx, self.head[0].ty(), self.head.len());
        let names: Vec<String> = (0..count).map(|at| format!("{name}{at}")).collect();
        let class = if ty.float_width().is_some() { "f" } else { "r" };
        let effect = |b: Builder<'_>, text: &str, constraints: &[String], operands: &[Value], results: &[_]| {
            let op = assembly(b, text, &constraints.join(",")).operands(operands).results(results);
            op.attr_text("has_side_effects", "unit").build()
        };
        let entry = first.block().region().first_block().unwrap_or(first.block());
        effect(cx.at_start(entry, b.loc), &format!(".reg .b32 {name}<{count}>;"), &[], &[], &[]);
        let unknown = cx.at_start(entry, b.loc).value("llvm.mlir.poison", &[], ty);

        for (branch, values) in self.starts {
            let mut distinct = values.clone();
            distinct.dedup();
            let position = |value: &Value| distinct.iter().position(|own| own == value).unwrap_or(0);
            let text: String =
                names.iter().zip(&values).map(|(name, it)| format!("mov.b32 {name}, ${};\n", position(it))).collect();
            effect(cx.before(branch), &text, &vec![class.into(); distinct.len()], &distinct, &[]);
        }
        let (reader, last) = match &self.merged {
            Some(merged) => (cx.at_start(merged[0].owner().unwrap_or(entry), b.loc), merged.clone()),
            None => (cx.before(self.pin), self.awaited),
        };
        let text: String = names.iter().enumerate().map(|(at, name)| format!("mov.b32 ${at}, {name};\n")).collect();
        let whole = effect(reader, &text, &vec![format!("={class}"); count], &[], &[cx.struct_type(ty, count)]);
        last.iter().zip(cx.after(whole).fields(whole.result(0))).for_each(|(old, new)| old.replace_uses_with(new));

        self.pin.replace_with(&vec![unknown; count]);
        self.results.iter().filter_map(|result| result.definer()).for_each(|op| op.replace_with(&[unknown]));
        first.set_operand(0, cx.before(first).value("llvm.mlir.poison", &[], first.operand(0).ty()));
        self.inserts.into_iter().for_each(Op::erase);
        names
    }
}

/// The branches to a block.
fn predecessors(block: Block) -> Vec<Op> {
    block
        .region()
        .blocks()
        .into_iter()
        .filter_map(Block::terminator)
        .filter(|op| op.successors().contains(&block))
        .collect()
}
