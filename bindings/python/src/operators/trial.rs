//! What `bench/peers.py --sweep` needs to time each of an operator's configurations.

use std::cell::RefCell;

use mosaic::operator::{self, Runner};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

thread_local! {
    static ENTERED: RefCell<Vec<operator::Trial>> = const { RefCell::new(Vec::new()) };
}

/// In its `with` block, this thread's calls take the configurations of one rank.
#[pyclass(frozen, module = "mosaic")]
pub struct Trial(operator::Trial);

#[pymethods]
impl Trial {
    #[new]
    fn new(rank: usize) -> Self {
        Self(operator::Trial::new(rank))
    }

    fn candidates(&self) -> Vec<String> {
        self.0.candidates().to_vec()
    }

    fn __enter__(&self) {
        ENTERED.with_borrow_mut(|all| all.push(self.0.clone()));
    }

    #[pyo3(signature = (*_failure))]
    fn __exit__(&self, _failure: &Bound<'_, PyTuple>) {
        ENTERED.with_borrow_mut(Vec::pop);
    }
}

/// The runner for this thread's innermost trial, if it has one.
#[inline]
pub(super) fn trying(runner: &Runner) -> Option<Runner> {
    ENTERED.with_borrow(|all| all.last().map(|trial| runner.trying(trial)))
}
