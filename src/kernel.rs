use std::fmt;
use std::marker::PhantomData;

use mosaic_runtime::{self as runtime, Grid, Result, Stream};

use crate::{ArgList, Argument};

/// A loaded kernel whose run-time parameters are `S`. Clones share it, and any thread may launch it.
pub struct Kernel<S> {
    untyped: runtime::Kernel,
    signature: PhantomData<fn(S)>,
}

impl<S> Kernel<S> {
    /// Gives a kernel its type, for instance one that was compiled ahead of time.
    ///
    /// # Safety
    /// It was compiled from a [`KernelDef<S>`](mosaic_dsl::KernelDef), or else stays inside its arguments for all
    /// arguments and all grids, as such a kernel does.
    pub unsafe fn from_untyped(untyped: runtime::Kernel) -> Self {
        Self { untyped, signature: PhantomData }
    }

    /// The kernel as the runtime has it, with its resources and its program.
    pub fn untyped(&self) -> &runtime::Kernel {
        &self.untyped
    }

    /// Submits it to `stream`, with a tuple of arguments. This does not compile, block or allocate, but for a
    /// pipelined kernel's first launch with a new kind of view that TMA cannot take.
    ///
    /// It refuses a view that lacks its parameter's layout, and a written view that overlaps another argument. A check
    /// that fails in the kernel is reported by the stream's next synchronisation or launch.
    #[inline]
    pub fn launch(&self, stream: &Stream, grid: Grid, arguments: impl Argument<S>) -> Result<()> {
        fn submit<S, A: Argument<S>>(kernel: &runtime::Kernel, stream: &Stream, grid: Grid, all: A) -> Result<()> {
            let mut held = all.hold(stream)?;
            let mut list = ArgList::default();
            A::push(&mut held, &mut list);
            // SAFETY: the kernel checks its accesses, and the runtime checks the arguments against its parameters.
            unsafe { kernel.launch(stream, grid, list.as_slice()) }
        }
        submit(&self.untyped, stream, grid, arguments)
    }
}

impl<S> Clone for Kernel<S> {
    fn clone(&self) -> Self {
        Self { untyped: self.untyped.clone(), signature: PhantomData }
    }
}

impl<S> fmt::Debug for Kernel<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Kernel").field(&self.untyped.info().name).finish()
    }
}
