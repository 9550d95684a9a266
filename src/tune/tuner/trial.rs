//! One tuning run: compile the candidates, see that they agree, and time them.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use mosaic_abi::artifact::{Param, ParamType};
use mosaic_profiler::{Measurement, Method, measure};
use mosaic_runtime::{self as runtime, Arg, Grid, Kernel, Stream};

use super::{Grids, Tuner, is_refusal};
use crate::Result;
use crate::tune::stand_in::StandIn;
use crate::tune::{Outcome, Progress, Report, Step, TuneError, agree};

/// Every candidate is timed this often. After that, only those that may still win are.
const FIRST_ROUNDS: usize = 3;
const MOST_ROUNDS: usize = 21;
const STILL_IN_THE_RACE: f64 = 1.2;
/// A candidate that has run for this long is not timed again.
const ENOUGH: Duration = Duration::from_millis(250);

/// A candidate that has not dropped out.
struct Runner {
    index: usize,
    kernel: Kernel,
    grid: Grid,
    samples: Vec<Measurement>,
}

struct Trial<'a> {
    tuner: &'a Tuner,
    stream: &'a Stream,
    /// The user's arguments, with a stand-in for each that is written.
    args: Vec<Arg<'a>>,
    /// Each with its argument's position.
    stand_ins: &'a [(usize, StandIn<'a>)],
    outcomes: Vec<Outcome>,
}

pub fn run(tuner: &Tuner, stream: &Stream, grids: Grids<'_>, args: &[Arg<'_>]) -> Result<Report> {
    // A check that failed in the user's earlier work must not be blamed on a candidate.
    stream.synchronize()?;
    let written = args.iter().enumerate().filter_map(|(position, arg)| match arg {
        Arg::Tensor(view) if view.is_writable() && !view.shape().contains(&0) => Some((position, *view)),
        _ => None,
    });
    let stand_ins = written.map(|(position, view)| Ok((position, StandIn::new(stream, view)?)));
    let stand_ins = stand_ins.collect::<Result<Vec<_>>>()?;
    let mut args = args.to_vec();
    for (position, stand_in) in &stand_ins {
        args[*position] = stand_in.view()?.into();
    }
    let outcomes = vec![Outcome::Declined; tuner.candidates.len()];
    let mut trial = Trial { tuner, stream, args, stand_ins: &stand_ins, outcomes };
    let runners = trial.compile(grids);
    let mut runners = trial.check(runners)?;
    if runners.len() > 1 && !stream.device().is_simulator() {
        trial.time(&mut runners)?;
    }

    let labels = tuner.candidates.iter().map(|candidate| candidate.label.clone());
    let outcomes: Vec<_> = labels.zip(trial.outcomes).collect();
    if runners.is_empty() {
        return Err(TuneError::none_works(&tuner.name, outcomes).into());
    }
    let mut ranking: Vec<usize> = runners.iter().map(|runner| runner.index).collect();
    ranking.sort_by_key(|&index| outcomes[index].1.time());
    // These may suit other arguments of the class, which the faster ones do not.
    ranking.extend(
        (0..outcomes.len()).filter(|&index| matches!(outcomes[index].1, Outcome::Declined | Outcome::Refused(_))),
    );
    Ok(Report { outcomes, ranking })
}

impl Trial<'_> {
    fn show(&self, step: Step, done: usize, total: usize) {
        (self.tuner.progress)(Progress { kernel: &self.tuner.name, step, done, total });
    }

    fn compile(&mut self, grids: Grids<'_>) -> Vec<Runner> {
        let (candidates, next) = (&self.tuner.candidates, AtomicUsize::new(0));
        let wanted: Vec<(usize, Grid)> =
            (0..candidates.len()).filter_map(|index| Some((index, grids(index)?))).collect();
        // Only the winner's warnings matter, and it is loaded again.
        let quiet = self.tuner.engine.clone().on_warning(|_| {});
        let work = |sender: mpsc::Sender<_>| {
            while let Some(&(index, grid)) = wanted.get(next.fetch_add(1, Relaxed)) {
                let _ = sender.send((index, grid, candidates[index].load(&quiet)));
            }
        };
        let mut runners = Vec::new();
        self.show(Step::Compile, 0, wanted.len());
        thread::scope(|scope| {
            let (sender, receiver) = mpsc::channel();
            let start = |sender| thread::Builder::new().spawn_scoped(scope, move || work(sender)).is_ok();
            let threads = thread::available_parallelism().map_or(1, usize::from).min(wanted.len());
            if (0..threads).filter(|_| start(sender.clone())).count() == 0 {
                work(sender.clone());
            }
            drop(sender);
            for (done, (index, grid, loaded)) in receiver.into_iter().enumerate() {
                match loaded {
                    Ok(kernel) => runners.push(Runner { index, kernel, grid, samples: Vec::new() }),
                    Err(error) => self.outcomes[index] = Outcome::NotCompiled(error),
                }
                self.show(Step::Compile, done + 1, wanted.len());
            }
        });
        runners.sort_by_key(|runner| runner.index);
        runners
    }

    fn reset(&self) -> runtime::Result<()> {
        self.stand_ins.iter().try_for_each(|(_, stand_in)| stand_in.reset(self.stream))
    }

    fn launch(&self, runner: &Runner) -> runtime::Result<()> {
        // SAFETY: as for a launch on the user's arguments, since the stand-ins have their shapes and their values.
        unsafe { runner.kernel.launch(self.stream, runner.grid, &self.args) }
    }

    /// Takes a candidate out, unless the error is not its own or has ruined the context.
    fn drop_out(&mut self, runner: &Runner, error: runtime::Error) -> Result<()> {
        let is_own = error.kind() == mosaic_abi::ErrorKind::Fault || error.kernel().is_some();
        let is_own = is_own && error.status() != mosaic_abi::Status::INTERRUPTED;
        self.outcomes[runner.index] = match error {
            _ if is_refusal(&error) => Outcome::Refused(error.into()),
            _ if is_own && (!error.is_sticky() || self.stream.device().is_simulator()) => Outcome::Failed(error.into()),
            _ => {
                return Err(error
                    .with_note(format!("while trying {}", self.tuner.candidates[runner.index].label))
                    .into());
            }
        };
        Ok(())
    }

    /// The stand-ins whose contents must agree. Fails if a trial could write memory that has none.
    fn compared(&self, params: &[Param]) -> Result<Vec<usize>> {
        let position = |name: &String| {
            let named = params.iter().position(|param| param.name.as_ref() == Some(name));
            let found = named.or_else(|| name.parse().ok().filter(|&position| position < params.len()));
            found.ok_or_else(|| TuneError::invalid(&self.tuner.name, format!("it has no parameter `{name}` to ignore")))
        };
        let ignored = self.tuner.ignored.iter().map(position).collect::<Result<Vec<_>, _>>()?;
        let is_opaque = |&at: &usize| {
            matches!(
                (&params[at].ty, self.args.get(at)),
                (ParamType::Pointer, Some(Arg::Scalar(_))) | (_, Some(Arg::TensorMap(_)))
            )
        };
        if let Some(at) = (0..params.len()).filter(is_opaque).find(|at| !ignored.contains(at)) {
            let message = format!(
                "every trial could write your memory through {}; pass a tensor, or, if it is only read, say `ignore({at})`",
                Param::describe(params, at)
            );
            return Err(TuneError::invalid(&self.tuner.name, message).into());
        }
        Ok((0..self.stand_ins.len()).filter(|&at| !ignored.contains(&self.stand_ins[at].0)).collect())
    }

    /// Runs each once, and gives those that worked. The first of them sets what all must write.
    fn check(&mut self, runners: Vec<Runner>) -> Result<Vec<Runner>> {
        let (total, mut passed, mut expected) = (runners.len(), Vec::<Runner>::new(), Vec::new());
        for (done, runner) in runners.into_iter().enumerate() {
            self.show(Step::Check, done, total);
            let params = &runner.kernel.info().params;
            let compared = self.compared(params)?;
            self.reset()?;
            if let Err(error) = self.launch(&runner).and_then(|()| self.stream.synchronize()) {
                self.drop_out(&runner, error)?;
                continue;
            }
            for (nth, at) in compared.into_iter().enumerate() {
                let (position, stand_in) = &self.stand_ins[at];
                let (got, dtype) = (stand_in.download(self.stream)?, stand_in.view()?.dtype());
                let Some(first) = passed.first() else {
                    expected.push(got);
                    continue;
                };
                if let Some(difference) = agree::compare(dtype, &expected[nth], &got, self.tuner.tolerance) {
                    let name = params[*position].name.clone().unwrap_or_else(|| format!("argument {position}"));
                    let element = format!("{name}{:?}", stand_in.index(difference.at));
                    let labels = [first, &runner].map(|runner| self.tuner.candidates[runner.index].label.as_str());
                    return Err(TuneError::disagreement(&self.tuner.name, labels, &element, &difference).into());
                }
            }
            self.outcomes[runner.index] = Outcome::Agreed;
            passed.push(runner);
        }
        Ok(passed)
    }

    /// The candidates take turns, since a GPU slows down as it warms. Each launch starts from the user's values, so
    /// that a kernel that accumulates never sees others, and with none of them in the L2 cache.
    fn time(&mut self, runners: &mut Vec<Runner>) -> Result<()> {
        let mut flush = self.stream.zeros::<u32, 1>([self.stream.device().info().l2_bytes / 2])?;
        for round in 0..MOST_ROUNDS {
            self.show(Step::Time, round, MOST_ROUNDS);
            let least = |runner: &Runner| runner.samples.iter().map(|sample| sample.time).min().unwrap_or_default();
            let bar = runners.iter().map(least).min().unwrap_or_default().mul_f64(STILL_IN_THE_RACE);
            let is_due = |runner: &Runner| {
                (round < FIRST_ROUNDS || least(runner) <= bar)
                    && runner.samples.iter().map(|sample| sample.time).sum::<Duration>() < ENOUGH
            };
            if round >= FIRST_ROUNDS && runners.iter().filter(|runner| least(runner) <= bar).count() < 2 {
                break;
            }
            for runner in runners.iter_mut().filter(|runner| is_due(runner)) {
                self.reset()?;
                self.stream.fill(&mut flush, 0)?;
                match measure(self.stream, || self.launch(runner)) {
                    Ok(sample) => runner.samples.push(sample),
                    Err(error) => self.drop_out(runner, error)?,
                }
            }
            runners.retain(|runner| matches!(self.outcomes[runner.index], Outcome::Agreed));
        }
        for runner in runners {
            self.outcomes[runner.index] = median(&mut runner.samples).map_or(Outcome::Agreed, Outcome::Timed);
        }
        Ok(())
    }
}

/// Events stand in for CUPTI when a record is lost, and include the launch's latency, so they count only if all are theirs.
fn median(samples: &mut Vec<Measurement>) -> Option<Duration> {
    if samples.iter().any(|sample| sample.method == Method::Cupti) {
        samples.retain(|sample| sample.method == Method::Cupti);
    }
    samples.sort_by_key(|sample| sample.time);
    samples.get(samples.len() / 2).map(|sample| sample.time)
}
