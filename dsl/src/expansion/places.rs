//! Indexing and assignment.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Index, IndexMut};
use std::panic::Location;

use crate::ir::{Op, Value, loans, with};
use crate::memory::{BorrowedElement, check_index};
use crate::traced::{rebuilt, values_of};
use crate::{Coordinates, Int, IntoTraced, Layout, Number, Plain, StructTensor, Tensor, Traced, Val, Var};

/// The left side of an assignment that is not a `let mut` itself.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot assign to a `{Self}` here",
    note = "make it a `Var`, or write `comptime!(place = value)` to assign while the kernel is traced"
)]
pub trait Place {
    type Held: Traced;

    #[track_caller]
    fn read(&self) -> Self::Held;
    #[track_caller]
    fn write(&mut self, value: Self::Held);
}

impl<T: Traced> Place for Var<T> {
    type Held = T;

    fn read(&self) -> T {
        self.get()
    }

    fn write(&mut self, value: T) {
        self.store(&value);
    }
}

#[diagnostic::do_not_recommend]
impl<T: Traced> Place for T {
    type Held = T;

    fn read(&self) -> T {
        self.clone()
    }

    fn write(&mut self, value: T) {
        let (mut old, at) = (values_of(self).into_iter(), Location::caller());
        *self = value;
        self.visit(&mut |new| {
            *new = with(|trace| {
                trace.at = at;
                trace.overwrite(std::ptr::from_ref(new).addr(), old.next().unwrap_or(*new), *new)
            });
        });
    }
}

#[track_caller]
pub fn assign<P: Place>(place: &mut P, value: impl IntoTraced<Traced = P::Held>) {
    place.write(value.into_traced());
}

#[track_caller]
pub fn update<P: Place>(place: &mut P, change: impl FnOnce(&mut P::Held)) {
    let mut value = place.read();
    change(&mut value);
    place.write(value);
}

/// A temporary that `*` can read.
pub struct Loaded<T>(T);

impl<T> Deref for Loaded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// The way of indexing that is recorded. The ways keep the implementations apart, and rustc infers which one applies.
pub struct Traces;
/// Rust's own way, which gives an `Item`.
pub struct ByComptime<Item: ?Sized>(PhantomData<Item>);

/// `container[index]` is `*container.__at(index)`.
#[diagnostic::on_unimplemented(message = "`{Self}` cannot be indexed by `{I}`")]
pub trait At<I, Way = Traces> {
    type Item<'a>: Deref
    where
        Self: 'a,
        Way: 'a;

    #[track_caller]
    fn __at<'a>(&'a self, index: I) -> Self::Item<'a>
    where
        Way: 'a;
}

/// The same where it is changed in place.
#[diagnostic::on_unimplemented(message = "`{Self}` cannot be indexed by `{I}`")]
pub trait AtMut<I, Way = Traces> {
    type Item<'a>: DerefMut
    where
        Self: 'a,
        Way: 'a;

    #[track_caller]
    fn __at_mut<'a>(&'a mut self, index: I) -> Self::Item<'a>
    where
        Way: 'a;
}

/// The same where it is a method's receiver, which may change an array's element and only reads a tensor's.
#[diagnostic::on_unimplemented(message = "`{Self}` cannot be indexed by `{I}`")]
pub trait Receiver<I, Way = Traces> {
    type Item<'a>: Deref
    where
        Self: 'a,
        Way: 'a;

    #[track_caller]
    fn __receiver<'a>(&'a mut self, index: I) -> Self::Item<'a>
    where
        Way: 'a;
}

impl<T, I, Way> Receiver<I, Way> for [T]
where
    [T]: AtMut<I, Way>,
{
    type Item<'a>
        = <[T] as AtMut<I, Way>>::Item<'a>
    where
        T: 'a,
        Way: 'a;

    fn __receiver<'a>(&'a mut self, index: I) -> Self::Item<'a>
    where
        Way: 'a,
    {
        self.__at_mut(index)
    }
}

impl<T: Number, const N: usize, L: Layout, I: Coordinates<N>> Receiver<I> for Tensor<T, N, L> {
    type Item<'a> = Loaded<Val<T>>;

    fn __receiver<'a>(&'a mut self, index: I) -> Loaded<Val<T>>
    where
        Traces: 'a,
    {
        Loaded(self.load(index))
    }
}

/// `container[index] = value`
#[diagnostic::on_unimplemented(message = "`{Self}` cannot be indexed by `{I}`")]
pub trait Put<I, Way = Traces> {
    type Held;

    #[track_caller]
    fn __put(&mut self, index: I, value: Self::Held);
    #[track_caller]
    fn __update(&mut self, index: I, change: impl FnOnce(&mut Self::Held));
}

impl<T: Number, const N: usize, L: Layout, I: Coordinates<N>> At<I> for Tensor<T, N, L> {
    type Item<'a> = Loaded<Val<T>>;

    fn __at<'a>(&'a self, index: I) -> Loaded<Val<T>>
    where
        Traces: 'a,
    {
        Loaded(self.load(index))
    }
}

impl<T: Number, const N: usize, L: Layout, I: Coordinates<N>> Put<I> for Tensor<T, N, L> {
    type Held = Val<T>;

    fn __put(&mut self, index: I, value: Val<T>) {
        self.store(index, value);
    }

    fn __update(&mut self, index: I, change: impl FnOnce(&mut Val<T>)) {
        let mut value = self.load(index);
        change(&mut value);
        self.store(index, value);
    }
}

impl<S: Plain, const N: usize, I: Coordinates<N>> At<I> for StructTensor<S, N> {
    type Item<'a> = Loaded<S>;

    fn __at<'a>(&'a self, index: I) -> Loaded<S>
    where
        Traces: 'a,
    {
        Loaded(self.load(index))
    }
}

impl<S: Plain, const N: usize, I: Coordinates<N>> AtMut<I> for StructTensor<S, N> {
    type Item<'a> = BorrowedElement<'a, S, N>;

    fn __at_mut<'a>(&'a mut self, index: I) -> BorrowedElement<'a, S, N>
    where
        Traces: 'a,
    {
        self.borrow_element(index)
    }
}

impl<S: Plain, const N: usize, I: Coordinates<N>> Put<I> for StructTensor<S, N> {
    type Held = S;

    fn __put(&mut self, index: I, value: S) {
        self.store(index, value);
    }

    fn __update(&mut self, index: I, change: impl FnOnce(&mut S)) {
        update(&mut *self.borrow_element(index), change);
    }
}

impl<C: Index<I, Output = T> + ?Sized, I, T: ?Sized> At<I, ByComptime<T>> for C {
    type Item<'a>
        = &'a T
    where
        C: 'a,
        ByComptime<T>: 'a;

    fn __at<'a>(&'a self, index: I) -> Self::Item<'a>
    where
        ByComptime<T>: 'a,
    {
        &self[index]
    }
}

impl<C: IndexMut<I, Output = T> + ?Sized, I, T: ?Sized> AtMut<I, ByComptime<T>> for C {
    type Item<'a>
        = &'a mut T
    where
        C: 'a,
        ByComptime<T>: 'a;

    fn __at_mut<'a>(&'a mut self, index: I) -> Self::Item<'a>
    where
        ByComptime<T>: 'a,
    {
        &mut self[index]
    }
}

impl<C: IndexMut<I, Output = T> + ?Sized, I, T: Place> Put<I, ByComptime<T>> for C {
    type Held = T::Held;

    fn __put(&mut self, index: I, value: T::Held) {
        self[index].write(value);
    }

    fn __update(&mut self, index: I, change: impl FnOnce(&mut T::Held)) {
        update(&mut self[index], change);
    }
}

/// `if index == position { yes } else { no }`, so that an array stays in registers.
#[track_caller]
fn pick<T: Traced>(index: Val<usize>, position: usize, yes: &T, no: T) -> T {
    let (is_here, mut picked) = (index.eq(position), values_of(&no));
    for (no, yes) in picked.iter_mut().zip(values_of(yes)) {
        *no = Op::trusted("arith.select").operands([is_here.value, yes, *no]).result(yes.ty());
    }
    rebuilt(no, &picked)
}

#[track_caller]
fn gather<T: Traced, I: Int>(items: &[T], index: Val<I>) -> T {
    let index = index.cast();
    check_index((index, I::IS_SIGNED), Val::constant(items.len()), 0, 1);
    let mut chosen = super::reached(items.first()).clone();
    for (position, item) in items.iter().enumerate().skip(1) {
        chosen = pick(index, position, item, chosen);
    }
    chosen
}

/// An array's element at a run-time index, which is put back when this is dropped.
pub struct Picked<'a, T: Traced> {
    items: &'a mut [T],
    index: Val<usize>,
    item: T,
    before: Vec<Value>,
    region: usize,
    at: &'static Location<'static>,
}

impl<T: Traced> Deref for Picked<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.item
    }
}

impl<T: Traced> DerefMut for Picked<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.item
    }
}

impl<T: Traced> Drop for Picked<'_, T> {
    fn drop(&mut self) {
        if values_of(&self.item) == self.before {
            return;
        }
        loans::refuse_jump_since(self.region, self.at);
        for (position, item) in self.items.iter_mut().enumerate() {
            item.write(pick(self.index, position, &self.item, item.clone()));
        }
    }
}

/// Each has `Index`, so method lookup stops at it, and does not go on to the slice.
macro_rules! run_time_indices {
    ($([$($generics:tt)*] $C:ty;)*) => {$(
        impl<T: IntoTraced + Clone, I: Int, $($generics)*> At<Val<I>> for $C {
            type Item<'a> = Loaded<T::Traced> where T: 'a;

            fn __at<'a>(&'a self, index: Val<I>) -> Loaded<T::Traced> where Traces: 'a {
                Loaded(gather(&self.iter().cloned().map(T::into_traced).collect::<Vec<_>>(), index))
            }
        }

        impl<T: Traced, I: Int, $($generics)*> AtMut<Val<I>> for $C {
            type Item<'a> = Picked<'a, T> where T: 'a;

            fn __at_mut<'a>(&'a mut self, index: Val<I>) -> Picked<'a, T> where Traces: 'a {
                let item = gather(self, index);
                let (region, at) = (with(|trace| trace.region()), Location::caller());
                Picked { before: values_of(&item), item, items: self, index: index.cast(), region, at }
            }
        }

        impl<T: Traced, I: Int, $($generics)*> Put<Val<I>> for $C {
            type Held = T;

            fn __put(&mut self, index: Val<I>, value: T) {
                AtMut::<_, Traces>::__at_mut(self, index).write(value);
            }

            fn __update(&mut self, index: Val<I>, change: impl FnOnce(&mut T)) {
                update(&mut *AtMut::<_, Traces>::__at_mut(self, index), change);
            }
        }
    )*};
}

run_time_indices! {
    [] [T];
    [const N: usize] [T; N];
    [] Vec<T>;
}
