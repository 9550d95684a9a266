//! Picks the variant of a kernel that takes a launch's views, and has it compiled when it is first needed.

use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use mosaic_abi::artifact::{KernelInfo, Param, ViewInfo};
use mosaic_abi::variant::{Variant, ViewKind};
use mosaic_abi::{Artifact, Status};
use mosaic_process::lock;
use smallvec::SmallVec;

use crate::declared_maps::Memref;
use crate::{Device, Error, Program, Result};

/// Compiles a variant of a program, or for `None` the program that takes every view.
#[doc(hidden)]
pub type Recompile = Arc<dyn Fn(Option<Variant>) -> Result<Arc<Artifact>> + Send + Sync>;

/// The parameters whose views a kernel does not take, each with the kind that it has.
pub(crate) type Misfits = SmallVec<[(usize, ViewKind); 8]>;

/// Those of one kernel.
pub(crate) struct Variants {
    recompile: Option<Recompile>,
    own: Variant,
    loaded: Mutex<Vec<(Misfits, Program)>>,
}

/// # Safety
/// Each of `params` points to the value of one of the kernel's own parameters.
pub(crate) unsafe fn misfits(kernel: &KernelInfo, params: &[*mut c_void]) -> Result<Misfits> {
    let mut misfits = Misfits::new();
    for &ViewInfo { param, first_scalar, is_transposed, is_written, .. } in
        kernel.views.iter().filter(|view| view.is_assumed)
    {
        // SAFETY: the caller's promise.
        let memref = unsafe { Memref::read(kernel, param, first_scalar, params)? };
        let suits = |swapped: bool| if swapped { memref.transposed() } else { memref.clone() }.suits(is_written);
        if !memref.is_empty() && !suits(is_transposed) {
            let is_column_major = !is_transposed && !is_written && suits(true);
            misfits.push((param, if is_column_major { ViewKind::ColumnMajor } else { ViewKind::Any }));
        }
    }
    Ok(misfits)
}

impl Variants {
    /// For the kernel at `position` in the artifact that was compiled as `own`.
    pub fn new(recompile: Option<Recompile>, own: &Variant, position: usize) -> Self {
        let own = Variant { kernel: own.kernel.or(Some(position)), views: own.views.clone() };
        Self { recompile, own, loaded: Mutex::default() }
    }

    /// The program whose only kernel is the one for these views.
    pub fn get(&self, device: &Device, kernel: &KernelInfo, misfits: Misfits) -> Result<Program> {
        let find = |loaded: &[(Misfits, Program)]| loaded.iter().find(|it| it.0 == misfits).map(|it| it.1.clone());
        if let Some(program) = find(&lock(&self.loaded)) {
            return Ok(program);
        }
        let param = Param::describe(&kernel.params, misfits[0].0);
        let Some(recompile) = &self.recompile else {
            let error = Error::invalid(format!("{param}: this code takes only views that TMA can take"));
            return Err(error.with_remedy("store the artifact that `compile` gives, which takes every view"));
        };
        let mut variant = self.own.clone();
        variant.views.retain(|view| misfits.iter().all(|misfit| misfit.0 != view.0));
        variant.views.extend_from_slice(&misfits);
        variant.views.sort_by_key(|view| view.0);
        let artifact = recompile(Some(variant.clone())).map_err(|it| it.context(format!("for the view of {param}")))?;
        if variant == self.own || artifact.kernels().count() != 1 {
            return Err(Error::new(Status::INVALID_ARTIFACT, format!("no variant takes the view of {param}")));
        }
        let program = device.load_variant(artifact, Some(recompile.clone()), &variant)?;
        // Another thread may have been quicker, and a graph may hold its kernel by now.
        let mut loaded = lock(&self.loaded);
        let first = find(&loaded).unwrap_or_else(|| program.clone());
        loaded.push((misfits, first.clone()));
        drop(loaded);
        Ok(first)
    }
}
