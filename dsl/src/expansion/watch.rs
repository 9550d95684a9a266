//! Finds what a call under run-time control flow changes through a name from outside.
//!
//! The call runs once, while tracing, whatever the threads do. So the expansion takes a snapshot before it, and compares
//! afterwards. Run-time values that differ are [joined](crate::ir::writes), and any other change is refused.
//!
//! An expansion cannot know types, so it lets method lookup choose how to look: [`ByState`] has a method where its bound
//! holds, and otherwise derefs to the next best way.

use std::any::type_name;
use std::fmt::{Debug, Write};
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::Deref;
use std::panic::Location;

use super::destructors::may_drop_with_effects;
use super::state::{Eye, Look, State, bytes_at, has_a_cell, hides_something, reaches_out};
use crate::Traced;
use crate::flow::scope::Birthplace;
use crate::ir::trace::Trace;
use crate::ir::{At, with};
use crate::traced::values_of;

/// A use of a name.
#[derive(Clone, Copy)]
pub struct Site {
    pub name: &'static str,
    pub birthplace: Birthplace,
    /// Whether rustc may know too little of its type, as in generic code. Its name is then the only evidence.
    pub is_vague: bool,
    /// Whether the use moves it, unless it is `Copy`.
    pub moves: bool,
    /// Whether it is the receiver of a method that [only reads](super::Contents::is_only_read) it.
    pub reads: bool,
}

impl Site {
    pub(super) fn refuse_change(self, trace: &mut Trace) {
        trace.fail(format!(
            "`{}` is comptime, so it cannot change under a run-time condition or loop, or after a run-time \
             jump; keep run-time state in a plain `let mut` or a `Var`",
            self.name
        ));
    }

    fn refuse_change_at(self, at: At) {
        with(|trace| {
            trace.at = at;
            self.refuse_change(trace);
        });
    }

    fn refuse_lock(self, trace: &mut Trace) {
        trace.fail(format!(
            "`{0}` holds a lock, and what this changes in it under a run-time condition or loop cannot be followed; call it \
             outside, or through a reference, as after `let {0} = &{0};`",
            self.name
        ));
    }

    pub(super) fn refuse_unseen(self, trace: &mut Trace, ty: &str) {
        trace.fail(format!(
            "this may change `{}` under a run-time condition or loop, or after a run-time jump, and what changes in a \
             `{ty}` cannot be followed; use it outside, keep run-time state in a plain `let mut` or a `Var`, or mark a \
             struct of your own `#[device]` and derive `Debug` for its comptime parts",
            self.name
        ));
    }

    /// A value that is moved is dropped only by the threads that get here, and Rust would have the others drop it too.
    pub(super) fn check_move<T: ?Sized>(self, trace: &mut Trace) {
        if self.moves && may_drop_with_effects::<T>() && !self.birthplace.is_here(trace) {
            trace.fail(format!(
                "`{}` has a destructor, and may be moved under a run-time condition or after a run-time jump, so some threads \
                 would never drop it; use a reference or a clone here, and let it drop at the end of its block",
                self.name
            ));
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    /// The call may move it, so it can be looked at only before.
    Owned,
    Shared,
    Mutable,
    /// It is shared, and only its [private parts](super::Private) are of concern.
    SharedPrivately,
    /// The same for a local variable. The call may move it, so afterwards only its bytes can be looked at.
    OwnedPrivately,
}

/// What a name leads to. Only a name that leads to nothing that can change has no pointer.
pub struct Reach<'a, T: ?Sized> {
    target: Option<(*mut T, Access)>,
    check: fn(Site, &mut Trace),
    borrow: PhantomData<&'a ()>,
}

impl<'a, T: ?Sized> Reach<'a, T> {
    pub(super) const NOTHING: Self = Self { target: None, check: |_, _| (), borrow: PhantomData };

    /// Nothing to look at, but with a check of the use.
    pub(super) fn checking(check: fn(Site, &mut Trace)) -> ByState<'a, T> {
        ByState::new(Self { check, ..Self::NOTHING })
    }

    /// `pointer` must be aligned, and unless it is owned, lead to a `T` whatever a safe call does during `'a`. These do:
    ///
    /// - The target of a reference, or a name that is borrowed to be read. `'a` keeps it borrowed, so its owner can neither
    ///   move nor drop it, even if the call moves or reassigns the reference.
    /// - The target of a `&mut` parameter, or [its own field](super::Direct). A call can only put another `T` there.
    /// - A `mut self` that is `Copy`, and so is never moved.
    ///
    /// Nothing behind these is remembered: each snapshot finds the contents of a `Vec` or an `Option` anew.
    pub(super) fn to(pointer: *const T, access: Access) -> ByState<'a, T> {
        let check = if access == Access::Owned { Site::check_move::<T> } else { Self::NOTHING.check };
        ByState::new(Self { target: Some((pointer.cast_mut(), access)), check, borrow: PhantomData })
    }

    /// # Safety
    /// As for [`ByState::watch`].
    #[track_caller]
    pub(super) unsafe fn start(&self, eye: Eye<T>, site: Site) -> Watch<'a, T> {
        let (mut watch, name) = (Watch { watched: None, bytes: None, borrow: PhantomData }, type_name::<T>());
        with(|trace| (self.check)(site, trace));
        let Some((pointer, access)) = self.target else { return watch };
        if matches!(access, Access::SharedPrivately | Access::OwnedPrivately) {
            let is_moved = access == Access::OwnedPrivately && site.moves && name.contains("{{closure}}");
            if eye.is_exact || is_moved || !hides_something(name) || with(|trace| site.birthplace.is_here(trace)) {
                return watch;
            }
        }
        // SAFETY: it has just been reached through its name, and `Reach::to` is given only aligned pointers.
        let (before, at) = (eye.snapshot(unsafe { &*pointer }), Location::caller());
        match access {
            Access::OwnedPrivately => {
                if before.shows_a_lock && !site.reads {
                    with(|trace| site.refuse_lock(trace));
                }
                // SAFETY: as above, and the caller's promise.
                return unsafe { Bytes(pointer, PhantomData).watch(site) };
            }
            Access::SharedPrivately => {
                watch.watched = Some(Watched { pointer, access, eye, before, site, is_conditional: true, at });
                return watch;
            }
            _ => {}
        }
        let is_closure = name.ends_with("{{closure}}");
        let is_excused = |ty: &str| match access {
            Access::Mutable => site.reads || (site.is_vague && is_closure),
            Access::Shared => site.reads || (!has_a_cell(ty) && (site.is_vague || ty.contains("dyn "))),
            _ => !reaches_out(ty) && (site.is_vague || ty.contains("dyn ")),
        };
        let unseen = match access {
            Access::Owned if before.reaches_out || !eye.is_exact => Some(name),
            _ => before.unseen,
        };
        let is_conditional = with(|trace| {
            let is_cell = access == Access::Owned
                && name.starts_with("core::cell::")
                && !name.contains("Ref<")
                && !name.contains("RefMut<");
            let is_conditional =
                if is_cell { !site.birthplace.leads_here(trace) } else { !site.birthplace.is_here(trace) };
            match unseen.filter(|ty| is_conditional && !is_excused(ty)) {
                Some(_) if is_cell => site.refuse_change(trace),
                Some(ty) => site.refuse_unseen(trace, ty),
                None => {}
            }
            if access == Access::Mutable || before.reaches_out || unseen.is_some() {
                trace.lent.push(site.birthplace);
            }
            is_conditional
        });
        if access != Access::Owned {
            watch.watched = Some(Watched { pointer, access, eye, before, site, is_conditional, at });
        }
        watch
    }
}

/// A value of which only the bytes are watched.
pub struct Bytes<'a, T: ?Sized>(*const T, PhantomData<&'a ()>);

pub fn bytes_of<T: ?Sized>(value: &T) -> Bytes<'_, T> {
    Bytes(value, PhantomData)
}

/// A local variable need not stay borrowed.
pub fn bytes_of_local<T>(value: &T) -> Bytes<'static, T> {
    Bytes(value, PhantomData)
}

impl<'a, T: ?Sized> Bytes<'a, T> {
    /// # Safety
    /// As for [`ByState::watch`].
    #[track_caller]
    pub unsafe fn watch(self, site: Site) -> Watch<'a, T> {
        let (start, at) = (self.0.cast(), Location::caller());
        let is_wanted = hides_something(type_name::<T>()) && !with(|trace| site.birthplace.is_here(trace));
        // SAFETY: the caller's promise.
        let bytes = is_wanted.then(|| (start, unsafe { bytes_at(start, size_of_val(&*self.0)) }, site, at));
        Watch { watched: None, bytes, borrow: PhantomData }
    }
}

struct Watched<T: ?Sized> {
    pointer: *mut T,
    access: Access,
    eye: Eye<T>,
    before: Look,
    site: Site,
    is_conditional: bool,
    at: At,
}

/// A snapshot from before a call. It keeps what it watches borrowed.
pub struct Watch<'a, T: ?Sized> {
    watched: Option<Watched<T>>,
    bytes: Option<(*const u8, Vec<u8>, Site, At)>,
    borrow: PhantomData<&'a ()>,
}

impl<T: ?Sized> Watch<'_, T> {
    /// Ends it after the call that gave `result`.
    pub fn after<R>(self, result: R) -> R {
        if let Some((start, before, site, at)) = self.bytes
            // SAFETY: it is still borrowed, or is a local variable, whose memory lasts even if its value has been moved.
            && unsafe { bytes_at(start, before.len()) } != before
        {
            site.refuse_change_at(at);
        }
        if let Some(watched) = self.watched {
            if watched.is_conditional && may_drop_with_effects::<R>() && watched.can_change() {
                with(|trace| {
                    trace.at = watched.at;
                    trace.fail(format!(
                        "the result may borrow `{}`, and its destructor may change that under a run-time condition or \
                         loop; make it outside, or give it a closure that assigns to a `let mut`",
                        watched.site.name
                    ));
                });
            }
            watched.compare();
        }
        result
    }

    /// The same, where the result goes straight to another call, which no watch of this name may be around.
    pub fn after_argument<R>(self, result: R) -> R {
        if let Some(watched) = self.watched.as_ref().filter(|it| it.is_conditional && it.access == Access::Shared) {
            let name = type_name::<R>();
            if has_a_cell(name) && (name.contains('&') || name.contains("Iter<")) {
                with(|trace| {
                    trace.at = watched.at;
                    watched.site.refuse_unseen(trace, name);
                });
            }
        }
        self.after(result)
    }
}

impl<T: ?Sized> Watched<T> {
    /// Whether more than the device's memory can be changed through it.
    fn can_change(&self) -> bool {
        let name = type_name::<T>();
        match self.access {
            Access::Mutable => !self.site.reads && !name.starts_with("mosaic_dsl::memory::"),
            Access::SharedPrivately | Access::OwnedPrivately => false,
            _ => self.before.reaches_out || (!self.site.is_vague && !self.eye.is_exact && !name.contains("dyn ")),
        }
    }

    fn compare(self) {
        // SAFETY: an owned value is never watched, and any other is still there, as `Reach::to` explains.
        let (before, now) = (&self.before, self.eye.snapshot(unsafe { &*self.pointer }));
        let can_join = self.access == Access::Mutable && before.values.len() == now.values.len();
        let is_comptime_change =
            before.comptime.finish() != now.comptime.finish() || (!can_join && before.values != now.values);
        if is_comptime_change && self.is_conditional {
            self.site.refuse_change_at(self.at);
        }
        if is_comptime_change || before.values == now.values {
            return;
        }
        let mut before = before.values.iter().copied();
        // SAFETY: it is still there. Only `Access::Mutable` gets here, whose pointer is that of a `&mut` or a `mut self`,
        // and the call that changed it has returned.
        (self.eye.rewrite)(unsafe { &mut *self.pointer }, &mut |value| {
            if let Some(old) = before.next() {
                with(|trace| {
                    let address = std::ptr::from_ref(value).addr();
                    // An assignment in the call may have seen to it already.
                    if !trace.follows(old, *value, |_, write| write.address == address) {
                        trace.at = self.at;
                        *value = trace.overwrite(address, old, *value);
                    }
                });
            }
        });
    }
}

/// Whether the `Debug` text of a value of this type plainly does not show all of it.
fn leaves_something_out(name: &str, text: &str) -> bool {
    name.contains("{{closure}}") || [" .. }", " ..)", "(..)", " ..]", " ..}"].iter().any(|gap| text.contains(gap))
}

macro_rules! ways {
    ($($Way:ident($Next:ident) [$($bound:tt)*] $is_exact:literal $look:expr, $rewrite:expr;)*) => {$(
        pub struct $Way<'a, T: ?Sized>($Next<'a, T>);

        impl<'a, T: ?Sized> Deref for $Way<'a, T> {
            type Target = $Next<'a, T>;

            fn deref(&self) -> &$Next<'a, T> {
                &self.0
            }
        }

        impl<'a, T: $($bound)*> $Way<'a, T> {
            pub fn eye(&self) -> Eye<T> {
                Eye { look: $look, rewrite: $rewrite, is_exact: $is_exact }
            }

            /// Starts to watch it.
            ///
            /// # Safety
            /// It is there now. Unless it is [owned](Access::Owned), it is still there when the watch
            /// ends, and no call that has borrowed it is under way then.
            #[track_caller]
            pub unsafe fn watch(&self, site: Site) -> Watch<'a, T> {
                // SAFETY: the caller's promise.
                unsafe { self.start(self.eye(), site) }
            }
        }
    )*};
}

ways! {
    ByState(ByTraced) [State + ?Sized] true T::look, T::rewrite;
    ByTraced(ByDebug) [Traced] true |value, look| look.values.extend(values_of(value)), T::visit;
    ByDebug(Blindly) [Debug + ?Sized] false |value, look| {
        look.reaches_out |= reaches_out(type_name::<T>());
        let mut text = String::new();
        if write!(text, "{value:?}").is_err() || leaves_something_out(type_name::<T>(), &text) {
            look.unseen = Some(type_name::<T>());
        }
        look.shows_a_lock |= text.contains("Mutex {") || text.contains("RwLock {");
        text.hash(&mut look.comptime);
    }, |_, _| ();
    Blindly(Reach) [?Sized] false |value, look| {
        let name = type_name::<T>();
        let is_shared = name.starts_with('&') && !name.starts_with("&mut ");
        look.reaches_out |= reaches_out(name);
        if size_of_val(value) > 0 && (has_a_cell(name) || !(is_shared || name.contains("dyn core::ops::function"))) {
            look.unseen = Some(name);
        }
    }, |_, _| ();
}

impl<'a, T: ?Sized> ByState<'a, T> {
    pub(super) fn new(reach: Reach<'a, T>) -> Self {
        Self(ByTraced(ByDebug(Blindly(reach))))
    }

    /// For [`ByState::eye`] alone.
    pub fn of_type(_: PhantomData<fn(&T)>) -> Self {
        Self::new(Reach::NOTHING)
    }
}

/// Stands for the type of a value, which rustc may infer only later.
pub fn type_of<T: ?Sized>(_: &T) -> PhantomData<fn(&T)> {
    PhantomData
}
