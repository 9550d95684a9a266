//! Turns the host's parallel loops into launches, and with them the work on tensors that is no formula.
//!
//! 1. [`outline`] copies a loop into a function, if its ops and its [`memory`] allow a launch.
//! 2. Upstream's passes leave only loops and accesses in that copy. [`tensors`] has those that give tensors memory.
//! 3. [`dependence`] proves that the iterations are independent, where the program may have relied on their order.
//! 4. [`kernel`] chooses the launch's shape, and writes the kernel.
//!
//! The loop itself is touched only after all of that. If a step refuses, it stays on the host with a remark, and the loops
//! inside it have their turn.

mod accesses;
mod checks;
mod dependence;
mod kernel;
mod memory;
mod nest;
mod outline;
mod polynomials;
mod reductions;
mod shape;
mod teams;
mod temporaries;
mod tensors;

use std::collections::HashSet;

use self::memory::{Memories, Place};
use self::nest::{is_mapped, is_parallel};
use self::outline::Job;
use crate::device::effects::Callees;
use crate::device::forall::Level;
use crate::ir::{Attr, Block, Builder, Cx, Op, Symbols, Value};
use crate::linalg::memrefs::{change_owners, copy, copy_to_gpu, host_touches_memory, wait};
use crate::passes::divisions;
use crate::tiles::inline::inline;
use crate::unit::Unit;
use crate::{Result, Severity};

/// Marks a call of a function that takes a memref for each tensor, and turns its first operands into its tensor results.
pub(crate) const IN_PLACE: &str = "mosaic.in_place";
/// Marks a loop, which follows its call, with the number of its job.
const JOB: &str = "mosaic.job";
/// Marks a loop that stays on the host, and a wait that follows a launch.
const SEEN: &str = "mosaic.seen";

/// The error says why a loop cannot be launched.
type Tried<T> = std::result::Result<T, String>;

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let cx = unit.cx;
    let host = || root.children_named("func.func").into_iter().flat_map(Op::walk);
    let ops: Vec<Op> = host().collect();
    if !ops.iter().any(|&op| is_parallel(op) || op.name() == "tensor.scatter" || tensors::is_access(op)) {
        return Ok(());
    }
    ops.into_iter().filter(|op| op.name() == "tensor.scatter").try_for_each(|op| tensors::expand_scatter(cx, op))?;
    while round(unit, root)? {}
    host().filter(|&op| tensors::is_access(op)).for_each(|op| tensors::read_on_host(cx, op));

    let called: HashSet<String> = root.references().into_iter().map(|(_, name)| name).collect();
    for function in root.children_named("func.func") {
        let must_wait = called.contains(&function.symbol()) || host_touches_memory(function);
        for op in function.walk().into_iter().filter(|op| op.has_attr(SEEN)) {
            op.remove_attr(SEEN);
            if op.name() == "gpu.wait" && !must_wait {
                op.erase();
            }
        }
    }
    Ok(())
}

/// The outermost ops that have not had their turn.
fn candidates(outer: Op, found: &mut Vec<Op>) {
    for op in outer.regions().into_iter().flat_map(|region| region.blocks()).flat_map(Block::ops) {
        if (is_parallel(op) || tensors::writes_vectors(op)) && !op.has_attr(SEEN) {
            found.push(op);
        } else if !matches!(op.dialect(), "linalg" | "tensor") {
            candidates(op, found);
        }
    }
}

/// Gives whether there was any work.
fn round(unit: &mut Unit<'_>, root: Op) -> Result<bool> {
    let (cx, functions) = (unit.cx, root.children_named("func.func"));
    let (mut loops, mut jobs) = (Vec::new(), Vec::new());
    functions.iter().for_each(|&function| candidates(function, &mut loops));
    let (memories, symbols) = (Memories::new(root), Symbols::new(&functions));
    let outcomes: Vec<Tried<Job>> = loops.iter().map(|&op| outline::copy_out(cx, op, &memories, &symbols)).collect();
    for (&op, outcome) in loops.iter().zip(outcomes) {
        match outcome {
            Ok(job) => {
                op.set_attr(JOB, cx.int_attr(cx.ty("i64"), jobs.len() as i64));
                jobs.push(job);
            }
            Err(why) => stay(unit, op, &why)?,
        }
    }
    let simplified: Vec<Tried<()>> = jobs.iter().map(|job| simplify(unit, job)).collect();
    let mut ops = root.walk();
    ops.retain(|op| op.has_attr(JOB) || op.has_attr(outline::CALL));
    for pair in ops.chunks(2) {
        let (call, op) = (pair[0], pair[1]);
        let number = op.attr(JOB).and_then(Attr::int).unwrap_or(0) as usize;
        op.remove_attr(JOB);
        match simplified[number].clone().and_then(|()| kernel::launch_all(unit, root, &jobs[number])) {
            Ok(remarks) => {
                remarks.iter().for_each(|it| unit.tell(Severity::Note, op, format!("this `{}` {it}", op.name())));
                adopt(unit, root, &jobs[number], call, op);
            }
            Err(why) => {
                call.erase();
                stay(unit, op, &why)?;
            }
        }
    }
    Ok(!loops.is_empty())
}

/// Leaves a job's function with loops of `scf` and plain accesses.
fn simplify(unit: &mut Unit<'_>, job: &Job) -> Tried<()> {
    let (cx, module) = (unit.cx, job.module);
    let mut work = || {
        if job.has_tensors {
            cx.run_passes(module, tensors::BUFFERIZE)?;
        }
        module.walk_named("memref.copy").into_iter().for_each(|copy| nest::expand_copy(cx, copy));
        cx.run_passes(module, "convert-linalg-to-parallel-loops")?;
        divisions::run(unit, module)?;
        cx.run_passes(module, "loop-invariant-code-motion,cse")
    };
    work().map_err(|error| format!("upstream's passes cannot lower it: {}", error.diagnostics()[0].message))
}

fn stay(unit: &Unit<'_>, op: Op, why: &str) -> Result<()> {
    let (cx, name) = (unit.cx, op.name());
    if op.dialect() == "vector" {
        let error = op.unsupported(format!("this `{name}` cannot run on the GPU: {why}"));
        return Err(error.with_help("bufferize the program first, with the passes `one-shot-bufferize`"));
    }
    let has_blocks = op.walk().into_iter().any(|inner| nest::reaches(inner, Level::Block));
    let severity = if is_mapped(op) && !has_blocks { Severity::Warning } else { Severity::Note };
    if op.result_types().iter().any(|ty| ty.is_tensor()) {
        unit.tell(severity, op, format!("this `{name}` runs in order, with launches in each iteration: {why}"));
    } else {
        unit.tell(severity, op, format!("this `{name}` runs on the CPU: {why}"));
    }
    op.set_attr(SEEN, cx.attr("unit"));
    if name == "scf.forall" && !op.results().is_empty() {
        tensors::run_in_order(cx, op);
    }
    Ok(())
}

/// Has the host run the loop itself whenever two of its memrefs are one.
fn keep_for_twins(unit: &Unit<'_>, job: &Job, call: Op, op: Op) {
    let (cx, b) = (unit.cx, unit.cx.before(call));
    let address = |at: usize| b.value("memref.extract_aligned_pointer_as_index", &[call.operand(at)], cx.ty("index"));
    let tests = job.twins.iter().map(|&[first, second]| b.test("eq", address(first), address(second)));
    let Some(is_one) = tests.reduce(|any, next| b.binary("arith.ori", any, next)) else { return };
    let copy = op.duplicate();
    copy.walk()
        .into_iter()
        .chain([copy])
        .filter(|&it| is_parallel(it))
        .for_each(|it| it.set_attr(SEEN, cx.attr("unit")));
    let on_host = |b: Builder<'_>| {
        b.insert(copy);
        copy.results()
    };
    let launched = |b: Builder<'_>| {
        [call, op].into_iter().for_each(|it| b.insert(it));
        call.results()
    };
    let results = cx.after(op).choose(is_one, &op.result_types(), on_host, launched);
    op.results().into_iter().zip(results).for_each(|(old, new)| old.replace_uses_with(new));
    unit.tell(Severity::Note, op, format!("this `{}` runs on the CPU whenever two of its memrefs are one", op.name()));
}

/// Puts the launches of a job in the place of its loop.
fn adopt(unit: &Unit<'_>, root: Op, job: &Job, call: Op, op: Op) {
    let (cx, function) = (unit.cx, job.function());
    keep_for_twins(unit, job, call, op);
    let (b, after) = (cx.before(call), cx.before(op));
    let (kernels, params) = (root.children_named("gpu.module"), function.body().map(Block::arguments));
    let mut staged = Vec::new();
    for (at, param) in params.into_iter().flatten().enumerate().filter(|&(at, _)| job.places[at] == Place::Host) {
        let (host, own) = (call.operand(at), copy_to_gpu(b, call.operand(at)));
        call.set_operand(at, own);
        staged.push((host, own, param));
    }
    cx.before(call.ancestors().find(|outer| outer.parent() == Some(root)).unwrap_or(call)).insert(function);
    if !staged.is_empty() {
        let callees = Callees::new(&[kernels, vec![root]].concat());
        for &(host, own, param) in &staged {
            if callees.accesses(param).iter().any(|access| access.writes) {
                copy(after, host, own);
            }
            change_owners(after, own, -1);
        }
        wait(after);
        let message = "works on copies on the GPU of memrefs that are the host's; `gpu.alloc` avoids that";
        unit.tell(Severity::Note, op, format!("this `{}` {message}", op.name()));
    } else if call.operands().iter().any(|it| it.ty().is_memref() || it.ty().is_unranked_memref()) {
        after.op("gpu.wait").attr_text(SEEN, "unit").build();
    }
    let used: Vec<Value> = outline::inputs(op);
    op.replace_with(&call.results());
    tensors::erase_unused_vectors(used);
    call.remove_attr(outline::CALL);
    if job.has_tensors {
        call.set_attr(IN_PLACE, cx.attr("unit"));
    } else {
        inline(cx, call, function);
        function.erase();
    }
}

/// A name that no symbol of a program has.
fn fresh_name(cx: &Cx) -> String {
    format!("__mosaic_loop_{}", cx.next_number())
}
