//! The programs of XLA's executables. Each is loaded once, and unloaded with the last executable that calls it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use mosaic_abi::{Artifact, Bundle, Status};
use mosaic_runtime::{Error, Result};

use super::ffi::CallFrame;
use super::launch::Launch;
use super::promises::Promise;
use crate::{Module, lock};

/// An artifact file's header, which ends in the checksum of the rest.
type Key = [u8; Bundle::HEADER_BYTES];

static MODULES: Mutex<BTreeMap<Key, Weak<Module>>> = Mutex::new(BTreeMap::new());

/// The file's program, and whether it had to be opened.
fn open(file: &[u8]) -> Result<(Arc<Module>, bool)> {
    let mut modules = lock(&MODULES);
    let key: Key = file.first_chunk().copied().unwrap_or([0; Bundle::HEADER_BYTES]);
    if let Some(known) = modules.get(&key).and_then(Weak::upgrade) {
        return Ok((known, false));
    }
    let artifact =
        Artifact::from_bytes(file).map_err(|error| Error::new(Status::INVALID_ARTIFACT, error.to_string()))?;
    let module = Module::new(artifact.into());
    modules.retain(|_, module| module.strong_count() > 0);
    modules.insert(key, Arc::downgrade(&module));
    Ok((module, true))
}

/// Gives the program to the executable that is being made, as the custom call's state.
pub fn tie_to_executable(frame: &CallFrame) -> Result<()> {
    let file = frame.bytes("artifact")?;
    match Promise::of(file)? {
        Some(promise) => frame.set_state(Box::new(promise)),
        None => frame.set_state(Box::new(open(file)?.0)),
    }
}

/// The program of a call that runs, and its launch. If the handler was registered without the instantiate stage, nothing says when the
/// last graph with its kernels is gone, so it stays for good.
pub fn find(frame: &CallFrame) -> Result<(Arc<Module>, Launch)> {
    let file = frame.bytes("artifact")?;
    if let Some(promise) = Promise::of(file)? {
        let (module, launch) = promise.wait()?;
        return Ok((module, Launch::decode(launch)?));
    }
    let (module, has_no_owner) = open(file)?;
    if has_no_owner {
        std::mem::forget(module.clone());
    }
    Ok((module, Launch::decode(frame.words("launch")?)?))
}
