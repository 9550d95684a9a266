//! Regions: named parts of a kernel, whose times go into the buffer that [`mosaic_abi::regions`] describes.
//!
//! Every thread reads the clock and counts, and only the store is conditional. The assembler makes that a predicated
//! instruction, so a mark adds no branch to a loop of tensor-core products.

use std::collections::HashSet;
use std::mem::offset_of;

use mosaic_abi::ErrorKind;
use mosaic_abi::artifact::RegionInfo;
use mosaic_abi::regions::{CYCLE_BITS, Header, MAX_REGIONS};

use crate::Result;
use crate::describe::is_kernel;
use crate::ir::{Attr, Block, Builder, Cx, Op, Value, append_params, rebuild_call};
use crate::unit::Unit;

const BEGIN: &str = "mosaic.region_begin";
const END: &str = "mosaic.region_end";

fn marks(within: Op) -> Vec<Op> {
    within.walk().into_iter().filter(|op| [BEGIN, END].contains(&op.name())).collect()
}

fn name_and_scope(mark: Op) -> (String, bool) {
    (mark.attr("name").and_then(Attr::string).unwrap_or_default(), mark.has_attr("warpgroup"))
}

/// Checks the marks, and removes those that are not wanted before any other pass can be swayed by them.
pub(crate) fn select(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let marks = marks(root);
    let begun: HashSet<_> = marks.iter().filter(|op| op.name() == BEGIN).map(|&op| name_and_scope(op)).collect();
    for mark in marks {
        if let Some((unknown, _)) = mark.attrs().iter().find(|(name, _)| name != "name" && name != "warpgroup") {
            let error = mark.invalid(format!("`{}` has no attribute `{unknown}`", mark.name()));
            return Err(error.with_help("it takes `name`, and optionally `warpgroup`"));
        }
        if !begun.contains(&name_and_scope(mark)) {
            let error = mark.invalid(format!("the region {:?} ends here, and never begins", name_and_scope(mark).0));
            return Err(error.with_help(format!("give a `{BEGIN}` the same attributes")));
        }
        if !unit.trace.options.regions || mark.ancestors().all(|outer| outer.name() != "gpu.module") {
            mark.erase();
        }
    }
    Ok(())
}

pub(crate) fn lower(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    for (index, module) in root.children_named("gpu.module").into_iter().enumerate() {
        if unit.trace.options.regions && !marks(module).is_empty() {
            lower_module(unit, module, index)?;
        }
    }
    Ok(())
}

fn lower_module(unit: &mut Unit<'_>, module: Op, index: usize) -> Result<()> {
    let (cx, functions) = (unit.cx, module.children_named("llvm.func"));
    let timed = timed_functions(&functions);
    let calls_timed = |op: Op| op.name() == "llvm.call" && op.callee().is_some_and(|callee| timed.contains(&callee));
    let names_timed = |op: &Op| op.attr("global_name").and_then(Attr::symbol).is_some_and(|it| timed.contains(&it.1));
    if let Some(op) = module.walk_named("llvm.mlir.addressof").into_iter().find(names_timed) {
        return Err(op.unsupported("this function has regions, so it cannot be called through a pointer"));
    }

    let mut regions: Vec<RegionInfo> = Vec::new();
    for &function in functions.iter().filter(|function| timed.contains(&function.symbol())) {
        let (ops, first) = (function.walk(), hoist_variables(cx, function));
        let state = match is_kernel(function) {
            true => State::create(cx, function, first),
            false => State(append_params(cx, function, &[cx.ty("!llvm.ptr")], function.llvm_result())[0]),
        };
        let mut numbered = Vec::new();
        for &op in &ops {
            numbered.push([BEGIN, END].contains(&op.name()).then(|| number(&mut regions, op)).transpose()?);
        }
        // Backwards, so that splitting blocks moves each op once.
        for (op, number) in ops.into_iter().zip(numbered).rev() {
            if let Some(number) = number {
                state.mark(cx, op, number);
            } else if calls_timed(op) {
                op.replace_with(&rebuild_call(cx, op, &[state.0], op.result_types().first().copied()).results());
            } else if op.name() == "nvvm.exit" || op.name() == "llvm.return" && is_kernel(function) {
                state.finish(cx, op);
            }
        }
    }
    let kernels = functions.iter().filter(|&&function| is_kernel(function)).zip(&mut unit.modules[index].kernels);
    kernels.filter(|(kernel, _)| timed.contains(&kernel.symbol())).for_each(|(_, info)| info.regions = regions.clone());
    Ok(())
}

/// The functions that have marks, or call one that does.
fn timed_functions(functions: &[Op]) -> HashSet<String> {
    let mut timed: HashSet<String> =
        functions.iter().filter(|&&op| !marks(op).is_empty()).map(|op| op.symbol()).collect();
    loop {
        let count = timed.len();
        for function in functions {
            if function.walk_named("llvm.call").iter().any(|call| call.callee().is_some_and(|it| timed.contains(&it))) {
                timed.insert(function.symbol());
            }
        }
        if timed.len() == count {
            return timed;
        }
    }
}

/// The index of the mark's region, which is added if it is new.
fn number(regions: &mut Vec<RegionInfo>, mark: Op) -> Result<usize> {
    let mut region = RegionInfo::default();
    ((region.name, region.per_warpgroup), region.location) = (name_and_scope(mark), mark.loc().position());
    let known = regions.iter().position(|it| it.name == region.name && it.per_warpgroup == region.per_warpgroup);
    if known.is_none() && regions.len() == MAX_REGIONS {
        return Err(mark.error(ErrorKind::Limit, format!("a module can have at most {MAX_REGIONS} regions")));
    }
    regions.extend(known.is_none().then_some(region));
    Ok(known.unwrap_or(regions.len() - 1))
}

/// The address of a thread's state, which a kernel hands down to its helpers. LLVM keeps the fields in registers.
struct State(Value);

/// The warp's part of the buffer.
const PART: usize = 0;
const STAMP: usize = 8;
const MARKS: usize = 16;
const CAPACITY: usize = 20;
/// 1 if this thread records for its warp, and for its warpgroup. LLVM would keep an `i1` in local memory.
const RECORDS: [usize; 2] = [24, 28];

const GLOBAL: &str = "!llvm.ptr<1>";

fn cycles(b: Builder<'_>) -> Value {
    b.value("nvvm.read.ptx.sreg.clock64", &[], b.cx.ty("i64"))
}

fn nanoseconds(b: Builder<'_>) -> Value {
    b.value("nvvm.read.ptx.sreg.globaltimer", &[], b.cx.ty("i64"))
}

fn register(b: Builder<'_>, name: &str) -> Value {
    b.to_word(b.value(&format!("nvvm.read.ptx.sreg.{name}"), &[], b.cx.ty("i32")))
}

/// The linear index that the registers `index` give, and how many the registers `size` allow.
fn flatten(b: Builder<'_>, index: &str, size: &str) -> (Value, Value) {
    ["z", "y", "x"].into_iter().fold((b.int("i64", 0), b.int("i64", 1)), |(linear, count), axis| {
        let [index, size] = [index, size].map(|name| register(b, &format!("{name}.{axis}")));
        (b.binary("llvm.add", b.binary("llvm.mul", linear, size), index), b.binary("llvm.mul", count, size))
    })
}

/// Puts what `body` builds in front of `op`, for the threads in which `condition` holds.
fn only_if(cx: &Cx, op: Op, condition: Value, body: impl FnOnce(Builder<'_>)) {
    let anchor = cx.before(op).op("llvm.mlir.zero").value(cx.ty("i1")).definer().expect("an op made this value");
    let (start, rest) = (op.block(), Block::split_after(anchor));
    let then = start.add_successor_block(&[], op.loc());
    anchor.erase();
    let b = cx.at_end(start, op.loc());
    b.op("llvm.cond_br").operand_groups(&[&[condition], &[], &[]]).successors(&[then, rest]).build();
    let b = cx.at_end(then, op.loc());
    body(b);
    b.jump(rest, &[]);
}

impl State {
    /// `first` is the kernel's first op after its variables.
    fn create(cx: &Cx, kernel: Op, first: Op) -> Self {
        let word = cx.ty("i64");
        let params = append_params(cx, kernel, &[cx.ty(GLOBAL), word, word, word], kernel.llvm_result());
        let [buffer, blocks, capacity, stamp] = std::array::from_fn(|at| params[at]);
        let b = cx.before(first);
        let state = Self(b.alloca(cx.ty("!llvm.array<4 x i64>")));

        let ((thread, threads), (block, _)) = (flatten(b, "tid", "ntid"), flatten(b, "ctaid", "nctaid"));
        let warp = b.binary("llvm.add", b.binary("llvm.mul", block, b.div(b.add(threads, 31), 32)), b.div(thread, 32));
        let part = b.advance(buffer, b.binary("llvm.mul", warp, b.add(b.mul(capacity, 8), size_of::<Header>())));
        let leads = |size| b.compare("eq", b.rem(thread, size), b.int("i64", 0));
        let records = [32, 128].map(|size| b.binary("llvm.and", b.compare("ult", block, blocks), leads(size)));
        let records = records.map(|records| b.resize(records, cx.ty("i32"), "llvm.zext"));
        let counts = [(MARKS, b.int("i32", 0)), (CAPACITY, b.value("llvm.trunc", &[capacity], cx.ty("i32")))];
        for (field, value) in
            [(PART, part), (STAMP, stamp)].into_iter().chain(counts).chain(RECORDS.into_iter().zip(records))
        {
            b.store(value, b.offset(state.0, field));
        }

        let start =
            [(offset_of!(Header, start_nanoseconds), nanoseconds(b)), (offset_of!(Header, start_cycles), cycles(b))];
        state.write_header(cx, first, &start);
        state
    }

    fn read(&self, b: Builder<'_>, field: usize, ty: &str) -> Value {
        b.load(b.offset(self.0, field), b.cx.ty(ty))
    }

    fn records(&self, b: Builder<'_>, for_warpgroup: bool) -> Value {
        b.compare("ne", self.read(b, RECORDS[usize::from(for_warpgroup)], "i32"), b.int("i32", 0))
    }

    fn write_header(&self, cx: &Cx, before: Op, fields: &[(usize, Value)]) {
        only_if(cx, before, self.records(cx.before(before), false), |b| {
            let part = self.read(b, PART, GLOBAL);
            fields.iter().for_each(|&(offset, value)| b.store_aligned(value, b.offset(part, offset), 8));
        });
    }

    fn mark(&self, cx: &Cx, op: Op, region: usize) {
        let b = cx.before(op);
        let time = b.binary("llvm.and", cycles(b), b.int("i64", (1 << CYCLE_BITS) - 1));
        let tag = (2 * region as u64 + u64::from(op.name() == END)) << CYCLE_BITS;
        let (marks, records) = (self.read(b, MARKS, "i32"), self.records(b, op.has_attr("warpgroup")));
        b.store(b.binary("llvm.add", marks, b.resize(records, marks.ty(), "llvm.zext")), b.offset(self.0, MARKS));
        let has_room = b.compare("ult", marks, self.read(b, CAPACITY, "i32"));
        only_if(cx, op, b.binary("llvm.and", records, has_room), |b| {
            let place = b.advance(self.read(b, PART, GLOBAL), b.add(b.mul(b.to_word(marks), 8), size_of::<Header>()));
            b.store_aligned(b.binary("llvm.or", time, b.int("i64", tag as i64)), place, 8);
        });
        op.erase();
    }

    fn finish(&self, cx: &Cx, exit: Op) {
        let b = cx.before(exit);
        let fields = [
            (offset_of!(Header, end_nanoseconds), nanoseconds(b)),
            (offset_of!(Header, end_cycles), cycles(b)),
            (offset_of!(Header, multiprocessor), register(b, "smid")),
            (offset_of!(Header, marks), b.to_word(self.read(b, MARKS, "i32"))),
            (offset_of!(Header, stamp), self.read(b, STAMP, "i64")),
        ];
        self.write_header(cx, exit, &fields);
    }
}

/// Moves the entry block's variables of a fixed size to its start, and gives the first op after them. Once the block is
/// split, LLVM would make registers of none that had left it.
fn hoist_variables(cx: &Cx, function: Op) -> Op {
    let ops = function.body().expect("the function has a body").ops();
    let first = *ops.iter().find(|op| op.name() != "llvm.alloca").expect("a block has a terminator");
    let b = cx.before(first);
    for variable in ops.into_iter().skip_while(|&op| op != first).filter(|op| op.name() == "llvm.alloca") {
        if let Some(count) = variable.operand(0).constant() {
            variable.set_operand(0, b.int_like(variable.operand(0).ty(), count));
            b.insert(variable);
        }
    }
    first
}
