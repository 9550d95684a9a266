//! Operators: operations on tensors that state once their schema, their launches and their gradient.
//!
//! A [`Schema`] is data, from which come the checks of arguments, the results' shapes, and the rules of PyTorch and
//! JAX. A function fills in a [`Plan`] with launches, and touches no device. None of this needs a compiler.

mod copy;
mod error;
mod export;
mod gradient;
mod import;
mod kernels;
mod layout;
mod listing;
mod operand;
mod pattern;
mod plan;
mod recording;
mod runner;
mod schema;
mod shapes;
mod splits;
mod target;
mod trial;
mod value;
#[cfg(feature = "worker")]
mod warm_up;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

pub use error::{Check, Error, Result};
#[doc(hidden)]
pub use export::{Exported, Reply};
pub use gradient::{Gradient, Source};
pub use import::load;
pub use layout::{Access, VECTOR_BYTES, absent, has_unit_stride, is_aligned, is_copyable};
#[doc(hidden)]
pub use listing::Lister;
pub use operand::Operand;
pub use plan::{Plan, PlannedKernel};
pub use runner::{Prepared, Runner, Wanted};
pub use schema::{Autocast, Parameter, Role, Schema};
pub use shapes::{Arithmetic, Meta, NewTensor, Size};
pub use splits::Batching;
pub use trial::Trial;
pub use value::{Args, FromValue, Value};
#[cfg(feature = "worker")]
pub(crate) use {
    kernels::{Code, Kernels},
    recording::Recording,
    target::{Card, Target},
};

#[doc(inline)]
pub use crate::{__export as export, __for_access as for_access, __for_type as for_type};

type Planner = dyn Fn(&Plan<'_>) -> Result<()> + Send + Sync;

/// A schema, and the function that plans its calls. Clones are the same operator.
#[derive(Clone)]
pub struct Operator {
    id: u64,
    name: &'static str,
    schema: Arc<Schema>,
    planner: Arc<Planner>,
}

impl Operator {
    /// `plan` gets arguments that fit `schema`. Its launches are cached, so they must depend on nothing but the plan.
    pub fn new(schema: Schema, plan: impl Fn(&Plan<'_>) -> Result<()> + Send + Sync + 'static) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let name = error::intern(schema.name());
        Self { id: NEXT.fetch_add(1, Relaxed), name, schema: Arc::new(schema), planner: Arc::new(plan) }
    }

    /// Its name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Its parameters, results and rules.
    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// The one of `operators` that has this name.
    pub fn find<'a>(operators: &'a [Self], name: &str) -> Result<&'a Self> {
        operators.iter().find(|operator| operator.name == name).ok_or_else(|| {
            let known = operators.iter().map(Self::name).collect::<Vec<_>>().join(", ");
            error::invalid(format!("there is no operator `{name}`; there are {known}"))
        })
    }
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Operator").field(&self.name).finish()
    }
}

/// `for_type!(dtype, T in [bf16, f16] => body)` evaluates `body`, a result, with `T` as the type that `dtype` names.
#[doc(hidden)]
#[macro_export]
macro_rules! __for_type {
    ($dtype:expr, $T:ident in [$($Choice:ty),* $(,)?] => $body:expr) => {
        match $crate::DType::signless($dtype) {
            $(dtype if dtype == <$Choice as $crate::Element>::DTYPE.signless() => {
                type $T = $Choice;
                $body
            })*
            other => {
                let message = format!("this takes {}, and got {other}", [$(stringify!($Choice)),*].join(" or "));
                Err($crate::operator::Error::from($crate::runtime::Error::invalid(message)))
            }
        }
    };
}

/// `for_access!(access, L => body)` evaluates `body` with `L` as the tensor layout that an [`Access`] allows.
#[doc(hidden)]
#[macro_export]
macro_rules! __for_access {
    ($access:expr, $L:ident => $body:expr) => {
        match $access {
            $crate::operator::Access::Strided => {
                type $L = $crate::dsl::Strided;
                $body
            }
            $crate::operator::Access::Adjacent => {
                type $L = $crate::dsl::UnitStride;
                $body
            }
            $crate::operator::Access::Vectors => {
                type $L = $crate::dsl::Aligned;
                $body
            }
        }
    };
}
