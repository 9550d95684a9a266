//! Operators as XLA custom calls. The attribute names the operator and has its scalars, and the last result is its
//! scratch memory.

use mosaic::DType;
use mosaic::operator::{Operand, VECTOR_BYTES, Value, Wanted};
use mosaic::runtime::{self, RawView, Stream};
use mosaic_interop::Place;
use mosaic_interop::xla::{Callee, handler_of};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};
use serde::{Deserialize, Serialize};

use super::values::{self, Values};
use super::{Operator, json, operators_of, runner};
use crate::error::{Failure, Result};

#[derive(Serialize, Deserialize)]
struct Call {
    namespace: String,
    operator: String,
    /// By name, so that a stored program outlasts a change of the schema's order.
    arguments: Vec<(String, Value<Buffer>)>,
}

/// Positions count the operands and then the results.
#[derive(Serialize, Deserialize, FromPyObject)]
struct Buffer(
    usize,
    /// The operand that it starts as a copy of.
    Option<usize>,
    /// Whether its two words stand for an `i64[1]`, which JAX seldom has.
    bool,
);

pub fn attribute(operator: &Operator, objects: &Bound<'_, PyTuple>) -> Result<String> {
    let values = values::read(operator.operator, objects, |_, object| Ok(object.extract()?))?;
    let names = operator.operator.schema().parameters().iter().map(|parameter| parameter.name.clone());
    let arguments = names.zip(values).filter(|(_, value)| value.is_given()).collect();
    json(&Call { namespace: operator.namespace.clone(), operator: operator.operator.name().to_owned(), arguments })
}

#[pyfunction]
pub fn xla_operator_handler<'py>(py: Python<'py>, platform: &str) -> Result<Bound<'py, PyCapsule>> {
    crate::xla::handler_capsule(py, handler_of::<Call>(platform.parse()?))
}

impl Callee for Call {
    fn serve(call: &[u8], buffers: &[RawView<'_>], place: Place, stream: Option<&Stream>) -> runtime::Result<()> {
        let call =
            serde_json::from_slice::<Self>(call).map_err(|it| Failure::invalid(it).context("the attribute `call`"));
        let served = call.and_then(|call| call.run(buffers, place, stream));
        served.map_err(|failure| runtime::Error::new(failure.status, failure.message))
    }
}

impl Call {
    fn run(&self, buffers: &[RawView<'_>], place: Place, stream: Option<&Stream>) -> Result<()> {
        let operator = mosaic::operator::Operator::find(operators_of(&self.namespace)?, &self.operator)?;
        let buffer =
            |at: usize| buffers.get(at).copied().ok_or_else(|| Failure::invalid("the call has too few buffers"));
        let mut values: Values<Operand<'_>> = operator.schema().parameters().iter().map(|it| it.default()).collect();
        for (name, value) in &self.arguments {
            let operand = value.tensor().map(|&Buffer(at, start, is_seed)| {
                let view = buffer(at)?;
                // XLA is asked to alias the two, and does not always.
                if let Some((start, stream)) = start.map(buffer).transpose()?.zip(stream)
                    && start.address() != view.address()
                {
                    stream.copy_raw(view, start)?;
                }
                Result::<_>::Ok(match (view.dtype().size(), view.shape(), view.address() % 8) {
                    // SAFETY: these are its eight bytes.
                    (4, [2], 0) if is_seed => unsafe { view.part(0, DType::I64, &[1], &[1], false) }.into(),
                    _ => view.into(),
                })
            });
            let operand = operand.transpose()?;
            values[operator.schema().position(name)?] = value.with_tensor(|_| operand);
        }
        let prepared = runner(operator, place)?.prepare(operator, &values, Wanted::Given)?;
        let Some(stream) = stream else { return Ok(()) };
        operator.check_tensors(stream.device(), &values)?;
        // XLA was asked for what the tracing process's GPU needs for aligned buffers of known sizes.
        let scratch = buffers.last().filter(|it| {
            it.is_writable()
                && it.shape().iter().product::<usize>() >= prepared.scratch_bytes()
                && it.address().is_multiple_of(VECTOR_BYTES as u64)
        });
        let address = |at: usize| values[at].tensor().map_or(0, |tensor| tensor.raw().address());
        // SAFETY: it was planned for these very tensors, which were checked, and the last result is for this alone.
        unsafe { prepared.submit(stream, address, scratch.map(RawView::address)) }.map_err(Into::into)
    }
}
