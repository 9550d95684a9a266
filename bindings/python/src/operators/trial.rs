//! What `bench/sweep.py` needs to time each of an operator's configurations.

use std::cell::RefCell;

use mosaic::operator::{self, Runner};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

thread_local! {
    static CURRENT: RefCell<Option<operator::Trial>> = const { RefCell::new(None) };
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
        CURRENT.set(Some(self.0.clone()));
    }

    #[pyo3(signature = (*_failure))]
    fn __exit__(&self, _failure: &Bound<'_, PyTuple>) {
        CURRENT.set(None);
    }
}

/// The runner for this thread's trial, if it has one.
#[inline]
pub(super) fn trying(runner: &Runner) -> Option<Runner> {
    CURRENT.with_borrow(|trial| trial.as_ref().map(|trial| runner.trying(trial)))
}
