//! What a compile records about itself: times, listings and dumps. Several threads may share one.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use mosaic_abi::ErrorKind;

use crate::{Diagnostic, Error, Listing, Options, Result, Stage, worker};

#[derive(Default)]
pub(crate) struct Records {
    pub times: Vec<(String, Duration)>,
    /// Each with the index of the module that it is about.
    pub listings: Vec<(Listing, usize, String)>,
    pub diagnostics: Vec<Diagnostic>,
}

impl Records {
    fn add_time(&mut self, name: &str, time: Duration) {
        match self.times.iter_mut().find(|(known, _)| known == name) {
            Some((_, total)) => *total += time,
            None => self.times.push((name.to_owned(), time)),
        }
    }
}

pub(crate) struct Trace {
    pub options: Options,
    records: Mutex<Records>,
    dumps: AtomicUsize,
}

impl Trace {
    pub fn new(options: &Options) -> Self {
        Self { options: options.clone(), records: Mutex::default(), dumps: AtomicUsize::new(0) }
    }

    pub fn records(&self) -> MutexGuard<'_, Records> {
        self.records.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work`, and adds its time to that of the stage `name`.
    pub fn timed<T>(&self, name: &'static str, work: impl FnOnce() -> T) -> T {
        worker::note_step(name);
        let (_range, start) = (worker::range(name), Instant::now());
        let result = work();
        self.records().add_time(name, start.elapsed());
        result
    }

    /// Takes over the times of another, and the diagnostics that this one lacks.
    pub fn absorb(&self, other: &Self) {
        let (mut own, Records { times, mut diagnostics, .. }) = (self.records(), std::mem::take(&mut *other.records()));
        times.into_iter().for_each(|(name, time)| own.add_time(&name, time));
        diagnostics.retain(|diagnostic| !own.diagnostics.contains(diagnostic));
        own.diagnostics.extend(diagnostics);
    }

    pub fn keep(&self, listing: Listing, module: usize, text: impl FnOnce() -> String) {
        if self.options.listings.contains(&listing) {
            let text = text();
            self.records().listings.push((listing, module, text));
        }
    }

    /// Writes a numbered file into the dump folder, if there is one.
    pub fn dump<T: AsRef<[u8]>>(&self, name: &str, contents: impl FnOnce() -> T) -> Result<()> {
        let Some(folder) = &self.options.dump_dir else { return Ok(()) };
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c), "_");
        let path = folder.join(format!("{:02}-{name}", self.dumps.fetch_add(1, Ordering::Relaxed)));
        std::fs::create_dir_all(folder).and_then(|()| crate::output::write_whole(&path, contents().as_ref())).map_err(
            |error| {
                Error::new(
                    Stage::Lower,
                    ErrorKind::Environment,
                    None,
                    format!("cannot write {}: {error}", path.display()),
                )
            },
        )
    }
}
