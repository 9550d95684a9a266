//! The compile worker: a process in which MLIR, LLVM and the assembler run.
//!
//! They abort, crash, leak, cannot be interrupted, and run destructors at exit. None of that can hurt a caller that
//! only sends a request and waits, and that can kill the worker. Each compile that runs at the same time has a worker of
//! its own, and an idle one serves the next.
//!
//! In the caller, [`call`] takes a [`Process`] from the [`pool`], which [`command`] has started. In the worker, [`entry`]
//! leads to [`serve`]. [`wire`] is what the two say to each other. A caller that links no LLVM starts a `prebuilt` worker.

#[cfg(feature = "llvm")]
mod command;
#[cfg(feature = "llvm")]
mod entry;
mod forms;
mod identity;
#[cfg(feature = "llvm")]
mod jobs;
#[cfg(feature = "llvm")]
mod last_words;
#[cfg(feature = "llvm")]
mod library;
mod pool;
#[cfg(not(feature = "llvm"))]
mod prebuilt;
mod process;
mod relay;
#[cfg(feature = "llvm")]
mod serve;
mod wire;

use std::time::{Duration, Instant};

use mosaic_abi::ErrorKind;
use mosaic_process::interrupt;

#[cfg(feature = "llvm")]
pub use self::entry::act_as_worker;
pub(crate) use self::identity::{Identity, identity};
#[cfg(feature = "llvm")]
pub(crate) use self::jobs::{Job, big_thread, panic_message, run_all};
#[cfg(feature = "llvm")]
pub(crate) use self::last_words::{abandon, note_step};
#[cfg(not(feature = "llvm"))]
use self::prebuilt as command;
use self::process::{Heard, Process};
#[cfg(feature = "llvm")]
pub(crate) use self::serve::{ask_caller, range};
pub(crate) use self::wire::Rewritten;
use self::wire::{Report, Request};
use crate::compiled::Answer;
use crate::options::Allowance;
use crate::{Error, Options, Result, Source, Stage};

/// How often the worker's memory is read, if it has a limit.
const WATCH_PERIOD: Duration = Duration::from_millis(5);

pub(crate) fn internal(message: impl Into<String>) -> Error {
    Error::new(Stage::Lower, ErrorKind::Internal, None, message)
}

pub(crate) fn unavailable(cause: impl std::fmt::Display) -> Error {
    Error::new(Stage::Parse, ErrorKind::Environment, None, format!("cannot start the compile worker: {cause}"))
}

fn over(limit: String) -> Error {
    Error::new(Stage::Lower, ErrorKind::Limit, None, format!("the compile was stopped at its {limit}"))
}

fn over_memory(bytes: usize) -> Error {
    over(format!("memory limit of {} MiB", bytes as f64 / f64::from(1 << 20)))
}

/// Has a worker compile `source`, or run only `passes` on it.
pub(crate) fn call(source: &Source, options: &Options, passes: Option<&str>) -> Result<Answer> {
    let (source, passes, wants_ranges) = (source.clone(), passes.map(str::to_owned), mosaic_ranges::is_heard());
    let request = Request { source, options: options.clone(), passes, wants_ranges };
    loop {
        let (mut process, is_new) = pool::take()?;
        let mut has_begun = false;
        let outcome = converse(&mut process, &request, &mut has_begun);
        process.relay.close_all();
        match outcome? {
            Some(answer) => {
                process.pass_on_output();
                // After a panic, nothing says what state LLVM is in.
                if !matches!(&answer, Err(error) if error.kind() == ErrorKind::Internal) {
                    pool::put(process);
                }
                return answer;
            }
            None if has_begun => return Err(process.explain_end()),
            None if is_new => return Err(process.explain_failure_to_start()),
            // It has ended while it was idle.
            None => {}
        }
    }
}

/// Gives the worker's answer, or `None` if it has ended without one. After an `Err`, it must be killed.
fn converse(process: &mut Process, request: &Request, has_begun: &mut bool) -> Result<Option<Result<Answer>>> {
    let Allowance { time, bytes } = request.options.allowance;
    let period = if bytes.is_some() { WATCH_PERIOD } else { interrupt::PERIOD };
    // When the worker began, and the memory that it had then.
    let mut start: Option<(Instant, usize)> = None;
    process.send(request)?;
    loop {
        let left = time.zip(start).map(|(time, (start, _))| time.saturating_sub(start.elapsed()));
        let heard = process.listen(left.map_or(period, |left| left.min(period)))?;
        interrupt::check().map_err(Error::interrupted)?;
        if let Some((start, before)) = start {
            if let Some(time) = time.filter(|&time| start.elapsed() > time) {
                return Err(over(format!("time limit of {time:?}")));
            }
            if let Some(bytes) = bytes.filter(|&bytes| process.private_bytes().saturating_sub(before) > bytes) {
                return Err(over_memory(bytes));
            }
        }
        match heard {
            Heard::Nothing => {}
            Heard::End => return Ok(None),
            Heard::Report(report) => match *report {
                Report::Begun { private_bytes } => (*has_begun, start) = (true, Some((Instant::now(), private_bytes))),
                Report::Opened { thread, name } => process.relay.open(thread, name),
                Report::Closed { thread } => process.relay.close(thread),
                #[cfg(not(feature = "llvm"))]
                Report::RunPass { .. } => return Err(internal("there is no such pass")),
                #[cfg(feature = "llvm")]
                Report::RunPass { index, bytecode } => {
                    let pass = request.options.passes.get(index).ok_or_else(|| internal("there is no such pass"))?;
                    process.send(&pass.run(&bytecode))?;
                }
                Report::Done(answer) => return Ok(Some(answer)),
                Report::Lost(loss) => {
                    let output = process.take_text();
                    return Err(match bytes {
                        Some(bytes) if loss.is_out_of_memory(&output) => over_memory(bytes),
                        _ => loss.into_error(&output),
                    });
                }
            },
        }
    }
}
