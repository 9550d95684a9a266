//! Handles that cannot dangle. A stale one panics, which the compile returns as an internal error.
//!
//! A handle cannot leave its thread, and has the number of the thread's *epoch* in which it was made. Only three things
//! free IR, and each starts a new epoch first: upstream's passes, its patterns, and the end of the context. What our own passes
//! erase is only moved to a [limbo](Limbo). Types, attributes, locations and top-level ops last as long as their context.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::c_void;
use std::hash::{Hash, Hasher};

use melior::ir::operation::{OperationLike, OperationRefMut};
use melior::ir::{self, AttributeLike, BlockLike, RegionLike, TypeLike, ValueLike};

#[derive(Clone, Copy)]
struct Epochs {
    /// Of what lasts as long as the context.
    lasting: u64,
    current: u64,
    limbo: Option<ir::BlockRef<'static, 'static>>,
}

/// The names that this thread has met. They are those of registered ops and dialects, so there are few.
#[derive(Default)]
struct Names {
    by_address: HashMap<*const c_void, &'static str, rustc_hash::FxBuildHasher>,
    by_text: HashMap<String, &'static str>,
}

thread_local! {
    static EPOCHS: Cell<Epochs> = const { Cell::new(Epochs { lasting: 0, current: 1, limbo: None }) };
    static NAMES: RefCell<Names> = RefCell::default();
}

/// Makes every handle to a block, a region, a value or an op inside another stale.
pub(super) fn end_epoch() {
    let epochs = EPOCHS.get();
    EPOCHS.set(Epochs { current: epochs.current + 1, ..epochs });
}

/// Makes every handle stale.
pub(super) fn leave_context() {
    let last = EPOCHS.get().current;
    EPOCHS.set(Epochs { lasting: last + 1, current: last + 2, limbo: None });
    NAMES.with_borrow_mut(|names| names.by_address.clear());
}

/// The name that the context keeps at `address`, in a copy that outlives it.
pub(super) fn intern(address: *const c_void, text: impl FnOnce() -> String) -> &'static str {
    NAMES.with_borrow_mut(|Names { by_address, by_text }| {
        *by_address.entry(address).or_insert_with(|| by_text.entry(text()).or_insert_with_key(|it| it.clone().leak()))
    })
}

/// Owns the ops and blocks that are in no program: those that have been erased, and copies that are not yet inserted.
pub(super) struct Limbo(ir::Region<'static>);

impl Limbo {
    pub fn new() -> Self {
        let region = ir::Region::new();
        region.append_block(ir::Block::new(&[]));
        Self(region)
    }

    /// Makes its context this thread's. The caller [leaves](leave_context) that before it drops or sends this.
    pub fn enter(&self) {
        leave_context();
        EPOCHS.set(Epochs { limbo: self.0.first_block(), ..EPOCHS.get() });
    }

    /// Its copies may use the program's values, and so must let go of them before that is freed.
    pub fn drop_references(&self) {
        self.enter();
        Self::block().ops().into_iter().for_each(Op::drop_references);
    }

    pub fn block() -> Block {
        Block::new(EPOCHS.get().limbo.expect("the thread has a context"))
    }
}

macro_rules! handles {
    ($($(#[$doc:meta])* $Name:ident($Inner:ty, $epoch:ident) from $From:ty;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub(crate) struct $Name($Inner, u64);

        impl $Name {
            /// `reference` is into this thread's context, and unless it is lasting, into a top-level op or the limbo.
            pub(super) fn new(reference: $From) -> Self {
                // SAFETY: it is alive now, and `get` gives it out only until an epoch in which it may not be.
                Self(unsafe { <$Inner>::from_raw(reference.to_raw()) }, EPOCHS.get().$epoch)
            }

            /// melior's reference, for one call.
            #[track_caller]
            pub(super) fn get(self) -> $Inner {
                let Epochs { lasting, current, .. } = EPOCHS.get();
                assert!(self.1 == current || self.1 == lasting, "a pass has used a stale `{}`", stringify!($Name));
                self.0
            }
        }

        impl PartialEq for $Name {
            fn eq(&self, other: &Self) -> bool {
                self.0.to_raw().ptr == other.0.to_raw().ptr
            }
        }

        impl Eq for $Name {}

        impl Hash for $Name {
            fn hash<H: Hasher>(&self, state: &mut H) {
                self.0.to_raw().ptr.hash(state);
            }
        }
    )*};
}

handles! {
    /// An operation.
    Op(OperationRefMut<'static, 'static>, current) from ir::OperationRef<'_, '_>;
    /// A block.
    Block(ir::BlockRef<'static, 'static>, current) from ir::BlockRef<'_, '_>;
    /// A region.
    Region(ir::RegionRef<'static, 'static>, current) from ir::RegionRef<'_, '_>;
    /// An op's result or a block's argument.
    Value(ir::Value<'static, 'static>, current) from ir::Value<'_, '_>;
    /// A type.
    Type(ir::Type<'static>, lasting) from ir::Type<'_>;
    /// An attribute. Each accessor gives `None` for an attribute of another kind.
    Attr(ir::Attribute<'static>, lasting) from ir::Attribute<'_>;
    /// Where an op came from.
    Loc(ir::Location<'static>, lasting) from ir::Location<'_>;
}

impl Op {
    /// The handle of a top-level op that the context owns.
    pub(super) fn root(op: &ir::Operation<'_>) -> Self {
        // SAFETY: as in `new`. No pass replaces the op that it runs on, and `take` refuses an op that is in no block.
        Self(unsafe { OperationRefMut::from_raw(op.to_raw()) }, EPOCHS.get().lasting)
    }

    pub(super) fn to_ref(self) -> ir::OperationRef<'static, 'static> {
        // SAFETY: `get` has found it alive.
        unsafe { ir::OperationRef::from_raw(self.get().to_raw()) }
    }

    /// Takes it out of its block. The caller puts it in another.
    pub(super) fn take(self) -> ir::Operation<'static> {
        assert!(self.get().block().is_some(), "a top-level op cannot move");
        ir::operation::OperationMutLike::remove_from_parent(&mut self.get());
        // SAFETY: its block owned it.
        unsafe { ir::Operation::from_raw(self.get().to_raw()) }
    }

    /// Lends a `builtin.module` to what takes melior's own type for one.
    pub(super) fn as_module<R>(self, work: impl FnOnce(&mut ir::Module<'static>) -> R) -> Option<R> {
        // SAFETY: the op is alive, a null module is `None`, and this one is never dropped.
        let module = unsafe { ir::Module::from_option_raw(mlir_sys::mlirModuleFromOperation(self.get().to_raw())) };
        module.map(|module| work(&mut std::mem::ManuallyDrop::new(module)))
    }
}

impl Block {
    /// Moves it to the limbo.
    pub(super) fn retire(self) {
        // SAFETY: the limbo keeps it alive.
        let detached = unsafe { self.get().detach() };
        detached.into_iter().for_each(|block| _ = Limbo::block().region().get().append_block(block));
    }
}
