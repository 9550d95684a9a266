//! Finds the uses of a wgmma's results, which are not there until a wait says so.
//!
//! In SSA form the results exist at once, so the simulator cannot hold them back. Instead each wgmma gives a ticket, the
//! ticket follows the results through aggregates and branches, and each real use has the simulator check it.

use std::collections::{HashMap, HashSet};

use mosaic_dialect::Opcode;

use super::emitter::{Emitter, site_at};
use crate::ir::{Attr, Op, Value};

/// An optimisation barrier, which gives its operands back.
pub(super) const PIN: &str = Opcode::Pin.name();

fn is_wgmma(op: Op) -> bool {
    op.name() == "nvvm.wgmma.mma_async" || op.is(Opcode::WgmmaRs)
}

/// Whether it is inline assembly with no text, which only keeps the optimiser from moving its operands.
pub(super) fn is_identity(op: Op) -> bool {
    let outputs: usize = op.result_types().iter().map(|ty| ty.fields().map_or(1, |fields| fields.len())).sum();
    let is_empty = || op.attr("asm_string").and_then(Attr::string).is_some_and(|text| text.trim().is_empty());
    op.name() == "llvm.inline_asm" && is_empty() && (outputs == 0 || outputs == op.operands().len())
}

/// Whether it only moves values, so that it takes no instruction.
fn only_moves(op: Op) -> bool {
    let moves = ["llvm.extractvalue", "llvm.insertvalue", "llvm.extractelement", "llvm.insertelement", "llvm.bitcast"];
    moves.contains(&op.name()) || op.name() == PIN || is_identity(op)
}

/// The values that may hold the results of a wgmma.
fn spread(ops: &[Op]) -> HashSet<Value> {
    let mut work: Vec<Value> = ops.iter().filter(|&&op| is_wgmma(op)).flat_map(|op| op.results()).collect();
    let mut held = HashSet::new();
    while let Some(value) = work.pop() {
        if held.insert(value) {
            for user in value.users() {
                work.extend(user.passed().into_iter().filter(|&(_, from)| from == value).map(|(to, _)| to));
                work.extend(if only_moves(user) { user.results() } else { Vec::new() });
            }
        }
    }
    held
}

struct Tickets {
    held: HashSet<Value>,
    known: HashMap<Value, Value>,
}

impl Tickets {
    /// The ticket of the latest wgmma whose results `value` may hold.
    fn of(&mut self, emitter: &Emitter<'_>, value: Value) -> Option<Value> {
        if let Some(&ticket) = self.known.get(&value) {
            return Some(ticket);
        }
        let op = value.definer().filter(|_| self.held.contains(&value))?;
        let sources = op.results().into_iter().zip(op.operands()).filter(|&(to, _)| to == value).map(|(_, from)| from);
        let sources = if op.name() == PIN { sources.collect() } else { op.operands() };
        let tickets = sources.into_iter().filter_map(|operand| self.of(emitter, operand)).collect::<Vec<_>>();
        let later = |a, b| if a == b { a } else { emitter.cx.before(op).binary("llvm.intr.umax", a, b) };
        let ticket = tickets.into_iter().reduce(later)?;
        self.known.insert(value, ticket);
        Some(ticket)
    }
}

pub(super) fn check_uses(emitter: &mut Emitter<'_>, ops: &[Op]) {
    let (cx, int) = (emitter.cx, emitter.cx.ty("i32"));
    let mut tickets = Tickets { held: spread(ops), known: HashMap::new() };
    if tickets.held.is_empty() {
        return;
    }
    for &op in ops.iter().filter(|&&op| is_wgmma(op)) {
        let ticket = emitter.execute(cx.after(op), site_at(op, "sim.wgmma.ticket"), &[], &[int])[0];
        tickets.known.extend(op.results().into_iter().map(|result| (result, ticket)));
    }
    // A branch leaves the ticket of each argument in a slot, from which the block takes it.
    let mut slots = HashMap::new();
    for block in emitter.function.regions()[0].blocks() {
        for argument in block.arguments().into_iter().filter(|argument| tickets.held.contains(argument)) {
            let slot = emitter.at_entry().alloca(int);
            tickets.known.insert(argument, cx.at_start(block, emitter.function.loc()).load(slot, int));
            slots.insert(argument, slot);
        }
    }
    for &op in ops.iter().filter(|&&op| is_wgmma(op)) {
        let taken = tickets.of(emitter, op.operand(0)).filter(|_| !op.is(Opcode::WgmmaRs));
        let ticket = taken.unwrap_or_else(|| cx.before(op).zero(int));
        emitter.execute(cx.before(op), site_at(op, "sim.wgmma.take"), &[vec![ticket]], &[]);
    }
    let mut checked = HashSet::new();
    for &op in ops.iter().filter(|&&op| !is_wgmma(op) && !only_moves(op)) {
        let at = cx.before(op);
        if op.successors().is_empty() {
            for operand in op.operands() {
                if let Some(ticket) = tickets.of(emitter, operand).filter(|&it| checked.insert((op.block(), it))) {
                    emitter.execute(at, site_at(op, "sim.wgmma.use"), &[vec![ticket]], &[]);
                }
            }
        }
        for (to, from) in op.passed().into_iter().filter(|(to, _)| slots.contains_key(to)) {
            at.store(tickets.of(emitter, from).unwrap_or_else(|| at.zero(int)), slots[&to]);
        }
    }
}
