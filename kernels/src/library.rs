use std::fmt;

use mosaic::Engine;
use mosaic::operator::{Args, Operator, Runner};
use mosaic::runtime::Stream;

use crate::Result;
use crate::precompiled::SOURCE;

static PACK: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.pack"));

/// The kernels of one device. Clones share them, and any thread may use it.
///
/// The first call that needs a configuration compiles it, or loads it from a pack. Later calls only launch.
#[derive(Clone)]
pub struct Library(Runner);

impl Library {
    /// A library that runs on the engine's device. This compiles and loads nothing yet.
    ///
    /// It compiles with `engine` if it can. Otherwise its kernels come from the engine's packs, and from this crate's own.
    pub fn new(engine: &Engine) -> Self {
        let can_compile = cfg!(feature = "trace") && engine.has_compiler();
        Self::without_pack(&engine.clone().built_in_pack(if can_compile { &[] } else { PACK }))
    }

    /// The same without this crate's own pack. A program that makes no other library is then linked without it.
    pub fn without_pack(engine: &Engine) -> Self {
        Self(Runner::for_library(engine, Some(SOURCE)))
    }

    /// The same library, but it plans for at most this many multiprocessors. Matrix products and attention then leave
    /// the others free, say for communication on another stream.
    pub fn limited_to(&self, multiprocessors: usize) -> Self {
        Self(self.0.limited_to(multiprocessors))
    }

    /// The same library, but a call also compiles, in parallel, the kernels that a linear layer takes for any other number
    /// of rows. One pass through a model with it keeps later calls from stalling.
    pub fn warming_up(&self) -> Self {
        Self(self.0.warming_up())
    }

    /// The engine that it gets its kernels from.
    pub fn engine(&self) -> &Engine {
        self.0.engine()
    }

    /// What runs its operators, and can run any others.
    pub fn runner(&self) -> &Runner {
        &self.0
    }

    /// Submits the operator of this name. `args` has its results too.
    pub fn call(&self, stream: &Stream, operator: &str, args: Args<'_>) -> Result<()> {
        self.0.call(stream, Operator::find(crate::operators(), operator)?, args)
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Library").field(self.engine()).finish()
    }
}
