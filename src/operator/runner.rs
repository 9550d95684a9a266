//! Runs operators on one device.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, RwLock};

use mosaic_runtime::{Arg, Device, Grid, RawView, Scratch, Stream, process};
use smallvec::SmallVec;

use super::error::invalid;
use super::kernels::{Code, Kernels};
use super::plan::Sink;
use super::recording::Recording;
use super::target::{Card, Clusters, Target, Tracer};
use super::{Args, Check, Error, NewTensor, Operand, Operator, Plan, Result, Trial, VECTOR_BYTES, Value};
use crate::pack::Sought;
use crate::{Arch, DType, Engine, Status};

/// Past this many plans, all are forgotten. Their kernels stay, so planning again takes microseconds.
const MOST_PLANS: usize = 4096;

/// All that a plan depends on.
type Key = SmallVec<[u64; 64]>;

/// The kernels and the plans of one device. Clones share them, and any thread may use it.
#[derive(Clone)]
pub struct Runner {
    shared: Arc<Shared>,
    most_multiprocessors: usize,
    is_warming_up: bool,
    trial: Option<Trial>,
}

struct Shared {
    engine: Engine,
    /// See [`Runner::for_library`].
    library: Option<&'static str>,
    /// What its packs were planned for, the best first.
    packed_archs: Vec<Arch>,
    kernels: Kernels,
    /// Those of the plans that were only described.
    texts: Kernels,
    plans: RwLock<HashMap<Box<[u64]>, Prepared, foldhash::fast::RandomState>>,
}

/// A call whose kernels are loaded. Submitting it does no set-up.
#[derive(Clone, Debug)]
pub struct Prepared(Arc<Ready>);

#[derive(Debug)]
struct Ready {
    recording: Recording,
    results: Vec<(usize, NewTensor<i64>)>,
}

/// Which of the results that a call was not given its caller will make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    /// None.
    Given,
    /// All that are returned, and each saved tensor whose bit is set. The first that the schema saves has the lowest.
    Returned(u32),
}

impl Runner {
    /// A runner that gets its kernels from `engine`, and runs on its device. This compiles nothing yet.
    pub fn new(engine: &Engine) -> Self {
        Self::for_library(engine, None)
    }

    /// The same for a library whose kernels a build may leave untraced. A pack then knows each by its name, its
    /// parameters, its configuration and `library`, which must change with any of the library's source.
    #[doc(hidden)]
    pub fn for_library(engine: &Engine, library: Option<&'static str>) -> Self {
        let shared = Shared {
            engine: engine.clone(),
            library,
            packed_archs: engine.planned_archs(),
            kernels: Kernels::default(),
            texts: Kernels::default(),
            plans: RwLock::default(),
        };
        Self { shared: Arc::new(shared), most_multiprocessors: usize::MAX, is_warming_up: false, trial: None }
    }

    /// The same runner, but it plans for at most this many multiprocessors.
    pub fn limited_to(&self, multiprocessors: usize) -> Self {
        Self { most_multiprocessors: multiprocessors.max(1), ..self.clone() }
    }

    /// The same runner, but a call also makes ready the kernels of calls with other sizes, where an operator has few, and
    /// compiles them all in parallel.
    pub fn warming_up(&self) -> Self {
        Self { is_warming_up: true, ..self.clone() }
    }

    /// The same runner, but its operators take the configurations that `trial` asks for.
    pub fn trying(&self, trial: &Trial) -> Self {
        Self { trial: Some(trial.clone()), ..self.clone() }
    }

    /// A runner like this one that shares no kernels with it, so that they are unloaded with its last clone.
    pub fn apart(&self) -> Self {
        Self::for_library(self.engine(), self.shared.library).limited_to(self.most_multiprocessors)
    }

    /// The engine that it gets its kernels from.
    pub fn engine(&self) -> &Engine {
        &self.shared.engine
    }

    /// Submits a call. `args` has its results too. One with the types, shapes, strides, alignments and scalars of an
    /// earlier call is only looked up and launched.
    pub fn call(&self, stream: &Stream, operator: &Operator, args: Args<'_>) -> Result<()> {
        self.call_in_order(stream, operator, &args.in_order(operator.schema())?)
    }

    /// The same, with a value for each of the schema's parameters.
    #[inline]
    pub fn call_in_order(&self, stream: &Stream, operator: &Operator, values: &[Value<Operand<'_>>]) -> Result<()> {
        let prepared = self.prepare(operator, values, Wanted::Given)?;
        operator.check_tensors(stream.device(), values)?;
        let address = |slot: usize| values[slot].tensor().map_or(0, |tensor| tensor.raw().address());
        // SAFETY: it was planned for these very tensors, which are on this device and do not overlap.
        unsafe { prepared.submit(stream, address, None) }
    }

    #[inline]
    fn key(&self, operator: &Operator, values: &[Value<Operand<'_>>], wanted: Wanted) -> Key {
        let wanted = if let Wanted::Returned(saved) = wanted { saved.into() } else { u64::MAX };
        let mode = self.trial.as_ref().map_or(0, |trial| trial.id) << 1 | u64::from(self.is_warming_up);
        let mut key = Key::from_slice(&[operator.id, self.most_multiprocessors as u64, wanted, mode]);
        values.iter().for_each(|value| describe(value, &mut key));
        key
    }

    /// What [`prepare`](Self::prepare) gives, if that takes no work.
    #[inline]
    pub fn find(&self, operator: &Operator, values: &[Value<Operand<'_>>], wanted: Wanted) -> Option<Prepared> {
        process::read(&self.shared.plans).get(self.key(operator, values, wanted).as_slice()).cloned()
    }

    /// Plans a call and loads its kernels. Of the tensors' addresses, only the alignment counts.
    pub fn prepare(&self, operator: &Operator, values: &[Value<Operand<'_>>], wanted: Wanted) -> Result<Prepared> {
        if let Some(known) = self.find(operator, values, wanted) {
            return Ok(known);
        }
        let (all, results) = operator.with_results(values, wanted)?;
        #[cfg(feature = "worker")]
        if self.is_warming_up && !self.engine().is_precompiled() {
            super::warm_up::compile_all(self.engine(), self.tracer()?, operator, &all)?;
        }
        let prepared = Prepared(Arc::new(Ready { recording: self.plan(operator, &all)?, results }));
        #[cfg(feature = "worker")]
        if let Some(recorder) = &self.engine().recorder {
            recorder.plan(self.shared.library, operator, &all, Some(self.loader().card().multiprocessors))?;
        }
        let mut plans = process::write(&self.shared.plans);
        if plans.len() >= MOST_PLANS {
            plans.clear();
        }
        plans.insert(self.key(operator, values, wanted).as_slice().into(), prepared.clone());
        Ok(prepared)
    }

    fn loader(&self) -> Loader<'_> {
        let arch = self.shared.packed_archs.first().copied().unwrap_or_else(|| self.engine().arch());
        Loader { runner: self, arch, is_direct: false }
    }

    /// Packs may be for different architectures, and the one that has this call's kernels decides.
    fn plan(&self, operator: &Operator, values: &[Value<Operand<'_>>]) -> Result<Recording> {
        let is_missing = |error: &Error| matches!(error, Error::Mosaic(crate::Error::Runtime(it)) if it.status() == Status::NO_BINARY_FOR_GPU);
        Recording::new(&self.loader(), operator, values).or_else(|error| {
            let mut others = self.shared.packed_archs.iter().skip(1).filter(|_| is_missing(&error));
            others
                .find_map(|&arch| Recording::new(&Loader { arch, ..self.loader() }, operator, values).ok())
                .ok_or(error)
        })
    }

    /// How much scratch memory a call needs. Unless the engine has a pack or a recorder, this only traces its kernels.
    pub fn scratch_bytes(&self, operator: &Operator, values: &[Value<Operand<'_>>]) -> Result<usize> {
        if self.engine().is_precompiled() {
            return Ok(self.prepare(operator, values, Wanted::Given)?.scratch_bytes());
        }
        Ok(Recording::new(&self.tracer()?, operator, values)?.scratch_bytes)
    }

    fn tracer(&self) -> Result<Tracer<'_>> {
        Ok(Tracer { card: self.loader().card(), clusters: self.loader().clusters()?, kernels: &self.shared.texts })
    }

    /// Runs `body` on a plan with no named arguments, whose launches take real views and go straight to `stream`. This
    /// serves calls that no schema describes, such as those with a closure's own parameters. Errors have this `name`.
    pub fn submit(
        &self,
        stream: &Stream,
        name: &'static str,
        body: impl FnOnce(&Plan<'_>) -> Result<()>,
    ) -> Result<()> {
        let target = Loader { is_direct: true, ..self.loader() };
        Plan::bare((&target, &Direct { stream, scratch: RefCell::default() }), Check(name), body)
    }
}

#[inline]
fn describe(value: &Value<Operand<'_>>, key: &mut Key) {
    match value {
        Value::None => key.push(0),
        &Value::Bool(flag) => key.push(1 | u64::from(flag) << 8),
        &Value::Int(number) => key.extend([2, number as u64]),
        Value::Float(number) => key.extend([3, number.to_bits()]),
        Value::Choice(name) => {
            key.push(4 | (name.len() as u64) << 8);
            key.extend(
                name.as_bytes().chunks(8).map(|bytes| bytes.iter().fold(0, |word, &it| word << 8 | u64::from(it))),
            );
        }
        &Value::DType(dtype) => key.push(5 | (dtype as u64) << 8),
        Value::Tensor(tensor) => {
            let view = tensor.raw();
            let (skew, rank) = (view.address() % VECTOR_BYTES as u64, view.shape().len() as u64);
            key.push(6 | (view.dtype() as u64) << 8 | skew << 16 | u64::from(view.is_writable()) << 24 | rank << 32);
            key.extend(view.shape().iter().map(|&size| size as u64));
            key.extend(view.strides().iter().map(|&stride| stride as u64));
        }
    }
}

/// A value for each of a schema's parameters, and the results among them that are to be made.
type WithResults<'a> = (Vec<Value<Operand<'a>>>, Vec<(usize, NewTensor<i64>)>);

impl Operator {
    /// Describes the wanted results that the call was not given.
    fn with_results<'a>(&self, values: &[Value<Operand<'a>>], wanted: Wanted) -> Result<WithResults<'a>> {
        let (mut all, mut results) = (values.to_vec(), Vec::new());
        if let Wanted::Returned(saved) = wanted {
            let metas: Vec<_> = values.iter().map(|value| value.with_tensor(|tensor| Some(tensor.meta()))).collect();
            let made = self.schema().wanted_results(&metas, saved)?;
            results.extend(made.into_iter().enumerate().filter_map(|(at, result)| Some((at, result?))));
        }
        for (at, result) in results.iter().filter(|(at, _)| !values[*at].is_given()) {
            let shape: Vec<_> = result.shape.iter().map(|&size| size as usize).collect();
            let strides: Vec<_> = result.strides.iter().map(|&stride| stride as isize).collect();
            all[*at] = Operand::described(result.dtype, &shape, &strides, 0).into();
        }
        Ok((all, results))
    }

    /// A value for each parameter, for a call that is only planned and so may lack its results.
    pub(crate) fn complete<'a>(&self, args: Args<'a>) -> Result<Vec<Value<Operand<'a>>>> {
        Ok(self.with_results(&args.in_order(self.schema())?, Wanted::Returned(0))?.0)
    }

    /// Fails unless all the tensors are on this device, and those that are written overlap no other.
    #[inline]
    pub fn check_tensors(&self, device: &Device, values: &[Value<Operand<'_>>]) -> Result<()> {
        let parameters = self.schema().parameters().iter().zip(values).enumerate();
        let tensors = || parameters.clone().filter_map(|(at, (it, value))| Some((at, it, value.tensor()?.raw())));
        for (at, parameter, view) in tensors() {
            let name = &parameter.name;
            view.check_device(device).map_err(|error| error.context(format_args!("{}: `{name}`", self.name)))?;
            let overlapping = || tensors().find(|(other, _, theirs)| *other != at && view.shares_bytes(theirs));
            if let Some((_, other, _)) = parameter.is_written().then(overlapping).flatten() {
                return Err(
                    Check(self.name).bad_layout(name, format_args!("is written, and overlaps `{}`", other.name))
                );
            }
        }
        Ok(())
    }
}

impl Prepared {
    /// How much scratch memory it needs.
    pub fn scratch_bytes(&self) -> usize {
        self.0.recording.scratch_bytes
    }

    /// The results that were [`Wanted`], whether given or not, each with its position among the schema's parameters.
    pub fn results(&self) -> &[(usize, NewTensor<i64>)] {
        &self.0.results
    }

    /// Submits its launches. `address` gives that of the tensor at a position among the schema's parameters. With no
    /// `scratch`, that memory comes from the stream.
    ///
    /// # Safety
    /// The tensors are as they were described, are on the stream's device, and overlap only where both are read. New
    /// results and `scratch` start at multiples of 16, and the latter has its bytes for this work alone.
    #[inline]
    pub unsafe fn submit(&self, stream: &Stream, address: impl Fn(usize) -> u64, scratch: Option<u64>) -> Result<()> {
        let mut own = stream.scratch::<u8, 1>([if scratch.is_some() { 0 } else { self.scratch_bytes() }])?;
        let scratch = scratch.unwrap_or_else(|| own.view_mut().address());
        // SAFETY: the caller's promise.
        let base = |slot: Option<usize>| unsafe { RawView::vouched(stream.device(), slot.map_or(scratch, &address)) };
        for launch in &self.0.recording.launches {
            // SAFETY: the same.
            let args: SmallVec<[_; 16]> = launch.args.iter().map(|arg| unsafe { arg.relocated(base) }).collect();
            launch_code(stream, &launch.code, launch.grid, &args)?;
        }
        Ok(())
    }
}

#[inline]
fn launch_code(stream: &Stream, code: &Code, grid: Grid, args: &[Arg<'_>]) -> Result<()> {
    match code {
        // SAFETY: it was traced, so it checks its accesses, and the runtime checks the arguments against its parameters.
        Code::Loaded(kernel) => unsafe { kernel.launch(stream, grid, args) }.map_err(Into::into),
        _ => Err(invalid("a kernel of this plan has not been loaded")),
    }
}

/// Plans for a runner's device, and loads the kernels there.
struct Loader<'a> {
    runner: &'a Runner,
    arch: Arch,
    /// Whether no operator stands for the plan, so that a recorder must be told of each kernel.
    is_direct: bool,
}

impl Target for Loader<'_> {
    fn card(&self) -> Card {
        let (engine, most) = (self.runner.engine(), self.runner.most_multiprocessors);
        let (all, is_precompiled) = (engine.device().info().multiprocessors, engine.is_precompiled());
        Card {
            arch: self.arch,
            multiprocessors: all.min(most),
            is_limited: most < all,
            is_precompiled,
            is_warming_up: self.runner.is_warming_up,
        }
    }

    fn kernels(&self) -> &Kernels {
        &self.runner.shared.kernels
    }

    fn make(&self, mut sought: Sought<'_>) -> crate::Result<Code> {
        sought.library = self.runner.shared.library;
        let kernel = self.runner.engine().load_sought(&sought);
        if self.is_direct {
            self.runner.engine().note(&sought)?;
        }
        kernel.map(Code::Loaded)
    }

    fn trial(&self) -> Option<&Trial> {
        self.runner.trial.as_ref()
    }

    fn clusters(&self) -> Result<Clusters> {
        let (card, device) = (self.card(), self.runner.engine().device());
        let most = if card.is_precompiled { card.portable_clusters().most_blocks } else { usize::MAX };
        Ok(Clusters { most_blocks: device.max_cluster_blocks()?.min(most), resident: device.resident_clusters()? })
    }
}

struct Direct<'a> {
    stream: &'a Stream,
    scratch: RefCell<Vec<Scratch<'a, u8>>>,
}

impl Sink for Direct<'_> {
    fn launch(&self, code: &Arc<Code>, grid: Grid, args: &[Arg<'_>]) -> Result<()> {
        launch_code(self.stream, code, grid, args)
    }

    fn scratch(&self, bytes: usize) -> Result<Operand<'_>> {
        let mut memory = self.stream.scratch([bytes])?;
        // SAFETY: it is kept until the plan that asked for it has ended.
        let all = unsafe { Operand::unbound(memory.view_mut().raw()).part(0, DType::U8, &[bytes], &[1]) };
        self.scratch.borrow_mut().push(memory);
        Ok(all)
    }

    fn scoped(&self, step: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let before = self.scratch.borrow().len();
        step()?;
        self.scratch.borrow_mut().truncate(before);
        Ok(())
    }
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Runner").field(self.engine()).finish()
    }
}
