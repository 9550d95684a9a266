//! The operators that Rust cannot overload. On plain values each is Rust's own.

use std::ops::{Range, RangeInclusive};

use crate::flow::branch::Unify;
use crate::{Int, Number, Scalar, Steps, Storable, Tile, TileElement, Val, val};

macro_rules! comparisons {
    ($Trait:ident $Std:ident $($name:ident)*) => {
        #[diagnostic::on_unimplemented(message = "cannot compare `{Self}` with `{B}`", label = "mismatched types")]
        pub trait $Trait<B: ?Sized> {
            type Answer;
            $(#[track_caller] fn $name(&self, other: &B) -> Self::Answer;)*
        }

        #[diagnostic::do_not_recommend]
        impl<T: $Std + ?Sized> $Trait<T> for T {
            type Answer = bool;
            $(fn $name(&self, other: &T) -> bool { $Std::$name(self, other) })*
        }

        comparisons!(@traced $Trait [$($name)*] Val<T>, Val<T>);
        comparisons!(@traced $Trait [$($name)*] Val<T>, T);
        comparisons!(@traced $Trait [$($name)*] T, Val<T>);
        comparisons!(@tiles $Trait [$($name)*] Tile<T>, Tile<T>, |tile, _other| *tile);
        comparisons!(@tiles $Trait [$($name)*] Tile<T>, Val<T>, |tile, _other| *tile);
        comparisons!(@tiles $Trait [$($name)*] Tile<T>, T, |tile, _other| *tile);
        comparisons!(@tiles $Trait [$($name)*] Val<T>, Tile<T>, |scalar, tile| Tile::<T>::full(tile.shape(), *scalar));
        comparisons!(@tiles $Trait [$($name)*] T, Tile<T>, |scalar, tile| Tile::<T>::full(tile.shape(), *scalar));
    };
    (@tiles $Trait:ident [$($name:ident)*] $A:ty, $B:ty, |$a:ident, $b:ident| $left:expr) => {
        #[diagnostic::do_not_recommend]
        impl<T: Scalar> $Trait<$B> for $A {
            type Answer = Tile<bool>;
            $(fn $name(&self, $b: &$B) -> Tile<bool> {
                let $a = self;
                $left.$name(*$b)
            })*
        }
    };
    (@traced $Trait:ident [$($name:ident)*] $A:ty, $B:ty) => {
        #[diagnostic::do_not_recommend]
        impl<T: Scalar> $Trait<$B> for $A {
            type Answer = Val<bool>;
            $(fn $name(&self, other: &$B) -> Val<bool> { val::<T>(*self).$name(*other) })*
        }
    };
}

comparisons!(Equate PartialEq eq ne);
comparisons!(Order PartialOrd lt le gt ge);

#[diagnostic::on_unimplemented(
    message = "cannot cast `{Self}` with `as` in a kernel",
    note = "`comptime!(value as T)` is Rust's own cast"
)]
pub trait Cast<U> {
    type Output;

    #[track_caller]
    fn cast(self) -> Self::Output;
}

#[diagnostic::do_not_recommend]
impl<T: Scalar, U: Number> Cast<U> for T {
    type Output = U;

    fn cast(self) -> U {
        U::narrowed(self.widened())
    }
}

impl<T: Scalar, U: Number> Cast<U> for Val<T> {
    type Output = Val<U>;

    fn cast(self) -> Val<U> {
        Val::cast(self)
    }
}

#[diagnostic::do_not_recommend]
impl<T: TileElement, U: Storable> Cast<U> for Tile<T> {
    type Output = Tile<U>;

    fn cast(self) -> Tile<U> {
        Tile::cast(self)
    }
}

/// The left side of a shift, where that is a literal. Its type is then inferred from the result's use, as in Rust.
pub trait ShiftAmount<T> {
    type Shifted;

    #[track_caller]
    fn shifted(&self, literal: T) -> Self::Shifted;
}

impl<T: Int, U: Int> ShiftAmount<T> for U {
    type Shifted = T;

    fn shifted(&self, literal: T) -> T {
        literal
    }
}

impl<T: Int, U: Int> ShiftAmount<T> for Val<U> {
    type Shifted = Val<T>;

    fn shifted(&self, literal: T) -> Val<T> {
        val(literal)
    }
}

/// A literal as a struct's field, an array's element or a `match`'s arm, which may have to be a `Val`.
#[diagnostic::on_unimplemented(message = "mismatched types: expected `{Field}`, found `{Self}`")]
pub trait Literal<Field> {
    #[track_caller]
    fn literal(self) -> Field;
}

impl<T> Literal<T> for T {
    fn literal(self) -> T {
        self
    }
}

impl<T: Scalar> Literal<Val<T>> for T {
    fn literal(self) -> Val<T> {
        val(self)
    }
}

#[diagnostic::on_unimplemented(message = "`{Self}` cannot bound a range in a kernel")]
pub trait Bound {
    type Range;
    type Inclusive;

    #[track_caller]
    fn up_to(self, end: Self) -> Self::Range;
    #[track_caller]
    fn through(self, end: Self) -> Self::Inclusive;
}

#[diagnostic::do_not_recommend]
impl<T: Scalar> Bound for T {
    type Range = Range<T>;
    type Inclusive = RangeInclusive<T>;

    fn up_to(self, end: T) -> Range<T> {
        self..end
    }

    fn through(self, end: T) -> RangeInclusive<T> {
        self..=end
    }
}

impl<T: Int> Bound for Val<T> {
    type Range = Steps<T>;
    type Inclusive = Steps<T>;

    fn up_to(self, end: Self) -> Steps<T> {
        Steps::new(self, end)
    }

    fn through(self, end: Self) -> Steps<T> {
        Steps::inclusive(self, end)
    }
}

#[track_caller]
pub fn range<A: Unify<B, Both: Bound>, B>(start: A, end: B) -> <A::Both as Bound>::Range {
    start.first().up_to(A::second(end))
}

#[track_caller]
pub fn range_inclusive<A: Unify<B, Both: Bound>, B>(start: A, end: B) -> <A::Both as Bound>::Inclusive {
    start.first().through(A::second(end))
}

/// What a `match` looks at. Matching on its plain twin lets rustc check the patterns' types and that they cover all.
#[diagnostic::on_unimplemented(
    message = "cannot match `{Self}` against numbers and constants in a kernel",
    note = "a name in capitals counts as a constant, and is compared with `==`"
)]
pub trait Scrutinee {
    type Plain;

    /// Only its type is wanted: the call stands under `if false`.
    fn plain(&self) -> Self::Plain {
        super::reached(None)
    }
}

#[diagnostic::do_not_recommend]
impl<T: PartialEq> Scrutinee for T {
    type Plain = T;
}

impl<T: Scalar> Scrutinee for Val<T> {
    type Plain = T;
}
