//! `Copy` handles to MLIR's IR, and a builder, for passes that are written in Rust.
//!
//! melior owns the context and the pass managers. Its references to ops borrow their parents, which does not suit a
//! pass that rewrites what it walks, so these handles go to the C API directly. Two rules keep them sound, and the
//! borrow checker enforces neither: no handle outlives its [`Cx`], and none is used after its op is erased.

/// Calls a function of MLIR's C API.
macro_rules! ffi {
    ($function:ident($($arg:expr),* $(,)?)) => {
        // SAFETY: the handles are alive by this module's rules, and the caller has checked their kinds.
        unsafe { mlir_sys::$function($($arg),*) }
    };
}

/// Declares a handle. Two are equal when they point to the same thing.
macro_rules! handle {
    ($(#[$doc:meta])* $name:ident($raw:ident)) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub(crate) struct $name(pub(super) mlir_sys::$raw);

        impl $name {
            #[allow(dead_code)]
            pub(super) fn non_null(raw: mlir_sys::$raw) -> Option<Self> {
                (!raw.ptr.is_null()).then_some(Self(raw))
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.0.ptr == other.0.ptr
            }
        }

        impl Eq for $name {}

        impl std::hash::Hash for $name {
            fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
                self.0.ptr.hash(state);
            }
        }
    };
}

mod attr;
mod block;
mod builder;
mod context;
mod llvm;
mod location;
mod memref;
mod op;
mod scf;
mod strings;
mod symbols;
mod types;

pub(crate) use attr::Attr;
pub(crate) use block::{Block, Region, Value};
pub(crate) use builder::{Builder, OpSpec};
pub(crate) use context::Cx;
pub(crate) use llvm::{PREDICATES, append_params, rebuild_call};
pub(crate) use location::Loc;
pub(crate) use op::Op;
pub(crate) use strings::quoted;
pub(crate) use symbols::Symbols;
pub(crate) use types::Type;
