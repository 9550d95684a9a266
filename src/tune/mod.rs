//! Finding the fastest of a kernel's configurations on the GPU at hand. `docs/autotuning.md` is the guide.

mod agree;
mod class;
mod file;
mod report;
mod stand_in;
mod tuner;

use std::fmt::{self, Debug};
use std::marker::PhantomData;
use std::path::PathBuf;

use mosaic_dsl::IntoKernelDef;
use mosaic_lowering::Source;
use mosaic_runtime::{Arg, Grid, Stream};

use self::agree::Tolerance;
use self::class::Class;
pub use self::file::{Choice, TuningFile};
pub use self::report::{Outcome, Progress, Report, Step};
use self::tuner::{Candidate, Tuner, take_turn};
pub use crate::error::tune::TuneError;
use crate::{ArgList, Argument, Engine, Error, Result};

/// A kernel in several configurations `C`, which launches the one that is fastest for the shapes of its arguments.
/// Its run-time parameters are `S`, and any thread may use it.
pub struct Autotuner<C, S> {
    configs: Vec<C>,
    tuner: Tuner,
    signature: PhantomData<fn(S)>,
}

impl<C: Debug, S> Autotuner<C, S> {
    /// Traces `define` for each configuration, and compiles nothing yet. The first is the default, and the one that
    /// the others must agree with.
    pub fn new<K: IntoKernelDef<Signature = S>>(
        engine: &Engine,
        configs: impl IntoIterator<Item = C>,
        define: impl Fn(&C) -> K,
    ) -> Self {
        Self::with_code(engine, configs, |config| {
            let definition = define(config).into_kernel_def();
            let name = definition.name().to_owned();
            let source = definition.mlir().map(|text| Source::new(format!("{name}.mlir"), text));
            (name, source.map_err(Error::from))
        })
    }

    /// The same for MLIR: `source` gives a program with the kernel `name` in it.
    ///
    /// # Safety
    /// Each is as [`Kernel::from_untyped`](crate::Kernel::from_untyped) demands, with the grids that it is given.
    pub unsafe fn from_mlir(
        engine: &Engine,
        name: &str,
        configs: impl IntoIterator<Item = C>,
        source: impl Fn(&C) -> Source,
    ) -> Self {
        Self::with_code(engine, configs, |config| (name.to_owned(), Ok(source(config))))
    }

    fn with_code(
        engine: &Engine,
        configs: impl IntoIterator<Item = C>,
        code: impl Fn(&C) -> (String, Result<Source>),
    ) -> Self {
        let (configs, mut first_name) = (Vec::from_iter(configs), None);
        let candidate = |config| {
            let (name, source) = code(config);
            first_name.get_or_insert_with(|| name.clone());
            Candidate::new(format!("{config:?}"), source.map(|source| (name, source)))
        };
        let candidates: Vec<Candidate> = configs.iter().map(candidate).collect();
        let tuner = Tuner::new(engine, first_name.unwrap_or_default(), candidates);
        Self { configs, tuner, signature: PhantomData }
    }
}

impl<C, S> Autotuner<C, S> {
    /// Keeps its choices in this file, or with `None` only in memory.
    pub fn file(mut self, path: Option<PathBuf>) -> Self {
        self.tuner.file = path.map(TuningFile::new);
        self
    }

    /// Whether a launch may tune. If not, it uses the stored choice or the default. `MOSAIC_AUTOTUNE=0` does the same.
    pub fn tune_on_launch(mut self, may_tune: bool) -> Self {
        self.tuner.may_tune = may_tune;
        self
    }

    /// Lets a float differ from the default candidate's `x` by `relative * |x| + absolute`.
    pub fn tolerance(mut self, relative: f64, absolute: f64) -> Self {
        self.tuner.tolerance = Some(Tolerance { relative, absolute });
        self
    }

    /// Does not compare what is written to this parameter, such as scratch space or a list in no fixed order. Give its
    /// name, or its position as a number. A bare address or a tensor map is refused unless it is ignored.
    pub fn ignore(mut self, parameter: impl ToString) -> Self {
        self.tuner.ignored.push(parameter.to_string());
        self
    }

    /// Hands progress to `show`, in place of the line on a terminal. It must not launch through an autotuner.
    pub fn on_progress(mut self, show: impl Fn(Progress<'_>) + Send + Sync + 'static) -> Self {
        self.tuner.progress = Box::new(show);
        self
    }

    /// Its configurations, in the order of a [`Report`]'s outcomes.
    pub fn configs(&self) -> &[C] {
        &self.configs
    }

    /// Submits the best candidate to `stream`, and gives its configuration. `grid` gives a configuration's [`Grid`], or
    /// `None` if it does not suit these arguments.
    ///
    /// The first launch of a shape class with no stored choice tunes, and so blocks, unless the stream is being
    /// captured. Either way, the arguments see exactly one launch.
    #[inline]
    pub fn launch<G: Into<Option<Grid>>>(
        &self,
        stream: &Stream,
        grid: impl Fn(&C) -> G,
        arguments: impl Argument<S>,
    ) -> Result<&C> {
        self.submit(stream, None, grid, arguments)
    }

    /// Like [`launch`](Self::launch), with a class of your own in place of the shapes': each `class` has its own choice.
    #[inline]
    pub fn launch_in_class<G: Into<Option<Grid>>>(
        &self,
        stream: &Stream,
        class: &[usize],
        grid: impl Fn(&C) -> G,
        arguments: impl Argument<S>,
    ) -> Result<&C> {
        self.submit(stream, Some(class), grid, arguments)
    }

    /// Tunes now, even if there is a stored choice, and replaces that. It leaves the arguments as they are. `class` is as
    /// for [`launch_in_class`](Self::launch_in_class), or `None` for that of the shapes.
    pub fn tune<G: Into<Option<Grid>>>(
        &self,
        stream: &Stream,
        class: Option<&[usize]>,
        grid: impl Fn(&C) -> G,
        arguments: impl Argument<S>,
    ) -> Result<Report> {
        if stream.is_capturing()? {
            return Err(
                TuneError::invalid(&self.tuner.name, "a stream that is being captured cannot be tuned on").into()
            );
        }
        untyped(stream, arguments, |args| {
            let _turn = take_turn()?;
            self.tuner.tune(stream, Class::new(class, args), &|index| grid(&self.configs[index]).into(), args)
        })
    }

    #[inline]
    fn submit<G: Into<Option<Grid>>>(
        &self,
        stream: &Stream,
        class: Option<&[usize]>,
        grid: impl Fn(&C) -> G,
        arguments: impl Argument<S>,
    ) -> Result<&C> {
        let grids = |index: usize| grid(&self.configs[index]).into();
        let launched =
            untyped(stream, arguments, |args| self.tuner.launch(stream, Class::new(class, args), &grids, args));
        Ok(&self.configs[launched?])
    }
}

#[inline]
fn untyped<S, A: Argument<S>, T>(stream: &Stream, all: A, work: impl FnOnce(&[Arg<'_>]) -> Result<T>) -> Result<T> {
    let mut held = all.hold(stream)?;
    let mut list = ArgList::default();
    A::push(&mut held, &mut list);
    work(list.as_slice())
}

impl<C: Debug, S> Debug for Autotuner<C, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Autotuner").field(&self.tuner.name).field(&self.configs).finish()
    }
}
