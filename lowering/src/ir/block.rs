use std::iter::successors;

use melior::ir::block::BlockArgument;
use melior::ir::operation::OperationResult;
use melior::ir::{self, BlockLike, RegionLike, ValueLike};

use super::{Block, Loc, Op, Region, Type, Value};

fn new_block(arguments: &[Type], loc: Loc) -> ir::Block<'static> {
    ir::Block::new(&arguments.iter().map(|ty| (ty.get(), loc.get())).collect::<Vec<_>>())
}

impl Value {
    pub fn ty(self) -> Type {
        Type::new(self.get().r#type())
    }

    pub fn set_type(self, ty: Type) {
        self.get().set_type(ty.get());
    }

    /// The op whose result it is.
    pub fn definer(self) -> Option<Op> {
        self.get()
            .is_operation_result()
            .then(|| OperationResult::try_from(self.get()))?
            .ok()
            .map(|it| Op::new(it.owner()))
    }

    /// The block whose argument it is.
    pub fn owner(self) -> Option<Block> {
        self.get()
            .is_block_argument()
            .then(|| BlockArgument::try_from(self.get()))?
            .ok()
            .map(|it| Block::new(it.owner()))
    }

    /// Its value, if an integer constant defines it.
    pub fn constant(self) -> Option<i64> {
        let is_constant = |op: &Op| matches!(op.name(), "arith.constant" | "index.constant" | "llvm.mlir.constant");
        self.definer().filter(is_constant)?.attr("value")?.int()
    }
}

impl Block {
    pub fn arguments(self) -> Vec<Value> {
        let block = self.get();
        (0..block.argument_count()).flat_map(|at| block.argument(at)).map(|it| Value::new(it.into())).collect()
    }

    pub fn add_argument(self, ty: Type, loc: Loc) -> Value {
        Value::new(self.get().add_argument(ty.get(), loc.get()))
    }

    pub fn insert_argument(self, at: usize, ty: Type, loc: Loc) -> Value {
        assert!(at <= self.get().argument_count(), "the block has too few arguments");
        Value::new(self.get().insert_argument(at, ty.get(), loc.get()))
    }

    /// Replaces an entry block by one without its first `count` arguments, which must have no uses.
    pub fn erase_leading_arguments(self, count: usize) {
        let (arguments, owner) = (self.arguments(), self.parent().expect("the block is in an op"));
        assert!(arguments[..count].iter().all(|it| it.users().is_empty()), "an argument is still used");
        let block = self.add_successor_block(&[], owner.loc());
        for old in &arguments[count..] {
            old.replace_uses_with(block.add_argument(old.ty(), Loc::new(old.get().location())));
        }
        self.ops().into_iter().for_each(|op| block.insert(op, None));
        self.retire();
    }

    pub fn parent(self) -> Option<Op> {
        self.get().parent_operation().map(Op::new)
    }

    pub fn first_op(self) -> Option<Op> {
        self.get().first_operation().map(Op::new)
    }

    pub fn terminator(self) -> Option<Op> {
        self.get().terminator().map(Op::new)
    }

    /// A snapshot of its ops, so the caller may change the block while it goes through them.
    pub fn ops(self) -> Vec<Op> {
        successors(self.first_op(), |op| op.next()).collect()
    }

    pub fn region(self) -> Region {
        Region::new(self.get().parent_region().expect("every block is in a region"))
    }

    /// Moves `op` here from wherever it is, in front of `before`, or to the end.
    pub fn insert(self, op: Op, before: Option<Op>) {
        let block = self.get();
        assert!(before.is_none_or(|before| before.block() == self && before != op), "the place is not in the block");
        match before.map(Op::to_ref) {
            Some(before) => block.insert_operation_before(before, op.take()),
            None => block.append_operation(op.take()),
        };
    }

    /// A new, empty block that follows this one.
    pub fn add_successor_block(self, arguments: &[Type], loc: Loc) -> Self {
        Self::new(self.region().get().insert_block_after(self.get(), new_block(arguments, loc)))
    }

    /// Moves the ops after `op` into a new block, and leaves this one without a terminator. To split a block many
    /// times, start at its end, so that each op moves once.
    pub fn split_after(op: Op) -> Self {
        let rest = op.block().add_successor_block(&[], op.loc());
        while let Some(next) = op.next() {
            rest.insert(next, None);
        }
        rest
    }
}

impl Region {
    pub fn first_block(self) -> Option<Block> {
        self.get().first_block().map(Block::new)
    }

    pub fn blocks(self) -> Vec<Block> {
        successors(self.get().first_block(), |block| block.next_in_region()).map(Block::new).collect()
    }

    pub fn append_block(self, arguments: &[Type], loc: Loc) -> Block {
        Block::new(self.get().append_block(new_block(arguments, loc)))
    }
}
