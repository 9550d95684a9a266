//! One call of an operator on tensors that have memory.

use mosaic::DType;
use mosaic::operator::{Error, NewTensor, Operand, Operator, Parameter, Prepared, Role, Wanted};
use mosaic::runtime::{Arg, RawView, Stream};
use mosaic_interop::{Args, Place};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use smallvec::SmallVec;

use super::autograd::Node;
use super::values::{self, Values};
use super::{IS_WARMING_UP, runner};
use crate::dlpack::{self, Tensor};
use crate::error::{Failure, Result};
use crate::kernel::numpy_name;
use crate::placement::Placement;
use crate::torch;

/// A result that was given, or made.
pub struct Output<'py> {
    pub position: usize,
    pub tensor: Bound<'py, PyAny>,
    pub is_returned: bool,
}

type Outputs<'py> = SmallVec<[Output<'py>; 4]>;

struct Call<'a, 'py> {
    operator: &'a Operator,
    objects: &'a Bound<'py, PyTuple>,
    placement: Placement<'py>,
    values: Values<Operand<'static>>,
    /// They keep the operands' memory alive.
    _capsules: Vec<Tensor<'py>>,
}

/// Each tensor that is given, with its parameter.
#[inline]
pub fn tensors<'a, 'py>(
    operator: &'a Operator,
    objects: &'a Bound<'py, PyTuple>,
) -> impl Iterator<Item = (&'a Parameter, Borrowed<'a, 'py, PyAny>)> {
    let all = operator.schema().parameters().iter().zip(objects.iter_borrowed());
    all.filter(|(parameter, object)| parameter.is_tensor() && !object.is_none())
}

/// Makes the call if its tensors are PyTorch's, PyTorch need not hear of it, and nothing is amiss with them. This is the
/// way whose time counts. With `owner`, the operator in Python, it also adds a node to autograd's graph where one is due.
#[inline]
pub fn screened<'py>(
    (operator, owner): (&Operator, Option<&Bound<'py, PyAny>>),
    objects: &Bound<'py, PyTuple>,
    save: u32,
    stream: &Bound<'py, PyAny>,
) -> PyResult<Option<Outputs<'py>>> {
    let (py, schema) = (objects.py(), operator.schema());
    let Some(torch) = torch::screen(py, tensors(operator, objects).map(|(_, object)| object))? else {
        return Ok(None);
    };
    let read = Call::read(operator, objects, stream, false, |placement, at, object| {
        placement.read_screened(object, (at, torch.exchange), |_| String::new())
    });
    let Ok(call) = read else { return Ok(None) };
    let lacks_seed = |(at, parameter): (usize, &Parameter)| {
        parameter.role == Role::Seed && !call.values[at].is_given() && schema.has_tensor(at, &call.values)
    };
    let place = call.placement.place;
    if schema.parameters().iter().enumerate().any(lacks_seed) || !torch.is_current(py, place)? {
        return Ok(None);
    }
    let mut node = None;
    if torch.needs_gradient {
        let is_simple = stream.is_none() && !tensors(operator, objects).any(|(parameter, _)| parameter.is_written());
        node = owner.filter(|_| is_simple).and_then(|owner| Node::find((operator, owner), objects).ok());
        if node.is_none() {
            return Ok(None);
        }
    }
    let prepared = call.prepare(node.as_ref().map_or(save, |node| node.save))?;
    // Another stream may be in a capture that PyTorch's allocator knows nothing of.
    if prepared.scratch_bytes() > 0 && !stream.is_none() {
        return Ok(None);
    }
    for (_, written) in tensors(operator, objects).filter(|(parameter, _)| parameter.is_written()) {
        torch.increment_version(&written)?;
    }
    // PyTorch reuses it in the order of its current stream, so it can go back as soon as the work is submitted.
    let scratch = match prepared.scratch_bytes() {
        0 => None,
        bytes => Some(torch.empty(py, (place, DType::U8), &[bytes as i64], &[1])?),
    };
    let make = |it: &NewTensor<i64>| torch.empty(py, (place, it.dtype), &it.shape, &it.strides);
    let (outputs, addresses) = call.make_results(&prepared, make)?;
    call.submit(&prepared, &addresses, scratch.as_ref().map(|scratch| scratch.1))?;
    node.map_or(Ok(()), |node| node.attach(operator, objects, &outputs))?;
    Ok(Some(outputs))
}

/// The call on tensors of any library.
pub fn general<'py>(
    operator: &Operator,
    objects: &Bound<'py, PyTuple>,
    save: u32,
    stream: &Bound<'py, PyAny>,
) -> PyResult<Outputs<'py>> {
    let (py, name, parameters) = (objects.py(), operator.name(), operator.schema().parameters());
    let mut call = Call::read(operator, objects, stream, true, |placement, at, object| {
        let describe = |first: usize| format!("`{}`", parameters[first].name);
        placement.read(object, (at, parameters[at].is_written()), "a tensor", describe)
    })?;
    let prepared = call.prepare(save)?;
    call.placement.finish(py, name).map_err(|failure| failure.context(name))?;
    let (helpers, given) = (dlpack::helpers(py)?, tensors(operator, objects).map(|(_, it)| it).collect::<Vec<_>>());
    let (is_on_host, mut made) = (call.placement.place == Place::Host, Vec::new());
    let make = |it: &NewTensor<i64>| {
        let arguments = (name, &given, is_on_host, numpy_name(it.dtype), &it.shape, &it.strides);
        let (tensor, address): (Bound<'py, PyAny>, u64) = helpers.call_method1("result", arguments)?.extract()?;
        made.push(tensor.clone());
        Ok((tensor, address))
    };
    let (outputs, addresses) = call.make_results(&prepared, make)?;
    call.placement.adopt(py, name, &made).map_err(|failure| failure.context(name))?;
    call.submit(&prepared, &addresses, None)?;
    Ok(outputs)
}

impl<'a, 'py> Call<'a, 'py> {
    #[inline]
    fn read(
        operator: &'a Operator,
        objects: &'a Bound<'py, PyTuple>,
        stream: &Bound<'py, PyAny>,
        lends_scratch: bool,
        read: impl Fn(&mut Placement<'py>, usize, &Bound<'py, PyAny>) -> Result<Tensor<'py>>,
    ) -> Result<Self> {
        let placement = Placement::new(None, Some(stream).filter(|stream| !stream.is_none()));
        let placement = placement.map_err(|failure| failure.context(operator.name()))?;
        let (mut placement, mut capsules) =
            (if lends_scratch { placement.with_scratch() } else { placement }, Vec::new());
        let values = values::read(operator, objects, |at, object| {
            let tensor = read(&mut placement, at, object)?;
            let is_writable = operator.schema().parameters()[at].is_written() && !tensor.is_read_only;
            // SAFETY: DLPack vouches for the memory while the call holds the object or its capsule, and
            // `Placement::submit` puts its reuse after the work.
            let operand = unsafe {
                Operand::unbound(RawView::new(
                    tensor.address,
                    tensor.dtype,
                    &tensor.shape,
                    &tensor.strides,
                    is_writable,
                )?)
            };
            if tensor.capsule.is_some() {
                capsules.push(tensor);
            }
            Ok(operand)
        });
        Ok(Self {
            operator,
            objects,
            values: values.map_err(|it| as_out(operator, it))?,
            placement,
            _capsules: capsules,
        })
    }

    #[inline]
    fn prepare(&self, save: u32) -> Result<Prepared> {
        let (operator, values, wanted) = (self.operator, &self.values, Wanted::Returned(save));
        let (runner, named) = (runner(operator, self.placement.place)?, |error: Error| as_out(operator, error.into()));
        let special = IS_WARMING_UP.get().then(|| runner.warming_up()).or_else(|| super::trial::trying(runner));
        let runner = special.as_ref().unwrap_or(runner);
        let prepared = match runner.find(operator, values, wanted) {
            Some(known) => known,
            None => self.objects.py().detach(|| runner.prepare(operator, values, wanted)).map_err(named)?,
        };
        operator.check_tensors(runner.engine().device(), values).map_err(named)?;
        Ok(prepared)
    }

    /// The results, and the address of each parameter's tensor.
    #[inline]
    fn make_results(
        &self,
        prepared: &Prepared,
        mut make: impl FnMut(&NewTensor<i64>) -> PyResult<(Bound<'py, PyAny>, u64)>,
    ) -> PyResult<(Outputs<'py>, SmallVec<[u64; 24]>)> {
        let mut addresses: SmallVec<[u64; 24]> =
            self.values.iter().map(|value| value.tensor().map_or(0, |it| it.raw().address())).collect();
        let mut outputs = Outputs::new();
        for &(position, ref result) in prepared.results() {
            let mut tensor = self.objects.get_item(position)?;
            if tensor.is_none() {
                (tensor, addresses[position]) = make(result)?;
            }
            outputs.push(Output { position, tensor, is_returned: result.is_returned });
        }
        Ok((outputs, addresses))
    }

    /// Submits it with Python's lock released.
    #[inline]
    fn submit(&self, prepared: &Prepared, addresses: &[u64], scratch: Option<u64>) -> Result<()> {
        // SAFETY: it was planned for these tensors, which were checked, and for new ones like those that were made.
        let work =
            |stream: &Stream, _| unsafe { prepared.submit(stream, |at| addresses[at], scratch) }.map_err(Into::into);
        if self.placement.place != Place::Host {
            // SAFETY: a GPU needs no list of the tensors.
            return unsafe { self.placement.submit(self.objects.py(), &[], work) };
        }
        let made = prepared.results().iter().filter(|(at, _)| !self.values[*at].is_given());
        let made = made.map(|(at, it)| (addresses[*at], [it.shape.iter().product::<i64>() as usize * it.dtype.size()]));
        let spans: Vec<_> = made.chain(scratch.map(|address| (address, [prepared.scratch_bytes()]))).collect();
        let mut lent: Args<'_> =
            self.values.iter().filter_map(|value| Some(Arg::Tensor(value.tensor()?.raw()))).collect();
        for (address, bytes) in &spans {
            // SAFETY: a new tensor is dense, and lives during the call.
            lent.push(Arg::Tensor(unsafe { RawView::new(*address, DType::U8, bytes, &[1], true)? }));
        }
        // SAFETY: these are the call's tensors.
        unsafe { self.placement.submit(self.objects.py(), &lent, work) }
    }
}

/// Python gives the first result as `out`, so a message about it uses that name.
#[cold]
fn as_out(operator: &Operator, failure: Failure) -> Failure {
    let mut results = operator.schema().parameters().iter().filter(|parameter| parameter.role == Role::Result);
    let Some(first) = results.next() else { return failure };
    Failure { message: failure.message.replace(&format!("`{}`", first.name), "`out`"), ..failure }
}
