//! The kernels that plans have asked for, by their keys.

use std::any::{Any, TypeId, type_name};
use std::collections::HashMap;
use std::fmt::Debug;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, RwLock};

use mosaic_dsl::{KernelDef, KernelText};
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

/// What tells a kernel from the others of its family. It has no type here, so that all operators share one copy of this code.
pub(crate) trait Key: Any + Debug + Send + Sync {
    fn equals(&self, other: &dyn Key) -> bool;
    fn hash_into(&self, hasher: &mut dyn Hasher);
    fn boxed(&self) -> Box<dyn Key>;
}

impl<K: Any + Clone + Debug + Eq + Hash + Send + Sync> Key for K {
    fn equals(&self, other: &dyn Key) -> bool {
        (other as &dyn Any).downcast_ref() == Some(self)
    }

    fn hash_into(&self, mut hasher: &mut dyn Hasher) {
        self.hash(&mut hasher);
    }

    fn boxed(&self) -> Box<dyn Key> {
        Box::new(self.clone())
    }
}

impl PartialEq for dyn Key {
    fn eq(&self, other: &Self) -> bool {
        self.equals(other)
    }
}

impl Eq for dyn Key {}

impl Hash for dyn Key {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.hash_into(hasher);
    }
}

/// An operator, where keys count only within it, and the type of a kernel's function or of its parameters.
pub(super) type Family = (Option<u64>, TypeId);

/// A kernel that a plan asks for.
pub(super) struct Request<'a> {
    pub family: Family,
    pub key: &'a dyn Key,
    /// The name of its parameters' type, if a pack may know it by that and by its key.
    pub signature: Option<&'static str>,
    pub define: Box<dyn FnOnce() -> KernelText + 'a>,
}

impl<'a> Request<'a> {
    pub fn of<F: FnOnce(C) -> KernelDef<S> + 'static, C: Key + Clone, S>(define: F, config: &'a C) -> Self {
        const { assert!(size_of::<F>() == 0, "what decides a kernel must be in its configuration") };
        let define = Box::new(move || define(config.clone()).__into_text());
        Self { family: (None, TypeId::of::<F>()), key: config, signature: Some(type_name::<S>()), define }
    }
}

type Members = HashMap<Box<dyn Key>, Outcome>;

#[derive(Default)]
pub(crate) struct Kernels(RwLock<HashMap<Family, Members>>);

impl Kernels {
    /// The kernel that `make` gives, which is called only for a new `key`.
    pub(super) fn get_or_make(
        &self,
        family: Family,
        key: &dyn Key,
        make: impl FnOnce() -> crate::Result<Code>,
    ) -> Outcome {
        if let Some(kernel) = process::read(&self.0).get(&family).and_then(|members| members.get(key)) {
            return kernel.clone();
        }
        // Other calls go on while this one compiles. If two load the same kernel, both use the first, which stays.
        let kernel = match make() {
            Err(error) if error.kind() != ErrorKind::Limit || matches!(error, Error::Runtime(_)) => return Err(error),
            made => made.map(Arc::new),
        };
        process::write(&self.0).entry(family).or_default().entry(key.boxed()).or_insert(kernel).clone()
    }
}
