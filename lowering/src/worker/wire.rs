//! What a caller and its worker say to each other. Both have this file and `forms.rs` alike, which
//! [`identity`](super::identity) ensures, so the form needs no version.
//!
//! A message is its length and then CBOR. The caller sends a [`Request`], and gets [`Report`]s up to `Done` or `Lost`.
//! It answers each `RunPass` with a [`Rewritten`].

use std::borrow::Cow;
use std::io::{self, Write};

use mosaic_abi::ErrorKind;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::forms::As;
use crate::compiled::Answer;
use crate::{Diagnostic, Error, Options, Source, Stage};

pub(super) type Length = [u8; 8];

/// Writes a message. For a crash this does not allocate, so a signal handler can use it.
pub(super) fn write(message: &impl Serialize, mut to: impl Write) -> io::Result<()> {
    struct Count(u64);
    impl Write for Count {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 += bytes.len() as u64;
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut length = Count(0);
    ciborium::into_writer(message, &mut length).map_err(io::Error::other)?;
    to.write_all(&length.0.to_le_bytes())?;
    ciborium::into_writer(message, &mut to).map_err(io::Error::other)?;
    to.flush()
}

#[derive(Serialize, Deserialize)]
pub(super) struct Request {
    #[serde(with = "As")]
    pub source: Source,
    #[serde(with = "As")]
    pub options: Options,
    /// If there is a list, only those passes run.
    pub passes: Option<String>,
    pub wants_ranges: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    /// The request has arrived, and the worker has this much memory.
    Begun {
        private_bytes: usize,
    },
    /// A profiler range starts. Thread 0 is the one that serves the request.
    Opened {
        thread: usize,
        name: String,
    },
    Closed {
        thread: usize,
    },
    /// The caller is to run this one of the options' passes.
    RunPass {
        index: usize,
        bytecode: ByteBuf,
    },
    Done(#[serde(with = "As")] Result<Answer, Error>),
    /// The worker ends.
    Lost(Loss),
}

/// The program after a pass in Rust, as bytecode, with what MLIR said during that pass.
#[derive(Serialize, Deserialize)]
pub(crate) struct Rewritten(#[serde(with = "As")] pub Result<(ByteBuf, Vec<Diagnostic>), Error>);

/// Why a worker cannot go on.
#[derive(Serialize, Deserialize)]
pub(super) enum Loss {
    Fatal(String),
    Abandoned(#[serde(with = "As")] Error),
    Crash { signal: Cow<'static, str>, step: Cow<'static, str>, lacks_memory: bool },
}

impl Loss {
    /// `output` may have what Rust, LLVM or the C++ library prints before it aborts for want of memory.
    pub fn is_out_of_memory(&self, output: &str) -> bool {
        let is_said =
            ["memory allocation of ", "out of memory", "std::bad_alloc"].iter().any(|words| output.contains(words));
        matches!(self, &Self::Crash { lacks_memory, .. } if lacks_memory || is_said)
    }

    /// `output` is what the worker has printed.
    pub fn into_error(self, output: &str) -> Error {
        let is_out_of_memory = self.is_out_of_memory(output);
        let error = match self {
            Self::Abandoned(error) => error,
            Self::Fatal(reason) => {
                let message =
                    format!("LLVM cannot compile this program: {}", reason.lines().next().unwrap_or_default());
                let error = Error::new(Stage::Llvm, ErrorKind::Unsupported, None, message);
                if reason.trim_end().contains('\n') { error.with_log(reason) } else { error }
            }
            Self::Crash { step, .. } if is_out_of_memory => {
                Error::new(Stage::Lower, ErrorKind::Limit, None, format!("the compiler ran out of memory in `{step}`"))
            }
            Self::Crash { signal, step, .. } => super::internal(format!("the compiler crashed with {signal} in `{step}`"))
                .with_help(
                    "this is a bug in Mosaic or beneath it; with a dump folder, the last file there is what that step was given",
                ),
        };
        error.with_output(output)
    }
}
