//! Shorthands for the ops that the pipeliner writes.

use std::collections::HashMap;

use mosaic_dialect::Opcode;

use crate::dialect::{Scope, TileType};
use crate::ir::{Builder, Cx, Op, Type, Value};
use crate::tiles::tile_type;

impl TileType {
    pub(crate) fn in_registers(self, cx: &Cx) -> Type {
        let encoding = if self.scope == Scope::Block { String::new() } else { format!(", #mosaic.{}", self.scope) };
        cx.ty(&format!("tensor<{self}{encoding}>"))
    }

    pub(super) fn in_shared(self, cx: &Cx, stages: Option<usize>) -> Type {
        cx.ty(&format!("!mosaic.shared<tensor<{}>>", Self { stages, ..self }))
    }

    pub(crate) fn transposed(self) -> Self {
        Self { shape: [self.shape[1], self.shape[0]], ..self }
    }
}

impl Builder<'_> {
    /// Whether an `scf.for` has any rounds.
    pub(in crate::tiles) fn is_entered(self, counted: Op) -> Value {
        self.test(if counted.has_attr("unsignedCmp") { "ult" } else { "slt" }, counted.operand(0), counted.operand(1))
    }

    pub(crate) fn transpose(self, tile: Value) -> Value {
        match tile.definer().filter(|op| op.is(Opcode::Transpose)) {
            Some(op) => op.operand(0),
            None => self.value(Opcode::Transpose.name(), &[tile], tile_type(tile).transposed().in_registers(self.cx)),
        }
    }

    /// A tile of this type whose elements are all one number.
    pub(super) fn full(self, ty: TileType, number: i64) -> Value {
        let is_float = ty.element.float_width().is_some();
        let value =
            if is_float { self.cx.float_attr(ty.element, number as f64) } else { self.cx.int_attr(ty.element, number) };
        let scalar = self.op("arith.constant").attr("value", value).value(ty.element);
        self.value(Opcode::Splat.name(), &[scalar], ty.in_registers(self.cx))
    }

    pub(super) fn shared_stage(self, stages: Value, index: Value, ty: TileType) -> Value {
        self.value(Opcode::SharedStage.name(), &[stages, index], ty.in_shared(self.cx, None))
    }

    /// The same, for the tile with this number among those that use the allocation.
    pub(super) fn stage_for(self, tenant: usize, stages: Value, index: Value, ty: TileType) -> Value {
        let stage = self.op(Opcode::SharedStage.name()).operands(&[stages, index]);
        stage.attr(super::TENANT, self.cx.int_attr(self.cx.ty("i64"), tenant as i64)).value(ty.in_shared(self.cx, None))
    }

    /// An op that this scope runs together.
    pub(super) fn scoped(self, code: Opcode, scope: Scope, operands: &[Value]) -> Op {
        self.op(code.name()).operands(operands).attr("scope", self.cx.string_attr(&scope.to_string())).build()
    }

    /// Inserts a deep copy of `op` that uses what `map` has in place of values from outside, and adds its results to that.
    pub(in crate::tiles) fn copy(self, op: Op, map: &mut HashMap<Value, Value>) -> Op {
        let copy = op.duplicate();
        for inner in copy.walk().into_iter().chain([copy]) {
            for (at, old) in inner.operands().into_iter().enumerate() {
                map.get(&old).into_iter().for_each(|&new| inner.set_operand(at, new));
            }
        }
        self.insert(copy);
        map.extend(op.results().into_iter().zip(copy.results()));
        copy
    }

    /// An op of the same kind and attributes as `op`, with empty regions.
    pub(crate) fn like(self, op: Op, operands: &[Value], results: &[Type]) -> Op {
        let new = self.op(op.name()).operands(operands).results(results).regions(op.regions().len()).build();
        op.attrs().into_iter().for_each(|(name, value)| new.set_attr(&name, value));
        new.set_loc(op.loc());
        new
    }
}

/// The tile before its transposes, and whether there is an odd number of them.
pub(super) fn untransposed(tile: Value) -> (Value, bool) {
    match tile.definer().filter(|op| op.is(Opcode::Transpose)).map(|op| untransposed(op.operand(0))) {
        Some((source, is_transposed)) => (source, !is_transposed),
        None => (tile, false),
    }
}

pub(super) fn types_of(values: &[Value]) -> Vec<Type> {
    values.iter().map(|value| value.ty()).collect()
}

/// Where each op of a kernel starts and ends, in the order of its text.
pub(in crate::tiles) struct Order(HashMap<Op, (usize, usize)>);

impl Order {
    pub fn of(kernel: Op) -> Self {
        let mut spans = HashMap::new();
        for (at, op) in kernel.walk().into_iter().enumerate() {
            spans.insert(op, (at, at));
            op.ancestors().for_each(|outer| _ = spans.entry(outer).and_modify(|span: &mut (usize, usize)| span.1 = at));
        }
        Self(spans)
    }

    pub fn start(&self, op: Op) -> usize {
        self.0[&op].0
    }

    pub fn end(&self, op: Op) -> usize {
        self.0[&op].1
    }
}
