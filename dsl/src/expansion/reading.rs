//! Tells whether a method or an operator can only read a place. A method's name alone does not say so.

use std::any::type_name;
use std::marker::PhantomData;
use std::ops::Deref;
use std::panic::RefUnwindSafe;

use super::destructors::is_foreign;
use super::ledger::Checked;
use super::state::has_a_cell;
use super::watch::Site;
use crate::ir::with;

/// What a method's name says of it.
#[derive(Clone, Copy, PartialEq)]
pub enum Reading {
    /// If it is a standard container's, it takes `&self` and gives no part of it.
    Measures,
    /// The same, but it may give a part.
    Lends,
    /// It takes `&self`, whose ever it is.
    Shared,
}

/// What is known of the type of a place.
pub struct Contents {
    name: &'static str,
    /// Whether rustc has found a cell in it, or something that may be one.
    is_doubted: bool,
}

/// Asks rustc for the [`Contents`], by method lookup.
pub struct Cells<T: ?Sized>(PhantomData<fn(&T)>, Contents);

impl<T: ?Sized> Cells<T> {
    pub fn of(place: *const T) -> Self {
        Self(PhantomData, Contents { is_doubted: true, ..Contents::of(place) })
    }
}

impl<T: RefUnwindSafe + ?Sized> Cells<T> {
    pub fn contents(&self) -> Contents {
        Contents { is_doubted: false, ..self.1 }
    }
}

impl<T: ?Sized> Deref for Cells<T> {
    type Target = Contents;

    fn deref(&self) -> &Contents {
        &self.1
    }
}

/// `name` without any of the `prefixes` at its start.
fn peeled<'a>(name: &'a str, prefixes: &[&str]) -> &'a str {
    prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)).map_or(name, |rest| peeled(rest, prefixes))
}

/// Whether a type's name has a type of the user's in it.
fn names_a_foreign_type(name: &str) -> bool {
    let mut paths = name.split(|letter: char| !letter.is_alphanumeric() && !"_:".contains(letter));
    paths.any(|path| path.contains("::") && is_foreign(path))
}

/// Whether the reading methods of this type are known to be the standard library's, or Mosaic's.
fn is_container(name: &str) -> bool {
    let name = peeled(name, &["&mut ", "&", "alloc::boxed::Box<", "alloc::rc::Rc<", "alloc::sync::Arc<"]);
    let path = name.split(['<', '>', '[', '(']).next().unwrap_or_default();
    let known = ["Vec", "VecDeque", "BTreeMap", "BTreeSet", "HashMap", "HashSet", "String", "Option", "Result"];
    path.rsplit_once("::")
        .is_none_or(|(_, last)| path.starts_with("mosaic_dsl::") || (!is_foreign(path) && known.contains(&last)))
}

impl Contents {
    /// Where rustc cannot be asked, so that the name is the only evidence.
    pub fn of<T: ?Sized>(_: *const T) -> Self {
        Self { name: type_name::<T>(), is_doubted: false }
    }

    pub fn contents(&self) -> Self {
        Self { ..*self }
    }

    fn may_have_a_cell(&self) -> bool {
        has_a_cell(self.name) || (self.is_doubted && names_a_foreign_type(self.name))
    }

    /// Whether nothing in it can be changed by the method, or through its result.
    pub fn is_only_read(&self, reading: Reading) -> bool {
        let cells = [
            "core::cell::Cell<",
            "core::cell::RefCell<",
            "core::cell::Ref<",
            "core::cell::once::OnceCell<",
            "std::sync::once_lock::OnceLock<",
            "std::thread::local::LocalKey<",
        ];
        let name = peeled(self.name, &["&mut ", "&"]);
        // Reading a cell gives what it holds, and not the cell.
        if let Some(held) = cells.iter().find_map(|cell| name.strip_prefix(cell)) {
            let held = held.strip_prefix(cells[0]).filter(|_| name.starts_with("std::thread::")).unwrap_or(held);
            return !has_a_cell(held) && !names_a_foreign_type(held);
        }
        match reading {
            Reading::Measures => is_container(name),
            Reading::Lends => is_container(name) && !self.may_have_a_cell(),
            Reading::Shared => !self.may_have_a_cell(),
        }
    }

    /// Comes before an operator, which is a call if the type is the user's. It is on the whole place, or on an element.
    #[track_caller]
    pub fn operand(&self, site: Site, is_whole: bool) -> Checked {
        if names_a_foreign_type(self.name) && (is_whole && self.name.starts_with("&mut ") || self.may_have_a_cell()) {
            with(|trace| {
                if !site.birthplace.is_here(trace) {
                    site.refuse_unseen(trace, self.name);
                }
            });
        }
        Checked
    }
}
