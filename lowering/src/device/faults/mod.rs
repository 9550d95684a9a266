//! Lowers failed checks so that they reach the caller and leave the CUDA context usable.
//!
//! A failing thread writes to the fault slot ([`mosaic_abi::fault`]). A trap would ruin the context. What the thread
//! does next depends on its kernel:
//!
//! - If no thread ever waits for another, it ends. The check is then one branch to cold code.
//! - Otherwise it goes on, so that its neighbours' barriers and shuffles complete, but it is muted, and a muted thread
//!   touches no memory: its loads give zero.
//! - After a [harmless](HARMLESS) check it goes on as if nothing had happened.
//!
//! In the first two cases, some loop may now never end: one that waits for what the failed thread would have stored, or
//! that runs on those zeros. So the thread abandons its launch. Every loop without a fixed count polls for that now and
//! then, as does a very long one at its start, and then ends its thread. A kernel with tiles needs none of that if it is
//! known to be steady (`tiles/steady.rs`).
//!
//! All threads end in one place, which [`finish`] builds.

mod finish;
mod give_up;
mod guard;
mod loops;
mod routines;
mod state;

use std::collections::HashSet;

pub(crate) use self::finish::OUTPUTS;
pub(crate) use self::loops::mark_loops;
use self::routines::{Routine, Routines};
use self::state::{Flag, Leaving, State};
use super::shared_memory::static_bytes;
use crate::Result;
use crate::describe::is_kernel;
use crate::dialect::{self, ASSERT, HARMLESS, POLL};
use crate::ir::{Attr, Block, Cx, Op, append_params, rebuild_call};
use crate::tiles::ptx::FREES;
use crate::unit::Unit;

/// A loop looks whether its launch is abandoned once in this many rounds.
const POLL_PERIOD: i64 = 1 << 16;
/// How many rounds one try at an mbarrier, or one cluster barrier, counts for.
const SLOW_ROUND: i64 = 1 << 6;
/// The most slow rounds that a thread makes once its launch is abandoned.
const MOST_SLOW_ROUNDS: i64 = POLL_PERIOD / SLOW_ROUND;

const COMMIT: &str = "nvvm.wgmma.commit.group.sync.aligned";

/// What a function does about failures.
#[derive(Clone, Copy, Default)]
struct Policy {
    /// A thread whose check fails ends at once.
    returns: bool,
    /// A thread may be muted.
    mutes: bool,
    /// Loops look whether the launch has been abandoned.
    polls: bool,
    /// Waits at mbarriers [give up](give_up) instead.
    gives_up: bool,
}

impl Policy {
    /// For code that may run any of `ops`.
    fn of(ops: &[Op]) -> Self {
        let returns = !ops.iter().any(|&op| involves_other_threads(op));
        let stops = ops.iter().any(|op| op.name() == ASSERT && !op.has_attr(HARMLESS));
        let may_wait = |&op: &Op| {
            [POLL, loops::HIDDEN_WAIT].contains(&op.name()) || is_counted_barrier(op) || arrives_in_cluster(op)
        };
        // A loop around an atomic access could be waiting for another thread's store.
        let polls = stops && ops.iter().any(may_wait) && (!returns || ops.iter().any(|op| op.acts_as_atomic()));
        // What another block or the user's assembly does to a barrier cannot be kept from a muted thread's.
        let is_foreign =
            |&op: &Op| arrives_in_cluster(op) || ["llvm.inline_asm", "nvvm.inline_ptx"].contains(&op.name());
        let gives_up = polls && ops.iter().any(|op| op.name() == COMMIT) && !ops.iter().any(is_foreign);
        Self { returns, mutes: stops && !returns, polls, gives_up }
    }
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
    let functions = module.children_named("llvm.func").into_iter().filter(|function| function.body().is_some());
    let (kernels, helpers): (Vec<Op>, Vec<Op>) = functions.partition(|&function| is_kernel(function));
    let mut lowering = Lowering {
        routines: Routines::new(unit.cx, module),
        helpers: helpers.iter().map(|helper| helper.symbol()).collect(),
        has_wgmma: !module.walk_named(COMMIT).is_empty(),
    };
    // A helper has one version, so it and all the kernels that call any helper follow one policy.
    let callers: HashSet<Op> = kernels
        .iter()
        .copied()
        .filter(|kernel| kernel.walk().into_iter().any(|op| lowering.calls_helper(op)))
        .collect();
    let together: Vec<Op> = helpers.iter().chain(&callers).flat_map(|function| function.walk()).collect();
    let plan = |ops: &[Op]| (Policy::of(ops), Needs::of(ops, Policy::of(ops)));
    let common = plan(&together);
    lowering.helpers.insert(Routine::CountedBarrier.symbol());

    for (position, kernel) in kernels.into_iter().enumerate() {
        let ops = kernel.walk();
        let (policy, needs) = if callers.contains(&kernel) { common } else { plan(&ops) };
        let (policy, needs) = match unit.steady_kernels.contains(&[index, position]) && !callers.contains(&kernel) {
            true => (Policy { polls: false, gives_up: false, ..policy }, Needs::default()),
            false => (policy, needs),
        };
        if callers.contains(&kernel) || ops.iter().any(|op| op.name() == ASSERT) {
            unit.modules[index].kernels[position].checked = true;
            // A kernel that fills its shared memory does without the census, if nothing else needs the counters.
            let is_full =
                needs.census && static_bytes(kernel, module) > unit.features().shared_bytes() - routines::COUNTER_BYTES;
            let needs = Needs { census: needs.keeper || needs.census && !is_full, ..needs };
            lowering.lower_function(unit, kernel, policy, needs)?;
        } else {
            ops.into_iter().filter(|op| op.name() == POLL).for_each(Op::erase);
        }
    }
    for helper in helpers {
        lowering.lower_function(unit, helper, common.0, common.1)?;
    }
    match lowering.routines.defined(Routine::CountedBarrier) {
        Some(barrier) => {
            lowering.lower_function(unit, barrier, Policy { polls: true, ..Policy::default() }, Needs::default())
        }
        None => Ok(()),
    }
}

/// What else it takes for a thread to end before those that it works with.
#[derive(Clone, Copy, Default)]
struct Needs {
    /// They go on only once it has gone, so it is the last of its block that must spoil the outputs.
    census: bool,
    /// Other blocks may reach into its block's shared memory, which must outlast them.
    keeper: bool,
    /// A barrier with a count would wait for it for ever, so those run in software, where they can poll.
    counted_barriers: bool,
}

impl Needs {
    fn of(ops: &[Op], policy: Policy) -> Self {
        let ends_early = !policy.returns && (policy.polls || ops.iter().any(|op| op.name() == "nvvm.exit"));
        Self {
            census: ends_early,
            keeper: policy.polls && ops.iter().any(|&op| arrives_in_cluster(op)),
            counted_barriers: policy.polls && ops.iter().any(|&op| is_counted_barrier(op)),
        }
    }
}

struct Lowering<'c> {
    routines: Routines<'c>,
    /// The functions that take a thread's state.
    helpers: HashSet<String>,
    has_wgmma: bool,
}

impl Lowering<'_> {
    fn calls_helper(&self, op: Op) -> bool {
        op.name() == "llvm.call" && op.callee().is_none_or(|callee| self.helpers.contains(&callee))
    }

    fn lower_function(&mut self, unit: &mut Unit<'_>, function: Op, policy: Policy, needs: Needs) -> Result<()> {
        let (cx, is_kernel) = (unit.cx, is_kernel(function));
        let frees = function.walk().into_iter().find(|op| op.has_attr(FREES));
        let leaving = match frees {
            Some(_) => Leaving::WholeWarps,
            None if self.has_wgmma => Leaving::AfterWgmma,
            None => Leaving::Alone,
        };
        if policy.polls {
            if frees.and_then(|op| op.attr(FREES)).and_then(Attr::int) > Some(1) {
                let message =
                    "a failed check could end one block of a pair early, and both must free their tensor memory";
                let help = "let only the launch and the sizes of tensors steer its loops and waits, and use no `while`";
                return Err(function.unsupported(message).with_help(help));
            }
            self.add_polls(cx, function, policy, needs, leaving)?;
        }
        let ops = function.walk();
        let hidden = cx.ty(if is_kernel { "!llvm.struct<(ptr, i64, i64)>" } else { "!llvm.ptr" });
        let added = append_params(cx, function, &[hidden], function.llvm_result())[0];
        let (state, end) = if is_kernel {
            let state = State::create(cx, function, added);
            let end = finish::kernel(&mut self.routines, function, &state, added, policy, needs)?;
            (state, end)
        } else {
            let state = State::received(function, added);
            let end = finish::helper(cx, function, &state);
            (state, end)
        };
        if let Some(op) = frees.filter(|_| policy.polls) {
            let b = cx.at_start(end, op.loc());
            op.operand(0).definer().into_iter().chain([op]).for_each(|part| b.insert(part));
        }
        let failure = policy.returns.then(|| state.reporting_exit(&mut self.routines, function, end)).transpose()?;

        // Backwards, so that splitting blocks moves each op once.
        for op in ops.into_iter().rev() {
            let b = cx.before(op);
            match op.name() {
                ASSERT => {
                    let site = unit.add_site(dialect::assertion_site(op)?);
                    state.lower_assert(&mut self.routines, op, site, failure, policy.polls)?;
                }
                POLL if policy.polls => state.lower_poll(&mut self.routines, op, end, leaving)?,
                POLL => op.erase(),
                "llvm.return" if is_kernel => {
                    b.jump(end, &[]);
                    op.erase();
                }
                "nvvm.exit" => {
                    b.branch(b.int("i1", 0), (Block::split_after(op), &[]), (end, &[]));
                    op.erase();
                }
                "nvvm.cluster.wait" if needs.keeper => state.set(b, Flag::Arrived, false),
                _ if needs.keeper && arrives_in_cluster(op) => state.set(b, Flag::Arrived, true),
                _ if self.calls_helper(op) => {
                    let call = rebuild_call(cx, op, &[state.address()], op.result_types().first().copied());
                    let rest = Block::split_after(op);
                    b.branch(state.lacks(b, Flag::Ended), (rest, &[]), (end, &[]));
                    op.replace_with(&call.results());
                }
                loops::HIDDEN_WAIT if policy.gives_up => give_up::lower_wait(&mut self.routines, &state, op)?,
                _ if policy.gives_up && give_up::silence(cx, &state, op) => {}
                _ if policy.mutes => guard::protect(cx, &state, op),
                _ => {}
            }
        }
        Ok(())
    }

    /// Gives polls to the waits that have no loop of their own.
    fn add_polls(&mut self, cx: &Cx, function: Op, policy: Policy, needs: Needs, leaving: Leaving) -> Result<()> {
        for op in function.walk().into_iter().rev() {
            let b = cx.before(op);
            if op.name() == loops::HIDDEN_WAIT && !policy.gives_up {
                loops::open_wait(cx, op, leaving == Leaving::WholeWarps);
            } else if needs.keeper && arrives_in_cluster(op) {
                // This bounds the cluster barriers that a keeper must see through.
                b.op(POLL).attr_text("slow", "unit").build();
            } else if is_counted_barrier(op) {
                let operands = op.operands();
                let id = if operands.len() == 2 { operands[0] } else { b.i32(0) };
                let waits = b.int("i1", (op.name() == "nvvm.barrier").into());
                self.routines.call(b, Routine::CountedBarrier, &[id, operands[operands.len() - 1], waits])?;
                op.erase();
            }
        }
        Ok(())
    }
}

fn arrives_in_cluster(op: Op) -> bool {
    op.name().starts_with("nvvm.cluster.arrive")
}

/// Whether this barrier waits for a number of threads. One without a count waits only for those that have not exited.
fn is_counted_barrier(op: Op) -> bool {
    match op.name() {
        "nvvm.barrier" => op.results().is_empty() && op.operand_groups().get(1).is_some_and(|count| !count.is_empty()),
        name => name == "nvvm.barrier.arrive",
    }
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
