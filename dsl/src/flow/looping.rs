//! Loops: unrolled while tracing, or recorded as a region.

use std::marker::PhantomData;

use super::branch::Condition;
use super::head::Head;
use super::passes::Passes;
use super::scope::{Birthplace, Scope};
use crate::ir::trace::{Node, Region};
use crate::ir::{Value, with};
use crate::{Int, Val};

/// More rounds than this are surely meant to be a run-time loop.
const MAX_UNROLLED: usize = 4096;

/// A loop that is being traced. The innermost open [`Scope`] is the one that `break` leaves.
pub struct Loop {
    scope: usize,
    rounds: usize,
    /// What `continue` leaves.
    round: Option<Scope<()>>,
    /// The region that the current round began in, and its depth.
    start: (usize, usize),
    passes: Passes,
    head: Head,
    is_dead_end: bool,
}

impl Loop {
    /// Starts it here.
    #[expect(clippy::new_without_default)]
    pub fn new() -> Self {
        Self::borrowing(Birthplace::here(), None)
    }

    /// The same, where its head has borrowed something that is older. If that may change, `closure` is the name of the type
    /// of any closure in the loop's function.
    pub fn borrowing(borrowed: Birthplace, closure: Option<&'static str>) -> Self {
        let (scope, passes) = with(|trace| (trace.scopes.len().saturating_sub(1), Passes::new(trace)));
        Self {
            scope,
            rounds: 0,
            round: None,
            start: (0, 0),
            passes,
            head: Head { borrowed, closure },
            is_dead_end: false,
        }
    }

    /// Whether, now that it has been unrolled, every thread has jumped past what follows it.
    pub fn is_dead_end(&self) -> bool {
        self.is_dead_end
    }

    /// `continue`
    #[track_caller]
    pub fn skip(&mut self) {
        if let Some(round) = &mut self.round {
            round.exit(());
        }
    }

    #[track_caller]
    fn end_round(&mut self) {
        if let Some(round) = self.round.take() {
            round.close();
        }
    }

    #[track_caller]
    fn begin_round(&mut self) {
        self.start = with(|trace| (trace.region(), trace.open.len()));
        self.round = Some(Scope::open());
        self.rounds += 1;
    }

    /// Starts another unrolled round, unless every thread has left the loop.
    #[track_caller]
    pub fn unroll(&mut self) -> bool {
        self.end_round();
        let goes_on = with(|trace| {
            let Some(&scope) = trace.scopes.get(self.scope) else { return false };
            if scope.jumped_from == Some(self.start.0) {
                self.is_dead_end = !scope.is_target;
                return false;
            }
            // One guard for each round, side by side, so that they do not nest ever deeper.
            trace.close_guards(scope.depth);
            if scope.jumps > 0 {
                trace.open_guard();
            }
            if self.rounds > MAX_UNROLLED {
                trace.fail(format!(
                    "this loop is unrolled, because nothing in its head is a run-time value, and it has more than \
                     {MAX_UNROLLED} rounds; make a bound a run-time value with `val(..)`"
                ));
            }
            trace.error.is_none()
        });
        if goes_on {
            self.begin_round();
        }
        goes_on
    }

    /// Opens the body's region and gives `None`, or gives the body once it is traced.
    #[track_caller]
    fn record_body(&mut self) -> Option<Region> {
        self.end_round();
        let body = with(|trace| {
            let body = if self.rounds == 0 { None } else { self.passes.end(trace, self.start.1) };
            if body.is_none() {
                self.passes.begin(trace);
            }
            body
        });
        if body.is_none() {
            self.begin_round();
        }
        body
    }

    /// Says whether to trace the body of a run-time loop that only a jump ends.
    #[track_caller]
    pub fn repeat(&mut self) -> bool {
        let Some(body) = self.record_body() else { return true };
        with(|trace| {
            if let Some(&scope) = trace.scopes.get(self.scope) {
                self.passes.finish(trace, Node::Loop { exit: scope.exited, body });
            }
        });
        false
    }

    /// Gives the counter while the body of a run-time loop over `start..end` is to be traced. No start is zero.
    #[track_caller]
    pub(crate) fn count<T: Int>(&mut self, start: Option<Val<T>>, end: Val<T>) -> Option<Val<T>> {
        let body = self.record_body();
        let counter: Option<Value> = with(|trace| {
            let Some(body) = body else {
                let counter = trace.define_argument(T::DTYPE.into());
                trace.values[counter.id].is_natural = !T::IS_SIGNED;
                return Some(counter);
            };
            let exit = trace.scopes.get(self.scope).filter(|scope| scope.jumps > 0).map(|scope| scope.exited);
            let start = start.map_or_else(|| trace.constant(T::DTYPE, 0), Value::from);
            let bounds = [trace.read(start), trace.read(end.value)];
            self.passes.finish(trace, Node::For { bounds, unsigned: !T::IS_SIGNED, exit, body });
            None
        });
        counter.map(Val::wrap)
    }

    /// Leaves the loop unless `condition` holds. Says whether to trace the rest of the round.
    #[track_caller]
    pub(crate) fn stay_if(&mut self, condition: impl Condition) -> bool {
        let leaves = match condition.comptime() {
            Ok(true) => return true,
            Ok(false) => Val::constant(true),
            Err(condition) => !condition,
        };
        let is_open = condition.comptime().is_err();
        with(|trace| {
            trace.jump(self.scope, leaves.value);
            if is_open {
                trace.open_guard();
            }
        });
        is_open
    }
}

/// The head of a `while`. Its condition's type says what kind of loop it is, before the condition is first traced.
pub struct While<C>(PhantomData<C>);

impl<C: Condition> While<C> {
    /// For a condition whose type is inferred from [`While::test`].
    #[expect(clippy::new_without_default)]
    pub fn new() -> Self {
        Self(PhantomData)
    }

    /// Says whether to trace a round.
    #[track_caller]
    pub fn again(&self, looping: &mut Loop) -> bool {
        if C::IS_COMPTIME { looping.unroll() } else { looping.repeat() }
    }

    /// Says whether to trace the round's body.
    #[track_caller]
    pub fn test(&self, looping: &mut Loop, condition: C) -> bool {
        looping.stay_if(condition)
    }
}

/// What a `for` runs over.
#[diagnostic::on_unimplemented(message = "`{Self}` is neither a range nor an iterator")]
pub trait IntoIterate {
    /// Its state.
    type Iterate: Iterate;

    /// Starts.
    fn into_iterate(self) -> Self::Iterate;
}

/// The state of a `for`.
pub trait Iterate {
    /// What the loop's pattern matches.
    type Item;

    /// Gives an item while a round is to be traced.
    #[track_caller]
    fn advance(&mut self, looping: &mut Loop) -> Option<Self::Item>;
}

/// An ordinary iterator, which is unrolled.
pub struct Unrolled<I>(I);

#[diagnostic::do_not_recommend]
impl<I: IntoIterator> IntoIterate for I {
    type Iterate = Unrolled<I::IntoIter>;

    fn into_iterate(self) -> Self::Iterate {
        Unrolled(self.into_iter())
    }
}

impl<I: Iterator> Iterate for Unrolled<I> {
    type Item = I::Item;

    fn advance(&mut self, looping: &mut Loop) -> Option<I::Item> {
        let item = if looping.unroll() { self.0.next() } else { None };
        if item.is_some() {
            with(|trace| looping.head.check_advance::<I>(trace, looping.scope));
        }
        if item.is_none() {
            looping.end_round();
        }
        item
    }
}
