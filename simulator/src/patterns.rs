//! Bank conflicts and uncoalesced accesses, by source line.

use std::collections::HashMap;
use std::fmt;
use std::sync::Mutex;

use mosaic_abi::artifact::Location;
use mosaic_process::lock;

use super::SimOptions;

/// How an access wastes time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum PatternKind {
    /// Lanes want different words of one bank of shared memory. The cost is in passes over the banks.
    BankConflict,
    /// A warp uses only part of the global memory that it fetches. The cost is in 32-byte sectors.
    Uncoalesced,
}

/// What a source line's accesses cost, and what they would in the best arrangement.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AccessPattern {
    /// What is wrong.
    pub kind: PatternKind,
    /// The kernel's name.
    pub kernel: String,
    /// Where the access is.
    pub location: Option<Location>,
    /// How many times a warp made it.
    pub requests: u64,
    /// What those requests cost.
    pub cost: u64,
    /// What they would cost at best.
    pub ideal: u64,
}

impl fmt::Display for AccessPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, requests, cost, ideal, .. } = self;
        if let Some(location) = &self.location {
            write!(f, "{location}: ")?;
        }
        let (what, unit) = match self.kind {
            PatternKind::BankConflict => ("bank conflicts", "passes"),
            PatternKind::Uncoalesced => ("uncoalesced access", "sectors"),
        };
        let ratio = *cost as f64 / *ideal as f64;
        write!(f, "kernel `{kernel}`: {what}, {ratio:.1}x: {requests} requests take {cost} {unit}, and need {ideal}")
    }
}

type Key = (PatternKind, String, Option<Location>);

/// The requests, cost and ideal cost of each line, over all of a device's launches.
#[derive(Default)]
pub struct Patterns(Mutex<HashMap<Key, [u64; 3]>>);

impl Patterns {
    pub(crate) fn count(&self, line: Key, totals: [u64; 3]) {
        lock(&self.0).entry(line).or_default().iter_mut().zip(totals).for_each(|(sum, part)| *sum += part);
    }

    /// Adds the kinds of `other` that `options` ask for.
    pub fn add(&self, other: &Self, options: SimOptions) {
        let is_wanted =
            |kind| if kind == PatternKind::BankConflict { options.bank_conflicts } else { options.coalescing };
        for (key, totals) in lock(&other.0).iter().filter(|(key, _)| is_wanted(key.0)) {
            self.count(key.clone(), *totals);
        }
    }

    /// The wasteful lines, worst first.
    pub fn take(&self) -> Vec<AccessPattern> {
        self.take_all().into_iter().filter(|pattern| pattern.cost > pattern.ideal).collect()
    }

    /// Those, and the lines that waste nothing.
    pub fn take_all(&self) -> Vec<AccessPattern> {
        let all = std::mem::take(&mut *lock(&self.0)).into_iter();
        let mut lines: Vec<AccessPattern> = all
            .map(|((kind, kernel, location), [requests, cost, ideal])| AccessPattern {
                kind,
                kernel,
                location,
                requests,
                cost,
                ideal,
            })
            .collect();
        lines.sort_by_cached_key(|it| (it.kind, std::cmp::Reverse(it.cost.saturating_sub(it.ideal)), it.to_string()));
        lines
    }
}
