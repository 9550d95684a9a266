use std::iter::successors;

use melior::ir::BlockLike;
use melior::ir::operation::{OperationLike, OperationMutLike};
use mosaic_abi::ErrorKind;

use super::handle::{Limbo, intern};
use super::raw::spelling;
use super::{Attr, Block, Loc, Op, Region, Type, Value};
use crate::{Error, Stage};

impl Op {
    /// Such as `arith.addi`.
    pub fn name(self) -> &'static str {
        let name = self.get().name();
        intern(name.to_raw().ptr, || spelling(name))
    }

    pub fn dialect(self) -> &'static str {
        self.name().split('.').next().unwrap_or_default()
    }

    pub fn loc(self) -> Loc {
        Loc::new(self.get().location())
    }

    pub fn set_loc(self, loc: Loc) {
        self.get().set_location(loc.get());
    }

    /// An error that points at this op, or at the nearest op around it that has a position.
    pub fn error(self, kind: ErrorKind, message: impl Into<String>) -> Error {
        let position = successors(Some(self), |op| op.parent()).find_map(|op| op.loc().position());
        Error::new(Stage::Lower, kind, position, message)
    }

    pub fn invalid(self, message: impl Into<String>) -> Error {
        self.error(ErrorKind::InvalidInput, message)
    }

    pub fn unsupported(self, message: impl Into<String>) -> Error {
        self.error(ErrorKind::Unsupported, message)
    }

    pub fn operands(self) -> Vec<Value> {
        self.get().operands().map(Value::new).collect()
    }

    pub fn operand(self, index: usize) -> Value {
        Value::new(self.get().operand(index).unwrap_or_else(|_| panic!("{} has no operand {index}", self.name())))
    }

    pub fn set_operand(self, index: usize, value: Value) {
        if self.operand(index) != value {
            self.get().set_operand(index, value.get());
        }
    }

    /// Its operands, cut up as its `operandSegmentSizes` says.
    pub fn operand_groups(self) -> Vec<Vec<Value>> {
        let sizes = self.attr("operandSegmentSizes").and_then(Attr::ints).unwrap_or_default();
        let mut operands = self.operands().into_iter();
        sizes.into_iter().map(|size| operands.by_ref().take(size as usize).collect()).collect()
    }

    pub fn results(self) -> Vec<Value> {
        self.get().results().map(|result| Value::new(result.into())).collect()
    }

    pub fn result(self, index: usize) -> Value {
        Value::new(self.get().result(index).unwrap_or_else(|_| panic!("{} has no result {index}", self.name())).into())
    }

    /// Its results, and the arguments of its own blocks.
    pub fn defined_values(self) -> Vec<Value> {
        let blocks = self.regions().into_iter().flat_map(Region::blocks);
        blocks.flat_map(Block::arguments).chain(self.results()).collect()
    }

    pub fn result_types(self) -> Vec<Type> {
        self.results().into_iter().map(Value::ty).collect()
    }

    pub fn successors(self) -> Vec<Block> {
        self.get().successors().map(Block::new).collect()
    }

    /// The block arguments that a branch sets, each with its value.
    pub fn passed(self) -> Vec<(Value, Value)> {
        let parameters: Vec<Value> = self.successors().into_iter().flat_map(Block::arguments).collect();
        let operands = self.operands();
        let first = operands.len() - parameters.len();
        parameters.into_iter().zip(operands.into_iter().skip(first)).collect()
    }

    /// An attribute, inherent or not.
    pub fn attr(self, name: &str) -> Option<Attr> {
        self.get().attribute(name).ok().map(Attr::new)
    }

    /// All its attributes, inherent or not.
    pub fn attrs(self) -> Vec<(String, Attr)> {
        self.get().attributes().map(|(name, value)| (spelling(name), Attr::new(value))).collect()
    }

    pub fn has_attr(self, name: &str) -> bool {
        self.attr(name).is_some()
    }

    pub fn set_attr(self, name: &str, value: Attr) {
        self.get().set_attribute(name, value.get());
    }

    pub fn remove_attr(self, name: &str) {
        _ = self.get().remove_attribute(name);
    }

    /// The name of the symbol that it defines, or an empty string.
    pub fn symbol(self) -> String {
        self.attr("sym_name").and_then(Attr::string).unwrap_or_default()
    }

    /// The name of the function that it calls directly.
    pub fn callee(self) -> Option<String> {
        Some(self.attr("callee")?.symbol()?.1)
    }

    /// Whether it calls a function that is not libdevice's, and so may do anything.
    pub fn is_opaque_call(self) -> bool {
        ["func.call", "func.call_indirect", "llvm.call"].contains(&self.name())
            && !self.callee().is_some_and(|name| name.starts_with("__nv_"))
    }

    /// The words that give its line in a message, after a space, if that is known.
    pub fn on_line(self) -> String {
        self.loc().position().map(|at| format!(" on line {}", at.line)).unwrap_or_default()
    }

    /// The type of a function.
    pub fn function_type(self) -> Option<Type> {
        self.attr("function_type")?.ty()
    }

    /// An attribute of a function's parameter.
    pub fn param_attr(self, index: usize, name: &str) -> Option<Attr> {
        self.attr("arg_attrs")?.elements()?.get(index)?.entry(name)
    }

    /// The result type of an `llvm.func`, or `None` for void.
    pub fn llvm_result(self) -> Option<Type> {
        self.function_type().filter(|_| self.name() == "llvm.func")?.llvm_result()
    }

    pub fn regions(self) -> Vec<Region> {
        self.get().regions().map(Region::new).collect()
    }

    /// The first block of its first region. A function that is only declared has none.
    pub fn body(self) -> Option<Block> {
        Region::new(self.get().first_region()?).first_block()
    }

    /// The ops directly inside a module.
    pub fn children(self) -> Vec<Self> {
        self.body().map_or_else(Vec::new, Block::ops)
    }

    pub fn children_named(self, name: &str) -> Vec<Self> {
        self.children().into_iter().filter(|op| op.name() == name).collect()
    }

    /// All the ops inside it, each before those that it holds.
    pub fn walk(self) -> Vec<Self> {
        let mut ops = Vec::new();
        self.walk_into(&mut ops);
        ops
    }

    fn walk_into(self, ops: &mut Vec<Self>) {
        if self.get().region_count() == 0 {
            return;
        }
        for block in self.regions().into_iter().flat_map(Region::blocks) {
            for op in successors(block.first_op(), |op| op.next()) {
                ops.push(op);
                op.walk_into(ops);
            }
        }
    }

    pub fn walk_named(self, name: &str) -> Vec<Self> {
        self.walk().into_iter().filter(|op| op.name() == name).collect()
    }

    pub fn block(self) -> Block {
        Block::new(self.get().block().expect("a top-level op has no block"))
    }

    pub fn parent(self) -> Option<Self> {
        self.get().parent_operation().map(Self::new)
    }

    /// The ops around it, innermost first.
    pub fn ancestors(self) -> impl Iterator<Item = Self> {
        successors(self.parent(), |op| op.parent())
    }

    pub fn next(self) -> Option<Self> {
        self.get().next_in_block().map(Self::new)
    }

    /// It, or the op around it, that lies directly in `block`.
    pub fn within(self, block: Block) -> Option<Self> {
        successors(Some(self), |op| op.parent()).take_while(|op| op.parent().is_some()).find(|op| op.block() == block)
    }

    /// A deep copy that is in no program yet. It uses the same values from outside.
    pub fn duplicate(self) -> Self {
        Self::new(Limbo::block().get().append_operation((*self.get()).clone()))
    }

    /// Erases it. Its results must have no uses.
    pub fn erase(self) {
        let user = self.results().into_iter().flat_map(Value::users).next().map(Self::name);
        assert!(user.is_none(), "{} is still used by {}", self.name(), user.unwrap_or_default());
        Limbo::block().insert(self, None);
        self.drop_references();
    }

    /// Leaves it, and all in it, with no use of a value or a block.
    pub(super) fn drop_references(self) {
        for mut op in self.walk().into_iter().chain([self]).map(Self::get) {
            if op.operand_count() > 0 {
                op.set_operands(&[]);
            }
            (0..op.successor_count()).for_each(|at| op.set_successor(at, &Limbo::block().get()));
        }
    }

    /// Gives its users these values instead, and erases it.
    pub fn replace_with(self, values: &[Value]) {
        for (old, &new) in self.results().into_iter().zip(values) {
            old.replace_uses_with(new);
        }
        self.erase();
    }

    pub fn to_bytecode(self) -> Vec<u8> {
        self.get().write_bytecode()
    }

    /// Replaces a module's ops, its attributes and its location by those of another.
    pub fn take_contents(self, other: Self) {
        self.drop_references();
        self.children().into_iter().for_each(Self::erase);
        self.body().into_iter().for_each(|body| other.children().into_iter().for_each(|op| body.insert(op, None)));
        self.attrs().iter().for_each(|(name, _)| self.remove_attr(name));
        other.attrs().into_iter().for_each(|(name, value)| self.set_attr(&name, value));
        self.set_loc(other.loc());
    }
}
