//! The state of one call into host code, which that code hands to every `mosaic_rt_*` function.

use std::io::{self, Write};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use mosaic_abi::{Status, rt};

use super::holdings::Holdings;
use super::temporaries::{Placer, Temporaries};
use crate::{Arg, Error, Program, Result, Stream};

#[repr(C)]
pub(super) struct Call<'a> {
    /// First, so that code built against another version of the interface can read it.
    version: u32,
    pub program: &'a Program,
    pub stream: &'a Stream,
    pub args: &'a [Arg<'a>],
    pub holdings: &'a mut Holdings,
    pub temporaries: Temporaries<'a>,
    output: &'a mut dyn Write,
    /// Whether work was submitted since the last synchronisation.
    pub busy: bool,
    /// The details of the status that the code is returning.
    pub error: Option<Error>,
}

impl<'a> Call<'a> {
    pub fn new(
        program: &'a Program,
        stream: &'a Stream,
        args: &'a [Arg<'a>],
        holdings: &'a mut Holdings,
        output: &'a mut dyn Write,
        placer: Option<Placer<'a>>,
    ) -> Self {
        let temporaries = Temporaries::new(stream, placer);
        Self { version: rt::VERSION, program, stream, args, holdings, temporaries, output, busy: false, error: None }
    }

    /// Runs the body of a `mosaic_rt_*` function, and turns its error or its panic into a status.
    pub fn serve(&mut self, body: impl FnOnce(&mut Self) -> Result<()>) -> i32 {
        let result = catch_unwind(AssertUnwindSafe(|| body(self))).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(Error::new(Status::PANIC, format!("the runtime panicked: {}", text.unwrap_or("no message"))))
        });
        result.map_or_else(|error| self.error.insert(error).status(), |()| Status::OK).code()
    }

    pub fn print(&mut self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        write(self.output).map_err(Error::output_failed)
    }

    pub fn synchronize(&mut self) -> Result<()> {
        // What was printed so far should show even if a kernel never ends.
        let flushed = self.print(|out| out.flush());
        // Wait even if that failed, since the caller goes on to give back memory that kernels may be using.
        self.stream.synchronize()?;
        self.busy = false;
        flushed
    }

    /// Waits for this call's work, before memory that it may use is given back.
    pub fn wait_for_gpu(&mut self) -> Result<()> {
        if self.busy { self.synchronize() } else { Ok(()) }
    }

    /// Whether kernels can reach `span` without its being registered.
    pub fn is_reachable(&self, span: &Range<u64>) -> bool {
        let holds = |arg: &Arg<'_>| matches!(arg, Arg::Tensor(view) if view.memory.span().contains(&span.start));
        span.is_empty() || self.args.iter().any(holds) || self.holdings.is_allocated_on_device(span.start)
    }
}
