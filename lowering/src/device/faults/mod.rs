//! Lowers failed checks so that they reach the caller and leave the CUDA context usable.
//!
//! A failing thread writes to the fault slot ([`mosaic_abi::fault`]). A trap would ruin the context. What the thread
//! does next depends on its kernel:
//!
//! - If no thread ever waits for another, it returns. The check is then one branch to cold code.
//! - Otherwise it goes on, so that its neighbours' barriers and shuffles complete, but it is marked, and a marked
//!   thread touches no memory: its loads give zero.
//!
//! Either way, some loop may now never end: one that waits for what the failed thread would have stored, or that runs
//! on those zeros. So every loop without a fixed count looks at the slot now and then, as does a very long one at its
//! start, and ends its thread on a fault.

mod guard;
mod state;

use std::collections::HashSet;

use self::state::State;
use crate::Result;
use crate::describe::is_kernel;
use crate::dialect::{self, ASSERT, POLL};
use crate::ir::{Block, Cx, Op, Value, append_params, rebuild_call};
use crate::unit::Unit;

/// Marks the loops that need a poll, while they can still be told from counted ones. It also makes a trap a check.
pub(crate) fn mark_loops(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let cx = unit.cx;
    for module in root.children_named("gpu.module") {
        for trap in module.walk_named("llvm.intr.trap") {
            let b = cx.before(trap);
            b.op(ASSERT).operands(&[b.int("i1", 0)]).attr("message", cx.string_attr("the kernel trapped")).build();
            b.op("nvvm.exit").build();
            trap.erase();
        }
        if module.walk_named(ASSERT).is_empty() {
            continue;
        }
        for op in module.walk() {
            if op.name() == "scf.for" && op.operands()[..3].iter().any(|bound| bound.constant().is_none()) {
                poll_before_long_loop(cx, op);
            }
            for head in loop_heads(op) {
                cx.at_start(head, op.loc()).op(POLL).build();
            }
        }
    }
    Ok(())
}

/// A counted loop needs no poll in each round, but its bound may have wrapped round after a failure.
fn poll_before_long_loop(cx: &Cx, op: Op) {
    const LONG_BITS: i64 = 20;
    let b = cx.before(op);
    let word = |bound: Value| {
        if bound.ty().is_index() { b.index_to("i64", bound) } else { b.resize(bound, cx.ty("i64"), "llvm.sext") }
    };
    let [start, end, step] = [0, 1, 2].map(|at| word(op.operand(at)));
    let span = b.binary("llvm.lshr", b.binary("llvm.sub", end, start), b.int("i64", LONG_BITS));
    let runs = b.compare(if op.has_attr("unsignedCmp") { "ult" } else { "slt" }, start, end);
    b.when(b.binary("llvm.and", runs, b.compare("uge", span, step)), |b| {
        b.op(POLL).attr_text("now", "unit").build();
    });
}

/// The blocks of `op` that every one of its uncounted loops passes. Each cycle has a branch that does not go forward.
fn loop_heads(op: Op) -> HashSet<Block> {
    let mut heads: HashSet<Block> = op.body().filter(|_| op.name() == "scf.while").into_iter().collect();
    for region in op.regions() {
        let mut passed = HashSet::new();
        for block in region.blocks() {
            passed.insert(block);
            heads.extend(
                block.terminator().into_iter().flat_map(Op::successors).filter(|target| passed.contains(target)),
            );
        }
    }
    heads
}

/// This op hides its loop in inline assembly, where no poll can go.
fn open_wait_loop(cx: &Cx, op: Op) {
    let done = Block::split_after(op);
    let [retry, attempt] = [(); 2].map(|()| op.block().add_successor_block(&[], op.loc()));
    cx.before(op).jump(attempt, &[]);
    let b = cx.at_end(attempt, op.loc());
    b.branch(b.value("nvvm.mbarrier.try_wait", &op.operands()[..2], cx.ty("i1")), (done, &[]), (retry, &[]));
    let b = cx.at_end(retry, op.loc());
    b.op(POLL).attr_text("slow", "unit").build();
    b.jump(attempt, &[]);
    op.erase();
}

pub(crate) fn lower(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    for (index, module) in root.children_named("gpu.module").into_iter().enumerate() {
        if module.walk_named(ASSERT).is_empty() {
            module.walk_named(POLL).into_iter().for_each(Op::erase);
        } else {
            lower_module(unit, module, index)?;
        }
    }
    Ok(())
}

fn lower_module(unit: &mut Unit<'_>, module: Op, index: usize) -> Result<()> {
    let cx = unit.cx;
    let functions: Vec<Op> =
        module.children_named("llvm.func").into_iter().filter(|function| function.body().is_some()).collect();
    let helpers: HashSet<String> =
        functions.iter().filter(|&&function| !is_kernel(function)).map(|op| op.symbol()).collect();
    let calls_helper = |op: &Op| op.name() == "llvm.call" && op.callee().is_none_or(|callee| helpers.contains(&callee));

    let mut kernel_index = 0;
    for function in functions {
        let (ops, is_kernel) = (function.walk(), is_kernel(function));
        kernel_index += usize::from(is_kernel);
        if is_kernel && !ops.iter().any(|op| op.name() == ASSERT || calls_helper(op)) {
            ops.into_iter().filter(|op| op.name() == POLL).for_each(Op::erase);
            continue;
        }
        ops.iter()
            .rev()
            .filter(|op| op.name() == "nvvm.mbarrier.try_wait.parity")
            .for_each(|&op| open_wait_loop(cx, op));
        let ops = function.walk();
        let hidden = cx.ty(if is_kernel { "!llvm.struct<(ptr, i64)>" } else { "!llvm.ptr" });
        let added = append_params(cx, function, &[hidden], function.llvm_result())[0];
        let state = if is_kernel {
            unit.modules[index].kernels[kernel_index - 1].checked = true;
            State::create(cx, function, added)
        } else {
            State::received(added)
        };
        let returns = is_kernel && !ops.iter().any(|op| calls_helper(op) || involves_other_threads(*op));
        // A loop around an atomic access could be waiting for another thread's store.
        let polls = !returns || ops.iter().any(|op| op.acts_as_atomic());
        let exit = returns.then(|| state.reporting_exit(cx, function));

        // Backwards, so that splitting blocks moves each op once.
        for op in ops.into_iter().rev() {
            match op.name() {
                ASSERT => {
                    let site = unit.add_site(dialect::assertion_site(op)?);
                    state.lower_assert(cx, op, site, exit);
                }
                POLL if polls => state.lower_poll(cx, op),
                POLL => op.erase(),
                _ if calls_helper(&op) => {
                    let result = op.result_types().first().copied();
                    op.replace_with(&rebuild_call(cx, op, &[state.address()], result).results());
                }
                _ if !returns => guard::protect(cx, &state, op),
                _ => {}
            }
        }
    }
    state::define_report(cx, module)
}

/// Whether other threads may wait for this one to get here.
fn involves_other_threads(op: Op) -> bool {
    match op.name() {
        "llvm.inline_asm" | "llvm.call_intrinsic" => true,
        name => {
            op.dialect() == "nvvm" && !name.starts_with("nvvm.read.ptx.sreg.")
                || op.dialect() == "mosaic" && ![ASSERT, POLL].contains(&name)
        }
    }
}
