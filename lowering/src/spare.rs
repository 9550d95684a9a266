//! Takes the making and the freeing of MLIR contexts off a compile's critical path.
//!
//! Each compile has a context that no other has used, since a context never frees what it has interned, and named
//! struct types would clash. While LLVM and the assembler run, a job frees it and sets up the next one.

use std::sync::{Mutex, PoisonError};

use crate::ir::{Cx, Parked};
use crate::{Result, dialect};

/// Loading these is a third of the time that MLIR spends on a small kernel.
const USUAL_DIALECTS: &[&str] = &["arith", "cf", "func", "gpu", "llvm", "memref", "nvvm", "scf", "ub", "vector"];

static SPARE: Mutex<Option<Parked>> = Mutex::new(None);

pub(crate) fn create() -> Result<Cx> {
    let cx = Parked::new().enter();
    USUAL_DIALECTS.iter().for_each(|name| cx.load_dialect(name));
    dialect::load(&cx).map(|()| cx)
}

pub(crate) fn take() -> Result<Cx> {
    let spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner).take();
    spare.map_or_else(create, |spare| Ok(spare.enter()))
}

/// Frees a context that has been used, and leaves a new one for the worker's next compile.
pub(crate) fn replace(used: Parked) -> Result<()> {
    drop(used);
    let fresh = create()?.park();
    *SPARE.lock().unwrap_or_else(PoisonError::into_inner) = Some(fresh);
    Ok(())
}
