//! Replaces the loops of a job's function by launches, and writes their kernels.

use std::collections::HashSet;

use super::nest::{self, is_inside, is_mapped, only_computes};
use super::outline::{Job, screen};
use super::polynomials::Polynomials;
use super::shape::{self, MOST_BLOCKS, Unit as Runner};
use super::teams::Teams;
use super::temporaries::{self, Scratch};
use super::{Tried, checks, dependence, reductions};
use crate::device::contract::BY_WARPS;
use crate::ir::{Builder, Cx, Op, Value, quoted};
use crate::linalg::captured;
use crate::linalg::memrefs::{change_owners, temporary};
use crate::unit::Unit;

/// So many partial results fill a GPU, and are quickly joined.
const MOST_PARTIALS: i64 = 1024;
/// A sum of so few floats keeps its order, and so its rounding.
const MOST_IN_ORDER: i64 = 4096;

impl Builder<'_> {
    pub(super) fn along_x(self, name: &str) -> Value {
        self.op(name).attr_text("dimension", "#gpu<dim x>").value(self.cx.ty("index"))
    }
}

/// Adds the kernels to `root` if all of them can be written, and gives the remarks.
pub(super) fn launch_all(unit: &Unit<'_>, root: Op, job: &Job) -> Tried<Vec<String>> {
    let (cx, function) = (unit.cx, job.function());
    let mut ops = function.children();
    ops.pop();
    ops.iter().filter(|&&op| !only_computes(op)).try_for_each(|&op| screen(op, &[]))?;
    function.walk_named("scf.forall").into_iter().for_each(|op| _ = nest::as_parallel(cx, op));
    function.walk().into_iter().filter(|op| !op.results().is_empty()).for_each(|op| op.remove_attr("mapping"));

    let mut taken: HashSet<String> = root.children().into_iter().map(Op::symbol).collect();
    let mut writer =
        Writer { cx, job, reorders: unit.trace.options.fast_math, modules: Vec::new(), remarks: Vec::new() };
    for op in outermost_loops(cx, function) {
        let name = (0..).map(|number| format!("loop_{number}")).find(|name| taken.insert(name.clone()));
        writer.launch(widen(cx, op, job)?, &name.unwrap_or_default())?;
    }
    if let Some(body) = root.body().filter(|_| !writer.modules.is_empty()) {
        writer.modules.into_iter().for_each(|module| body.insert(module, None));
        root.set_attr("gpu.container_module", cx.attr("unit"));
    }
    Ok(writer.remarks)
}

/// Makes an `scf.for` parallel if its iterations are independent. Only one that was on tensors is looked at.
fn parallelized(cx: &Cx, op: Op) -> Op {
    let is_plain = op.name() == "scf.for" && op.results().is_empty() && op.operand(0).ty().is_index();
    if is_plain && dependence::check(op, false).is_ok() { nest::as_parallel(cx, op) } else { op }
}

/// Leaves the function with no work outside its parallel loops, and gives those.
fn outermost_loops(cx: &Cx, function: Op) -> Vec<Op> {
    let mut ops: Vec<Op> = function.children().into_iter().map(|op| parallelized(cx, op)).collect();
    let Some(exit) = ops.pop() else { return Vec::new() };
    let is_memory = |op: Op| op.name() == "memref.alloc" && op.result(0).ty().has_identity_layout();
    if ops.iter().all(|&op| only_computes(op) || is_memory(op) || op.name() == "scf.parallel") {
        for op in ops.iter().copied().filter(|&op| is_memory(op)) {
            let memory = temporary(cx.before(op), op.result(0).ty(), &op.operands(), None);
            change_owners(cx.before(exit), memory, -1);
            op.replace_with(&[memory]);
        }
        return function.children_named("scf.parallel");
    }
    let (all, inside) = nest::once(cx.before(exit));
    for op in ops {
        let has_vectors = op.result_types().iter().any(|ty| ty.is_vector());
        if !only_computes(op) || has_vectors || op.operands().into_iter().any(|it| is_inside(it, all)) {
            inside.insert(op);
        }
    }
    vec![all]
}

/// Joins a loop with those that are perfectly nested in it, as far as their iterations are independent.
fn widen(cx: &Cx, mut op: Op, job: &Job) -> Tried<Op> {
    let check = |op: Op| if job.is_trusted { Ok(()) } else { dependence::check(op, true) };
    check(op)?;
    while let Some(inner) = nest::only_work(op).filter(|_| !is_mapped(op)) {
        let inner = if job.has_tensors { parallelized(cx, inner) } else { inner };
        // A tile that fills a block gets one, and finds its data in that block's cache.
        let size = |it: Op| {
            Polynomials::default().most_iterations(it).into_iter().try_fold(1, |all: i64, own| all.checked_mul(own?))
        };
        let is_tile = |it: Op| nest::axes(it).len() > 1 && size(it).is_some_and(|size| (256..=4096).contains(&size));
        let has_vectors = || inner.walk().iter().any(|it| it.dialect() == "vector");
        if inner.name() != "scf.parallel" || is_tile(inner) && !has_vectors() || check(inner).is_err() {
            break;
        }
        let Some(joined) = nest::join(cx, op, inner) else { break };
        op = joined;
    }
    Ok(op)
}

struct Writer<'a> {
    cx: &'a Cx,
    job: &'a Job,
    reorders: bool,
    modules: Vec<Op>,
    remarks: Vec<String>,
}

impl Writer<'_> {
    fn launch(&mut self, op: Op, name: &str) -> Tried<()> {
        let (cx, is_trusted) = (self.cx, self.job.is_trusted);
        if !reductions::stand_alone(op) {
            return Err("the body of its `scf.reduce` uses memory, or values of one iteration".to_owned());
        }
        let (runner, threads) = shape::choose(op, is_trusted)?;
        let most =
            Polynomials::default().most_iterations(op).into_iter().try_fold(1, |all: i64, own| all.checked_mul(own?));
        let is_short = !self.reorders && most.is_some_and(|most| most <= MOST_IN_ORDER);
        let joins = reductions::joins(op).filter(|joins| !(is_short && joins.iter().any(|join| join.rounds())));
        let order =
            if joins.is_some() { dependence::coalescing_order(op) } else { (0..nest::axes(op).len()).collect() };
        checks::add(cx, op);
        if joins.is_none() && most.is_none_or(|most| most > reductions::MOST_KEPT) {
            reductions::in_pieces(cx.before(op), op);
        }

        // This op holds the kernel's code, which uses the host's values until it moves into a function.
        let kernel = cx.before(op).op("scf.execute_region").regions(1).build();
        let exit = cx.at_end(kernel.regions()[0].append_block(&[], op.loc()), op.loc()).op("gpu.return").build();
        let (b, after, inside) = (cx.before(kernel), cx.after(op), cx.before(exit));
        let (iterations, one) = (nest::iterations(b, op), b.index(1));
        let mut blocks = match runner {
            Runner::Thread => [b.binary("arith.ceildivui", iterations, b.index(threads[0])), one, one],
            Runner::Block => [iterations, one, one],
            Runner::Mapped => shape::mapped_blocks(b, op, |it| it.operands().into_iter().all(|it| !is_inside(it, op))),
        };
        inside.insert(op);
        let mut teams = Teams { cx, threads, is_trusted, temporaries: Vec::new() };
        match runner {
            _ if threads == [1; 3] => {}
            Runner::Thread => {}
            Runner::Block => teams.run(op, None)?,
            Runner::Mapped => teams.op(op, None)?,
        }
        let scratch = temporaries::place(cx, kernel, &teams.temporaries)?;
        let is_partial = joins.as_ref().is_some_and(|joins| !joins.is_empty());
        let mut most = MOST_BLOCKS.map(|most| b.index(if is_partial { MOST_PARTIALS } else { most }));
        if !scratch.is_empty() {
            most = [b.binary("arith.minui", most[0], Scratch::most_blocks(b, &scratch, threads)), one, one];
        }
        blocks = [0, 1, 2].map(|axis| b.binary("arith.minui", blocks[axis], most[axis]));
        let scratch: Vec<Value> = scratch.into_iter().map(|it| it.allocate(b, blocks[0], threads)).collect();

        if runner != Runner::Mapped {
            let [block, thread, count] = ["gpu.block_id", "gpu.thread_id", "gpu.grid_dim"].map(|it| inside.along_x(it));
            let scaled = |it: Value| inside.binary("arith.muli", it, inside.index(threads[0]));
            let unit = match runner {
                Runner::Thread => [inside.binary("arith.addi", scaled(block), thread), scaled(count)],
                _ => [block, count],
            };
            let length = if is_partial { blocks[0] } else { iterations };
            let partials = reductions::allocate(b, op, length);
            if let Some(joins) = joins.as_ref().filter(|_| is_partial) {
                let own = reductions::share(inside, op, &order, unit, joins).into_iter().zip(joins);
                let whole = |(own, join): (Value, &reductions::Join)| {
                    if runner == Runner::Thread { join.across_block(inside, own) } else { own }
                };
                let totals: Vec<Value> = own.map(whole).collect();
                inside.when(inside.test("eq", thread, inside.index(0)), |b| {
                    reductions::store(b, &totals, &partials, block)
                });
            } else {
                reductions::store_each(inside, op, &order, unit, &partials);
            }
            op.replace_with(&reductions::finish(after, op, &partials, length));
        }
        let arguments = self.outline(kernel, name, threads)?;
        if let Some(function) =
            self.modules.last().map(|module| module.children()[0]).filter(|_| runner != Runner::Thread)
        {
            function.set_attr(BY_WARPS, cx.attr("unit"));
        }
        let [x, y, z] = threads.map(|size| b.index(size));
        let groups: [&[Value]; 13] =
            [&[], &blocks[..1], &blocks[1..2], &blocks[2..], &[x], &[y], &[z], &[], &[], &[], &[], &arguments, &[]];
        let launch = b.op("gpu.launch_func").operand_groups(&groups);
        launch.attr_text("kernel", &format!("@{0}::@{0}", quoted(name))).value(cx.ty("!gpu.async.token"));
        scratch.into_iter().for_each(|memory| change_owners(b, memory, -1));
        kernel.erase();

        let how = match runner {
            Runner::Thread => "a thread for each iteration",
            Runner::Block => "a block for each iteration",
            Runner::Mapped => "as it is mapped",
        };
        let [x, y, z] = threads;
        self.remarks.push(format!("is the kernel `{name}`, {how}, in blocks of {x}x{y}x{z} threads"));
        if joins.is_none() {
            self.remarks
                .push("has the host join its iterations' values in order, which the result depends on".to_owned());
        }
        Ok(())
    }

    /// Moves the code of `kernel` into a module of its own, and gives what the host must pass to it.
    fn outline(&mut self, kernel: Op, name: &str, threads: [i64; 3]) -> Tried<Vec<Value>> {
        let (cx, loc, body) = (self.cx, kernel.loc(), kernel.body().ok_or("a kernel has no body")?);
        let (mut arguments, mut open) = (Vec::new(), captured(kernel));
        // Kernels are given only numbers and ranked memrefs, and make their own constants and vectors.
        let is_remade = |op: &Op| {
            let gives_vector = op.result_types().iter().any(|ty| ty.is_vector());
            (op.operands().is_empty() || gives_vector)
                && op.dialect() != "gpu"
                && only_computes(*op)
                && op.results().len() == 1
        };
        let mut remade = Vec::new();
        while let Some(value) = open.pop() {
            let own = match value.definer().filter(is_remade) {
                Some(op) => {
                    let copy = op.duplicate();
                    cx.at_start(body, loc).insert(copy);
                    open.extend(op.operands());
                    remade.push(op);
                    copy.result(0)
                }
                None if value.ty().is_unranked_memref()
                    || value.ty().is_memref() && value.ty().strides_and_offset().is_none() =>
                {
                    return Err(format!("a kernel cannot take a {}", value.ty()));
                }
                None if arguments.contains(&value) => {
                    body.arguments()[arguments.iter().position(|&it| it == value).unwrap_or(0)]
                }
                None => {
                    arguments.push(value);
                    body.add_argument(value.ty(), loc)
                }
            };
            for user in value.users().into_iter().filter(|user| user.ancestors().any(|outer| outer == kernel)) {
                (0..user.operands().len())
                    .filter(|&at| user.operand(at) == value)
                    .for_each(|at| user.set_operand(at, own));
            }
        }
        for op in remade {
            if !op.operands().is_empty() && op.result(0).users().is_empty() {
                op.erase();
            }
        }
        let (top, name) = (cx.at_end(self.job.module.body().ok_or("a module has no body")?, loc), cx.string_attr(name));
        let module = top.op("gpu.module").attr("sym_name", name).regions(1).build();
        let types: Vec<_> = arguments.iter().map(|it| it.ty()).collect();
        let function = cx.at_end(module.regions()[0].append_block(&[], loc), loc).op("gpu.func").attr("sym_name", name);
        let function =
            function.attr("function_type", cx.type_attr(cx.function_type(&types, &[]))).attr_text("gpu.kernel", "unit");
        let function =
            function.attr("known_block_size", cx.i32_array_attr(&threads.map(|it| it as i32))).regions(1).build();
        // The assembler would otherwise spill registers, so that more blocks fit.
        function.set_attr("nvvm.minctasm", cx.int_attr(cx.ty("i32"), 1));
        function.regions()[0].take_body(kernel.regions()[0]);
        self.modules.push(module);
        Ok(arguments)
    }
}
