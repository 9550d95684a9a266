//! Takes the making and the freeing of MLIR contexts off a compile's critical path.
//!
//! Each compile has contexts that no other has used, since a context never frees what it has interned, and named
//! struct types would clash. While LLVM and the assembler run, jobs free them and set up the next ones.

use std::sync::{Mutex, PoisonError};

use crate::ir::{Cx, Parked};
use crate::{Result, dialect};

/// Loading these is a third of the time that MLIR spends on a small kernel.
const USUAL_DIALECTS: &[&str] = &["arith", "cf", "func", "gpu", "llvm", "memref", "nvvm", "scf", "ub", "vector"];

/// The same for a graph. Only a context that is made ahead gets them.
const GRAPH_DIALECTS: &[&str] = &["linalg", "math", "tensor"];

/// As many as a compile has had batches.
static SPARE: Mutex<Vec<Parked>> = Mutex::new(Vec::new());

pub(crate) fn create() -> Result<Cx> {
    let cx = Parked::new().enter();
    USUAL_DIALECTS.iter().for_each(|name| cx.load_dialect(name));
    dialect::load(&cx).map(|()| cx)
}

pub(crate) fn take() -> Result<Cx> {
    let spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner).pop();
    spare.map_or_else(create, |spare| Ok(spare.enter()))
}

/// Frees a context that has been used, and leaves a new one for the worker's next compile.
pub(crate) fn replace(used: Parked) -> Result<()> {
    drop(used);
    let fresh = create()?;
    GRAPH_DIALECTS.iter().for_each(|name| fresh.load_dialect(name));
    let fresh = fresh.park();
    SPARE.lock().unwrap_or_else(PoisonError::into_inner).push(fresh);
    Ok(())
}
