//! Overlaps a loop's work on registers with its last dot, as FlashAttention-3 does.
//!
//! In a round `first dot → work → last dot`, the tensor cores idle during the work. So the last dot moves into the next round,
//! right after the first. The loop carries its operands instead of its result, and its first round is peeled.

use std::collections::{HashMap, HashSet};

use mosaic_dialect::{Feature, Opcode, Role};

use super::build::{types_of, untransposed};
use super::occupancy::{SPARE_REGISTERS, shares};
use super::slice::Slicer;
use super::{dots, fills_warpgroups};
use crate::device::effects::Callees;
use crate::ir::{Block, Builder, Op, Value};
use crate::tiles::{Launch, is_elementwise, tile_type};
use crate::unit::Unit;

struct Rotation {
    counted: Op,
    body: Block,
    first: Op,
    last: Op,
    /// The position among the carried values of the last dot's result.
    slot: usize,
    /// The load of its right operand, and whether it takes the transpose of that.
    load: Op,
    is_transposed: bool,
    /// The ops that wait for that result, which go to the end of the round.
    late: HashSet<Op>,
}

pub(super) fn run(unit: &Unit<'_>, kernel: Op, launch: &Launch, callees: &Callees) {
    for counted in kernel.walk_named("scf.for").into_iter().filter(|&op| dots(op).len() == 2).rev() {
        if let Some(rotation) =
            Rotation::find(counted, launch, shares(kernel, launch)[0]).filter(|_| unit.has(Feature::Wgmma))
            && Slicer::new(kernel, callees).add_load(rotation.load).is_ok()
        {
            rotation.apply(unit.cx.before(counted));
        }
    }
}

fn uses(op: Op, test: impl Fn(Value) -> bool) -> bool {
    op.walk().into_iter().chain([op]).flat_map(Op::operands).any(test)
}

impl Rotation {
    fn find(counted: Op, launch: &Launch, budget: usize) -> Option<Self> {
        let (body, &[first, last]) = (counted.body()?, &dots(counted)[..]) else { return None };
        let (exit, (source, is_transposed)) = (body.terminator()?, untransposed(last.operand(1)));
        let slot = exit.operands().iter().position(|&value| value == last.result(0))?;
        let load = source.definer().filter(|op| op.is(Opcode::Load) && op.block() == body)?;
        let tiles = [first.result(0), last.result(0), last.operand(0)].map(tile_type);
        let registers = tiles.iter().map(|ty| ty.bytes()).sum::<usize>() / (4 * 32 * launch.warps);
        let dependants = |root: Value| {
            let (mut values, mut ops) = (HashSet::from([root]), HashSet::new());
            for op in body.ops().into_iter().filter(|&op| op != last && op != exit) {
                if uses(op, |value| values.contains(&value)) {
                    values.extend(op.results());
                    ops.insert(op);
                }
            }
            ops
        };
        let (mut late, left) = (dependants(body.arguments()[1 + slot]), last.operand(0).definer()?);
        let can_move = |op: &Op| is_elementwise(*op) || op.is(Opcode::Broadcast);
        let suits = [first, last].iter().all(|dot| dot.block() == body)
            && last.result(0).users().len() == 1
            && tiles.iter().all(|ty| fills_warpgroups(ty.shape[0], ty.scope.warps(launch.warps)))
            && tiles[2].element_bytes() == 2
            && registers + SPARE_REGISTERS <= budget
            && dependants(first.result(0)).contains(&left)
            && !late.contains(&left)
            && !left.is(Opcode::Transpose)
            && late.iter().all(can_move);
        // The operand's registers are in use until the wait.
        late.extend(Some(left).filter(|op| can_move(op) && op.result(0).users().len() == 1));
        suits.then_some(Self { counted, body, first, last, slot, load, is_transposed, late })
    }

    /// What the last dot needs from its own round, beside its accumulator.
    fn handed_on(&self) -> Vec<Value> {
        let is_own = |value: &Value| {
            value.owner() == Some(self.body) || value.definer().is_some_and(|op| op.block() == self.body)
        };
        let origin = self.load.all(Role::Origin).into_iter().map(unmasked).filter(is_own);
        [self.last.operand(0)].into_iter().chain(origin).collect()
    }

    /// The last dot of the round that has left this state.
    fn finish(&self, b: Builder<'_>, state: &[Value]) -> Value {
        let own = self.handed_on();
        let mut map: HashMap<Value, Value> =
            own.iter().copied().zip(state[state.len() - own.len()..].iter().copied()).collect();
        for operand in self.load.operands() {
            let is_again = |op: &Op| op.is(Opcode::MaskedIndex) || op.operands().is_empty() && op.regions().is_empty();
            operand.definer().filter(is_again).into_iter().for_each(|op| _ = b.copy(op, &mut map));
        }
        let tile = b.copy(self.load, &mut map).result(0);
        let right = if self.is_transposed { b.transpose(tile) } else { tile };
        b.like(self.last, &[map[&own[0]], right, state[self.slot]], &self.last.result_types()).result(0)
    }

    /// One round without its last dot, and with that of the round before if there is one. It gives the next state.
    fn round(&self, b: Builder<'_>, count: Value, state: &[Value], is_first: bool) -> Vec<Value> {
        let (arguments, mut ops) = (self.body.arguments(), self.body.ops());
        let mut map: HashMap<Value, Value> =
            arguments.iter().copied().zip([count].iter().chain(state).copied()).collect();
        let mut next = ops.pop().map(Op::operands).unwrap_or_default();
        ops.sort_by_key(|op| self.late.contains(op));
        for op in ops.into_iter().filter(|&op| op != self.last) {
            b.copy(op, &mut map);
            if op == self.first && !is_first {
                map.insert(arguments[1 + self.slot], self.finish(b, state));
            }
        }
        next[self.slot] = self.last.operand(2);
        next.into_iter().chain(self.handed_on()).map(|value| map.get(&value).copied().unwrap_or(value)).collect()
    }

    fn apply(&self, b: Builder<'_>) {
        let (counted, operands) = (self.counted, self.counted.operands());
        let (&[start, end, step], initial) = (&operands[..3], &operands[3..]) else { return };
        let rotated = |b: Builder<'_>| {
            let state = self.round(b, start, initial, true);
            let bounds = [b.binary("arith.addi", start, step), end, step];
            let rest = b.like(counted, &[&bounds[..], &state].concat(), &types_of(&state));
            let body = rest.regions()[0].append_block(&[vec![start.ty()], types_of(&state)].concat(), b.loc);
            let (inside, arguments) = (b.cx.at_end(body, b.loc), body.arguments());
            let next = self.round(inside, arguments[0], &arguments[1..], false);
            inside.op("scf.yield").operands(&next).build();
            let mut results = rest.results();
            results[self.slot] = self.finish(b, &results);
            results[..initial.len()].to_vec()
        };
        counted.replace_with(&b.choose(b.is_entered(counted), &counted.result_types(), rotated, |_| initial.to_vec()));
    }
}

fn unmasked(index: Value) -> Value {
    index.definer().filter(|op| op.is(Opcode::MaskedIndex)).map_or(index, |op| op.operand(0))
}
