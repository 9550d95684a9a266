use std::ops::{Deref, DerefMut};
use std::panic::Location;

use crate::flow::scope::Birthplace;
use crate::ir::trace::Trace;
use crate::ir::{At, Value, with};
use crate::traced::{rebuilt, values_of};
use crate::{IntoTraced, Traced};

/// A run-time variable: what a `let mut` is in a kernel. It keeps its meaning across run-time branches and loops, so
/// it also serves for state in a struct. It costs nothing: the MLIR has only SSA values.
#[derive(Debug)]
pub struct Var<T> {
    template: T,
    trace: u64,
    slots: Vec<usize>,
    birthplace: Birthplace,
}

impl<T: Traced> Var<T> {
    /// A variable that starts as `initial`.
    #[track_caller]
    pub fn new(initial: impl IntoTraced<Traced = T>) -> Self {
        let template = initial.into_traced();
        let (values, birthplace) = (values_of(&template), Birthplace::here());
        with(|trace| {
            let declare = |value: Value| {
                let ty = trace.type_of(value);
                let slot = trace.slot_in(trace.region(), ty);
                trace.set(slot, value);
                slot
            };
            let slots = values.into_iter().map(declare).collect();
            Self { template, trace: trace.id, slots, birthplace }
        })
    }

    fn check_trace(&self, trace: &mut Trace) {
        if trace.id != self.trace {
            trace.fail("this variable was made outside the kernel that uses it");
        }
    }

    /// What it holds at this point.
    #[track_caller]
    pub fn get(&self) -> T {
        let values: Vec<Value> = with(|trace| {
            self.check_trace(trace);
            self.slots.iter().map(|&slot| trace.get(slot)).collect()
        });
        rebuilt(self.template.clone(), &values)
    }

    /// Assigns to it.
    #[track_caller]
    pub fn set(&self, value: impl IntoTraced<Traced = T>) {
        self.store(&value.into_traced(), &[]);
    }

    /// Sets each slot whose value is not the one in `unchanged`, so that a loop carries only what it changes.
    #[track_caller]
    pub(crate) fn store(&self, value: &T, unchanged: &[Value]) {
        let values = values_of(value);
        with(|trace| {
            self.check_trace(trace);
            if values.len() != self.slots.len() {
                trace.fail(format!("expected {} run-time values, and got {}", self.slots.len(), values.len()));
            }
            for (index, (&slot, value)) in self.slots.iter().zip(values).enumerate() {
                if unchanged.get(index) != Some(&value) {
                    trace.set(slot, value);
                }
            }
        });
    }

    /// What it holds, to be changed in place. The change is assigned when the result is dropped.
    #[track_caller]
    pub fn edit(&mut self) -> impl DerefMut<Target = T> {
        self.__lend()
    }

    /// [`Var::edit`] for a method call, whose arguments may read the variable.
    #[doc(hidden)]
    #[track_caller]
    pub fn __lend(&self) -> impl DerefMut<Target = T> {
        let (start, value) = (self.birthplace.moved_here(), self.get());
        Edit { var: self, before: values_of(&value), value, start, at: Location::caller() }
    }
}

struct Edit<'a, T: Traced> {
    var: &'a Var<T>,
    before: Vec<Value>,
    value: T,
    start: Birthplace,
    at: At,
}

impl<T: Traced> Deref for Edit<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: Traced> DerefMut for Edit<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T: Traced> Drop for Edit<'_, T> {
    fn drop(&mut self) {
        if values_of(&self.value) != self.before {
            with(|trace| {
                if !self.start.leads_here(trace) {
                    trace.at = self.at;
                    trace.fail(
                        "a thread can jump away before this borrow ends, and would lose what was changed through it; \
                         end the borrow in a block of its own",
                    );
                }
            });
            self.var.store(&self.value, &self.before);
        }
    }
}
