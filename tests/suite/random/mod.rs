//! Seeded random programs give the same answers on the device as on the host.
//!
//! `MOSAIC_FUZZ_SEED` and `MOSAIC_FUZZ_SCALE` turn each test into a longer search.

mod arithmetic;
mod numbers;
mod pipelines;
mod rearranged;
mod tiles;

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use mosaic::runtime::Stream;

use crate::hardening::random::{Random, rounds};
use crate::support;

/// Runs `check` for `count` seeds at the default scale, on every core, and then fails with all that went wrong.
fn check_programs(count: u64, check: fn(&Stream, &mut Random) -> anyhow::Result<()>) {
    check_seeds(rounds(count), |stream, _, random| check(stream, random));
}

/// The same for these seeds.
pub fn check_seeds(
    seeds: impl Iterator<Item = (u64, Random)> + Send,
    check: impl Fn(&Stream, u64, &mut Random) -> anyhow::Result<()> + Sync,
) {
    let (seeds, running) = (Mutex::new(seeds), Mutex::new(BTreeSet::new()));
    let next = || seeds.lock().unwrap().next();
    let work = |outcomes: mpsc::Sender<_>| {
        let stream = support::stream();
        while let Some((seed, mut random)) = next() {
            running.lock().unwrap().insert(seed);
            let outcome = check(&stream, seed, &mut random);
            running.lock().unwrap().remove(&seed);
            outcomes.send(outcome.map_err(|error| format!("seed {seed}: {error:#}"))).unwrap();
        }
    };
    let (mut count, mut failures) = (0, Vec::new());
    std::thread::scope(|scope| {
        let (sender, outcomes) = mpsc::channel();
        for sender in vec![sender; std::thread::available_parallelism().unwrap().get()] {
            scope.spawn(|| work(sender));
        }
        // A kernel that hangs stops every stream, so a search says how far it has come.
        loop {
            match outcomes.recv_timeout(Duration::from_secs(5)) {
                Ok(outcome) => {
                    count += 1;
                    failures.extend(outcome.err());
                    if count % 500 == 0 {
                        println!("{count} programs so far, of which {} differ", failures.len());
                    }
                }
                Err(RecvTimeoutError::Timeout) => {
                    println!("after {count} programs, waiting for {:?}", running.lock().unwrap())
                }
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
    });
    println!("{count} programs ran");
    assert!(failures.is_empty(), "{} of {count} differ:\n\n{}", failures.len(), failures.join("\n\n"));
}
