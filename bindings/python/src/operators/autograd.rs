//! Adds a call's node to PyTorch's graph. `mosaic/_torch_autograd.py` says what each kind of call keeps.

use mosaic::operator::Operator;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyTuple};
use smallvec::SmallVec;

use super::call::{Output, tensors};
use crate::torch::requires_grad;

type Objects<'py> = SmallVec<[Bound<'py, PyAny>; 8]>;

/// The node of a call that writes only new results.
pub struct Node<'py> {
    /// The saved tensors that the call must make.
    pub save: u32,
    /// A bit for each parameter whose tensor the backward call takes.
    kept: u64,
    call: Bound<'py, PyAny>,
    add: Bound<'py, PyAny>,
}

impl<'py> Node<'py> {
    /// `owner` is the operator in Python.
    #[inline]
    pub fn find((operator, owner): (&Operator, &Bound<'py, PyAny>), objects: &Bound<'py, PyTuple>) -> PyResult<Self> {
        let (py, mut kinds) = (objects.py(), SmallVec::<[_; 32]>::new());
        for (parameter, object) in operator.schema().parameters().iter().zip(objects) {
            kinds.push(match parameter.is_tensor() && !object.is_none() {
                true => PyBool::new(py, requires_grad(&object)?).to_owned().into_any(),
                false => object,
            });
        }
        let found = owner.getattr(intern!(py, "find_node"))?.call1(PyTuple::new(py, kinds)?)?;
        let (save, kept, call, add) = found.extract()?;
        Ok(Self { save, kept, call, add })
    }

    /// Makes this the `grad_fn` of those of `outputs` that are returned.
    #[inline]
    pub fn attach(self, operator: &Operator, objects: &Bound<'py, PyTuple>, outputs: &[Output<'py>]) -> PyResult<()> {
        let (py, mut kept, mut rest) = (objects.py(), Objects::new(), self.kept);
        while rest != 0 {
            let at = rest.trailing_zeros() as usize;
            let made = outputs.iter().find(|output| output.position == at);
            kept.push(made.map_or_else(|| objects.get_item(at), |output| Ok(output.tensor.clone()))?);
            rest &= rest - 1;
        }
        let returned: Objects<'_> = outputs.iter().filter(|it| it.is_returned).map(|it| it.tensor.clone()).collect();
        let mut arguments: Objects<'_> = tensors(operator, objects).map(|(_, input)| input.to_owned()).collect();
        arguments.push((self.call, PyTuple::new(py, kept)?, PyTuple::new(py, returned)?).into_pyobject(py)?.into_any());
        self.add.call1(PyTuple::new(py, arguments)?).map(drop)
    }
}
