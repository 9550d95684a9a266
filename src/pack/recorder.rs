//! Compiles kernels into a pack.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, Mutex};

use mosaic_abi::{Arch, Artifact, ErrorKind, Status};
use mosaic_dialect::{Feature, Features};
use mosaic_dsl::IntoKernelDef;
use mosaic_lowering::Options;
use mosaic_runtime::process::lock;

use super::file::{Entry, Index, Section};
use super::sought::Key;
use super::{Pack, Sought};
use crate::operator::{self, Args, Card, Code, Kernels, Operand, Operator, Recording, Target, Value};
use crate::{Cache, Result};

/// A call is planned for every even number of multiprocessors up to this, as that may decide its kernels.
const MOST_MULTIPROCESSORS: usize = 192;

/// Collects kernels for some targets, and makes a [`Pack`] of them. Clones share it, and any thread may use it.
#[derive(Clone)]
pub struct Recorder(Arc<Shared>);

struct Shared {
    /// The oldest architecture first.
    parts: Vec<Part>,
    cache: Arc<Cache>,
    libraries: Mutex<BTreeSet<&'static str>>,
}

/// What is recorded for one target.
struct Part {
    options: Options,
    kernels: Kernels,
    recorded: Mutex<Recorded>,
}

#[derive(Default)]
struct Recorded {
    has_plans: bool,
    by_code: BTreeMap<Key, Compiled>,
    /// The key of the code that each label stands for.
    labels: BTreeMap<Key, Key>,
}

#[derive(Clone)]
struct Compiled {
    /// Its label, or else its name.
    description: String,
    outcome: mosaic_lowering::Result<Arc<Artifact>>,
}

/// Plans for one target, and compiles what the plan asks for.
struct Planning<'a> {
    recorder: &'a Recorder,
    part: usize,
    card: Card,
    library: Option<&'static str>,
}

/// Whether code for `older` does as well on `arch` as its own would.
fn serves(older: &Artifact, arch: Arch) -> bool {
    let [theirs, own] = [older.arch, arch].map(Features::of);
    let shared_bytes = |kernel: &crate::artifact::KernelInfo| {
        kernel.resources.map(|resources| resources.shared_bytes + kernel.dynamic_shared_bytes)
    };
    older.arch.cubin_runs_on(arch.sm() / 10, arch.sm() % 10)
        && theirs.mma_kinds().eq(own.mma_kinds())
        && theirs.has(Feature::Fp8) == own.has(Feature::Fp8)
        && older.kernels().all(|(_, kernel)| shared_bytes(kernel).is_some_and(|bytes| bytes <= own.shared_bytes()))
}

/// Orders kernels so that neighbours compress well: those that differ only in their types are almost the same.
fn place(key: &Key, description: &str, artifact: &Artifact) -> impl Ord + Clone + use<> {
    let (declaration, config) = description.split_once(") ").unwrap_or((description, ""));
    let (name, types) = declaration.split_once('(').unwrap_or((declaration, ""));
    let is_simulated = artifact.modules.iter().any(|module| module.simulated.is_some());
    (artifact.arch.sm() / 10, [name, config, &artifact.arch.to_string(), types].map(str::to_owned), is_simulated, *key)
}

impl Recorder {
    /// One that compiles each kernel with each of `targets`, such as `[Arch::SM_80, Arch::SM_90A].map(Options::new)`.
    pub fn new(targets: impl IntoIterator<Item = Options>) -> Self {
        let part = |options| Part { options, kernels: Kernels::default(), recorded: Mutex::default() };
        let mut parts: Vec<_> = targets.into_iter().map(part).collect();
        parts.sort_by_key(|part| part.options.arch().sm());
        Self(Arc::new(Shared { parts, cache: Cache::shared(), libraries: Mutex::default() }))
    }

    /// Adds a kernel, as [`Engine::load`](crate::Engine::load) takes it. This needs no device.
    pub fn add_kernel(&self, kernel: impl IntoKernelDef) -> Result<()> {
        let text = kernel.into_kernel_def().__into_text();
        let sought = Sought::of(&text)?;
        (0..self.0.parts.len()).try_for_each(|part| self.add(part, &sought))
    }

    /// Adds the kernels of a call, on GPUs of every size. Its tensors may be [described](Operand::described), and its
    /// results left out. This needs no device.
    pub fn add_call(&self, operator: &Operator, args: Args<'_>) -> operator::Result<()> {
        self.plan(None, operator, &operator.complete(args)?, None)
    }

    /// The same on a GPU of one size, for an operator of a library. See `Runner::for_library`.
    #[doc(hidden)]
    pub fn add_library_call(
        &self,
        (library, multiprocessors): (&'static str, usize),
        operator: &Operator,
        args: Args<'_>,
    ) -> operator::Result<()> {
        let values = operator.complete(args)?;
        (0..self.0.parts.len())
            .try_for_each(|part| self.plan_part((part, multiprocessors), Some(library), operator, &values))
    }

    /// Plans a call for each target. `own` is the number of multiprocessors that it is known to get.
    pub(crate) fn plan(
        &self,
        library: Option<&'static str>,
        operator: &Operator,
        values: &[Value<Operand<'_>>],
        own: Option<usize>,
    ) -> operator::Result<()> {
        let sizes = || (2..=MOST_MULTIPROCESSORS).step_by(2).chain(own);
        let mut cards = (0..self.0.parts.len()).flat_map(|part| sizes().map(move |size| (part, size)));
        cards.try_for_each(|card| self.plan_part(card, library, operator, values))
    }

    fn plan_part(
        &self,
        (part, multiprocessors): (usize, usize),
        library: Option<&'static str>,
        operator: &Operator,
        values: &[Value<Operand<'_>>],
    ) -> operator::Result<()> {
        let Part { options, recorded, .. } = &self.0.parts[part];
        lock(recorded).has_plans = true;
        let card = Card::precompiled(options.arch(), multiprocessors);
        Recording::new(&Planning { recorder: self, part, card, library }, operator, values).map(drop)
    }

    /// Adds a kernel that has compiled for some device. A target that refuses it keeps the refusal.
    pub(crate) fn add_where_possible(&self, sought: &Sought<'_>) -> Result<()> {
        (0..self.0.parts.len()).try_for_each(|part| match self.add(part, sought) {
            Err(error) if matches!(error.kind(), ErrorKind::Limit | ErrorKind::Unsupported) => Ok(()),
            outcome => outcome,
        })
    }

    fn add(&self, part: usize, sought: &Sought<'_>) -> Result<()> {
        let (source, Shared { parts, cache, libraries }) = (sought.source()?, &*self.0);
        let (Part { options, recorded, .. }, key) = (&parts[part], sought.code_key().unwrap_or_default());
        let earlier = |other: &Part| {
            let artifact = lock(&other.recorded).by_code.get(&key)?.outcome.clone().ok()?;
            let is_alike = [&other.options, options].map(|it| it.clone().retargeted(Arch::default()));
            (is_alike[0] == is_alike[1] && !options.is_simulated() && serves(&artifact, options.arch()))
                .then_some(artifact)
        };
        let outcome = match parts[..part].iter().find_map(earlier).map_or_else(|| cache.compile(&source, options), Ok) {
            Err(error) if !matches!(error.kind(), ErrorKind::Limit | ErrorKind::Unsupported) => {
                return Err(error.into());
            }
            outcome => outcome,
        };
        let description = sought.label.clone().unwrap_or_else(|| sought.name.to_owned());
        if let Some(label) = sought.label_key() {
            lock(libraries).extend(sought.library);
            if *lock(recorded).labels.entry(label).or_insert(key) != key {
                let message = format!("two different kernels are both {description}; give one another configuration");
                return Err(mosaic_runtime::Error::invalid(message).into());
            }
        }
        lock(recorded).by_code.insert(key, Compiled { description, outcome: outcome.clone() });
        Ok(outcome.map(drop)?)
    }

    /// What the compiler has warned of, such as spills, each with its architecture and its kernel.
    pub fn warnings(&self) -> Vec<String> {
        let mut all = BTreeSet::new();
        for part in &self.0.parts {
            for Compiled { description, outcome } in lock(&part.recorded).by_code.values() {
                let Ok(artifact) = outcome else { continue };
                all.extend(
                    artifact.warnings.iter().map(|it| format!("{it}\n  note: for {}, {description}", artifact.arch)),
                );
            }
        }
        all.into_iter().collect()
    }

    /// The pack of all that has been added so far.
    pub fn finish(&self) -> Result<Pack> {
        let parts = self.0.parts.iter().map(|part| {
            let (recorded, arch, is_simulated) =
                (lock(&part.recorded), part.options.arch(), part.options.is_simulated());
            let section = Section { arch, is_simulated, has_plans: recorded.has_plans, entries: [].into() };
            (section, (recorded.by_code.clone(), recorded.labels.clone()))
        });
        let (mut sections, contents): (Vec<_>, Vec<_>) = parts.unzip();

        // Each artifact once, though several sections may share it.
        let mut distinct = BTreeMap::new();
        for (key, Compiled { description, outcome }) in contents.iter().flat_map(|(by_code, _)| by_code) {
            distinct.extend(outcome.iter().map(|artifact| (place(key, description, artifact), &**artifact)));
        }
        let positions: BTreeMap<_, _> = distinct.keys().cloned().zip(0..).collect();
        for (section, (by_code, labels)) in sections.iter_mut().zip(&contents) {
            let entry = |(key, Compiled { description, outcome }): (&Key, &Compiled)| match outcome {
                Ok(artifact) => (*key, Entry::Artifact(positions[&place(key, description, artifact)])),
                Err(error) if error.kind() == ErrorKind::Limit => (*key, Entry::OverLimit(error.to_string())),
                Err(error) => (*key, Entry::Unsupported(error.to_string())),
            };
            let mut entries: BTreeMap<_, _> = by_code.iter().map(entry).collect();
            let labelled = labels.iter().filter_map(|(label, code)| Some((*label, entries.get(code)?.clone())));
            entries.extend(labelled.collect::<Vec<_>>());
            section.entries = entries;
        }
        let artifacts: Vec<_> = distinct.into_values().collect();
        let libraries = lock(&self.0.libraries).iter().map(|&library| library.to_owned()).collect();
        let unwritable = |error| mosaic_runtime::Error::new(Status::INVALID_ARTIFACT, format!("cannot pack: {error}"));
        Ok(Pack::from_bytes(Index::write(libraries, sections, &artifacts).map_err(unwritable)?)?)
    }
}

impl Target for Planning<'_> {
    fn card(&self) -> Card {
        self.card
    }

    fn kernels(&self) -> &Kernels {
        &self.recorder.0.parts[self.part].kernels
    }

    fn make(&self, mut sought: Sought<'_>) -> Result<Code> {
        sought.library = self.library;
        self.recorder.add(self.part, &sought).map(|()| Code::Packed)
    }
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Recorder")
            .field(&self.0.parts.iter().map(|part| part.options.arch()).collect::<Vec<_>>())
            .finish()
    }
}
