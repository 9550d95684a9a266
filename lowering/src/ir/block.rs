use std::iter::successors;

use super::{Loc, Op, Type};

handle!(
    /// An op's result or a block's argument.
    Value(MlirValue)
);
handle!(
    /// A block.
    Block(MlirBlock)
);
handle!(
    /// A region.
    Region(MlirRegion)
);

impl Value {
    pub fn ty(self) -> Type {
        Type(ffi!(mlirValueGetType(self.0)))
    }

    pub fn set_type(self, ty: Type) {
        ffi!(mlirValueSetType(self.0, ty.0));
    }

    /// The op whose result it is.
    pub fn definer(self) -> Option<Op> {
        ffi!(mlirValueIsAOpResult(self.0)).then(|| Op(ffi!(mlirOpResultGetOwner(self.0))))
    }

    /// The block whose argument it is.
    pub fn owner(self) -> Option<Block> {
        ffi!(mlirValueIsABlockArgument(self.0)).then(|| Block(ffi!(mlirBlockArgumentGetOwner(self.0))))
    }

    /// Its value, if an integer constant defines it.
    pub fn constant(self) -> Option<i64> {
        let is_constant = |op: &Op| matches!(op.name(), "arith.constant" | "index.constant" | "llvm.mlir.constant");
        self.definer().filter(is_constant)?.attr("value")?.int()
    }

    /// The ops that use it, once for each use.
    pub fn users(self) -> Vec<Op> {
        let present = |operand| Some(operand).filter(|&operand| !ffi!(mlirOpOperandIsNull(operand)));
        successors(present(ffi!(mlirValueGetFirstUse(self.0))), |&operand| {
            present(ffi!(mlirOpOperandGetNextUse(operand)))
        })
        .map(|operand| Op(ffi!(mlirOpOperandGetOwner(operand))))
        .collect()
    }

    pub fn replace_uses_with(self, new: Self) {
        if self != new {
            ffi!(mlirValueReplaceAllUsesOfWith(self.0, new.0));
        }
    }
}

impl Block {
    fn detached(arguments: &[Type], loc: Loc) -> Self {
        let locations = vec![loc.0; arguments.len()];
        Self(ffi!(mlirBlockCreate(arguments.len() as isize, arguments.as_ptr().cast(), locations.as_ptr())))
    }

    pub fn arguments(self) -> Vec<Value> {
        (0..ffi!(mlirBlockGetNumArguments(self.0))).map(|at| Value(ffi!(mlirBlockGetArgument(self.0, at)))).collect()
    }

    pub fn add_argument(self, ty: Type, loc: Loc) -> Value {
        Value(ffi!(mlirBlockAddArgument(self.0, ty.0, loc.0)))
    }

    pub fn insert_argument(self, at: usize, ty: Type, loc: Loc) -> Value {
        Value(ffi!(mlirBlockInsertArgument(self.0, at as isize, ty.0, loc.0)))
    }

    /// Erases its first `count` arguments, which must have no uses.
    pub fn erase_leading_arguments(self, count: usize) {
        assert!(
            self.arguments()[..count].iter().all(|argument| argument.users().is_empty()),
            "an argument is still used"
        );
        (0..count as u32).rev().for_each(|at| ffi!(mlirBlockEraseArgument(self.0, at)));
    }

    pub fn parent(self) -> Option<Op> {
        Op::non_null(ffi!(mlirBlockGetParentOperation(self.0)))
    }

    pub fn first_op(self) -> Option<Op> {
        Op::non_null(ffi!(mlirBlockGetFirstOperation(self.0)))
    }

    pub fn terminator(self) -> Option<Op> {
        Op::non_null(ffi!(mlirBlockGetTerminator(self.0)))
    }

    /// A snapshot of its ops, so the caller may change the block while it goes through them.
    pub fn ops(self) -> Vec<Op> {
        successors(self.first_op(), |op| op.next()).collect()
    }

    pub fn region(self) -> Region {
        Region(ffi!(mlirBlockGetParentRegion(self.0)))
    }

    /// Moves `op` here from wherever it is, in front of `before`, or to the end.
    pub fn insert(self, op: Op, before: Option<Op>) {
        if !ffi!(mlirOperationGetBlock(op.0)).ptr.is_null() {
            ffi!(mlirOperationRemoveFromParent(op.0));
        }
        match before {
            Some(before) => ffi!(mlirBlockInsertOwnedOperationBefore(self.0, before.0, op.0)),
            None => ffi!(mlirBlockAppendOwnedOperation(self.0, op.0)),
        }
    }

    /// A new, empty block that follows this one.
    pub fn add_successor_block(self, arguments: &[Type], loc: Loc) -> Self {
        let block = Self::detached(arguments, loc);
        ffi!(mlirRegionInsertOwnedBlockAfter(self.region().0, self.0, block.0));
        block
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
        Block::non_null(ffi!(mlirRegionGetFirstBlock(self.0)))
    }

    pub fn blocks(self) -> Vec<Block> {
        successors(self.first_block(), |block| Block::non_null(ffi!(mlirBlockGetNextInRegion(block.0)))).collect()
    }

    pub fn append_block(self, arguments: &[Type], loc: Loc) -> Block {
        let block = Block::detached(arguments, loc);
        ffi!(mlirRegionAppendOwnedBlock(self.0, block.0));
        block
    }

    /// Replaces its blocks by those of `other`, which is left empty.
    pub fn take_body(self, other: Self) {
        ffi!(mlirRegionTakeBody(self.0, other.0));
    }
}
