use std::{fmt, io};

use mosaic_process::interrupt::Interrupted;

use crate::artifact::Location;
use crate::{ErrorKind, Grid, Status};

/// The result of a runtime call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed runtime call.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    status: Status,
    kind: ErrorKind,
    message: String,
    kernel: Option<String>,
    /// Its name, and its device's.
    stream: Option<(String, String)>,
    grid: Option<Grid>,
    location: Option<Location>,
    notes: Vec<String>,
    remedy: Option<String>,
    io_kind: Option<io::ErrorKind>,
}

impl Error {
    /// The status code, which has the CUDA name.
    pub fn status(&self) -> Status {
        self.0.status
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the CUDA context is ruined, so that every later call in it fails too.
    pub fn is_sticky(&self) -> bool {
        self.0.status.is_sticky()
    }

    /// What went wrong, without the other parts.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The kernel that failed, or that could not be launched.
    pub fn kernel(&self) -> Option<&str> {
        self.0.kernel.as_deref()
    }

    /// The name of the stream whose work failed, or that refused a launch.
    pub fn stream(&self) -> Option<&str> {
        self.0.stream.as_ref().map(|(stream, _)| stream.as_str())
    }

    /// The configuration of the launch that was refused.
    pub fn grid(&self) -> Option<&Grid> {
        self.0.grid.as_ref()
    }

    /// The source line of the check or the op that failed.
    pub fn location(&self) -> Option<&Location> {
        self.0.location.as_ref()
    }

    /// What to do about it, where that is known.
    pub fn remedy(&self) -> Option<&str> {
        self.0.remedy.as_deref().or_else(|| usual_remedy(self.0.status))
    }

    /// For [`Status::OUTPUT_FAILED`], why the write failed.
    pub fn io_kind(&self) -> Option<io::ErrorKind> {
        self.0.io_kind
    }

    #[cold]
    #[doc(hidden)]
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        let (kind, message) = (usual_kind(status), message.into());
        let (kernel, stream, grid, location, notes, remedy, io_kind) = Default::default();
        Self(Box::new(Details { status, kind, message, kernel, stream, grid, location, notes, remedy, io_kind }))
    }

    #[doc(hidden)]
    pub fn interrupted(_: Interrupted) -> Self {
        Self::new(Status::INTERRUPTED, "the call was interrupted")
    }

    #[doc(hidden)]
    pub fn output_failed(cause: io::Error) -> Self {
        let mut error = Self::new(Status::OUTPUT_FAILED, format!("cannot write the output: {cause}"));
        error.0.io_kind = Some(cause.kind());
        error
    }

    #[doc(hidden)]
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Status::INVALID_ARGUMENT, message)
    }

    /// Puts the cause that we worked out in place of the driver's bare refusal, and keeps the driver's status.
    #[doc(hidden)]
    pub fn explained_by(self, cause: Result<()>) -> Self {
        let refused = !self.is_sticky() && !(900..=908).contains(&self.status().code());
        match cause {
            Err(mut cause) if refused => {
                cause.0.status = self.0.status;
                cause
            }
            _ => self,
        }
    }

    #[doc(hidden)]
    pub fn context(mut self, what: impl fmt::Display) -> Self {
        self.0.message = format!("{what}: {}", self.0.message);
        self
    }

    #[doc(hidden)]
    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    #[doc(hidden)]
    pub fn with_kernel(mut self, name: &str) -> Self {
        self.0.kernel.get_or_insert_with(|| name.to_owned());
        self
    }

    #[doc(hidden)]
    pub fn with_stream(mut self, stream: String, device: String) -> Self {
        self.0.stream.get_or_insert((stream, device));
        self
    }

    #[doc(hidden)]
    pub fn with_grid(mut self, grid: &Grid) -> Self {
        self.0.grid = Some(*grid);
        self
    }

    /// Sets the location. An error that has one already keeps it, and mentions this one as where it came to light.
    #[doc(hidden)]
    pub fn at(mut self, location: Option<&Location>) -> Self {
        match (location, &self.0.location) {
            (Some(outer), Some(_)) => self.0.notes.push(format!("reported at {outer}")),
            (Some(_), None) => self.0.location = location.cloned(),
            (None, _) => {}
        }
        self
    }

    #[doc(hidden)]
    pub fn with_note(mut self, note: impl Into<String>) -> Self {
        self.0.notes.push(note.into());
        self
    }

    #[doc(hidden)]
    pub fn with_remedy(mut self, remedy: impl Into<String>) -> Self {
        self.0.remedy = Some(remedy.into());
        self
    }
}

fn usual_kind(status: Status) -> ErrorKind {
    match status {
        Status::INVALID_VALUE | Status::INVALID_ARGUMENT | Status::INVALID_ARTIFACT | Status::NOT_FOUND => {
            ErrorKind::InvalidInput
        }
        Status::INVALID_CLUSTER_SIZE => ErrorKind::InvalidInput,
        Status::OUT_OF_MEMORY | Status::HOST_OUT_OF_MEMORY | Status::LAUNCH_OUT_OF_RESOURCES => ErrorKind::Limit,
        Status::COOPERATIVE_LAUNCH_TOO_LARGE => ErrorKind::Limit,
        Status::NOT_SUPPORTED | Status::NO_BINARY_FOR_GPU | Status::UNSUPPORTED_PTX_VERSION => ErrorKind::Unsupported,
        Status::CHECK_FAILED => ErrorKind::Fault,
        Status::PANIC => ErrorKind::Internal,
        Status::INTERRUPTED => ErrorKind::Interrupted,
        _ if status.is_sticky() => ErrorKind::Fault,
        _ => ErrorKind::Environment,
    }
}

fn usual_remedy(status: Status) -> Option<&'static str> {
    Some(match status {
        Status::NO_DRIVER => "install NVIDIA's driver; `mosaic-cli doctor` shows what is missing",
        Status::NO_DEVICE => "check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
        Status::STUB_LIBRARY => "take the toolkit's `stubs` folder out of LD_LIBRARY_PATH",
        Status::SYSTEM_DRIVER_MISMATCH => "reboot, so that the kernel module matches the driver library",
        Status::OUT_OF_MEMORY => "free other buffers, or work in smaller pieces",
        Status::UNSUPPORTED_PTX_VERSION => "update the driver, or compile for this GPU's own architecture",
        Status::INVALID_IMAGE => "compile it again, or choose the assembler `driver`",
        Status::COOPERATIVE_LAUNCH_TOO_LARGE => "launch no more blocks than the GPU can hold at once",
        Status::STREAM_CAPTURE_UNSUPPORTED => "synchronise and copy to the host outside the capture",
        Status::STREAM_CAPTURE_INVALIDATED => {
            "an earlier call broke this stream's capture; end the capture, and the stream works again"
        }
        _ if status.is_sticky() => {
            "this CUDA context is lost; run the program under compute-sanitizer to find the faulting instruction"
        }
        _ => return None,
    })
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(location) = self.location() {
            write!(f, "{location}: ")?;
        }
        if let Some(kernel) = self.kernel() {
            write!(f, "kernel `{kernel}`: ")?;
        }
        write!(f, "{}\n  status: {}", self.0.message, self.0.status)?;
        if let Some(grid) = self.grid() {
            write!(f, "\n  launch: {grid}")?;
        }
        if let Some((stream, device)) = &self.0.stream {
            write!(f, "\n  stream: `{stream}` of `{device}`")?;
        }
        for note in &self.0.notes {
            write!(f, "\n  note: {note}")?;
        }
        self.remedy().map_or(Ok(()), |remedy| write!(f, "\n  help: {remedy}"))
    }
}

/// The same as `Display`, since this is what `unwrap` and a failing `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
