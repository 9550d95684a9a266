//! The results of an `scf.parallel`.
//!
//! A body that is one associative and commutative op is applied by each thread, and then within each block. The host joins
//! the blocks' results in order, so a result is the same in each run. Any other body gets every iteration's value in order.

use super::nest::{axes, is_inside, spread};
use crate::device::forall::ranges;
use crate::ir::{Block, Builder, Op, Value};
use crate::linalg::captured;
use crate::linalg::memrefs::{change_owners, temporary};

/// About so many iterations' values are in memory at once.
pub(super) const MOST_KEPT: i64 = 1 << 22;

/// The ops of `arith` that may be reordered, with their kinds of `gpu.all_reduce`.
const KINDS: [(&str, &str); 15] = [
    ("arith.addi", "add"),
    ("arith.addf", "add"),
    ("arith.muli", "mul"),
    ("arith.mulf", "mul"),
    ("arith.andi", "and"),
    ("arith.ori", "or"),
    ("arith.xori", "xor"),
    ("arith.minsi", "minsi"),
    ("arith.maxsi", "maxsi"),
    ("arith.minui", "minui"),
    ("arith.maxui", "maxui"),
    ("arith.minnumf", "minnumf"),
    ("arith.maxnumf", "maxnumf"),
    ("arith.minimumf", "minimumf"),
    ("arith.maximumf", "maximumf"),
];

/// How one result joins two values.
#[derive(Clone, Copy)]
pub(super) struct Join {
    name: &'static str,
    kind: &'static str,
}

fn exit(op: Op) -> Op {
    *op.children().last().expect("a verified loop has a terminator")
}

fn bodies(op: Op) -> Vec<Block> {
    exit(op).regions().into_iter().filter_map(|region| region.first_block()).collect()
}

/// The join of each result, if all of them can be reordered.
pub(super) fn joins(op: Op) -> Option<Vec<Join>> {
    let join = |body: Block| {
        let (&[step, end], &[left, right]) = (&body.ops()[..], &body.arguments()[..]) else { return None };
        let is_plain =
            [[left, right], [right, left]].iter().any(|it| step.operands() == it) && end.operands() == step.results();
        let &(name, kind) = KINDS.iter().find(|(name, _)| *name == step.name())?;
        (is_plain && left.ty().width().is_some()).then_some(Join { name, kind })
    };
    bodies(op).into_iter().map(join).collect()
}

impl Join {
    /// Whether the order changes the result's last bits.
    pub fn rounds(self) -> bool {
        matches!(self.name, "arith.addf" | "arith.mulf")
    }

    /// A value that does not change a result which starts from `initial`.
    fn neutral(self, b: Builder<'_>, initial: Value) -> Value {
        let ty = initial.ty();
        let value = match self.name {
            "arith.addi" | "arith.xori" => b.cx.int_attr(ty, 0),
            "arith.muli" => b.cx.int_attr(ty, 1),
            "arith.addf" => b.cx.float_attr(ty, -0.0),
            "arith.mulf" => b.cx.float_attr(ty, 1.0),
            _ => return initial,
        };
        b.op("arith.constant").attr("value", value).value(ty)
    }

    pub fn apply(self, b: Builder<'_>, left: Value, right: Value) -> Value {
        b.binary(self.name, left, right)
    }

    pub fn across_block(self, b: Builder<'_>, value: Value) -> Value {
        if value.ty().is_index() {
            return b.value("arith.index_cast", &[self.across_block(b, b.index_to("i64", value))], value.ty());
        }
        let reduce = b.op("gpu.all_reduce").operands(&[value]).attr_text("uniform", "unit").regions(1);
        reduce.attr_text("op", &format!("#gpu<all_reduce_op {}>", self.kind)).value(value.ty())
    }
}

pub(super) fn initial(op: Op) -> Vec<Value> {
    op.operand_groups()[3].clone()
}

/// Runs one unit's share of the loop, and gives the joins of its iterations' values.
pub(super) fn share(b: Builder<'_>, op: Op, order: &[usize], unit: [Value; 2], joins: &[Join]) -> Vec<Value> {
    let starts: Vec<Value> = joins.iter().zip(initial(op)).map(|(join, initial)| join.neutral(b, initial)).collect();
    spread(b, op, order, unit, &starts, |b, _, sums| {
        joins.iter().zip(sums).zip(exit(op).operands()).map(|((join, &sum), next)| join.apply(b, sum, next)).collect()
    })
}

/// Puts the loop into one of the host's, and leaves it a piece of its first axis.
pub(super) fn in_pieces(b: Builder<'_>, op: Op) {
    let ([start, end, step], rank, types) = (axes(op)[0], axes(op).len(), op.result_types());
    let row = ranges(b, op)[1..].iter().fold(b.index(1), |all, &[.., count]| b.binary("arith.muli", all, count));
    let rows = b.binary("arith.ceildivui", b.index(MOST_KEPT), b.binary("arith.maxui", row, b.index(1)));
    let length = b.binary("arith.muli", rows, step);
    let outer =
        b.op("scf.for").operands(&[start, end, length]).operands(&initial(op)).results(&types).regions(1).build();
    let body = outer.regions()[0].append_block(&[&[start.ty()], &types[..]].concat(), b.loc);
    let (inside, arguments) = (b.cx.at_end(body, b.loc), body.arguments());
    op.set_operand(0, arguments[0]);
    op.set_operand(rank, inside.binary("arith.minsi", inside.binary("arith.addi", arguments[0], length), end));
    (3 * rank..).zip(&arguments[1..]).for_each(|(at, &sum)| op.set_operand(at, sum));
    op.results().into_iter().zip(outer.results()).for_each(|(old, new)| old.replace_uses_with(new));
    inside.insert(op);
    inside.op("scf.yield").operands(&op.results()).build();
}

/// Runs one unit's share of the loop, and stores each iteration's values at its number.
pub(super) fn store_each(b: Builder<'_>, op: Op, order: &[usize], unit: [Value; 2], partials: &[Value]) {
    spread(b, op, order, unit, &[], |b, number, _| {
        store(b, &exit(op).operands(), partials, number);
        Vec::new()
    });
}

pub(super) fn store(b: Builder<'_>, values: &[Value], partials: &[Value], at: Value) {
    values
        .iter()
        .zip(partials)
        .for_each(|(&value, &memory)| _ = b.op("memref.store").operands(&[value, memory, at]).build());
}

/// Memory on the GPU for `count` values of each result.
pub(super) fn allocate(b: Builder<'_>, op: Op, count: Value) -> Vec<Value> {
    op.result_types().into_iter().map(|ty| temporary(b, b.cx.ty(&format!("memref<?x{ty}>")), &[count], None)).collect()
}

/// Has the host fold the partial results with the loop's own bodies, and gives the loop's results.
pub(super) fn finish(b: Builder<'_>, op: Op, partials: &[Value], count: Value) -> Vec<Value> {
    let fold = |((body, initial), &partial): ((Block, Value), &Value)| {
        let own = b.op("memref.alloc").operand_groups(&[&[count], &[]]).value(partial.ty());
        b.op("gpu.memcpy").operands(&[own, partial]).build();
        change_owners(b, partial, -1);
        let total = b.count(b.index(0), count, &[initial], |b, at, sum| {
            let operands = [sum[0], b.value("memref.load", &[own, at], initial.ty())];
            body.arguments().into_iter().zip(operands).for_each(|(old, new)| old.replace_uses_with(new));
            let mut ops = body.ops();
            let results = ops.pop().map(Op::operands).unwrap_or_default();
            ops.into_iter().for_each(|op| b.insert(op));
            results
        });
        b.op("memref.dealloc").operands(&[own]).build();
        total[0]
    };
    bodies(op).into_iter().zip(initial(op)).zip(partials).map(fold).collect()
}

/// Whether the host can run the bodies apart from the iterations.
pub(super) fn stand_alone(op: Op) -> bool {
    let touches_memory = |it: Op| it.operands().iter().any(|it| it.ty().is_memref());
    !exit(op).walk().into_iter().any(touches_memory) && !captured(exit(op)).into_iter().any(|it| is_inside(it, op))
}
