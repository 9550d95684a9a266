//! What tuning tells its user.

use std::fmt;
use std::io::{IsTerminal, Write};
use std::time::Duration;

use super::agree::Difference;
use crate::Error;
use crate::error::tune::TuneError;

/// What became of one candidate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// It agrees with the default, and a launch takes this long.
    Timed(Duration),
    /// It agrees, and was not timed: it is the only one that works, or this is the simulator.
    Agreed,
    /// Its grid was `None`.
    Declined,
    /// It could not be traced, compiled or loaded.
    NotCompiled(Error),
    /// The launch was refused, such as for too much shared memory.
    Refused(Error),
    /// It ran, and failed a check.
    Failed(Error),
}

impl Outcome {
    /// Its time, if it was timed.
    pub fn time(&self) -> Option<Duration> {
        if let Self::Timed(time) = self { Some(*time) } else { None }
    }

    /// Why it dropped out, if an error is the reason.
    pub fn error(&self) -> Option<&Error> {
        match self {
            Self::NotCompiled(error) | Self::Refused(error) | Self::Failed(error) => Some(error),
            _ => None,
        }
    }
}

/// One line.
impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Timed(time) => write!(f, "{:.1} µs", time.as_secs_f64() * 1e6),
            Self::Agreed => f.write_str("agrees"),
            Self::Declined => f.write_str("has no grid for these arguments"),
            Self::NotCompiled(_) => f.write_str("does not compile"),
            Self::Refused(_) => f.write_str("does not fit"),
            Self::Failed(_) => f.write_str("fails"),
        }?;
        self.error().map_or(Ok(()), |error| write!(f, ": {}", error.to_string().lines().next().unwrap_or_default()))
    }
}

/// The result of a tuning run. It prints as a table, with the best candidate first.
#[derive(Clone, Debug)]
pub struct Report {
    /// Each with its candidate's label.
    pub(super) outcomes: Vec<(String, Outcome)>,
    /// It is never empty.
    pub(super) ranking: Vec<usize>,
}

impl Report {
    /// The index of the configuration that won.
    pub fn best(&self) -> usize {
        self.ranking[0]
    }

    /// What became of each configuration, in their order.
    pub fn outcomes(&self) -> impl ExactSizeIterator<Item = &Outcome> {
        self.outcomes.iter().map(|(_, outcome)| outcome)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.outcomes.iter().map(|(label, _)| label.chars().count()).max().unwrap_or(0).min(100);
        let unranked = (0..self.outcomes.len()).filter(|index| !self.ranking.contains(index));
        let mut rows = self.ranking.iter().copied().chain(unranked).map(|index| &self.outcomes[index]);
        rows.try_for_each(|(label, outcome)| writeln!(f, "{label:width$}  {outcome}"))
    }
}

/// A part of a tuning run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// Compiling the candidates.
    Compile,
    /// Running each once, and comparing.
    Check,
    /// Timing them, in rounds. It ends early when there is a clear winner.
    Time,
    /// The run has ended, well or not.
    Done,
}

/// How far a tuning run has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The kernel's name.
    pub kernel: &'a str,
    /// What it is doing.
    pub step: Step,
    /// How many of the step's candidates or rounds are done.
    pub done: usize,
    /// How many there are.
    pub total: usize,
}

/// Keeps one line up to date on standard error, if that is a terminal, and takes it away at the end.
pub fn show_on_terminal(Progress { kernel, step, done, total }: Progress<'_>) {
    let line = match step {
        Step::Compile => format!("tuning {kernel}: compiling {done}/{total}"),
        Step::Check => format!("tuning {kernel}: checking {done}/{total}"),
        Step::Time => format!("tuning {kernel}: timing, round {done}/{total}"),
        Step::Done => String::new(),
    };
    if std::io::stderr().is_terminal() {
        let _ = write!(std::io::stderr(), "\r\x1b[K{line}");
    }
}

/// An error lists no more candidates than this.
const MOST_LISTED: usize = 8;

impl TuneError {
    pub(super) fn disagreement(
        kernel: &str,
        [first, other]: [&str; 2],
        element: &str,
        difference: &Difference,
    ) -> Self {
        let Difference { count, expected, got, .. } = difference;
        let message = format!(
            "its candidates disagree: {element} is {expected} with {first}, and {got} with {other}\n  \
             note: the number of elements that differ is {count}\n  \
             help: mend the one that is wrong; for rounding or scratch space, set `tolerance` or `ignore`"
        );
        Self::invalid(kernel, message)
    }

    pub(super) fn none_works(kernel: &str, outcomes: Vec<(String, Outcome)>) -> Self {
        if outcomes.is_empty() {
            return Self { message: "an autotuner needs at least one configuration".into(), cause: None };
        }
        let mut message = format!("no candidate of `{kernel}` works with these arguments");
        for (label, outcome) in outcomes.iter().take(MOST_LISTED) {
            message += &format!("\n  {label} {outcome}");
        }
        if outcomes.len() > MOST_LISTED {
            message += &format!("\n  and {} more", outcomes.len() - MOST_LISTED);
        }
        Self { message, cause: outcomes.iter().find_map(|(_, outcome)| outcome.error()).cloned().map(Box::new) }
    }
}
