//! `Copy` handles to MLIR's IR, and a builder, for passes that are written in Rust.
//!
//! melior does the work. Its references to ops borrow their parents, which does not suit a pass that rewrites what it
//! walks, so [`handle`] checks at run time what those lifetimes would. [`raw`] has the calls that melior lacks. Only those
//! two follow pointers.

mod attr;
mod block;
mod builder;
mod callers;
mod context;
mod handle;
mod llvm;
mod location;
mod memref;
mod op;
mod raw;
mod scf;
mod symbols;
mod types;

pub(crate) use attr::quoted;
pub(crate) use builder::{Builder, OpSpec};
pub(crate) use callers::{callers_context, verified_bytecode};
pub(crate) use context::{Cx, Mark, Parked};
pub(crate) use handle::{Attr, Block, Loc, Op, Region, Type, Value};
pub(crate) use llvm::{PREDICATES, append_params, rebuild_call};
pub(crate) use raw::AffineExpr;
pub(crate) use symbols::Symbols;
