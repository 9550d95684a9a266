//! Makes sure that nothing reads an accumulator while the tensor cores may still write it.

use std::collections::HashMap;

use mosaic_dialect::{Opcode, Role};

use super::{flow, int_attr};
use crate::Result;
use crate::ir::{Builder, Cx, Op, Value};

/// The values that may be the result of an `mma` that has not been waited for, each with such an `mma`.
pub(super) fn find(kernel: Op) -> HashMap<Value, Op> {
    let mut found = HashMap::new();
    let mut open: Vec<(Value, Op)> = kernel.mmas().into_iter().map(|mma| (mma.result(0), mma)).collect();
    while let Some((value, mma)) = open.pop() {
        if found.insert(value, mma).is_some() {
            continue;
        }
        let twins = value
            .definer()
            .into_iter()
            .flat_map(flow::twins)
            .filter(|&(_, result)| result == value)
            .map(|(inside, _)| inside);
        let targets = value
            .users()
            .into_iter()
            .flat_map(|user| flow::targets(user).into_iter().filter(move |&(at, _)| user.operand(at) == value));
        open.extend(twins.chain(targets.map(|(_, target)| target)).map(|next| (next, mma)));
    }
    found
}

pub(super) fn check(kernel: Op) -> Result<()> {
    let pending = find(kernel);
    for op in kernel.walk() {
        for (at, mma) in op.operands().iter().enumerate().filter_map(|(at, value)| Some((at, pending.get(value)?))) {
            match op.opcode() {
                Some(Opcode::Mma | Opcode::MmaScaled) if op.role(at) == Some(Role::Accumulator) => {}
                Some(Opcode::MmaWait) => check_covers(op)?,
                _ if !flow::targets(op).is_empty() => {}
                _ => {
                    return Err(op
                        .invalid(format!("`{}` uses an accumulator before its wait", op.name()))
                        .with_note(mma.loc().position(), "this `mma` may still be running")
                        .with_help(format!("use the result of `{}` instead", Opcode::MmaWait)));
                }
            }
        }
    }
    Ok(())
}

/// A wait that leaves some `mma`s running covers its accumulator only if they are all later ones.
fn check_covers(wait: Op) -> Result<()> {
    let (definer, left) = (wait.operand(0).definer(), int_attr(wait, "pending"));
    let earlier =
        wait.block().ops().into_iter().rev().skip_while(|&op| op != wait).take_while(|&op| Some(op) != definer);
    let later = earlier.filter(|op| op.is_mma()).count();
    if later >= left {
        return Ok(());
    }
    let message = format!("this wait leaves {left} `mma`s running, and only {later} follow its accumulator's own");
    Err(wait.invalid(message).with_help(format!("set `pending` to at most {later}")))
}

/// Waits for a loop's `mma`s before its way out meets the way round it. ptxas serialises every `wgmma` if it may have to
/// set an accumulator's first value on a path that leads to their wait. It says whether it changed anything.
pub(super) fn wait_before_merges(cx: &Cx, kernel: Op) -> bool {
    let pending = find(kernel);
    for counted in kernel.walk_named("scf.for").into_iter().filter(|&op| !is_always_entered(op)) {
        let (b, initial) = (cx.before(counted), counted.operands().split_off(3));
        let is_started = |at: usize| {
            let is_awaited = |user: &Op| user.is(Opcode::MmaWait) && int_attr(*user, "pending") == 0;
            pending.contains_key(&counted.result(at))
                && !pending.contains_key(&initial[at])
                && counted.result(at).users().iter().all(is_awaited)
        };
        let started: Vec<usize> = (0..initial.len()).filter(|&at| is_started(at)).collect();
        if started.is_empty() {
            continue;
        }
        let entered = |b: Builder<'_>| {
            let mut results = b.copy(counted, &mut HashMap::new()).results();
            for &at in &started {
                let wait = b.op(Opcode::MmaWait.name()).attr_text("pending", "0 : i64");
                results[at] = wait.operands(&[results[at]]).value(results[at].ty());
            }
            results
        };
        counted.replace_with(&b.choose(b.is_entered(counted), &counted.result_types(), entered, |_| initial.clone()));
        wait_before_merges(cx, kernel);
        return true;
    }
    false
}

fn is_always_entered(counted: Op) -> bool {
    let (start, end) = (counted.operand(0), counted.operand(1));
    let at_least = end.definer().filter(|op| op.name().starts_with("arith.max")).map_or(vec![end], Op::operands);
    let is_guarded = counted.parent().filter(|op| op.name() == "scf.if" && op.body() == Some(counted.block()));
    let test = is_guarded.and_then(|branch| branch.operand(0).definer());
    test.is_some_and(|test| test.name() == "arith.cmpi" && test.operands() == [start, end])
        || start.constant().is_some_and(|start| at_least.iter().any(|end| end.constant() > Some(start)))
}
