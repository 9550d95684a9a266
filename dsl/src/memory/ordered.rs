//! Atomic accesses with an ordering and a scope.

use std::marker::PhantomData;

use super::{Atomic, Coordinates, Layout, Tensor};
use crate::ir::{self, Op, Type, Value};
use crate::{Int, IntoVal, Val, Var, flow};

/// What an atomic access or a fence orders, as in Rust and C++.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MemoryOrder {
    /// No other access.
    Relaxed,
    /// This thread's later accesses follow what preceded the release that it reads.
    Acquire,
    /// This thread's earlier accesses precede what follows an acquire that reads it.
    Release,
    /// Both of those.
    AcqRel,
    /// Both, and all threads of the scope see all such operations in one order.
    SeqCst,
}

impl MemoryOrder {
    /// LLVM's number for it.
    fn number(self) -> u8 {
        match self {
            Self::Relaxed => 2,
            Self::Acquire => 4,
            Self::Release => 5,
            Self::AcqRel => 6,
            Self::SeqCst => 7,
        }
    }

    /// What is left of it where nothing is written.
    fn of_read(self) -> Self {
        match self {
            Self::Release => Self::Relaxed,
            Self::AcqRel => Self::Acquire,
            other => other,
        }
    }
}

/// The threads for which an access is atomic, and which it can synchronise with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MemoryScope {
    /// Those of this block.
    Block,
    /// Those of this cluster. Needs sm_90.
    Cluster,
    /// All on this GPU.
    Device,
    /// Those of the host and of other GPUs too.
    System,
}

impl MemoryScope {
    fn applied(self, op: Op) -> Op {
        match self {
            Self::Block => op.attribute("syncscope", ir::string("block")),
            Self::Cluster => op.attribute("syncscope", ir::string("cluster")),
            Self::Device => op.attribute("syncscope", ir::string("device")),
            Self::System => op,
        }
    }

    /// Gives `order` to this thread's relaxed atomics: an acquire to the reads before it, and a release to the writes after it.
    #[track_caller]
    pub fn fence(self, order: MemoryOrder) {
        if order == MemoryOrder::Relaxed {
            ir::error("a fence cannot be `Relaxed`, which orders nothing");
        }
        self.applied(Op::trusted("llvm.fence")).attribute("ordering", order.number()).record();
    }
}

/// An element of a tensor, for atomic accesses at one scope. [`Tensor::atomic`] gives it.
#[derive(Clone, Copy, Debug)]
pub struct AtomicRef<T> {
    pointer: Value,
    scope: MemoryScope,
    element: PhantomData<T>,
}

impl<T: Atomic, const N: usize, L: Layout> Tensor<T, N, L> {
    /// The element at `at`, for accesses that are atomic among the threads of `scope`. The index is checked.
    #[track_caller]
    pub fn atomic(&mut self, at: impl Coordinates<N>, scope: MemoryScope) -> AtomicRef<T> {
        // SAFETY: a thread that fails the check makes no access.
        unsafe { self.atomic_unchecked(self.checked(at), scope) }
    }

    /// [`Tensor::atomic`] with no check.
    ///
    /// # Safety
    /// Each index is in bounds, in every launch of the kernel.
    #[track_caller]
    pub unsafe fn atomic_unchecked(&mut self, at: impl Coordinates<N>, scope: MemoryScope) -> AtomicRef<T> {
        let ty = Type::new(if self.is_shared() { "!llvm.ptr<3>" } else { "!llvm.ptr<1>" });
        let (base, offset) = self.address(at);
        let base = Op::trusted("llvm.inttoptr").operand(base).result(ty.clone());
        let op = Op::trusted("llvm.getelementptr").operand(base).operand(offset);
        // That index stands for the operand.
        let op = op.attribute("rawConstantIndices", format!("array<i32: {}>", i32::MIN));
        AtomicRef { pointer: op.attribute("elem_type", T::KIND.mlir_name()).result(ty), scope, element: PhantomData }
    }
}

/// The numbers are those of `llvm.atomicrmw`'s operations, for a signed integer, an unsigned one and a float.
macro_rules! updates {
    ($($name:ident $kinds:tt $doc:literal $new:expr;)*) => {$(
        #[doc = concat!($doc, ", and gives the old value.")]
        #[track_caller]
        pub fn $name(self, value: impl IntoVal<T>, order: MemoryOrder) -> Val<T> {
            self.update(Val::<T>::by_kind($kinds), value.into_val(), order, $new)
        }
    )*};
}

impl<T: Atomic> AtomicRef<T> {
    fn access(self, name: &str) -> Op {
        self.scope.applied(Op::trusted(name)).attribute("alignment", size_of::<T>())
    }

    /// Reads it. The order is `Relaxed`, `Acquire` or `SeqCst`.
    #[track_caller]
    pub fn load(self, order: MemoryOrder) -> Val<T> {
        if matches!(order, MemoryOrder::Release | MemoryOrder::AcqRel) {
            ir::error(format!("a load cannot be `{order:?}`; use `Relaxed`, `Acquire` or `SeqCst`"));
        }
        Val::of(self.access("llvm.load").operand(self.pointer).attribute("ordering", order.number()))
    }

    /// Writes it. The order is `Relaxed`, `Release` or `SeqCst`.
    #[track_caller]
    pub fn store(self, value: impl IntoVal<T>, order: MemoryOrder) {
        if matches!(order, MemoryOrder::Acquire | MemoryOrder::AcqRel) {
            ir::error(format!("a store cannot be `{order:?}`; use `Relaxed`, `Release` or `SeqCst`"));
        }
        let op = self.access("llvm.store").operand(value.into_val()).operand(self.pointer);
        op.attribute("ordering", order.number()).record();
    }

    updates! {
        fetch_add [1, 1, 11] "Adds `value`" |old, value| old + value;
        swap [0, 0, 0] "Replaces it" |_, value| value;
        fetch_max [7, 9, 13] "Raises it to `value`" |old, value| old.max(value);
        fetch_min [8, 10, 14] "Lowers it to `value`" |old, value| old.min(value);
    }

    /// LLVM 22 gives every update but a compare-and-swap the device's scope, so one for the system is a loop of those.
    #[track_caller]
    fn update(self, kind: u8, value: Val<T>, order: MemoryOrder, new: fn(Val<T>, Val<T>) -> Val<T>) -> Val<T> {
        if self.scope != MemoryScope::System {
            let op = self.access("llvm.atomicrmw").operand(self.pointer).operand(value);
            return Val::of(op.attribute("bin_op", kind).attribute("ordering", order.number()));
        }
        let old = Var::new(self.load(MemoryOrder::Relaxed));
        let has_lost = || {
            let (found, is_swapped) = self.exchange(old.get(), new(old.get(), value), order);
            old.set(found);
            !is_swapped
        };
        flow::repeat_while(has_lost, || ());
        old.get()
    }

    /// Swaps if the bits are those of `expected`. Gives the old value, and whether they were.
    #[track_caller]
    fn exchange(self, expected: Val<T>, new: Val<T>, order: MemoryOrder) -> (Val<T>, Val<bool>) {
        let bits = Type::new(format!("i{}", 8 * size_of::<T>()));
        let cast = |value: Value, ty: Type| Op::trusted("arith.bitcast").operand(value).result(ty);
        let op = self.access("llvm.cmpxchg").operand(self.pointer);
        let op = op.operands([expected, new].map(|number| cast(number.value, bits.clone())));
        let op = op.attribute("success_ordering", order.number());
        let both = op
            .attribute("failure_ordering", order.of_read().number())
            .result(Type::new(format!("!llvm.struct<({bits}, i1)>")));
        let field = |at: usize| {
            Op::trusted("llvm.extractvalue").operand(both).attribute("position", format!("array<i64: {at}>"))
        };
        (Val::wrap(cast(field(0).result(bits), T::KIND.into())), Val::of(field(1)))
    }
}

impl<T: Atomic + Int> AtomicRef<T> {
    updates! {
        fetch_and [3; 3] "Clears the bits that `value` lacks" |old, value| old & value;
        fetch_or [5; 3] "Sets the bits that `value` has" |old, value| old | value;
        fetch_xor [6; 3] "Flips the bits that `value` has" |old, value| old ^ value;
    }

    /// Replaces it by `new` if it is `expected`, and gives the old value. Otherwise it releases nothing.
    #[track_caller]
    pub fn compare_swap(self, expected: impl IntoVal<T>, new: impl IntoVal<T>, order: MemoryOrder) -> Val<T> {
        self.exchange(expected.into_val(), new.into_val(), order).0
    }
}
