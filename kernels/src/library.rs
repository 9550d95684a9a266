use std::fmt;

use mosaic::Engine;
use mosaic::operator::{Args, Operator, Runner};
use mosaic::runtime::Stream;

use crate::Result;

/// The kernels of one device. Clones share them, and any thread may use it.
///
/// The first call that needs a configuration compiles it, through the engine's cache. Later calls only launch.
#[derive(Clone)]
pub struct Library(Runner);

impl Library {
    /// A library that compiles with `engine`, and runs on its device. This compiles nothing yet.
    pub fn new(engine: &Engine) -> Self {
        Self(Runner::new(engine))
    }

    /// The same library, but it plans for at most this many multiprocessors. Matrix products and attention then leave
    /// the others free, say for communication on another stream.
    pub fn limited_to(&self, multiprocessors: usize) -> Self {
        Self(self.0.limited_to(multiprocessors))
    }

    /// The engine that it compiles with.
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
