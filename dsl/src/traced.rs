//! What can flow through run-time control flow.

use crate::ir::Value;
use crate::{Scalar, Val};

/// Something made of run-time values, and nothing else: it can be held in a [`Var`](crate::Var), and be the result of
/// a run-time branch. `#[device]` on a struct implements it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not made of run-time values",
    note = "mark a struct `#[device]`, or mark the variable `#[comptime]`"
)]
pub trait Traced: Clone {
    /// Calls `visitor` on each value, always in the same order. The visitor may put another of the same type there.
    fn visit(&mut self, visitor: &mut dyn FnMut(&mut Value));
}

/// A [`Traced`] type, or one that has plain numbers where that has [`Val`]s.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a run-time value",
    label = "needed at run time",
    note = "a `let mut`, a returned value and the result of a run-time `if` hold numbers, and tuples, arrays and \
            `#[device]` structs of them",
    note = "write `#[comptime] let mut` for a variable that changes only while the kernel is traced"
)]
pub trait IntoTraced {
    /// What it becomes.
    type Traced: Traced;

    /// Makes each plain number a constant.
    #[track_caller]
    fn into_traced(self) -> Self::Traced;
}

pub(crate) fn values_of(traced: &impl Traced) -> Vec<Value> {
    let mut values = Vec::new();
    traced.clone().visit(&mut |value| values.push(*value));
    values
}

/// `template`, made of `values` instead of its own.
pub(crate) fn rebuilt<T: Traced>(mut template: T, values: &[Value]) -> T {
    let mut values = values.iter();
    template.visit(&mut |value| *value = *values.next().unwrap_or(value));
    template
}

impl<T: Scalar> Traced for Val<T> {
    fn visit(&mut self, visitor: &mut dyn FnMut(&mut Value)) {
        visitor(&mut self.value);
    }
}

#[diagnostic::do_not_recommend]
impl<T: Scalar> IntoTraced for T {
    type Traced = Val<T>;

    fn into_traced(self) -> Val<T> {
        Val::constant(self)
    }
}

impl<T: Scalar> IntoTraced for Val<T> {
    type Traced = Self;

    fn into_traced(self) -> Self {
        self
    }
}

impl<T: Traced, const N: usize> Traced for [T; N] {
    fn visit(&mut self, visitor: &mut dyn FnMut(&mut Value)) {
        self.iter_mut().for_each(|item| item.visit(visitor));
    }
}

impl<T: IntoTraced, const N: usize> IntoTraced for [T; N] {
    type Traced = [T::Traced; N];

    fn into_traced(self) -> Self::Traced {
        self.map(T::into_traced)
    }
}

macro_rules! tuple {
    ($($T:ident $_U:ident $index:tt)*) => {
        impl<$($T: Traced),*> Traced for ($($T,)*) {
            fn visit(&mut self, _visitor: &mut dyn FnMut(&mut Value)) {
                $(self.$index.visit(_visitor);)*
            }
        }

        impl<$($T: IntoTraced),*> IntoTraced for ($($T,)*) {
            type Traced = ($($T::Traced,)*);

            #[allow(clippy::unused_unit)]
            fn into_traced(self) -> Self::Traced {
                ($(self.$index.into_traced(),)*)
            }
        }
    };
}
crate::__for_each_tuple!(tuple);

/// Calls a macro for each size of tuple up to 16, with two type names and the index for each field.
#[doc(hidden)]
#[macro_export]
macro_rules! __for_each_tuple {
    ($call:ident) => {
        $crate::__for_each_tuple!($call [] T0 U0 0 T1 U1 1 T2 U2 2 T3 U3 3 T4 U4 4 T5 U5 5 T6 U6 6 T7 U7 7 T8 U8 8
            T9 U9 9 T10 U10 10 T11 U11 11 T12 U12 12 T13 U13 13 T14 U14 14 T15 U15 15);
    };
    ($call:ident [$($done:tt)*]) => {
        $call!($($done)*);
    };
    ($call:ident [$($done:tt)*] $T:ident $U:ident $index:tt $($rest:tt)*) => {
        $call!($($done)*);
        $crate::__for_each_tuple!($call [$($done)* $T $U $index] $($rest)*);
    };
}
