//! Host functions that submit work to a stream, and the registry that finds them by name and platform.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use mosaic_abi::Status;
use mosaic_process::lock;

use crate::{Arg, Device, Error, Platform, Result, Stream};

/// Any error that a custom call's handler may return.
pub type HandlerError = Box<dyn std::error::Error + Send + Sync>;

type Handler = dyn Fn(&Stream, &[Arg<'_>]) -> Result<(), HandlerError> + Send + Sync;

/// A host function that submits work to a stream, such as a call into cuBLAS. Clones share its handler.
///
/// Its traits are part of it, so no look-up can find the call and miss them.
#[derive(Clone)]
pub struct CustomCall {
    name: Arc<str>,
    platform: Platform,
    why_not_recordable: Option<Arc<str>>,
    handler: Arc<Handler>,
}

impl CustomCall {
    /// A call that is not recordable until [`recordable`](Self::recordable) says so.
    pub fn new(
        name: &str,
        platform: Platform,
        handler: impl Fn(&Stream, &[Arg<'_>]) -> Result<(), HandlerError> + Send + Sync + 'static,
    ) -> Self {
        let why_not_recordable = Some("it was not marked recordable".into());
        Self { name: name.into(), platform, why_not_recordable, handler: Arc::new(handler) }
    }

    /// Promises that the handler only submits work to its stream, and the same work for the same arguments. A command
    /// buffer then runs it once, and replays what it submitted.
    pub fn recordable(self) -> Self {
        Self { why_not_recordable: None, ..self }
    }

    /// Says why the handler must run at each replay, for [`CommandBuffer::splits`](crate::CommandBuffer::splits).
    pub fn not_recordable(self, reason: &str) -> Self {
        Self { why_not_recordable: Some(reason.into()), ..self }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What it is written for.
    pub fn platform(&self) -> Platform {
        self.platform
    }

    /// Whether its work can be part of a graph.
    pub fn is_recordable(&self) -> bool {
        self.why_not_recordable.is_none()
    }

    pub(super) fn why_not_recordable(&self) -> Option<&str> {
        self.why_not_recordable.as_deref()
    }

    /// Runs it on `stream`, or records it if the stream is being recorded. The simulator stands in for a GPU, so it
    /// takes calls for either platform.
    pub fn call(&self, stream: &Stream, args: &[Arg<'_>]) -> Result<()> {
        let (device, Self { name, platform, .. }) = (stream.device(), self);
        if !device.is_simulator() && device.platform() != *platform {
            return Err(Error::invalid(format!(
                "the custom call `{name}` is for {platform}, and cannot run on {device:?}"
            )));
        }
        stream.admit(args)?;
        if stream.is_recording() {
            return stream.record_call(self, args);
        }
        match self.why_not_recordable() {
            Some(reason) if stream.is_capturing()? => {
                let message = format!("the custom call `{name}` cannot be part of another library's capture: {reason}");
                Err(Error::new(Status::STREAM_CAPTURE_UNSUPPORTED, message).with_remedy("call it outside the capture"))
            }
            _ => self.run(stream, args),
        }
    }

    pub(super) fn run(&self, stream: &Stream, args: &[Arg<'_>]) -> Result<()> {
        (self.handler)(stream, args).map_err(|error| {
            let error = error
                .downcast()
                .map_or_else(|other| Error::new(Status::CUSTOM_CALL_FAILED, other.to_string()), |own| *own);
            error.context(format_args!("in the custom call `{}`", self.name))
        })
    }
}

impl fmt::Debug for CustomCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_recordable() { "recordable custom call" } else { "custom call" };
        write!(f, "{kind} `{}` for {}", self.name, self.platform)
    }
}

/// A registry of custom calls, by name and platform. Any thread may use it, and it can be a `static`.
#[derive(Debug, Default)]
pub struct CustomCalls(Mutex<BTreeMap<(Arc<str>, Platform), CustomCall>>);

impl CustomCalls {
    /// An empty registry.
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// Adds a call. Fails if there is one of that name for that platform.
    pub fn register(&self, call: CustomCall) -> Result<()> {
        let (mut calls, key) = (lock(&self.0), (call.name.clone(), call.platform));
        if let Some(known) = calls.get(&key) {
            return Err(Error::invalid(format!("the {known:?} is registered already")));
        }
        calls.insert(key, call);
        Ok(())
    }

    /// The call of this name for this platform.
    pub fn find(&self, name: &str, platform: Platform) -> Result<CustomCall> {
        let calls = lock(&self.0);
        calls.get(&(name.into(), platform)).cloned().ok_or_else(|| {
            let known: Vec<String> = calls.keys().map(|(name, platform)| format!("`{name}` for {platform}")).collect();
            let message = format!("no custom call `{name}` is registered for {platform}");
            Error::new(Status::NOT_FOUND, message).with_note(format!("registered: [{}]", known.join(", ")))
        })
    }

    /// The call of this name that `device` runs. The simulator takes the one for the host, or else the one for CUDA.
    pub fn find_for(&self, name: &str, device: &Device) -> Result<CustomCall> {
        self.find(name, device.platform()).or_else(|error| self.find(name, Platform::Cuda).map_err(|_| error))
    }
}
