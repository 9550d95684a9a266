//! The C ABI through which a crate with no compiler offers operators.
//!
//! It is one function, `mosaic_operators(version, request, size, reply, context)`, which passes JSON both ways. It gives
//! [`VERSION`], and answers only if that is the caller's too.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock, OnceLock};

use mosaic_runtime::Grid;
use serde::{Deserialize, Serialize};

use super::kernels::{Code, Kernels};
use super::recording::{Recorded, Recording};
use super::target::{Card, Clusters, Tracer};
use super::{Error, Operand, Operator, Result, Schema, Value};
use crate::DType;

/// It changes with any type that crosses the boundary.
pub(super) const VERSION: u32 = 2;

/// Takes the caller's context and the answer, which lasts only during the call.
pub type Reply = unsafe extern "C" fn(*mut c_void, *const u8, usize);

/// A tensor: its type, shape and strides, and its address modulo 16.
pub(super) type Described = (DType, Vec<usize>, Vec<isize>, u64);

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// The answer is a namespace and the schemas.
    List,
    /// The answer is a [`Planned`].
    Plan { operator: String, card: Card, clusters: Clusters, values: Vec<Value<Described>> },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Planned {
    pub launches: Vec<PlannedLaunch>,
    pub scratch_bytes: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct PlannedLaunch {
    /// It is the same for the same kernel, and only for that.
    pub kernel: usize,
    pub name: String,
    pub mlir: String,
    pub grid: GridParts,
    pub args: Vec<Recorded>,
}

/// The blocks and the threads, the cluster, the shared bytes, and whether it is cooperative and programmatic.
type GridParts = ([[usize; 3]; 2], Option<[usize; 3]>, usize, [bool; 2]);

/// An [`Error`] on its way across.
#[derive(Serialize, Deserialize)]
pub(super) enum Refusal {
    Shape(String, Vec<usize>, String),
    Layout(String, String),
    Value(String, String),
    Other(String),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Shape { argument, found, expected, .. } => Self::Shape(argument.into(), found, expected),
            Error::Layout { argument, problem, .. } => Self::Layout(argument.into(), problem),
            Error::Value { argument, problem, .. } => Self::Value(argument.into(), problem),
            Error::Mosaic(crate::Error::Runtime(error)) => Self::Other(error.message().to_owned()),
            other => Self::Other(other.to_string()),
        }
    }
}

/// What [`export!`](super::export) keeps.
pub struct Exported {
    namespace: &'static str,
    make: fn() -> Vec<Operator>,
    operators: OnceLock<Vec<Operator>>,
    kernels: LazyLock<Kernels>,
}

impl Exported {
    /// `make` is called once.
    pub const fn new(namespace: &'static str, make: fn() -> Vec<Operator>) -> Self {
        Self { namespace, make, operators: OnceLock::new(), kernels: LazyLock::new(Kernels::default) }
    }

    /// The body of `mosaic_operators`.
    ///
    /// # Safety
    /// `request` has `size` bytes, and `reply` may be called with `context`.
    pub unsafe fn serve(
        &self,
        version: u32,
        request: *const u8,
        size: usize,
        reply: Reply,
        context: *mut c_void,
    ) -> u32 {
        if version == VERSION {
            // SAFETY: the caller's promise.
            let request = unsafe { std::slice::from_raw_parts(request, size) };
            let answer = catch_unwind(AssertUnwindSafe(|| self.answer(request))).unwrap_or_else(|panic| {
                let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                Err(Refusal::Other(format!("`{}` panicked: {}", self.namespace, text.unwrap_or("no message"))))
            });
            let answer = serde_json::to_vec(&answer).unwrap_or_default();
            // SAFETY: the caller's promise.
            unsafe { reply(context, answer.as_ptr(), answer.len()) };
        }
        VERSION
    }

    fn answer(&self, request: &[u8]) -> Result<serde_json::Value, Refusal> {
        let garbled = |error: serde_json::Error| Refusal::Other(error.to_string());
        let operators = self.operators.get_or_init(self.make);
        match serde_json::from_slice(request).map_err(garbled)? {
            Request::List => {
                serde_json::to_value((self.namespace, operators.iter().map(Operator::schema).collect::<Vec<&Schema>>()))
            }
            Request::Plan { operator, card, clusters, values } => {
                let target = Tracer { card, clusters, kernels: &self.kernels };
                serde_json::to_value(Self::plan(&target, Operator::find(operators, &operator)?, &values)?)
            }
        }
        .map_err(garbled)
    }

    fn plan(target: &Tracer<'_>, operator: &Operator, values: &[Value<Described>]) -> Result<Planned> {
        let operand =
            |(dtype, shape, strides, skew): &Described| Some(Operand::described(*dtype, shape, strides, *skew));
        let values: Vec<_> = values.iter().map(|value| value.with_tensor(operand)).collect();
        let Recording { launches, scratch_bytes } = Recording::new(target, operator, &values)?;
        let launches = launches.into_iter().filter_map(|launch| {
            let Code::Text { name, mlir, .. } = &*launch.code else { return None };
            let Grid { blocks, threads, cluster, shared_bytes, cooperative, programmatic, .. } = launch.grid;
            let grid = ([blocks.0, threads.0], cluster.map(|it| it.0), shared_bytes, [cooperative, programmatic]);
            let kernel = Arc::as_ptr(&launch.code).addr();
            Some(PlannedLaunch { kernel, name: name.clone(), mlir: mlir.clone(), grid, args: launch.args })
        });
        Ok(Planned { launches: launches.collect(), scratch_bytes })
    }
}

/// `export!("mine", [first(), second()])` lets Python and C load these operators from the crate's `cdylib`. In PyTorch
/// they are `torch.ops.mine.*`.
#[doc(hidden)]
#[macro_export]
macro_rules! __export {
    ($namespace:literal, $operators:expr $(,)?) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn mosaic_operators(
            version: u32,
            request: *const u8,
            size: usize,
            reply: $crate::operator::Reply,
            context: *mut ::core::ffi::c_void,
        ) -> u32 {
            static EXPORTED: $crate::operator::Exported = $crate::operator::Exported::new($namespace, || {
                ::core::iter::IntoIterator::into_iter($operators).collect()
            });
            // SAFETY: the caller keeps to the ABI.
            unsafe { EXPORTED.serve(version, request, size, reply, context) }
        }
    };
}
