//! What only the simulator does. These tests use it whatever `MOSAIC_DEVICE` says, since most would hang or ruin a GPU.

mod addresses;
mod deadlocks;
mod device;
mod flags;
mod launches;
mod mutations;
mod patterns;
mod proxies;
mod ptx;
mod races;

use mosaic::Status;
use mosaic::runtime::{Device, Error, SimOptions, Stream};

use crate::conformance::Probe;

fn stream(seed: u64) -> Stream {
    Device::simulator(SimOptions::default().seed(seed)).stream().unwrap()
}

fn finding(probe: &Probe, seed: u64) -> Option<Error> {
    probe.run_on(&stream(seed)).err().map(|error| error.downcast().unwrap_or_else(|error| panic!("{error}")))
}

/// Asserts what is found on the default schedule, and that the same kind of thing is found on two others.
#[track_caller]
fn assert_finds(probe: Probe, status: Status, parts: &[&str]) {
    for seed in 0..3 {
        let error = finding(&probe, seed).unwrap_or_else(|| panic!("nothing was found with seed {seed}"));
        assert_eq!((error.status(), error.kernel()), (status, Some("probe")), "{error}");
        let missing = parts.iter().find(|part| seed == 0 && !error.to_string().contains(*part));
        assert_eq!(missing, None, "{error}");
    }
}

#[track_caller]
fn assert_clean(probe: Probe) {
    if let Some(error) = (0..3).find_map(|seed| finding(&probe, seed)) {
        panic!("{error}");
    }
}
