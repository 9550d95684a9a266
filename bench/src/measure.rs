//! Comparing two things fairly.

use std::time::{Duration, Instant};

use anyhow::Result;

const WARM_UP_ROUNDS: usize = 3;

pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    /// The ratio is only for comparison.
    None,
}

/// How long `work` takes by the host's clock.
pub fn timed(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    work().map(|()| start.elapsed())
}

/// The median seconds of each. They take turns at going first, so that drift in clocks and caches favours neither.
pub fn medians(rounds: usize, contenders: [&mut dyn FnMut() -> Result<Duration>; 2]) -> Result<[f64; 2]> {
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..WARM_UP_ROUNDS + rounds {
        for side in [round % 2, 1 - round % 2] {
            let time = contenders[side]()?;
            times[side].extend((round >= WARM_UP_ROUNDS).then_some(time));
        }
    }
    Ok(times.map(|mut times| times.select_nth_unstable(rounds / 2).1.as_secs_f64()))
}

/// Prints a ratio with what it was made of, and gives whether it meets its target.
pub fn report(name: &str, ratio: f64, target: Target, details: &str) -> bool {
    let (met, target) = match target {
        Target::AtLeast(least) => (ratio >= least, format!("at least {least:.2}")),
        Target::AtMost(most) => (ratio <= most, format!("at most {most:.2}")),
        Target::None => (true, "no target".to_owned()),
    };
    println!("{name:<44}{ratio:.3}  {}({target})  {details}", if met { "" } else { "MISSED " });
    met
}
