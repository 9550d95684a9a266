//! Expands the private ops into inline PTX. The simulator has its own models of them, and branches off before this.

use std::iter::successors;

use mosaic_dialect::Opcode;

use super::accumulators::Accumulator;
use crate::Result;
use crate::device::device_ops;
use crate::ir::{Attr, Block, Builder, Op, OpSpec, Type, Value};
use crate::unit::Unit;

/// Marks an arrival that is the only effect of the branch around it.
pub(crate) const PREDICATED: &str = "mosaic.predicated";
/// Marks the assembly that frees tensor memory, with the number of blocks that do so together. Every thread must end with it.
pub(crate) const FREES: &str = "mosaic.frees";
/// Marks the `wgmma`s of a product that has one accumulator, so that nothing need run between them.
pub(super) const IN_RUN: &str = "mosaic.in_run";
/// A run of up to so many has all its descriptors at once. Those of a longer one would crowd the uniform registers, so it
/// computes each just before its instruction.
pub(super) const SHORT_RUN: usize = 4;

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let is_in_run = |op: &Op| op.has_attr(IN_RUN);
    let ends_run = |op: &Op| is_in_run(op) && !op.result(0).users().iter().any(is_in_run);
    let ends = root.children().into_iter().flat_map(|module| module.walk().into_iter().filter(ends_run).enumerate());
    for (number, last) in ends.collect::<Vec<_>>() {
        let mut run: Vec<Op> = successors(Some(last), |op| op.operand(0).definer().filter(is_in_run)).collect();
        run.reverse();
        let b = unit.cx.before(last);
        match Accumulator::of(&run) {
            Some(accumulator) => in_place(b, &run, &accumulator.name(b, run[0], &format!("%sums{number}_"))),
            None => wgmma_run(b, &run),
        }
    }
    for op in device_ops(root).into_iter().rev() {
        let b = unit.cx.before(op);
        match op.opcode() {
            Some(Opcode::Pin) => op.replace_with(&update(b, "", &op.operands(), &[], "")),
            Some(Opcode::WgmmaRs) => wgmma_run(b, &[op]),
            Some(Opcode::StoreAsync) => {
                store_async(b, op);
                op.erase();
            }
            Some(Opcode::AddVector) => {
                add_vector(b, op);
                op.erase();
            }
            // With two constants, LLVM and the assembler would take two instructions.
            Some(Opcode::AndOr) => {
                let lop3 = assembly(b, "lop3.b32 $0, $1, $2, $3, 0xea;", "=r,r,r,r");
                op.replace_with(&[lop3.operands(&op.operands()).value(op.result(0).ty())]);
            }
            None if op.name() == "llvm.cond_br" => predicate_arrival(b, op),
            _ => {}
        }
    }
    Ok(())
}

pub(super) fn assembly<'c>(b: Builder<'c>, text: &str, constraints: &str) -> OpSpec<'c> {
    b.op("llvm.inline_asm")
        .attr("asm_string", b.cx.string_attr(text))
        .attr("constraints", b.cx.string_attr(constraints))
}

/// Assembly that stays in its place. Its outputs are `$0` onwards and the fields of its result, and its inputs follow them.
/// A pointer is one to shared memory. The simulator runs a kernel that has any from its PTX.
pub(super) fn instruction(b: Builder<'_>, text: &str, outputs: &[Type], inputs: &[Value]) -> Op {
    let class = |ty: Type| match (ty.float_width(), ty.width()) {
        (Some(_), _) => "f",
        (None, Some(1)) => "b",
        (None, Some(16)) => "h",
        (None, Some(64)) => "l",
        _ => "r",
    };
    let number = |&it: &Value| if it.ty().is_pointer() { b.value("llvm.ptrtoint", &[it], b.cx.ty("i32")) } else { it };
    let inputs: Vec<Value> = inputs.iter().map(number).collect();
    let written = outputs.iter().map(|&ty| format!("=&{},", class(ty)));
    let constraints: String = written.chain(inputs.iter().map(|it| format!("{},", class(it.ty())))).collect();
    let result = outputs.first().map(|&ty| b.cx.struct_type(ty, outputs.len()));
    let lines: Vec<&str> = text.lines().map(str::trim).collect();
    let op =
        assembly(b, &lines.join("\n\t"), &(constraints + "~{memory}")).operands(&inputs).results(result.as_slice());
    op.attr_text("has_side_effects", "unit").build()
}

fn store_async(b: Builder<'_>, op: Op) {
    let [to, barrier] = [0, 2].map(|at| b.value("llvm.ptrtoint", &[op.operand(at)], b.cx.ty("i32")));
    let (bits, class) = if op.operand(1).ty().width() == Some(64) { (64, 'l') } else { (32, 'r') };
    let text = format!("st.async.shared::cluster.mbarrier::complete_tx::bytes.b{bits} [$0], $1, [$2];");
    let store = assembly(b, &text, &format!("r,{class},r,~{{memory}}")).operands(&[to, op.operand(1), barrier]);
    store.attr_text("has_side_effects", "unit").build();
}

fn add_vector(b: Builder<'_>, op: Op) {
    let (mut address, vector, global) = (op.operand(0), op.operand(1), b.cx.ty("!llvm.ptr<1>"));
    if address.ty() != global {
        address = b.value("llvm.addrspacecast", &[address], global);
    }
    let (element, lanes) = (vector.ty().element(), vector.ty().lanes());
    let (count, rounding, ty) = match element.width() {
        Some(16) => (lanes / 2, ".noftz", format!("{element}x2")),
        _ => (lanes, "", element.to_string()),
    };
    let words = b.bitcast(vector, b.cx.vector_type(b.cx.ty("i32"), count as usize));
    let names = (1..=count).map(|at| format!("${at}")).collect::<Vec<_>>().join(", ");
    let text = match count {
        1 => format!("red.global.add{rounding}.{ty} [$0], $1;"),
        _ => format!("red.global.add{rounding}.v{count}.{ty} [$0], {{{names}}};"),
    };
    let operands: Vec<Value> = [b.to_word(address)].into_iter().chain((0..count).map(|at| b.lane(words, at))).collect();
    let add = assembly(b, &text, &format!("l,{}~{{memory}}", "r,".repeat(count as usize))).operands(&operands);
    add.attr_text("has_side_effects", "unit").build();
}

/// Puts a branch's condition on the arrival that it leads to. After a branch that splits a warp, ptxas keeps a loop's
/// descriptors in ordinary registers, and copies them to uniform ones for every `wgmma`.
fn predicate_arrival(b: Builder<'_>, branch: Op) {
    let target = branch.successors()[0];
    let Some(arrival) = target.ops().into_iter().find(|op| op.has_attr(PREDICATED)) else { return };
    // Folding merges blocks that are alike, and no one branch's condition holds for such a block.
    let exits = target.region().blocks().into_iter().filter_map(Block::terminator);
    if exits.filter(|exit| exit.successors().contains(&target)).count() > 1 {
        return arrival.remove_attr(PREDICATED);
    }
    let (condition, inside) = (branch.operand(0), b.cx.before(arrival));
    let space = if arrival.results().is_empty() { "cluster" } else { "cta" };
    let address = inside.value("llvm.ptrtoint", &[arrival.operand(0)], b.cx.ty("i32"));
    let arrive = assembly(inside, &format!("@$0 mbarrier.arrive.shared::{space}.b64 _, [$1];"), "b,r,~{memory}");
    arrive.operands(&[condition, address]).attr_text("has_side_effects", "unit").build();
    arrival.erase();
    branch.set_operand(0, b.int("i1", 1));
}

/// Assembly that reads and writes `registers`, which are `$0` onwards, and reads `inputs`, which follow them.
fn update(b: Builder<'_>, text: &str, registers: &[Value], inputs: &[Value], input_classes: &str) -> Vec<Value> {
    let (ty, count) = (registers[0].ty(), registers.len());
    let output = match (ty.float_width(), ty.width()) {
        (Some(_), _) => "=f",
        (None, Some(64)) => "=l",
        _ => "=r",
    };
    let constraints = vec![output.to_owned(); count].into_iter().chain(input_classes.chars().map(String::from));
    let constraints: Vec<String> = constraints.chain((0..count).map(|tied| tied.to_string())).collect();
    let whole = if count == 1 { ty } else { b.cx.struct_type(ty, count) };
    let result = b
        .op("llvm.inline_asm")
        .operands(inputs)
        .operands(registers)
        .attr("asm_string", b.cx.string_attr(text))
        .attr("constraints", b.cx.string_attr(&constraints.join(",")))
        .attr_text("has_side_effects", "unit")
        .value(whole);
    if count == 1 { vec![result] } else { b.fields(result) }
}

/// Replaces a run of `wgmma`s, each of which adds to the result of the one before, by one piece of assembly. LLVM's time
/// follows the number of operands, and this names the accumulator's only once.
fn wgmma_run(b: Builder<'_>, run: &[Op]) {
    let (Some(first), Some(last)) = (run.first(), run.last()) else { return };
    let registers = b.fields(first.operand(0));
    let names: Vec<String> = (0..registers.len()).map(|at| format!("${at}")).collect();
    let (text, inputs, classes) = instructions(run, &names, names.len());
    last.replace_with(&[b.aggregate(&update(b, &text, &registers, &inputs, &classes), first.result(0).ty())]);
    run.iter().rev().skip(1).for_each(|op| op.erase());
}

/// The same for an accumulator in the registers with these names.
fn in_place(b: Builder<'_>, run: &[Op], names: &[String]) {
    let (text, inputs, classes) = instructions(run, names, 0);
    let constraints = classes.chars().map(String::from).collect::<Vec<_>>().join(",");
    assembly(b, &text, &constraints).operands(&inputs).attr_text("has_side_effects", "unit").build();
    run.iter().rev().for_each(|op| op.erase());
}

/// The text of a run, its inputs, which are `$first` onwards, and their classes.
fn instructions(run: &[Op], accumulator: &[String], first: usize) -> (String, Vec<Value>, String) {
    let (mut text, mut inputs) = (String::new(), Vec::new());
    let mut input = |value: Value| {
        let at = inputs.iter().position(|&known| known == value).unwrap_or(inputs.len());
        inputs.extend((at == inputs.len()).then_some(value));
        format!("${}", first + at)
    };
    for op in run {
        let (mut set_up, mut sources) = (String::new(), Vec::new());
        for (at, &operand) in op.operands()[1..].iter().enumerate() {
            sources.push(match stepped(operand).filter(|_| run.len() > SHORT_RUN) {
                Some((low, step, high)) => {
                    set_up += &format!(
                        ".reg .b32 low{at}; .reg .b64 matrix{at}; add.s32 low{at}, {}, {step}; \
                         cvt.u64.u32 matrix{at}, low{at}; or.b64 matrix{at}, matrix{at}, {high}; ",
                        input(low)
                    );
                    format!("matrix{at}")
                }
                None => input(operand),
            });
        }
        text += &format!("{{ {set_up}{} }}\n", wgmma(*op, &accumulator.join(", "), &sources));
    }
    let classes = inputs.iter().map(|input| if input.ty().width() == Some(64) { 'l' } else { 'r' }).collect();
    (text, inputs, classes)
}

/// A descriptor as the low half of its tile's, the constant step from there, and its constant high half.
fn stepped(descriptor: Value) -> Option<(Value, i64, i64)> {
    let with_constant = |value: Value, name: &str| {
        let op = value.definer().filter(|op| op.name() == name)?;
        (0..2).find_map(|at| Some((op.operand(1 - at), op.operand(at).constant()?)))
    };
    let (wide, high) = with_constant(descriptor, "llvm.or")?;
    let low = wide.definer().filter(|op| op.name() == "llvm.zext" && wide.ty().width() == Some(64))?.operand(0);
    let (low, step) = with_constant(low, "llvm.add").unwrap_or((low, 0));
    (low.ty().width() == Some(32)).then_some((low, step, high))
}

/// One instruction. `sources` are its other operands than the accumulator.
fn wgmma(op: Op, accumulator: &str, sources: &[String]) -> String {
    let case = |name: &str| op.attr(name).map(Attr::case).unwrap_or_default();
    let shape: String = op.attr("shape").map(|shape| shape.to_string()).unwrap_or_default();
    let shape: String = shape.trim_start_matches("#nvvm.shape").chars().filter(char::is_ascii_alphanumeric).collect();
    let [a_is_transposed, b_is_transposed] = [case("layoutA") == "col", case("layoutB") == "row"].map(u8::from);
    let (sources, transposes) = match op.opcode() {
        Some(Opcode::WgmmaRs) => {
            (format!("{{{}}}, {}", sources[1..].join(", "), sources[0]), b_is_transposed.to_string())
        }
        _ => (sources.join(", "), format!("{a_is_transposed}, {b_is_transposed}")),
    };
    let options = match case("typeA").as_str() {
        "s8" => String::new(),
        "f16" | "bf16" => format!(", 1, 1, {transposes}"),
        _ => ", 1, 1".to_owned(),
    };
    format!(
        ".reg .pred p; setp.ne.b32 p, {}, 0; wgmma.mma_async.sync.aligned.{shape}.{}.{}.{} {{{}}}, {sources}, p{options};",
        u8::from(case("scaleD") == "one"),
        case("typeD"),
        case("typeA"),
        case("typeB"),
        accumulator,
    )
}
