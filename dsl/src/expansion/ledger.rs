//! Finds changes to a `#[comptime] let mut` under run-time control flow.
//!
//! A call may move the variable, so it cannot be looked at afterwards. It is compared at its next use instead, which is
//! the first that a change could mislead.

use std::any::type_name;
use std::hash::Hasher;
use std::marker::PhantomData;
use std::ops::Deref;
use std::panic::{Location, RefUnwindSafe, UnwindSafe};

use super::state::{Eye, Look, reaches_out};
use super::watch::Site;
use crate::flow::scope::Birthplace;
use crate::ir::{At, with};

/// The variable as it was before the latest use that only some threads make, or that they repeat.
pub(crate) struct Entry {
    before: Look,
    /// The first value that was made after it.
    first_value: usize,
    site: Site,
    at: At,
}

/// What is known of one such variable.
pub struct Ledger<T> {
    number: (u64, usize),
    birthplace: Birthplace,
    eye: Eye<T>,
    /// Whether it may hold a `&mut` or a cell.
    may_reach_out: bool,
}

impl<T> Clone for Ledger<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ledger<T> {}

/// What [`Ledger`]'s checks give, so that they can stand where a [`Watch`](super::Watch) does.
pub struct Checked;

impl Checked {
    pub fn after<R>(self, result: R) -> R {
        result
    }

    pub fn after_argument<R>(self, result: R) -> R {
        result
    }
}

impl<T> Ledger<T> {
    /// `is_inert` is nothing where rustc cannot be asked.
    pub fn new(eye: Eye<T>, is_inert: Option<bool>) -> Self {
        let number = with(|trace| {
            trace.ledgers.push(None);
            (trace.id, trace.ledgers.len() - 1)
        });
        let may_reach_out = is_inert == Some(false) || reaches_out(type_name::<T>());
        Self { number, birthplace: Birthplace::here(), eye, may_reach_out }
    }

    /// Comes before each use.
    pub fn check(self, value: &T) -> Checked {
        let entry = with(|trace| trace.ledgers.get_mut(self.number.1).filter(|_| trace.id == self.number.0)?.take());
        let Some(entry) = entry else { return Checked };
        let now = self.eye.snapshot(value);
        with(|trace| {
            let before = &entry.before;
            let mut values = before.values.iter().zip(&now.values);
            if before.comptime.finish() != now.comptime.finish()
                || !values.all(|(&old, &new)| trace.follows(old, new, |handle, _| handle >= entry.first_value))
            {
                trace.at = entry.at;
                entry.site.refuse_change(trace);
            }
            // This use may be an argument of the call that makes the change.
            if !self.birthplace.leads_here(trace) {
                trace.ledgers[self.number.1] = Some(entry);
            }
        });
        Checked
    }

    /// Comes before each use that may change it or what it borrows, whose birthplace the site has.
    #[track_caller]
    pub fn lend(self, value: &T, site: Site, may_be_mutable: bool) -> Checked {
        self.check(value);
        let (is_own, is_borrowed) = with(|trace| (!self.birthplace.leads_here(trace), !site.birthplace.is_here(trace)));
        if !(is_own || (is_borrowed && self.may_reach_out)) {
            return Checked;
        }
        let (before, at) = (self.eye.snapshot(value), Location::caller());
        with(|trace| {
            let reaches_out = if self.eye.is_exact { before.reaches_out } else { self.may_reach_out };
            match before.unseen.filter(|_| is_own && may_be_mutable).or(reaches_out.then(type_name::<T>)) {
                Some(ty) if !site.reads => site.refuse_unseen(trace, ty),
                _ => Site { birthplace: self.birthplace, ..site }.check_move::<T>(trace),
            }
            trace.lent.extend((reaches_out || (may_be_mutable && !site.reads)).then_some(self.birthplace));
            let first_value = trace.values.len();
            if let Some(entry) = trace.ledgers.get_mut(self.number.1).filter(|_| is_own && trace.id == self.number.0) {
                *entry = Some(Entry { before, first_value, site, at });
            }
        });
        Checked
    }

    /// Comes before an assignment to it, or to a part of it.
    #[track_caller]
    pub fn assign(self, site: Site, is_part: bool) {
        with(|trace| {
            if !self.birthplace.leads_here(trace) || (is_part && self.may_reach_out && !site.birthplace.is_here(trace))
            {
                site.refuse_change(trace);
            }
        });
    }
}

/// Tells by method lookup whether a type has neither a `&mut` nor a cell in it.
pub struct Inertness<T>(PhantomData<fn(&T)>);
/// Where it may have.
pub struct Doubt;

impl<T> Inertness<T> {
    pub fn of_type(ty: PhantomData<fn(&T)>) -> Self {
        Self(ty)
    }
}

impl<T: UnwindSafe + RefUnwindSafe> Inertness<T> {
    pub fn is_inert(&self) -> bool {
        true
    }
}

impl<T> Deref for Inertness<T> {
    type Target = Doubt;

    fn deref(&self) -> &Doubt {
        &Doubt
    }
}

impl Doubt {
    pub fn is_inert(&self) -> bool {
        false
    }
}
