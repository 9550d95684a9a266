//! Run-time control flow for code that uses no macro. Each closure is called while tracing, to record its region, and a
//! loop's body more than once. The closures are plain Rust, so only a [`Var`](crate::Var) carries a change out of one.
//!
//! ```
//! # extern crate mosaic_dsl as mosaic;
//! use mosaic::{KernelDef, Steps, Tensor, Var, flow};
//!
//! // Adds up `x` as far as its first negative element.
//! let sum = KernelDef::<(&Tensor<f32, 1>, &mut Tensor<f32, 1>)>::trace("sum", &["x", "out"], |(x, out)| {
//!     let total = Var::new(0.0);
//!     flow::block(|done| {
//!         flow::for_each(Steps::new(0, x.len()), |i| {
//!             flow::when(x.load(i).lt(0.0), || done.exit());
//!             total.set(total.get() + x.load(i));
//!         })
//!     });
//!     out.store(0, total.get());
//! });
//! assert!(sum.mlir().unwrap().contains("scf.while"));
//! ```

pub(crate) mod branch;
mod head;
pub(crate) mod looping;
mod passes;
pub(crate) mod scope;
pub(crate) mod steps;

use branch::Branch;
use looping::{Iterate, Loop};
use scope::Scope;

use crate::ir::with;
use crate::{Int, IntoTraced, IntoVal, Steps, Val};

/// `if condition { then() } else { otherwise() }`
#[track_caller]
pub fn branch<A: IntoTraced, B: IntoTraced<Traced = A::Traced>>(
    condition: impl IntoVal<bool>,
    then: impl FnOnce() -> A,
    otherwise: impl FnOnce() -> B,
) -> A::Traced {
    let mut branch = Branch::new(condition.into_val());
    let first = if branch.enter(true) { Some(branch.give(then())) } else { None };
    let second = if branch.enter(false) { Some(branch.give(otherwise())) } else { None };
    branch.close();
    reached(first.or(second))
}

/// `if condition { then() }`
#[track_caller]
pub fn when(condition: impl IntoVal<bool>, then: impl FnOnce()) {
    branch(condition, then, || ());
}

/// `for i in steps { body(i) }`
#[track_caller]
pub fn for_each<T: Int>(mut steps: Steps<T>, mut body: impl FnMut(Val<T>)) {
    let scope = Scope::<()>::open();
    let mut looping = Loop::new();
    while let Some(item) = steps.advance(&mut looping) {
        body(item);
    }
    scope.close();
}

/// `while condition() { body() }`
#[track_caller]
pub fn repeat_while(mut condition: impl FnMut() -> Val<bool>, mut body: impl FnMut()) {
    let scope = Scope::<()>::open();
    let mut looping = Loop::new();
    while looping.repeat() {
        looping.stay_if(condition());
        body();
    }
    scope.close();
}

/// A labelled block. Around a loop its exit is `break`, around a loop's body `continue`, and around a function's body
/// `return`.
#[track_caller]
pub fn block(body: impl FnOnce(&Label)) {
    let scope = Scope::<()>::open();
    body(&Label { trace: with(|trace| trace.id), scope: scope.index });
    scope.close();
}

/// The end of a [`block`].
#[derive(Debug)]
pub struct Label {
    trace: u64,
    scope: usize,
}

impl Label {
    /// Jumps there. A thread that gets here skips the rest of the block.
    #[track_caller]
    pub fn exit(&self) {
        let taken = Val::constant(true).value;
        with(|trace| {
            if trace.id != self.trace {
                trace.fail("this label belongs to another kernel");
            }
            trace.jump(self.scope, taken);
            trace.open_guard();
        });
    }
}

/// The value of a function or an expression. If it has none, there is nothing for the Rust after it to go on with, so
/// this unwinds to the start of the trace.
#[doc(hidden)]
#[track_caller]
pub fn reached<T>(value: Option<T>) -> T {
    if value.is_none() {
        crate::ir::error("every path through this panics or loops forever, so it has no value");
    }
    value.unwrap_or_else(|| std::panic::resume_unwind(Box::new(())))
}
