//! How to look into a Rust value, to find what a call has changed in it.

use std::any::type_name;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::destructors::is_foreign;
use crate::ir::Value;
use crate::traced::values_of;
use crate::{Accumulator, Number, Scalar, Shared, Tensor, Tile, TileElement, Traced, Val, Var};

type Visitor<'a> = &'a mut dyn FnMut(&mut Value);

/// A snapshot.
#[derive(Default)]
pub struct Look {
    /// The run-time values, which can be joined.
    pub(super) values: Vec<Value>,
    /// All the rest, which must not change.
    pub(super) comptime: DefaultHasher,
    /// The type of a part that could not be seen.
    pub(super) unseen: Option<&'static str>,
    /// Whether a part can change something that lies elsewhere.
    pub(super) reaches_out: bool,
    pub(super) shows_a_lock: bool,
}

/// The paths in the name of a type.
fn paths(name: &str) -> impl Iterator<Item = &str> {
    let words = name.split(|letter: char| !letter.is_alphanumeric() && !"_:".contains(letter));
    words.filter(|word| *word == "dyn" || word.contains("::"))
}

/// Whether a value of this type may lead to state that its name does not show, other than through a `&mut`.
pub(super) fn hides_something(name: &str) -> bool {
    !name.starts_with("&mut ") && paths(name).any(is_foreign)
}

/// Whether its own bytes may be such state, and not the bookkeeping of a container.
fn is_opaque(name: &str) -> bool {
    !name.starts_with('&') && paths(name).find(|&path| path != "core::option::Option").is_some_and(is_foreign)
}

/// A copy of some memory, with its padding.
///
/// # Safety
/// It is allocated. It need not hold a value.
pub(super) unsafe fn bytes_at(start: *const u8, count: usize) -> Vec<u8> {
    unsafe extern "C" {
        fn memcpy(to: *mut u8, from: *const u8, count: usize) -> *mut u8;
    }
    let mut bytes = vec![0; count];
    // Rust cannot read padding. What a foreign function has written is initialised, unless the compiler knows which it is.
    let copy = std::hint::black_box(memcpy as unsafe extern "C" fn(_, _, _) -> _);
    // SAFETY: the caller's promise, and the vector has room.
    unsafe { copy(bytes.as_mut_ptr(), start, count) };
    bytes
}

/// Whether the name of a type shows that it can be changed through a shared reference, or hides whether it can.
pub(super) fn has_a_cell(name: &str) -> bool {
    let paths = ["core::cell::", "core::sync::atomic::", "std::sync::", "std::thread::local::"];
    let is_closure = |rest: &str| rest.split('(').next().is_some_and(|path| path.contains("core::ops::function::Fn"));
    paths.iter().any(|path| name.match_indices(path).any(|(at, _)| !name[at + path.len()..].starts_with("lazy")))
        || name.split("dyn ").skip(1).any(|rest| !is_closure(rest) && !rest.contains("::RefUnwindSafe"))
}

/// The same, or that it borrows something other than a tensor mutably.
pub(super) fn reaches_out(name: &str) -> bool {
    let is_harmless =
        |rest: &str| rest.starts_with("mosaic_dsl::memory::tensor::") || rest.starts_with("dyn core::ops::function");
    has_a_cell(name) || name.contains("Mut<") || !name.split("&mut ").skip(1).all(is_harmless)
}

/// A type whose run-time values can be told from its comptime parts.
#[diagnostic::on_unimplemented(
    message = "cannot tell what a run-time branch or loop changes in a `{Self}`",
    note = "write the variable's type where it is declared"
)]
pub trait State {
    /// Whether its methods change only the device's memory, or its variables.
    const IS_HANDLE: bool = false;

    fn look(&self, look: &mut Look);

    /// Visits the values that [`State::look`] lists.
    fn rewrite(&mut self, _visitor: Visitor<'_>) {}
}

macro_rules! traced {
    ($([$($generics:tt)*] $T:ty;)*) => {$(
        impl<$($generics)*> State for $T {
            fn look(&self, look: &mut Look) {
                look.values.extend(values_of(self));
            }

            fn rewrite(&mut self, visitor: Visitor<'_>) {
                self.visit(visitor);
            }
        }
    )*};
}

traced! {
    [T: Scalar] Val<T>;
    [T: TileElement] Tile<T>;
    [T: TileElement] Accumulator<T>;
    [T: Number, const N: usize] Shared<T, N>;
    [T: mosaic_abi::Element, const N: usize, L: crate::Layout, const W: bool] crate::SubTensor<'_, T, N, L, W>;
}

macro_rules! scalars {
    ($($T:ty)*) => {$(
        impl State for $T {
            fn look(&self, look: &mut Look) {
                self.to_ne_bytes().hash(&mut look.comptime);
            }
        }
    )*};
}
scalars!(i8 i16 i32 i64 isize u8 u16 u32 u64 usize f32 f64);

impl<T, const N: usize, L> State for Tensor<T, N, L> {
    const IS_HANDLE: bool = true;

    fn look(&self, look: &mut Look) {
        self.memref.hash(&mut look.comptime);
    }
}

impl<S, const N: usize> State for crate::StructTensor<S, N> {
    const IS_HANDLE: bool = true;

    fn look(&self, look: &mut Look) {
        self.bytes.look(look);
    }
}

impl State for crate::GridBarrier {
    const IS_HANDLE: bool = true;

    fn look(&self, look: &mut Look) {
        self.counter.look(look);
    }
}

impl<T> State for Var<T> {
    const IS_HANDLE: bool = true;

    fn look(&self, look: &mut Look) {
        self.slots.hash(&mut look.comptime);
    }
}

impl<T: State + ?Sized> State for &T {
    fn look(&self, look: &mut Look) {
        let mut inner = Look::default();
        T::look(self, &mut inner);
        (inner.values, inner.comptime.finish()).hash(&mut look.comptime);
        look.reaches_out |= inner.reaches_out;
    }
}

impl<T: State + ?Sized> State for &mut T {
    fn look(&self, look: &mut Look) {
        std::ptr::from_ref::<T>(self).addr().hash(&mut look.comptime);
        look.reaches_out |= !T::IS_HANDLE;
        T::look(self, look);
    }

    fn rewrite(&mut self, visitor: Visitor<'_>) {
        T::rewrite(self, visitor);
    }
}

macro_rules! sequences {
    ($([$($generics:tt)*] $T:ty;)*) => {$(
        impl<T: State, $($generics)*> State for $T {
            fn look(&self, look: &mut Look) {
                self.iter().len().hash(&mut look.comptime);
                self.iter().for_each(|item| item.look(look));
            }

            fn rewrite(&mut self, visitor: Visitor<'_>) {
                self.iter_mut().for_each(|item| item.rewrite(visitor));
            }
        }
    )*};
}

sequences! {
    [] [T];
    [const N: usize] [T; N];
    [] Vec<T>;
    [] Option<T>;
}

macro_rules! tuple {
    ($($T:ident $_U:ident $index:tt)*) => {
        impl<$($T: State),*> State for ($($T,)*) {
            fn look(&self, _look: &mut Look) {
                $(self.$index.look(_look);)*
            }

            fn rewrite(&mut self, _visitor: Visitor<'_>) {
                $(self.$index.rewrite(_visitor);)*
            }
        }
    };
}
crate::__for_each_tuple!(tuple);

/// The best way to look into a `T`.
pub struct Eye<T: ?Sized> {
    pub look: fn(&T, &mut Look),
    pub rewrite: fn(&mut T, Visitor<'_>),
    /// Whether it sees all that the `T` borrows.
    pub(super) is_exact: bool,
}

impl<T: ?Sized> Clone for Eye<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: ?Sized> Copy for Eye<T> {}

impl<T: ?Sized> Eye<T> {
    pub(super) fn snapshot(self, value: &T) -> Look {
        let mut look = Look::default();
        (self.look)(value, &mut look);
        if !self.is_exact && is_opaque(type_name::<T>()) {
            // SAFETY: the value is there.
            unsafe { bytes_at(std::ptr::from_ref(value).cast(), size_of_val(value)) }.hash(&mut look.comptime);
        }
        look
    }
}
