use crate::{Int, Val, check};

/// An index along one axis: a `usize`, or a [`Val`] of any integer type.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a `usize` or a run-time integer")]
pub trait Coordinate: Copy {
    /// Whether it may be negative.
    const IS_SIGNED: bool;

    /// As a `usize`. A negative one wraps around, to past the end of any axis.
    #[track_caller]
    fn coordinate(self) -> Val<usize>;
}

#[diagnostic::do_not_recommend]
impl Coordinate for usize {
    const IS_SIGNED: bool = false;

    fn coordinate(self) -> Val<usize> {
        Val::constant(self)
    }
}

#[diagnostic::do_not_recommend]
impl<I: Int> Coordinate for Val<I> {
    const IS_SIGNED: bool = I::IS_SIGNED;

    fn coordinate(self) -> Val<usize> {
        self.cast()
    }
}

/// An index for each of `N` axes: a [`Coordinate`] for one axis, and a tuple or an array of them for any number.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an index into a tensor of rank {N}",
    label = "expected one integer for each axis"
)]
pub trait Coordinates<const N: usize>: Copy {
    /// Which of them a failed check shows with a sign.
    const ARE_SIGNED: [bool; N] = [false; N];

    /// The indices.
    #[track_caller]
    fn coordinates(self) -> [Val<usize>; N];
}

#[diagnostic::do_not_recommend]
impl Coordinates<1> for usize {
    fn coordinates(self) -> [Val<usize>; 1] {
        [self.coordinate()]
    }
}

#[diagnostic::do_not_recommend]
impl<I: Int> Coordinates<1> for Val<I> {
    const ARE_SIGNED: [bool; 1] = [I::IS_SIGNED];

    fn coordinates(self) -> [Val<usize>; 1] {
        [self.coordinate()]
    }
}

#[diagnostic::do_not_recommend]
impl<I: Coordinate, const N: usize> Coordinates<N> for [I; N] {
    const ARE_SIGNED: [bool; N] = [I::IS_SIGNED; N];

    fn coordinates(self) -> [Val<usize>; N] {
        self.map(I::coordinate)
    }
}

macro_rules! tuples {
    ($($N:literal: $($I:ident $index:tt)*;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($I: Coordinate),*> Coordinates<$N> for ($($I,)*) {
            const ARE_SIGNED: [bool; $N] = [$($I::IS_SIGNED),*];

            fn coordinates(self) -> [Val<usize>; $N] {
                [$(self.$index.coordinate()),*]
            }
        }
    )*};
}

tuples! {
    0: ;
    2: A 0 B 1;
    3: A 0 B 1 C 2;
    4: A 0 B 1 C 2 D 3;
    5: A 0 B 1 C 2 D 3 E 4;
}

/// Checks that `index` is below `size`, which is that of the axis `axis` out of `rank`.
#[track_caller]
pub(crate) fn check_index((index, is_signed): (Val<usize>, bool), size: Val<usize>, axis: usize, rank: usize) {
    let bound = if rank == 1 { "length".to_owned() } else { format!("axis {axis} of size") };
    let signed = index.cast::<isize>();
    let shown: &dyn crate::Show = if is_signed { &signed } else { &index };
    check(index.lt(size), "index {} is out of bounds for {} {}", &[shown, &bound, &size]);
}
