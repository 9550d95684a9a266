use crate::{IntoVal, Val};

/// An index for each of `N` axes: a `usize` for one axis, and a tuple or an array of them for any number.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an index into a tensor of rank {N}",
    label = "expected one `usize` for each axis"
)]
pub trait Coordinates<const N: usize>: Copy {
    /// The indices.
    #[track_caller]
    fn coordinates(self) -> [Val<usize>; N];
}

#[diagnostic::do_not_recommend]
impl Coordinates<1> for usize {
    fn coordinates(self) -> [Val<usize>; 1] {
        [self.into_val()]
    }
}

#[diagnostic::do_not_recommend]
impl Coordinates<1> for Val<usize> {
    fn coordinates(self) -> [Val<usize>; 1] {
        [self]
    }
}

#[diagnostic::do_not_recommend]
impl<I: IntoVal<usize>, const N: usize> Coordinates<N> for [I; N] {
    fn coordinates(self) -> [Val<usize>; N] {
        self.map(I::into_val)
    }
}

macro_rules! tuples {
    ($($N:literal: $($I:ident $index:tt)*;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($I: IntoVal<usize>),*> Coordinates<$N> for ($($I,)*) {
            fn coordinates(self) -> [Val<usize>; $N] {
                [$(self.$index.into_val()),*]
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
