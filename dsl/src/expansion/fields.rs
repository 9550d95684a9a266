//! Finds what to watch for a field of a `&mut` parameter, whose other fields may be borrowed meanwhile.
//!
//! A watch outlasts a call that may have the whole parameter. Only a struct's own field is still in its place then: what
//! `Deref` leads to may have been freed, as in a `Box`, or have become another variant, as in a `Cow`.

use std::ops::Deref;

use super::watch::ByState;
use super::watch::{Access, Reach};

/// The pointer of a `&mut` parameter that is never assigned. What it points to outlives the function.
pub struct Root<T: ?Sized>(*const T);

impl<T: ?Sized> Clone for Root<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: ?Sized> Copy for Root<T> {}

impl<T: ?Sized> Root<T> {
    pub fn of(parameter: &&mut T) -> Self {
        Self(pointer_of(parameter))
    }

    pub fn field<F: ?Sized>(self, field: *const F) -> Indirect<T, F> {
        Indirect(Direct(field, Whole(self)))
    }
}

/// The reference's own pointer, and not a reborrow, which the reference's next use would end.
pub(super) fn pointer_of<T: ?Sized>(reference: &&mut T) -> *const T {
    // SAFETY: a reference has the layout of a pointer.
    unsafe { std::ptr::from_ref(reference).cast::<*const T>().read() }
}

/// Tells by method lookup where the field lies. First comes a parameter that may lead to it through `Deref`.
pub struct Indirect<T: ?Sized, F: ?Sized>(Direct<T, F>);
/// Next comes one whose own field it is.
pub struct Direct<T: ?Sized, F: ?Sized>(*const F, Whole<T>);
/// Last comes one whose layout is not known.
pub struct Whole<T: ?Sized>(Root<T>);

impl<T: ?Sized, F: ?Sized> Deref for Indirect<T, F> {
    type Target = Direct<T, F>;

    fn deref(&self) -> &Direct<T, F> {
        &self.0
    }
}

impl<T: ?Sized, F: ?Sized> Deref for Direct<T, F> {
    type Target = Whole<T>;

    fn deref(&self) -> &Whole<T> {
        &self.1
    }
}

impl<T: Deref + ?Sized, F: ?Sized> Indirect<T, F> {
    pub fn reach(&self) -> ByState<'static, T> {
        self.0.1.reach()
    }
}

impl<T, F> Direct<T, F> {
    pub fn reach(&self) -> ByState<'static, F> {
        // Only a packed struct is less aligned than a field of it.
        if align_of::<T>() < align_of::<F>() {
            return Reach::checking(|site, trace| {
                if !site.birthplace.is_here(trace) {
                    trace.fail(format!(
                        "`{}` is packed, so a change to its field under a run-time condition or loop, or after a run-time \
                         jump, cannot be followed; copy the field to a `let` first",
                        site.name
                    ));
                }
            });
        }
        Reach::to(self.1.0.0.with_addr(self.0.addr()).cast(), Access::Mutable)
    }
}

impl<T: ?Sized> Whole<T> {
    pub fn reach(&self) -> ByState<'static, T> {
        Reach::to(self.0.0, Access::Mutable)
    }
}
