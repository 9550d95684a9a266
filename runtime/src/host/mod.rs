//! Running a program's host code: loading it, calling it, and serving its `mosaic_rt_*` calls.

mod call;
mod entry;
mod functions;
mod holdings;
mod kept;
mod memref;
mod print;
mod stack;
mod temporaries;

pub use entry::{Entry, HostTensor, Value};
use mosaic_abi::artifact::HostCode;
use mosaic_abi::{Status, rt};
use mosaic_loader::LoadedObject;

use self::kept::Kept;
use crate::{Error, Result};

/// Host code that is ready to call.
pub(crate) struct LoadedHost {
    entries: Vec<rt::Entry>,
    /// What earlier calls left allocated, if the code can keep addresses in its globals.
    kept: Option<Kept>,
    _object: LoadedObject,
}

impl LoadedHost {
    pub fn new(code: &HostCode) -> Result<Self> {
        if code.abi_version > rt::VERSION {
            let message =
                format!("the host code calls version {} of the runtime, and this is {}", code.abi_version, rt::VERSION);
            return Err(Error::new(Status::INVALID_ARTIFACT, message).with_remedy("update Mosaic"));
        }
        let object = LoadedObject::load(&code.object, &functions::address)?;
        let entry = |index| {
            let address = object.symbol(&rt::entry_symbol(index))?;
            // SAFETY: the compiler gives entries this signature, and the pointer is kept beside the object.
            Ok(unsafe { std::mem::transmute::<usize, rt::Entry>(address) })
        };
        let entries = (0..code.entries.len()).map(entry).collect::<Result<_>>()?;
        Ok(Self { entries, kept: code.keeps_addresses.then(Kept::default), _object: object })
    }
}
