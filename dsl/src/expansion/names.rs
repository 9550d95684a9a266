//! Finds what a name leads to, for a [`Watch`](super::Watch).

use std::any::type_name;
use std::ops::Deref;
use std::panic::{RefUnwindSafe, UnwindSafe};

use super::fields::pointer_of;
use super::state::has_a_cell;
use super::watch::ByState;
use super::watch::{Access, Reach, Site};
use crate::ir::trace::Trace;

/// Tells what kind of name this is, by method lookup. First comes one that leads to nothing that can change: the two
/// auto traits fail for just those types that hold a `&mut` or a cell.
pub struct Inert<'s, T: ?Sized>(Reference<'s, T>);
/// Next comes a reference.
pub struct Reference<'s, T: ?Sized>(Owner<'s, T>);
/// Last comes any other value.
pub struct Owner<'s, T: ?Sized>(&'s T);

impl<'s, T: ?Sized> Inert<'s, T> {
    pub fn of(name: &'s T) -> Self {
        Self(Reference::of(name))
    }
}

impl<'s, T: ?Sized> Reference<'s, T> {
    pub fn of(name: &'s T) -> Self {
        Self(Owner(name))
    }
}

impl<'s, T: ?Sized> Deref for Inert<'s, T> {
    type Target = Reference<'s, T>;

    fn deref(&self) -> &Reference<'s, T> {
        &self.0
    }
}

impl<'s, T: ?Sized> Deref for Reference<'s, T> {
    type Target = Owner<'s, T>;

    fn deref(&self) -> &Owner<'s, T> {
        &self.0
    }
}

impl<T: UnwindSafe + RefUnwindSafe + ?Sized> Inert<'_, T> {
    pub fn reach(&self) -> ByState<'static, ()> {
        // Locks and atomics have the auto traits.
        let check = |site: Site, trace: &mut Trace| {
            site.check_move::<T>(trace);
            if has_a_cell(type_name::<T>()) && !site.reads && !site.birthplace.is_here(trace) {
                site.refuse_unseen(trace, type_name::<T>());
            }
        };
        Reach::checking(check)
    }

    pub fn reach_to_read(&self) -> ByState<'static, ()> {
        self.reach()
    }
}

impl<'a, T: ?Sized> Reference<'_, &'a mut T> {
    pub fn reach(&self) -> ByState<'a, T> {
        Reach::to(pointer_of(self.0.0), Access::Mutable)
    }

    pub fn reach_to_read(&self) -> ByState<'a, T> {
        self.reach()
    }
}

impl<'a, T: ?Sized> Reference<'_, &'a T> {
    pub fn reach(&self) -> ByState<'a, T> {
        Reach::to(*self.0.0, Access::Shared)
    }

    pub fn reach_to_read(&self) -> ByState<'a, T> {
        self.reach()
    }
}

impl<'s, T: ?Sized> Owner<'s, T> {
    pub fn reach(&self) -> ByState<'static, T> {
        Reach::to(self.0, Access::Owned)
    }

    /// For a method that takes `&self`.
    pub fn reach_to_read(&self) -> ByState<'s, T> {
        Reach::to(self.0, Access::Shared)
    }
}

/// Finds what a host function could change with no sign in any type: a private lock or atomic, a `Cell` in generic code, or
/// what a closure owns. By method lookup, first comes a reference.
pub struct Private<'s, T: ?Sized>(Local<'s, T>);
/// Last comes any other name.
pub struct Local<'s, T: ?Sized>(&'s T);

impl<'s, T: ?Sized> Private<'s, T> {
    pub fn of(name: &'s T) -> Self {
        Self(Local(name))
    }
}

impl<'s, T: ?Sized> Deref for Private<'s, T> {
    type Target = Local<'s, T>;

    fn deref(&self) -> &Local<'s, T> {
        &self.0
    }
}

impl<'a, T: ?Sized> Private<'_, &'a T> {
    pub fn reach(&self) -> ByState<'a, T> {
        Reach::to(*self.0.0, Access::SharedPrivately)
    }

    pub fn reach_closure(&self) -> ByState<'a, T> {
        self.reach()
    }
}

impl<'a, T: ?Sized> Private<'_, &'a mut T> {
    pub fn reach_closure(&self) -> ByState<'a, T> {
        Reach::to(pointer_of(self.0.0), Access::SharedPrivately)
    }
}

impl<T: ?Sized> Local<'_, T> {
    pub fn reach(&self) -> ByState<'static, T> {
        Reach::to(self.0, Access::OwnedPrivately)
    }

    pub fn reach_closure(&self) -> ByState<'static, T> {
        self.reach()
    }
}

/// A `mut self`, which is still there after any call if it is `Copy`.
pub struct Copied<T>(*const T, Moved);
/// Any other has only its [`Ledger`](super::Ledger).
pub struct Moved;

impl<T> Copied<T> {
    pub fn of(place: *const T) -> Self {
        Self(place, Moved)
    }
}

impl<T: Copy> Copied<T> {
    pub fn reach(&self) -> ByState<'static, T> {
        Reach::to(self.0, Access::Mutable)
    }
}

impl<T> Deref for Copied<T> {
    type Target = Moved;

    fn deref(&self) -> &Moved {
        &self.1
    }
}

impl Moved {
    pub fn reach(&self) -> ByState<'static, ()> {
        ByState::new(Reach::NOTHING)
    }
}
