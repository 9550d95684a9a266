//! Takes the making and the freeing of MLIR contexts off a compile's critical path.
//!
//! Each compile has a context that no other has used, since a context never frees what it has interned, and named
//! struct types would clash. While LLVM and the assembler run, a job frees it and sets up the next one.

use std::sync::{Mutex, PoisonError};

use crate::ir::Cx;
use crate::isolate::child;
use crate::{Result, dialect};

const MOST_SPARES: usize = 4;

/// Loading these is a third of the time that MLIR spends on a small kernel.
const USUAL_DIALECTS: &[&str] = &["arith", "cf", "func", "gpu", "llvm", "memref", "nvvm", "scf", "ub", "vector"];

/// A context on its way to another thread.
pub(crate) struct Movable(pub Cx);

// SAFETY: a context is not tied to a thread, and its `Rc` is shared only with its own diagnostic handler.
unsafe impl Send for Movable {}

static SPARES: Mutex<Vec<Movable>> = Mutex::new(Vec::new());

fn create() -> Result<Cx> {
    let cx = Cx::new();
    USUAL_DIALECTS.iter().for_each(|name| cx.load_dialect(name));
    dialect::load(&cx).map(|()| cx)
}

pub(crate) fn take() -> Result<Cx> {
    let spare = SPARES.lock().unwrap_or_else(PoisonError::into_inner).pop();
    spare.map_or_else(create, |spare| Ok(spare.0))
}

/// Frees a context that has been used, and leaves a new one for the next compile.
pub(crate) fn replace(used: Movable) -> Result<()> {
    drop(used);
    let spares = || SPARES.lock().unwrap_or_else(PoisonError::into_inner);
    if spares().len() < MOST_SPARES && !child::is_child() {
        let fresh = Movable(create()?);
        spares().push(fresh);
    }
    Ok(())
}

/// Makes sure that there is a spare one.
pub(crate) fn keep_one() -> Result<()> {
    let spare = Movable(take()?);
    SPARES.lock().unwrap_or_else(PoisonError::into_inner).push(spare);
    Ok(())
}
