use std::any::Any;
use std::ffi::c_void;
use std::fmt;
use std::io::Write;
use std::str::FromStr;
use std::sync::{Arc, Mutex, Once};

use mosaic_abi::{Status, Target};
use mosaic_dialect::Feature;
use mosaic_process::lock;

use crate::backend::Backend;
use crate::cuda::Cuda;
use crate::limits::Clusters;
use crate::names::DeviceNames;
use crate::sim::Simulator;
use crate::unreported::Inboxes;
use crate::{AccessPattern, DeviceInfo, DriverInfo, Error, Platform, Result, SimOptions};

impl DeviceInfo {
    /// Describes a CUDA device without opening it, so this takes none of its memory.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Cuda::describe(ordinal)
    }
}

/// Which device to open. It parses from `auto`, `cuda`, `cuda:N` and `sim`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first GPU, or the simulator where there is no driver or no GPU.
    #[default]
    Auto,
    /// The GPU with this number.
    Cuda(usize),
    /// The simulator.
    Sim,
}

impl DeviceChoice {
    /// What `MOSAIC_DEVICE` says, or `Auto` if it is not set.
    pub fn from_env() -> Result<Self> {
        match std::env::var_os("MOSAIC_DEVICE").filter(|value| !value.is_empty()) {
            Some(value) => value.to_string_lossy().parse().map_err(|error: Error| error.context("MOSAIC_DEVICE")),
            None => Ok(Self::Auto),
        }
    }

    /// Turns `Auto` into the device that it stands for, without opening that device.
    pub fn resolve(self) -> Self {
        if self != Self::Auto {
            return self;
        }
        match DriverInfo::query().map_or_else(
            |error| error.status(),
            |driver| if driver.device_count == 0 { Status::NO_DEVICE } else { Status::OK },
        ) {
            status @ (Status::NO_DRIVER | Status::NO_DEVICE | Status::STUB_LIBRARY) => {
                static SAID: Once = Once::new();
                let line = format!("mosaic: no GPU ({status}), so kernels run on the simulator\n");
                SAID.call_once(|| drop(std::io::stderr().write_all(line.as_bytes())));
                Self::Sim
            }
            _ => Self::Cuda(0),
        }
    }
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let (name, ordinal) = lower.split_once(':').map_or((&*lower, None), |(name, ordinal)| (name, Some(ordinal)));
        let choice = match (name.parse(), ordinal) {
            (Ok(Platform::Cuda), _) => ordinal.unwrap_or("0").parse().ok().map(Self::Cuda),
            (Ok(Platform::Host), None) => Some(Self::Sim),
            _ => (lower == "auto").then_some(Self::Auto),
        };
        choice.ok_or_else(|| Error::invalid(format!("unknown device `{text}`; choose auto, cuda, cuda:N or sim")))
    }
}

/// A place where kernels run. Clones share it, and any thread may use it.
///
/// No call changes which CUDA context is current on the caller's thread.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    backend: Box<dyn Backend>,
    info: DeviceInfo,
    identity: usize,
    names: DeviceNames,
    inboxes: Inboxes,
    /// Zero until the driver has been asked.
    clusters: Mutex<Option<Clusters>>,
    /// It is dropped last.
    _owner: Owner,
}

/// What keeps a borrowed context or stream alive, if the borrower does.
pub(crate) type Owner = Option<Arc<dyn Send + Sync>>;

impl Device {
    /// Opens the device that `MOSAIC_DEVICE` names, or else [`DeviceChoice::Auto`].
    pub fn from_env() -> Result<Self> {
        Self::open(DeviceChoice::from_env()?)
    }

    /// Opens the chosen device.
    pub fn open(choice: DeviceChoice) -> Result<Self> {
        match choice {
            DeviceChoice::Auto => Self::open(choice.resolve()),
            DeviceChoice::Sim => Ok(Self::simulator(SimOptions::from_env()?)),
            DeviceChoice::Cuda(ordinal) => Self::cuda(ordinal),
        }
    }

    /// A simulated H100, which runs kernels on the CPU and checks what they do.
    pub fn simulator(options: SimOptions) -> Self {
        let simulator = Simulator::new(options);
        Self::new(simulator.info().clone(), DeviceNames::for_simulator(), Box::new(simulator), None)
    }

    /// Opens a GPU in its primary context, the one that the CUDA runtime, PyTorch and JAX use too.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Cuda::open(ordinal).map(|cuda| Self::from_cuda(cuda, None))
    }

    /// Works in a context that another library owns. Null stands for the calling thread's current context.
    ///
    /// # Safety
    /// `context` is null or a `CUcontext`, and that context outlives this device and all that is made from it.
    pub unsafe fn borrow_cuda(context: *mut c_void) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Cuda::borrow(context as usize) }.map(|cuda| Self::from_cuda(cuda, None))
    }

    pub(crate) fn from_cuda(cuda: Cuda, owner: Owner) -> Self {
        Self::new(cuda.info().clone(), DeviceNames::for_cuda(&cuda), Box::new(cuda), owner)
    }

    fn new(info: DeviceInfo, names: DeviceNames, backend: Box<dyn Backend>, _owner: Owner) -> Self {
        let (inboxes, clusters) = Default::default();
        Self(Arc::new(Inner { identity: backend.identity(), backend, info, names, inboxes, clusters, _owner }))
    }

    /// What errors, profiles and NVIDIA's tools call it, such as `mosaic cuda:0 (NVIDIA H100)`.
    pub fn name(&self) -> String {
        self.0.names.device.get()
    }

    /// Renames the GPU, also if another library opened it first.
    pub fn set_name(&self, name: &str) {
        self.0.names.device.set(name);
    }

    /// What errors, profiles and NVIDIA's tools call its context, such as `mosaic context on cuda:0`.
    pub fn context_name(&self) -> String {
        self.0.names.context.get()
    }

    /// Renames its context, also if that is borrowed.
    pub fn set_context_name(&self, name: &str) {
        self.0.names.context.set(name);
    }

    /// [`Platform::Host`] for the simulator, and [`Platform::Cuda`] for a GPU.
    pub fn platform(&self) -> Platform {
        if self.is_simulator() { Platform::Host } else { Platform::Cuda }
    }

    /// The facts about it.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// The most blocks that a cluster of any kernel can have: 1 before sm_90, and from 8 on it differs between GPUs of
    /// one architecture. The first call asks the driver.
    pub fn max_cluster_blocks(&self) -> Result<usize> {
        Ok(self.clusters()?.most_blocks)
    }

    /// How many clusters of 1 to 8 blocks run at once, if each block takes a whole multiprocessor. A cluster lies within
    /// one group of those, so larger ones leave some idle.
    pub fn resident_clusters(&self) -> Result<[usize; 8]> {
        Ok(self.clusters()?.resident)
    }

    fn clusters(&self) -> Result<Clusters> {
        if let Some(known) = *lock(&self.0.clusters) {
            return Ok(known);
        }
        let clusters = match self.as_cuda() {
            _ if !self.info().has(Feature::Clusters) => Clusters::estimated(1, self.info().multiprocessors),
            Some(cuda) => cuda.clusters()?,
            None => Clusters::estimated(mosaic_simulator::MAX_CLUSTER_BLOCKS, self.info().multiprocessors),
        };
        Ok(*lock(&self.0.clusters).insert(clusters))
    }

    /// What to compile for, so that the result runs here.
    pub fn target(&self) -> Target {
        let mut target = Target::from(self.info().arch);
        if let Some(simulator) = self.as_simulator() {
            (target.simulated, target.through_ptx) = (true, simulator.options().is_through_ptx());
        }
        target
    }

    /// Blocks until all work in its context is done, other libraries' too. It reports a check that has failed on any
    /// of its streams, even one that has been dropped.
    pub fn synchronize(&self) -> Result<()> {
        self.wait_for_all()?;
        self.take_any_fault()
    }

    /// The same, but it leaves failed checks to be reported later.
    #[doc(hidden)]
    pub fn wait_for_all(&self) -> Result<()> {
        crate::cuda::drop_released();
        self.backend().synchronize_device()
    }

    /// Whether it is the simulator.
    pub fn is_simulator(&self) -> bool {
        self.as_simulator().is_some()
    }

    /// The source lines whose accesses have wasted time since the last call, worst first. Only a simulator whose
    /// [`SimOptions`] ask for them finds any.
    pub fn take_access_patterns(&self) -> Vec<AccessPattern> {
        self.as_simulator().map_or_else(Vec::new, Simulator::take_patterns)
    }

    pub(crate) fn as_simulator(&self) -> Option<&Simulator> {
        (self.backend() as &dyn Any).downcast_ref()
    }

    /// What hooks call it, if it is a simulator.
    #[doc(hidden)]
    pub fn simulator_id(&self) -> Option<usize> {
        self.as_simulator().map(Simulator::id)
    }

    /// Gives `call`, which goes to another of NVIDIA's libraries, its `CUcontext` while that is current.
    #[doc(hidden)]
    pub fn within_cuda<T>(&self, call: impl FnOnce(usize) -> Result<T>) -> Option<Result<T>> {
        self.as_cuda().map(|cuda| cuda.within(|| call(cuda.context())))
    }

    /// Its `CUcontext`, if it is a CUDA device.
    pub fn cuda_context(&self) -> Option<*mut c_void> {
        self.as_cuda().map(|cuda| cuda.context() as *mut c_void)
    }

    pub(crate) fn as_cuda(&self) -> Option<&Cuda> {
        (self.backend() as &dyn Any).downcast_ref()
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }

    pub(crate) fn inboxes(&self) -> &Inboxes {
        &self.0.inboxes
    }

    #[doc(hidden)]
    #[inline]
    pub fn identity(&self) -> usize {
        self.0.identity
    }

    /// Fails unless `what`, which belongs to the device with the identity `owner`, can be used on this one.
    #[inline]
    pub(crate) fn check_owns(&self, what: &str, owner: usize) -> Result<()> {
        if owner == self.identity() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the {what} belongs to another device or context than `{}` of {self:?}",
            self.context_name()
        )))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`", self.name())
    }
}

#[test]
fn a_device_is_spelled_as_its_platform_is() {
    let parse = |text: &str| text.parse::<DeviceChoice>().ok();
    assert_eq!(["GPU", "cuda", "gpu:2"].map(parse), [0, 0, 2].map(|ordinal| Some(DeviceChoice::Cuda(ordinal))));
    assert_eq!(["cpu", "Host", "sim"].map(parse), [Some(DeviceChoice::Sim); 3]);
    assert_eq!(["tpu", "cpu:0", "cuda:", "auto:1"].map(parse), [None; 4]);
}
