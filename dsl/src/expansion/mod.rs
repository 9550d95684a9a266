//! What the attributes' expansions call. None of it is stable.

mod bindings;
mod destructors;
mod fields;
mod ledger;
mod names;
mod operators;
mod places;
mod reading;
mod state;
mod watch;

pub use bindings::*;
pub use destructors::*;
pub use fields::*;
pub use ledger::*;
pub use names::*;
pub use operators::*;
pub use places::*;
pub use reading::*;
pub use state::*;
pub use watch::*;

pub use crate::flow::branch::{Branch, either};
pub use crate::flow::looping::{IntoIterate, Iterate, Loop, While};
pub use crate::flow::reached;
pub use crate::flow::scope::{Birthplace, Scope};
pub use crate::ir::Value;
pub use crate::plain::{PlainField, plain_fields, plain_parameter};
pub use crate::{
    Assertion, IntoTraced, IntoVal, KernelDef, Param, Plain, Traced, Val, Var, check, print, require, val,
};
