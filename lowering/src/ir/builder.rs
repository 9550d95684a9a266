use std::fmt::Write;

use melior::ir::operation::OperationBuilder;
use melior::ir::{self, BlockLike, Identifier};

use super::handle::Limbo;
use super::{Attr, Block, Cx, Loc, Op, Type, Value};
use crate::Result;

/// Creates ops at one place, all with one location.
#[derive(Clone, Copy)]
pub(crate) struct Builder<'c> {
    pub cx: &'c Cx,
    pub loc: Loc,
    block: Block,
    before: Option<Op>,
}

/// An op that is being described.
#[must_use]
pub(crate) struct OpSpec<'c> {
    builder: Builder<'c>,
    name: &'c str,
    operands: Vec<Value>,
    results: Vec<Type>,
    attrs: Vec<(&'c str, Attr)>,
    successors: Vec<Block>,
    regions: usize,
}

impl Cx {
    pub fn before(&self, op: Op) -> Builder<'_> {
        Builder { cx: self, loc: op.loc(), block: op.block(), before: Some(op) }
    }

    pub fn after(&self, op: Op) -> Builder<'_> {
        Builder { cx: self, loc: op.loc(), block: op.block(), before: op.next() }
    }

    pub fn at_start(&self, block: Block, loc: Loc) -> Builder<'_> {
        Builder { cx: self, loc, block, before: block.first_op() }
    }

    pub fn at_end(&self, block: Block, loc: Loc) -> Builder<'_> {
        Builder { cx: self, loc, block, before: None }
    }
}

impl<'c> Builder<'c> {
    pub fn op(self, name: &'c str) -> OpSpec<'c> {
        let (operands, results, attrs, successors) = Default::default();
        OpSpec { builder: self, name, operands, results, attrs, successors, regions: 0 }
    }

    /// The same place, with another location.
    pub fn at(self, loc: Loc) -> Self {
        Self { loc, ..self }
    }

    /// An op with one result and no attributes.
    pub fn value(self, name: &'c str, operands: &[Value], ty: Type) -> Value {
        self.op(name).operands(operands).value(ty)
    }

    /// An op whose result has the type of its first operand.
    pub fn binary(self, name: &'c str, left: Value, right: Value) -> Value {
        self.value(name, &[left, right], left.ty())
    }

    /// Jumps from here to a new block, and builds in that.
    pub fn in_new_block(self) -> Self {
        let next = self.block.region().append_block(&[], self.loc);
        self.jump(next, &[]);
        self.cx.at_end(next, self.loc)
    }

    /// Moves an op here.
    pub fn insert(self, op: Op) {
        self.block.insert(op, self.before);
    }

    /// Views `value` as another type. A later conversion gives both the same type, and the cast is then removed.
    pub fn reinterpret(self, value: Value, ty: Type) -> Value {
        if value.ty() == ty { value } else { self.value("builtin.unrealized_conversion_cast", &[value], ty) }
    }

    /// Inserts ops that are written as the body of a function, for sequences that read better that way. `inputs` name
    /// the values that `body` uses, and the result is what its `return` gives.
    pub fn splice(self, inputs: &[(&str, Value)], results: &[Type], body: &str) -> Result<Vec<Value>> {
        let mut text = "func.func @splice(".to_owned();
        for (index, (name, value)) in inputs.iter().enumerate() {
            let _ = write!(text, "{}%{name}: {}", if index == 0 { "" } else { ", " }, value.ty());
        }
        let results = results.iter().map(Type::to_string).collect::<Vec<_>>().join(", ");
        let function = self.cx.parse("splice", format!("{text}) -> ({results}) {{\n{body}\n}}").as_bytes())?;
        let block = function.body().expect("the function was written with a body");
        for (argument, &(_, value)) in block.arguments().into_iter().zip(inputs) {
            argument.replace_uses_with(value);
        }
        function.walk().into_iter().for_each(|op| op.set_loc(self.loc));
        let mut ops = block.ops();
        let exit = ops.pop().expect("a verified block has a terminator");
        ops.into_iter().for_each(|op| self.insert(op));
        let values = exit.operands();
        exit.erase();
        Ok(values)
    }
}

impl<'c> OpSpec<'c> {
    pub fn operands(mut self, operands: &[Value]) -> Self {
        self.operands.extend(operands);
        self
    }

    /// The operands of an op that has several variadic or optional groups of them.
    pub fn operand_groups(self, groups: &[&[Value]]) -> Self {
        let sizes: Vec<i32> = groups.iter().map(|group| group.len() as i32).collect();
        let sizes = self.builder.cx.i32_array_attr(&sizes);
        self.operands(&groups.concat()).attr("operandSegmentSizes", sizes)
    }

    pub fn results(mut self, results: &[Type]) -> Self {
        self.results.extend(results);
        self
    }

    pub fn attr(mut self, name: &'c str, value: Attr) -> Self {
        self.attrs.push((name, value));
        self
    }

    /// An attribute given by its spelling.
    pub fn attr_text(self, name: &'c str, spelling: &str) -> Self {
        let value = self.builder.cx.attr(spelling);
        self.attr(name, value)
    }

    pub fn successors(mut self, successors: &[Block]) -> Self {
        self.successors.extend(successors);
        self
    }

    /// Gives it this many empty regions.
    pub fn regions(self, regions: usize) -> Self {
        Self { regions, ..self }
    }

    pub fn build(self) -> Op {
        let cx = self.builder.cx;
        cx.load_dialect(self.name.split('.').next().unwrap_or_default());
        let attrs: Vec<_> =
            self.attrs.iter().map(|&(name, value)| (Identifier::new(cx.melior(), name), value.get())).collect();
        let successors: Vec<_> = self.successors.iter().map(|block| block.get()).collect();
        let op = OperationBuilder::new(self.name, self.builder.loc.get())
            .add_operands(&self.operands.iter().map(|value| value.get()).collect::<Vec<_>>())
            .add_results(&self.results.iter().map(|ty| ty.get()).collect::<Vec<_>>())
            .add_successors(&successors.iter().map(|block| &**block).collect::<Vec<_>>())
            .add_attributes(&attrs);
        let op = (0..self.regions).fold(op, |op, _| op.add_regions([ir::Region::new()]));
        let op = Op::new(Limbo::block().get().append_operation(op.build().expect("no type is left to infer")));
        self.builder.insert(op);
        op
    }

    /// Builds it with one result.
    pub fn value(self, ty: Type) -> Value {
        self.results(&[ty]).build().result(0)
    }
}
