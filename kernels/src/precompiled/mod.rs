//! What the crate's pack holds: the kernels of some calls, planned for each of [`ARCHS`].

#[cfg(feature = "trace")]
mod calls;

use mosaic::Arch;
use mosaic::operator::{Access, Plan};

#[cfg(feature = "trace")]
pub use self::calls::{Call, calls};

/// What tells this source from any other. See `build.rs`.
pub static SOURCE: &str = include_str!(concat!(env!("OUT_DIR"), "/source.txt"));

/// sm_86 has less shared memory than sm_80, and stands for sm_89. Later GPUs compile its PTX.
pub const ARCHS: [Arch; 3] = [Arch::SM_80, Arch::SM_86, Arch::SM_90A];

/// What the calls are planned for. A GPU with any other number gets no other kernels.
pub const MULTIPROCESSORS: usize = 132;

/// The access to plan for. A pack has a kernel for whole vectors, and one for all else.
pub(crate) fn coarse(plan: &Plan<'_>, access: Access) -> Access {
    if plan.is_precompiled() && access != Access::Vectors { Access::Strided } else { access }
}
