//! `if`, on a condition that is known while tracing or only at run time.

use std::marker::PhantomData;

use super::scope::Join;
use crate::ir::trace::Region;
use crate::ir::with;
use crate::{IntoTraced, Scalar, Val};

/// `bool`, which is comptime, or `Val<bool>`, which is not.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a condition", label = "expected `bool` or `Val<bool>`")]
pub trait Condition: Copy {
    /// Whether it is `bool`.
    const IS_COMPTIME: bool;

    /// The one or the other.
    fn comptime(self) -> Result<bool, Val<bool>>;
}

impl Condition for bool {
    const IS_COMPTIME: bool = true;

    fn comptime(self) -> Result<bool, Val<bool>> {
        Ok(self)
    }
}

impl Condition for Val<bool> {
    const IS_COMPTIME: bool = false;

    fn comptime(self) -> Result<bool, Val<bool>> {
        Err(self)
    }
}

/// How a condition takes an arm's value out of the arm.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a condition", label = "expected `bool` or `Val<bool>`")]
pub trait Carry<A> {
    /// The value outside.
    type Carried;

    /// Takes it out. There is no join if only one arm is traced.
    #[track_caller]
    fn carry(join: Option<&mut Join>, value: A) -> Self::Carried;
}

impl<A> Carry<A> for bool {
    type Carried = A;

    fn carry(_: Option<&mut Join>, value: A) -> A {
        value
    }
}

// For any `T`, so that a condition of the wrong type is reported only once.
impl<A: IntoTraced, T> Carry<A> for Val<T> {
    type Carried = A::Traced;

    fn carry(join: Option<&mut Join>, value: A) -> A::Traced {
        match join {
            Some(join) => join.give(value.into_traced()),
            None => value.into_traced(),
        }
    }
}

/// Two types that are the same, or a number and its `Val`.
#[diagnostic::on_unimplemented(message = "mismatched types: `{Self}` and `{B}`", label = "these must have one type")]
pub trait Unify<B> {
    /// The type for both.
    type Both;

    /// Converts the first.
    #[track_caller]
    fn first(self) -> Self::Both;

    /// Converts the second.
    #[track_caller]
    fn second(other: B) -> Self::Both;
}

macro_rules! unify {
    ($([$($bound:tt)*] $A:ty, $B:ty => $Both:ty, $convert:path;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: $($bound)*> Unify<$B> for $A {
            type Both = $Both;

            fn first(self) -> $Both {
                $convert(self)
            }

            fn second(other: $B) -> $Both {
                $convert(other)
            }
        }
    )*};
}

unify! {
    [] T, T => T, std::convert::identity;
    [Scalar] Val<T>, T => Val<T>, crate::val;
    [Scalar] T, Val<T> => Val<T>, crate::val;
}

/// The value of an `if` whose arms gave these. There is none if both jumped.
#[track_caller]
pub fn either<A: Unify<B>, B>(first: Option<A>, second: Option<B>) -> Option<A::Both> {
    match (first, second) {
        (Some(first), _) => Some(first.first()),
        (None, Some(second)) => Some(A::second(second)),
        (None, None) => None,
    }
}

/// An `if` that is being traced.
pub struct Branch<C> {
    /// The comptime condition, or the id of the other.
    condition: Result<bool, usize>,
    join: Join,
    outer_jumps: usize,
    depth: usize,
    then: Region,
    kind: PhantomData<C>,
}

impl<C> Branch<C> {
    /// Starts it here. A constant counts as comptime, so that `N > 4 && flag` guards trace-time code as `N > 4` does.
    #[track_caller]
    pub fn new(condition: C) -> Self
    where
        C: Condition,
    {
        let condition = condition.comptime().or_else(|open| open.value.constant().map(|bits| bits != 0).ok_or(open));
        with(|trace| {
            let condition = condition.map_err(|open| trace.read(open.value));
            let (join, outer_jumps) = (Join::new(trace), trace.jumps());
            Self { condition, join, outer_jumps, depth: 0, then: Region::default(), kind: PhantomData }
        })
    }

    /// Starts the arm for `true`, and later the one for `false`. Says whether to trace it.
    #[track_caller]
    pub fn enter(&mut self, arm: bool) -> bool {
        if let Ok(condition) = self.condition {
            return condition == arm;
        }
        with(|trace| {
            if !arm {
                self.then = trace.close_region(self.depth);
            }
            self.depth = trace.open_region();
        });
        true
    }

    /// Makes `value` the current arm's value.
    #[track_caller]
    pub fn give<A>(&mut self, value: A) -> C::Carried
    where
        C: Carry<A>,
    {
        C::carry(self.condition.is_err().then_some(&mut self.join), value)
    }

    /// Ends it.
    #[track_caller]
    pub fn close(self) {
        let Err(condition) = self.condition else { return };
        with(|trace| {
            let arms = [self.then, trace.close_region(self.depth)];
            trace.push_branch(condition, arms);
            self.join.close(trace);
            if trace.jumps() != self.outer_jumps {
                trace.open_guard();
            }
        });
    }
}
