//! Modules and passes of your own, written against MLIR 22 through melior.
//!
//! The version is in this module's name because melior changes with each MLIR. A Mosaic that moves to a later one gets
//! a new module beside this.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

#[cfg(feature = "llvm")]
pub use melior;
#[cfg(feature = "llvm")]
use melior::{Context, ir::Module};

#[cfg(feature = "llvm")]
use crate::{Result, Source, ir};

/// A context in which to build modules, with all of upstream's dialects and the `mosaic` dialect loaded. Keep it: making
/// one takes milliseconds.
#[cfg(feature = "llvm")]
pub fn context() -> Result<Context> {
    ir::callers_context(&mosaic_dialect::irdl())
}

/// A module as the compiler's input. It is verified here and goes on as bytecode, so it is neither printed nor parsed
/// from text. It may be from any context, and messages name its ops by their own locations.
#[cfg(feature = "llvm")]
pub fn source(name: &str, module: &Module<'_>) -> Result<Source> {
    Ok(Source::new(name, ir::verified_bytecode(module)?))
}

#[cfg(feature = "llvm")]
pub(crate) type Body = dyn for<'c> Fn(&'c Context, &mut Module<'c>) -> Result<(), String> + Send + Sync;
/// A pass in Rust needs MLIR in the caller.
#[cfg(not(feature = "llvm"))]
pub(crate) enum Body {}

/// A rewrite of the program as it was parsed, for [`Options::pass`](crate::Options::pass).
#[derive(Clone)]
pub struct Pass {
    pub(crate) name: String,
    pub(crate) body: Option<Arc<Body>>,
    pub(crate) script: Option<String>,
}

impl Pass {
    /// A pass in Rust. Caches tell passes apart by `name` alone, so give it a new one, such as `"fuse-v2"`, whenever it
    /// changes. Its error becomes the compile's, and so does a panic.
    ///
    /// It runs in this process, on a thread with a large stack, and owns the module: it may put another in its place.
    #[cfg(feature = "llvm")]
    pub fn new(
        name: impl Into<String>,
        body: impl for<'c> Fn(&'c Context, &mut Module<'c>) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), body: Some(Arc::new(body)), script: None }
    }

    /// Upstream's passes, as `mlir-opt --pass-pipeline` takes them.
    pub fn pipeline(passes: impl Into<String>) -> Self {
        Self { name: passes.into(), body: None, script: None }
    }

    /// A script of the transform dialect, which messages call `name`. Its `@__transform_main` gets the program's module.
    pub fn transform(name: impl Into<String>, script: impl Into<String>) -> Self {
        Self { name: name.into(), body: None, script: Some(script.into()) }
    }

    /// A script if `text` has one, and else a pipeline.
    #[doc(hidden)]
    pub fn from_text(text: &str) -> Self {
        let is_script = ["transform.named_sequence", "transform.sequence"].iter().any(|start| text.contains(start));
        if is_script { Self::transform("script.mlir", text) } else { Self::pipeline(text) }
    }

    /// Whether it is a pipeline that names a file, whose contents no cache could know.
    pub(crate) fn reads_files(&self) -> bool {
        !self.is_rust() && ["-paths=", "-path=", "-file=", "filename="].iter().any(|option| self.name.contains(option))
    }

    /// What a worker has in place of a pass in Rust, which it asks its caller to run.
    pub(crate) fn of_the_caller(name: String) -> Self {
        #[cfg(not(feature = "llvm"))]
        return Self::pipeline(name);
        #[cfg(feature = "llvm")]
        Self::new(name, |_, _| Err("it is in another process".into()))
    }

    pub(crate) fn is_rust(&self) -> bool {
        self.body.is_some()
    }

    fn identity(&self) -> (&str, bool, Option<&str>) {
        (&self.name, self.is_rust(), self.script.as_deref())
    }
}

impl fmt::Debug for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.identity().fmt(f)
    }
}

impl PartialEq for Pass {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Pass {}

impl Hash for Pass {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}
