//! The kernels that plans have asked for, by their keys.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, RwLock};

use mosaic_runtime::process;

use crate::{Error, ErrorKind};

/// A kernel of a plan.
#[derive(Debug)]
pub(crate) enum Code {
    /// As a crate with no compiler has it.
    Text {
        name: String,
        mlir: String,
        label: Option<String>,
    },
    Loaded(mosaic_runtime::Kernel),
    /// It has gone into a pack.
    #[cfg(feature = "worker")]
    Packed,
}

/// A kernel, or why it is more than the GPU allows. A plan may try a smaller one then, and the next plan need not compile.
type Outcome = crate::Result<Arc<Code>>;

/// For each type of key, a `HashMap` from that to a kernel.
#[derive(Default)]
pub(crate) struct Kernels(RwLock<HashMap<TypeId, Box<dyn Any + Send + Sync>>>);

impl Kernels {
    /// The kernel that `make` gives, which is called only for a new `key`.
    pub fn get_or_make<K>(&self, key: K, make: impl FnOnce() -> crate::Result<Code>) -> Outcome
    where
        K: Eq + Hash + Send + Sync + 'static,
    {
        let families = process::read(&self.0);
        let family = families.get(&TypeId::of::<K>()).and_then(|it| it.downcast_ref::<HashMap<K, Outcome>>());
        if let Some(kernel) = family.and_then(|family| family.get(&key)) {
            return kernel.clone();
        }
        // Other calls go on while this one compiles. If two load the same kernel, both use the first, which stays.
        drop(families);
        let kernel = match make() {
            Err(error) if error.kind() != ErrorKind::Limit || matches!(error, Error::Runtime(_)) => return Err(error),
            made => made.map(Arc::new),
        };
        let mut families = process::write(&self.0);
        let family = families.entry(TypeId::of::<K>()).or_insert_with(|| Box::new(HashMap::<K, Outcome>::new()));
        match family.downcast_mut::<HashMap<K, Outcome>>() {
            Some(family) => family.entry(key).or_insert_with(|| kernel.clone()).clone(),
            None => kernel,
        }
    }
}
