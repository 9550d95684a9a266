//! What a stream notes while it is being recorded, beside what the back end captures.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mosaic_abi::artifact::KernelInfo;
use mosaic_abi::{ErrorKind, Status};
use mosaic_process::lock;

use super::CustomCall;
use super::gate::{Gate, Pass};
use super::graph::Graph;
use super::owned_arg::OwnedArg;
use crate::backend::Capture;
use crate::memory::{KeptMemory, Strided};
use crate::release::give_back;
use crate::{Arg, Error, Program, Result, Stream};

/// A custom call that could not be recorded, and so runs between two graphs at each replay.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Split {
    /// The call's name.
    pub call: String,
    /// How many graphs come before it.
    pub graphs_before: usize,
    /// Why it was not recorded.
    pub reason: String,
}

impl Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the custom call `{}` is not recorded: {}", self.call, self.reason)
    }
}

pub(super) enum Step<G> {
    Graph(G),
    Call(CustomCall, Vec<OwnedArg>),
}

impl<G> Step<G> {
    pub fn into_graph(self) -> Option<G> {
        if let Self::Graph(graph) = self { Some(graph) } else { None }
    }
}

/// What recorded commands need to stay alive.
#[derive(Default)]
pub(super) struct Holdings {
    programs: Vec<Program>,
    /// A recorded handler may own what its work uses.
    calls: Vec<CustomCall>,
    memory: KeptMemory,
    kernel_keys: BTreeSet<u64>,
}

impl Holdings {
    pub fn kernel_keys(&self) -> impl Iterator<Item = u64> {
        self.kernel_keys.iter().copied()
    }

    fn keep_arguments(&mut self, args: &[Arg<'_>]) {
        for arg in args {
            match arg {
                Arg::Scalar(_) | Arg::Bytes(_) => {}
                Arg::Tensor(view) => self.memory.keep(view.address()),
                Arg::TensorMap(map) => self.memory.keep(map.address),
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Recorded {
    pub steps: Vec<Step<Graph>>,
    pub splits: Vec<Split>,
    pub holdings: Holdings,
}

#[derive(Default)]
struct Recording {
    recorded: Recorded,
    /// The first thing that broke it.
    failure: Option<Error>,
    /// The last command before which the capture was whole.
    last: Option<String>,
}

/// A stream's part in a recording.
#[derive(Default)]
pub(crate) struct Recorder {
    /// Whether there is a recording, for the launch path to read without the lock.
    active: AtomicBool,
    recording: Mutex<Option<Recording>>,
    gate: Gate,
}

/// Ends the capture if `record` fails or panics.
struct Abandon<'a>(&'a Stream);

impl Drop for Abandon<'_> {
    fn drop(&mut self) {
        let Self(stream) = self;
        give_back(|| match stream.device().backend().capture_status(stream.handle()) {
            Ok(Capture::None) => Ok(()),
            _ => Graph::end_capture(stream).map(drop),
        });
        stream.finish_recording();
    }
}

pub(super) fn record(stream: &Stream, record: impl FnOnce() -> Result<()>) -> Result<Recorded> {
    stream.refuse_while_recording("capture")?;
    stream.take_fault()?;
    let closed = stream.recorder().gate.close();
    // The back end refuses a second capture, so only one caller gets past this.
    stream.device().backend().begin_capture(stream.handle()).map_err(|error| match error.status() {
        Status::ILLEGAL_STATE => error.with_remedy("another capture of this stream is under way; end it first"),
        Status::STREAM_CAPTURE_UNSUPPORTED => error.with_remedy("the default stream cannot be captured; create one"),
        _ => error,
    })?;
    *lock(&stream.recorder().recording) = Some(Recording::default());
    stream.recorder().active.store(true, Relaxed);
    let abandon = Abandon(stream);
    drop(closed);

    let submitted = record();
    let _closed = stream.recorder().gate.close();
    let ended = stream.while_recording(|recording| {
        if submitted.as_ref().is_err_and(|error| error.status() != Status::STREAM_CAPTURE_INVALIDATED) {
            return submitted;
        }
        recording.check(stream).and(submitted)?;
        recording.end_graph(stream)
    });
    ended.transpose()?;
    std::mem::forget(abandon);
    Ok(stream.finish_recording().unwrap_or_default().recorded)
}

impl Recording {
    /// Fails if something has broken the recording, and names it.
    fn check(&mut self, stream: &Stream) -> Result<()> {
        if self.failure.is_none() && stream.device().backend().capture_status(stream.handle())? != Capture::Active {
            let after = self.last.as_ref().map_or("before the first command".into(), |last| format!("after {last}"));
            let error =
                Error::new(Status::STREAM_CAPTURE_INVALIDATED, format!("a CUDA call {after} broke the recording"));
            self.failure = Some(error.with_remedy("put that call in a custom call that is not recordable"));
        }
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn note(&mut self, stream: &Stream, command: impl Display) -> Result<&mut Holdings> {
        self.check(stream)?;
        self.last = Some(command.to_string());
        Ok(&mut self.recorded.holdings)
    }

    fn end_graph(&mut self, stream: &Stream) -> Result<()> {
        self.recorded.steps.extend(Graph::end_capture(stream)?.map(Step::Graph));
        Ok(())
    }

    fn split(&mut self, stream: &Stream, call: &CustomCall, reason: &str, args: &[Arg<'_>]) -> Result<()> {
        self.end_graph(stream)?;
        let Recorded { steps, splits, .. } = &mut self.recorded;
        splits.push(Split {
            call: call.name().into(),
            graphs_before: steps.len() - splits.len(),
            reason: reason.into(),
        });
        steps.push(Step::Call(call.clone(), args.iter().map(OwnedArg::from).collect()));
        stream.device().backend().begin_capture(stream.handle())
    }
}

impl Stream {
    #[inline]
    pub(crate) fn is_recording(&self) -> bool {
        self.recorder().active.load(Relaxed)
    }

    fn while_recording<T>(&self, change: impl FnOnce(&mut Recording) -> T) -> Option<T> {
        self.is_recording().then(|| lock(&self.recorder().recording).as_mut().map(change)).flatten()
    }

    fn finish_recording(&self) -> Option<Recording> {
        self.recorder().active.store(false, Relaxed);
        lock(&self.recorder().recording).take()
    }

    /// No recording starts or ends as long as the result lives. Hold it from looking for one until the work is submitted.
    #[inline]
    pub(crate) fn submitting(&self) -> Pass<'_> {
        self.recorder().gate.enter()
    }

    /// The same, for a call that cannot be recorded.
    pub(crate) fn outside_recordings(&self, call: &str) -> Result<Pass<'_>> {
        let pass = self.submitting();
        self.refuse_while_recording(call).map(|()| pass)
    }

    /// Fails, and makes the recording fail, if there is one.
    #[doc(hidden)]
    pub fn refuse_while_recording(&self, call: &str) -> Result<()> {
        let refuse = |recording: &mut Recording| {
            let message = format!("`{call}` cannot be recorded into a command buffer");
            let error = Error::new(Status::STREAM_CAPTURE_UNSUPPORTED, message).with_kind(ErrorKind::InvalidInput);
            let error = error.with_remedy("do it outside the recording, or in a custom call that is not recordable");
            recording.failure.get_or_insert_with(|| error.clone());
            error
        };
        self.while_recording(refuse).map_or(Ok(()), Err)
    }

    /// Notes that `kernel`, or else a host function that may launch any of the program's, is about to be recorded.
    #[cold]
    pub(crate) fn record_code(
        &self,
        program: &Program,
        kernel: Option<&KernelInfo>,
        name: &str,
        args: &[Arg<'_>],
    ) -> Result<()> {
        let note = |recording: &mut Recording| {
            let holdings = recording.note(self, format_args!("`{name}`"))?;
            holdings.keep_arguments(args);
            match kernel {
                Some(kernel) => holdings.kernel_keys.extend([kernel.key]),
                None => holdings.kernel_keys.extend(program.kernels().iter().map(|kernel| kernel.info.key)),
            }
            if !holdings.programs.iter().any(|known| std::ptr::eq(known.kernels(), program.kernels())) {
                holdings.programs.push(program.clone());
            }
            Ok(())
        };
        self.while_recording(note).unwrap_or(Ok(()))
    }

    /// Notes that a copy or a fill of these tensors is about to be recorded, if there is a recording.
    pub(crate) fn record_transfer(&self, what: &str, tensors: &[&Strided<'_>]) -> Result<()> {
        tensors.iter().try_for_each(|tensor| self.admit_tensor(tensor))?;
        let note = |recording: &mut Recording| {
            let holdings = recording.note(self, what)?;
            tensors.iter().for_each(|tensor| holdings.memory.keep(tensor.address));
            Ok(())
        };
        self.while_recording(note).unwrap_or(Ok(()))
    }

    /// Records the work that the call submits, or else ends the graph and keeps the call for each replay.
    pub(super) fn record_call(&self, call: &CustomCall, args: &[Arg<'_>]) -> Result<()> {
        let note = |recording: &mut Recording| {
            let holdings = recording.note(self, format_args!("the custom call `{}`", call.name()))?;
            holdings.keep_arguments(args);
            let Some(reason) = call.why_not_recordable() else {
                holdings.calls.push(call.clone());
                return Ok(());
            };
            recording.split(self, call, reason, args).inspect_err(|error| recording.failure = Some(error.clone()))
        };
        self.while_recording(note).transpose()?;
        if !call.is_recordable() {
            return Ok(());
        }
        let ran = call.run(self, args);
        let blame = |recording: &mut Recording| {
            let cause = recording.check(self).err()?;
            let cause =
                cause.context(format_args!("the custom call `{}` is marked recordable, and is not", call.name()));
            Some(recording.failure.insert(cause).clone())
        };
        self.while_recording(blame).flatten().map_or(ran, Err)
    }
}
