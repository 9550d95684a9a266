//! Runs a call with another of its operator's configurations, so that a benchmark can check the operator's choice.

use std::fmt::Debug;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// Has each [`Plan::choose`](super::Plan::choose) take the candidate of one rank. Clones are the same trial.
#[derive(Clone, Debug)]
pub struct Trial {
    pub(super) id: u64,
    rank: usize,
    candidates: Arc<OnceLock<Vec<String>>>,
}

impl Trial {
    /// Rank 0 is the operator's own choice, which also stands in for a rank past the last.
    pub fn new(rank: usize) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self { id: NEXT.fetch_add(1, Relaxed), rank, candidates: Arc::default() }
    }

    /// Those of the first choice that was made under this trial, by their ranks.
    pub fn candidates(&self) -> &[String] {
        self.candidates.get().map_or(&[], Vec::as_slice)
    }

    pub(super) fn pick<C: Debug + PartialEq>(&self, best: C, others: Vec<C>) -> C {
        let mut all = vec![best];
        for other in others {
            if !all.contains(&other) {
                all.push(other);
            }
        }
        self.candidates.get_or_init(|| all.iter().map(|candidate| format!("{candidate:?}")).collect());
        all.swap_remove(if self.rank < all.len() { self.rank } else { 0 })
    }
}
