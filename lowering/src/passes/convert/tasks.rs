//! The `async` dialect. Each task runs to its end where it is started, which satisfies all that can wait for it.
//!
//! So a token carries nothing and is an `i1`, a value is its payload, and a group counts its members.

use crate::Result;
use crate::ir::{Builder, Cx, Op, Type, Value};
use crate::passes::retype::retype;

const GROUP: &str = "memref<index>";

pub(super) fn run_in_order(cx: &Cx, root: Op) -> Result<()> {
    let ops: Vec<Op> = root.walk().into_iter().filter(|op| op.dialect() == "async").collect();
    ops.iter().try_for_each(|&op| check(op))?;
    for op in ops.iter().copied().filter(|op| op.name() == "async.func") {
        let function = cx.before(op).op("func.func").regions(1).build();
        op.attrs().into_iter().for_each(|(name, value)| function.set_attr(&name, value));
        function.regions()[0].take_body(op.regions()[0]);
        op.erase();
    }
    retype(cx, root, |ty| plain(cx, ty));
    for op in ops {
        let (b, operands) = match op.name() {
            "async.func" | "async.yield" => continue,
            _ => (cx.before(op), op.operands()),
        };
        let results = match op.name() {
            "async.execute" => execute(b, op),
            "async.await" => operands,
            "async.await_all" => Vec::new(),
            "async.create_group" => {
                let group = b.op("memref.alloc").operand_groups(&[&[], &[]]).value(cx.ty(GROUP));
                b.op("memref.store").operands(&[b.index(0), group]).build();
                vec![group]
            }
            "async.add_to_group" => {
                let rank = b.value("memref.load", &operands[1..], cx.ty("index"));
                b.op("memref.store").operands(&[b.binary("arith.addi", rank, b.index(1)), operands[1]]).build();
                vec![rank]
            }
            "async.call" => {
                let call = b.op("func.call").operands(&operands).results(&op.result_types()).build();
                op.attr("callee").into_iter().for_each(|callee| call.set_attr("callee", callee));
                call.results()
            }
            _ => {
                let results = op.parent().and_then(Op::function_type).and_then(Type::signature).unwrap_or_default().1;
                let tokens: Vec<Value> = (operands.len()..results.len()).map(|_| token(b)).collect();
                b.op("func.return").operands(&tokens).operands(&operands).build().results()
            }
        };
        op.replace_with(&results);
    }
    Ok(())
}

fn check(op: Op) -> Result<()> {
    let known = "func call return execute yield await await_all create_group add_to_group";
    if !known.split(' ').any(|own| op.name().strip_prefix("async.") == Some(own)) {
        let error = op.unsupported(format!("`{}` is not supported", op.name()));
        return Err(error.with_help("give the program from before `async-to-async-runtime`"));
    }
    let task = op.ancestors().find(|outer| matches!(outer.name(), "async.execute" | "async.func"));
    let is_own = |task: Op| op.operand(0).definer().is_some_and(|group| group.ancestors().any(|it| it == task));
    if op.name() == "async.await_all" && task.is_some_and(|task| !is_own(task)) {
        let error = op.unsupported("this `async.await_all` may wait for tasks that start after its own");
        return Err(error.with_help("wait for the group before the task starts, or make the group inside the task"));
    }
    Ok(())
}

fn plain(cx: &Cx, ty: Type) -> Option<Type> {
    let spelling = (ty.dialect() == "async").then(|| ty.to_string())?;
    let payload = spelling.strip_prefix("!async.value<").and_then(|rest| rest.strip_suffix('>'));
    Some(match payload.map(|payload| cx.ty(payload)) {
        Some(payload) => plain(cx, payload).unwrap_or(payload),
        None => cx.ty(if spelling == "!async.group" { GROUP } else { "i1" }),
    })
}

fn token(b: Builder<'_>) -> Value {
    b.op("arith.constant").attr_text("value", "true").value(b.cx.ty("i1"))
}

fn execute(b: Builder<'_>, op: Op) -> Vec<Value> {
    let arguments = op.body().map(|body| body.arguments()).unwrap_or_default();
    arguments.into_iter().zip(&op.operand_groups()[1]).for_each(|(inside, &given)| inside.replace_uses_with(given));
    let mut ops = op.children();
    let yielded = ops.pop().map(Op::operands).unwrap_or_default();
    ops.into_iter().for_each(|inner| b.insert(inner));
    [token(b)].into_iter().chain(yielded).collect()
}
