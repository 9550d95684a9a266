//! Shorthands for the `scf` dialect.

use super::{Builder, Type, Value};

impl Builder<'_> {
    /// A constant of the type `index`.
    pub fn index(self, value: i64) -> Value {
        let ty = self.cx.ty("index");
        self.op("arith.constant").attr("value", self.cx.int_attr(ty, value)).value(ty)
    }

    /// `arith.cmpi`, by the predicate's name.
    pub fn test(self, predicate: &str, left: Value, right: Value) -> Value {
        let number = super::PREDICATES.iter().position(|&name| name == predicate).unwrap_or_default();
        let number = self.cx.int_attr(self.cx.ty("i64"), number as i64);
        let compare = self.op("arith.cmpi").operands(&[left, right]).attr("predicate", number);
        compare.value(self.cx.ty("i1"))
    }

    /// Runs `body` where `condition` holds.
    pub fn when(self, condition: Value, body: impl FnOnce(Self)) {
        let op = self.op("scf.if").operands(&[condition]).regions(2).build();
        let inside = self.cx.at_end(op.regions()[0].append_block(&[], self.loc), self.loc);
        body(inside);
        inside.op("scf.yield").build();
    }

    /// A branch with no results, and a builder for each of its arms.
    pub fn arms(self, condition: Value) -> [Self; 2] {
        let op = self.op("scf.if").operands(&[condition]).regions(2).build();
        let arm = |at: usize| self.cx.at_end(op.regions()[at].append_block(&[], self.loc), self.loc);
        [0, 1].map(|at| self.cx.before(arm(at).op("scf.yield").build()))
    }

    /// What `yes` gives where `condition` holds, and else what `no` gives.
    pub fn choose(
        self,
        condition: Value,
        types: &[Type],
        yes: impl FnOnce(Self) -> Vec<Value>,
        no: impl FnOnce(Self) -> Vec<Value>,
    ) -> Vec<Value> {
        let op = self.op("scf.if").operands(&[condition]).results(types).regions(2).build();
        let [first, second] = [0, 1].map(|at| self.cx.at_end(op.regions()[at].append_block(&[], self.loc), self.loc));
        for (inside, values) in [(first, yes(first)), (second, no(second))] {
            inside.op("scf.yield").operands(&values).build();
        }
        op.results()
    }

    /// Counts from `start` up to `end`. `body` takes the count and the carried values, and gives the next ones.
    pub fn count(
        self,
        start: Value,
        end: Value,
        carried: &[Value],
        body: impl FnOnce(Self, Value, &[Value]) -> Vec<Value>,
    ) -> Vec<Value> {
        let types: Vec<Type> = carried.iter().map(|value| value.ty()).collect();
        let bounds = [start, end, if start.ty().is_index() { self.index(1) } else { self.int_like(start.ty(), 1) }];
        let op = self.op("scf.for").operands(&bounds).operands(carried).results(&types).regions(1).build();
        let block = op.regions()[0].append_block(&[&[start.ty()], &types[..]].concat(), self.loc);
        let (inside, arguments) = (self.cx.at_end(block, self.loc), block.arguments());
        let next = body(inside, arguments[0], &arguments[1..]);
        inside.op("scf.yield").operands(&next).build();
        op.results()
    }
}
