//! Choosing a candidate: from memory, from the file, or by a trial.

mod trial;

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock, RwLock};

use mosaic_abi::{ErrorKind, Status};
use mosaic_lowering::Source;
use mosaic_runtime::process::{self, Turn};
use mosaic_runtime::{self as runtime, Arg, Grid, Stream};
use sha2::{Digest, Sha256};

use super::{Choice, Class, Outcome, Progress, Report, Step, Tolerance, TuneError, TuningFile, report};
use crate::{Engine, Error, Result};

/// The candidates to try, by their indices, until one takes the arguments.
type Ranking = Arc<[usize]>;

/// The grid of the candidate with this index, or `None` if it does not suit the arguments.
pub type Grids<'a> = &'a dyn Fn(usize) -> Option<Grid>;

/// All that does not depend on the user's types.
pub struct Tuner {
    pub engine: Engine,
    pub name: String,
    pub candidates: Vec<Candidate>,
    /// A hash of the candidates and of how they are compiled. A stored choice holds only for the same one.
    fingerprint: String,
    pub file: Option<TuningFile>,
    pub may_tune: bool,
    pub tolerance: Option<Tolerance>,
    pub ignored: Vec<String>,
    pub progress: Box<dyn Fn(Progress<'_>) + Send + Sync>,
    chosen: RwLock<HashMap<Class, Ranking>>,
}

pub struct Candidate {
    pub label: String,
    /// The kernel's name, and its program.
    code: Result<(String, Source)>,
    loaded: OnceLock<runtime::Kernel>,
}

impl Candidate {
    pub fn new(label: String, code: Result<(String, Source)>) -> Self {
        Self { label, code, loaded: OnceLock::new() }
    }

    pub fn load(&self, engine: &Engine) -> Result<runtime::Kernel> {
        let (name, source) = self.code.as_ref().map_err(Error::clone)?;
        Ok(engine.load_source(source)?.kernel(name)?)
    }

    #[inline]
    fn kernel(&self, engine: &Engine) -> Result<&runtime::Kernel> {
        let keep = |kernel| {
            let _hold = process::hold_off_forks();
            self.loaded.get_or_init(|| kernel)
        };
        self.loaded.get().map_or_else(|| self.load(engine).map(keep), Ok)
    }
}

/// Two tunings at once would slow each other's candidates.
pub fn take_turn() -> runtime::Result<impl Sized> {
    static TURN: Turn = Turn::new();
    TURN.take().map_err(runtime::Error::interrupted)
}

/// Whether nothing was launched, because the grid or the arguments do not suit this candidate.
pub fn is_refusal(error: &runtime::Error) -> bool {
    let statuses =
        [Status::INVALID_ARGUMENT, Status::INVALID_VALUE, Status::INVALID_CLUSTER_SIZE, Status::NOT_SUPPORTED];
    statuses.contains(&error.status()) || error.kind() == ErrorKind::Limit && error.status() != Status::OUT_OF_MEMORY
}

fn fingerprint(engine: &Engine, candidates: &[Candidate]) -> String {
    let mut hash = Sha256::new_with_prefix(format!("{} {}", env!("CARGO_PKG_VERSION"), engine.options.describe_code()));
    for Candidate { label, code, .. } in candidates {
        hash.update(format!("{label:?}"));
        // A kernel that has only moved in its Rust file keeps its choices.
        let lines = code.iter().flat_map(|(_, source)| source.bytes().split_inclusive(|&byte| byte == b'\n'));
        let is_position = |line: &[u8]| line.starts_with(b"#at") && line.windows(7).any(|text| text == b" = loc(");
        lines.filter(|line| !is_position(line)).for_each(|line| hash.update(line));
    }
    format!("{:x}", hash.finalize())[..32].to_owned()
}

impl Tuner {
    pub fn new(engine: &Engine, name: String, candidates: Vec<Candidate>) -> Self {
        Self {
            engine: engine.clone(),
            name,
            fingerprint: fingerprint(engine, &candidates),
            candidates,
            file: TuningFile::usual(engine),
            may_tune: std::env::var_os("MOSAIC_AUTOTUNE").is_none_or(|value| value != "0"),
            tolerance: None,
            ignored: Vec::new(),
            progress: Box::new(report::show_on_terminal),
            chosen: RwLock::default(),
        }
    }

    /// Gives the index of the candidate that it launched.
    pub fn launch(&self, stream: &Stream, class: Class, grids: Grids<'_>, args: &[Arg<'_>]) -> Result<usize> {
        let ranking = self.known(&class).map_or_else(|| self.choose(stream, class, grids, args), Ok)?;
        let mut outcomes = Vec::new();
        for &index in ranking.iter() {
            let outcome = match grids(index).map(|grid| (grid, self.candidates[index].kernel(&self.engine))) {
                None => Outcome::Declined,
                Some((_, Err(error))) if error.kind() == ErrorKind::Interrupted => return Err(error),
                Some((_, Err(error))) => Outcome::NotCompiled(error),
                // SAFETY: the kernel checks its accesses, or the caller of `from_mlir` has vouched for it.
                Some((grid, Ok(kernel))) => match unsafe { kernel.launch(stream, grid, args) } {
                    Ok(()) => return Ok(index),
                    Err(error) if is_refusal(&error) => Outcome::Refused(error.into()),
                    Err(error) => return Err(error.into()),
                },
            };
            outcomes.push((self.candidates[index].label.clone(), outcome));
        }
        Err(TuneError::none_works(&self.name, outcomes).into())
    }

    #[inline]
    fn known(&self, class: &Class) -> Option<Ranking> {
        process::read(&self.chosen).get(class).cloned()
    }

    fn remember(&self, class: Class, ranking: Ranking) -> Ranking {
        process::write(&self.chosen).insert(class, ranking.clone());
        ranking
    }

    /// The ranking for a class that this autotuner has not chosen for yet.
    #[cold]
    fn choose(&self, stream: &Stream, class: Class, grids: Grids<'_>, args: &[Arg<'_>]) -> Result<Ranking> {
        let listed = || (0..self.candidates.len()).collect();
        if let Some(stored) = self.stored(&class) {
            return Ok(self.remember(class, stored));
        }
        if !self.may_tune {
            return Ok(self.remember(class, listed()));
        }
        if stream.is_capturing()? {
            // This is not remembered, so that a launch outside the capture still tunes.
            return Ok(listed());
        }
        let _turn = take_turn()?;
        if let Some(meanwhile) = self.known(&class).or_else(|| self.stored(&class)) {
            return Ok(self.remember(class, meanwhile));
        }
        match self.tune(stream, class.clone(), grids, args) {
            Ok(report) => Ok(report.ranking.into()),
            Err(Error::Runtime(error))
                if [Status::OUT_OF_MEMORY, Status::HOST_OUT_OF_MEMORY].contains(&error.status()) =>
            {
                self.warn(format_args!("there is no memory to tune with, so the default is used: {}", error.message()));
                Ok(self.remember(class, listed()))
            }
            Err(error) => Err(error),
        }
    }

    /// The file, unless this is the simulator, whose choices say nothing of a GPU.
    fn file_of_gpu(&self) -> Option<&TuningFile> {
        self.file.as_ref().filter(|_| !self.engine.device().is_simulator())
    }

    /// A choice with no ranking yet.
    fn blank_choice(&self, class: &Class) -> Choice {
        let info = self.engine.device().info();
        let gpu = format!("{} ({}, {} multiprocessors)", info.name, info.arch, info.multiprocessors);
        Choice::new(self.name.clone(), gpu, class.to_string(), self.fingerprint.clone())
    }

    fn stored(&self, class: &Class) -> Option<Ranking> {
        let wanted = self.blank_choice(class);
        // Whatever is wrong with the file is said when it is next written.
        let ranking = self.file_of_gpu()?.choices().ok()?.into_iter().rfind(|choice| choice.answers(&wanted))?.ranking;
        (!ranking.is_empty() && ranking.iter().all(|&index| index < self.candidates.len())).then(|| ranking.into())
    }

    pub fn tune(&self, stream: &Stream, class: Class, grids: Grids<'_>, args: &[Arg<'_>]) -> Result<Report> {
        let report = trial::run(self, stream, grids, args);
        (self.progress)(Progress { kernel: &self.name, step: Step::Done, done: 1, total: 1 });
        let report = report?;
        for (label, outcome) in &report.outcomes {
            if let Outcome::Failed(error) = outcome {
                self.warn(format_args!("the candidate {label} is left out, since it failed: {error}"));
            }
        }
        if let Some(file) = self.file_of_gpu() {
            let mut choice = self.blank_choice(&class);
            let (label, outcome) = &report.outcomes[report.best()];
            (choice.best, choice.ranking) = (label.clone(), report.ranking.clone());
            choice.nanoseconds = outcome.time().map(|time| time.as_nanos() as u64);
            let path = file.path().display();
            if let Err(error) = file.store(choice, |note| self.warn(note)) {
                self.warn(format_args!("the choice is not stored in {path}: {error}"));
            }
        }
        self.remember(class, report.ranking.as_slice().into());
        Ok(report)
    }

    fn warn(&self, message: impl fmt::Display) {
        (self.engine.warn)(&format!("warning: tuning `{}`: {message}", self.name));
    }
}
