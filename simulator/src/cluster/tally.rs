//! Counts what a cluster's accesses cost. Lanes run one after another here, so the `n`th execution of a site by each lane of
//! a warp is taken for one request.

use std::collections::{HashMap, VecDeque};

use super::Cluster;
use crate::launch::Launch;
use crate::patterns::PatternKind;
use crate::place::{Home, Place};

/// The lane, the address and the size of each access of a request.
type Request = Vec<(usize, usize, usize)>;

#[derive(Default)]
struct Series {
    executions: [usize; 32],
    /// How many requests are complete, and those that are not.
    complete: usize,
    open: VecDeque<Request>,
    totals: [u64; 3],
}

/// A cluster's requests, by kind, site and warp.
#[derive(Default)]
pub(crate) struct Tally(HashMap<(PatternKind, u32, usize), Series>);

fn distinct(accesses: &[(usize, usize, usize)], unit: usize) -> Vec<usize> {
    let mut units: Vec<usize> =
        accesses.iter().flat_map(|&(_, at, bytes)| at / unit..(at + bytes).div_ceil(unit)).collect();
    units.sort_unstable();
    units.dedup();
    units
}

fn add_cost(totals: &mut [u64; 3], kind: PatternKind, mut request: Request) {
    totals[0] += 1;
    if kind == PatternKind::Uncoalesced {
        totals[1] += distinct(&request, 32).len() as u64;
        totals[2] += distinct(&request, 1).len().div_ceil(32) as u64;
        return;
    }
    // The banks serve 128 bytes at a time, so wide accesses go half a warp or a quarter of one at a time.
    let lanes = 128 / request[0].2.next_power_of_two().clamp(4, 128);
    request.sort_unstable();
    for phase in request.chunk_by(|a, b| a.0 / lanes == b.0 / lanes) {
        let (words, mut banks) = (distinct(phase, 4), [0; 32]);
        words.iter().for_each(|word| banks[word % 32] += 1);
        totals[1] += banks.into_iter().max().unwrap_or(0);
        totals[2] += words.len().div_ceil(32) as u64;
    }
}

impl Tally {
    pub fn finish(self, launch: &Launch<'_>) {
        for ((kind, site, _), Series { open, mut totals, .. }) in self.0 {
            open.into_iter().for_each(|request| add_cost(&mut totals, kind, request));
            let key = (kind, launch.kernel.info.name.clone(), launch.site(site).location.clone());
            launch.patterns.count(key, totals);
        }
    }
}

impl Cluster<'_> {
    /// Says whether the thread should now let the other lanes of its warp catch up.
    pub fn count_pattern(&mut self, thread: usize, site: u32, place: Place) -> bool {
        /// How far a lane gets ahead of the others before it waits, and before they are taken to be elsewhere.
        const LEAD: usize = 1024;
        const MOST_OPEN: usize = 4 * LEAD;
        let (kind, address) = match place.home {
            Home::Shared(_) if self.launch.options.bank_conflicts => (PatternKind::BankConflict, place.offset),
            Home::Global(_) if place.host as usize - place.offset == self.launch.region_buffer => return false,
            Home::Global(_) if self.launch.options.coalescing => (PatternKind::Uncoalesced, place.host as usize),
            _ => return false,
        };
        let (lane, warp) = (self.threads[thread].lane(), self.warp_key(thread));
        let series = self.tally.0.entry((kind, site, warp)).or_default();
        let index = series.executions[lane].saturating_sub(series.complete);
        series.executions[lane] = series.complete + index + 1;
        if index == series.open.len() {
            series.open.push_back(Request::new());
        }
        series.open[index].push((lane, address, place.bytes));
        if series.open[0].len() == 32 || series.open.len() > MOST_OPEN {
            add_cost(&mut series.totals, kind, series.open.pop_front().unwrap_or_default());
            series.complete += 1;
        }
        series.executions[lane].is_multiple_of(LEAD)
    }
}
