//! Python's values as an operator's arguments, and as descriptions whose sizes may be symbols.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use mosaic::DType;
use mosaic::operator::{self, Arithmetic, Meta, Operand, Operator, Parameter, Role, Schema, Size, Value};
use mosaic_interop::row_major;
use pyo3::prelude::*;
use pyo3::pyclass::CompareOp;
use pyo3::types::{PyFloat, PyInt, PyTuple};
use smallvec::SmallVec;

use crate::error::{Failure, Result};
use crate::kernel::numpy_name;

pub type Values<T> = SmallVec<[Value<T>; 12]>;

fn dtype_named(name: &str) -> Result<DType> {
    use DType::*;
    let all = [F32, BF16, F16, I64, I32, Bool, I8, I16, U8, U16, U32, U64, F8E4M3, F8E5M2, F64];
    let found = all.into_iter().find(|&dtype| numpy_name(dtype) == name);
    found.ok_or_else(|| Failure::invalid(format!("no kernel takes its element type, {name}")))
}

fn requires_grad(object: &Bound<'_, PyAny>) -> bool {
    !object.is_instance_of::<PyInt>() && crate::torch::requires_grad(object).unwrap_or(false)
}

fn scalar<T>(parameter: &Parameter, object: &Bound<'_, PyAny>) -> Result<Value<T>> {
    let (value, expected) = match parameter.role {
        Role::Flag => (object.extract().map(Value::Bool), "True or False"),
        Role::Int => (object.extract().map(Value::Int), "an integer of 64 bits"),
        Role::Float if !object.is_instance_of::<PyFloat>() && requires_grad(object) => {
            return Err(Failure::invalid("it requires grad, and a scalar has no gradient; detach it"));
        }
        Role::Float => (object.extract().map(Value::Float), "a number"),
        Role::DType(_) => {
            let name = crate::dlpack::helpers(object.py())?.call_method1("dtype_name", (object,))?;
            return dtype_named(&name.extract::<String>()?).map(Value::DType);
        }
        _ => (object.extract().map(Value::Choice), "a string"),
    };
    value.or_else(|_| Err(Failure::invalid(format!("expected {expected}, and got a `{}`", object.get_type().name()?))))
}

/// `objects` has an item for each parameter, where `None` takes the default. `tensor` reads the one at a position.
#[inline]
pub fn read<'py, T>(
    operator: &Operator,
    objects: &Bound<'py, PyTuple>,
    mut tensor: impl FnMut(usize, &Bound<'py, PyAny>) -> Result<T>,
) -> Result<Values<T>> {
    let (name, parameters) = (operator.name(), operator.schema().parameters());
    if objects.len() != parameters.len() {
        return Err(Failure::invalid(format!(
            "{name}: it takes {} values, and got {}",
            parameters.len(),
            objects.len()
        )));
    }
    let mut values = Values::new();
    for (at, (parameter, object)) in parameters.iter().zip(objects.iter_borrowed()).enumerate() {
        let value = match parameter.is_tensor() {
            _ if object.is_none() => Ok(parameter.default()),
            true => tensor(at, &object).map(Value::Tensor),
            false => scalar(parameter, &object),
        };
        values.push(value.map_err(|failure| failure.context(format_args!("{name}: `{}`", parameter.name)))?);
    }
    Ok(values)
}

/// Each tensor is `(type, shape, _)`.
pub fn row_major_operands(operator: &Operator, objects: &Bound<'_, PyTuple>) -> Result<Values<Operand<'static>>> {
    read(operator, objects, |_, object| {
        let (dtype, shape, _): (String, Vec<usize>, Bound<'_, PyAny>) = object.extract()?;
        Ok(Operand::described(dtype_named(&dtype)?, &shape, &row_major(&shape), 0))
    })
}

/// Gives `rule` values in which each tensor is `(type, shape, strides)`.
pub fn described<T>(
    operator: &Operator,
    objects: &Bound<'_, PyTuple>,
    rule: impl FnOnce(&Schema, &[Value<Meta<Dim>>]) -> operator::Result<T>,
) -> PyResult<T> {
    let values = read(operator, objects, |_, object| {
        let (dtype, shape, strides): (String, Vec<Bound<'_, PyAny>>, Vec<Bound<'_, PyAny>>) = object.extract()?;
        let [shape, strides] = [shape, strides].map(|sizes| sizes.into_iter().map(Dim::of).collect());
        Ok(Meta { dtype: dtype_named(&dtype)?, shape, strides })
    })?;
    let answer = rule(operator.schema(), &values);
    RAISED.take().map_or_else(|| Ok(answer.map_err(Failure::from)?), Err)
}

thread_local! {
    /// The first exception from arithmetic on a symbol, which makes what follows it meaningless.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// A number, or a symbolic size of PyTorch or JAX.
#[derive(Clone)]
pub enum Dim {
    Known(i64),
    Symbol(Arc<Py<PyAny>>),
}

impl Dim {
    fn of(object: Bound<'_, PyAny>) -> Self {
        // Asking a symbol for its value would tie the trace to that.
        let known = object.is_instance_of::<PyInt>().then(|| object.extract().ok()).flatten();
        known.map_or_else(|| Self::Symbol(Arc::new(object.unbind())), Self::Known)
    }

    fn object<'py>(&self, py: Python<'py>) -> Bound<'py, PyAny> {
        match self {
            Self::Known(number) => PyInt::new(py, *number).into_any(),
            Self::Symbol(symbol) => symbol.bind(py).clone(),
        }
    }

    fn in_python<T>(
        &self,
        other: &Self,
        work: impl for<'py> FnOnce([Bound<'py, PyAny>; 2]) -> PyResult<T>,
    ) -> Option<T> {
        let outcome = Python::attach(|py| work([self.object(py), other.object(py)]));
        outcome.map_err(|error| RAISED.set(RAISED.take().or(Some(error)))).ok()
    }

    fn compare(&self, how: CompareOp, other: &Self) -> bool {
        match (self, other) {
            (Self::Known(own), Self::Known(other)) => how.matches(own.cmp(other)),
            _ => self.in_python(other, |[own, other]| own.rich_compare(other, how)?.is_truthy()).unwrap_or(false),
        }
    }
}

impl From<i64> for Dim {
    fn from(number: i64) -> Self {
        Self::Known(number)
    }
}

impl Size for Dim {
    fn apply(&self, operation: Arithmetic, other: &Self) -> Self {
        if let (Self::Known(own), Self::Known(other)) = (self, other) {
            return Self::Known(own.apply(operation, other));
        }
        let result = self.in_python(other, |[own, other]| {
            match operation {
                Arithmetic::Add => own.add(other),
                Arithmetic::Subtract => own.sub(other),
                Arithmetic::Multiply => own.mul(other),
                Arithmetic::Divide | Arithmetic::FloorDivide => own.floor_div(other),
            }
            .map(Self::of)
        });
        result.unwrap_or(Self::Known(1))
    }

    fn equals(&self, other: &Self) -> bool {
        self.compare(CompareOp::Eq, other)
    }

    fn is_less(&self, other: &Self) -> bool {
        self.compare(CompareOp::Lt, other)
    }

    fn at_least_one(&self) -> Self {
        let larger = |[own, _]: [Bound<'_, PyAny>; 2]| {
            crate::dlpack::helpers(own.py())?.call_method1("at_least_one", (own,)).map(Self::of)
        };
        match self {
            Self::Known(number) => Self::Known(number.at_least_one()),
            Self::Symbol(_) => self.in_python(self, larger).unwrap_or(Self::Known(1)),
        }
    }

    fn hint(&self) -> usize {
        Python::attach(|py| self.object(py).extract().unwrap_or(0))
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Python::attach(|py| write!(f, "{}", self.object(py)))
    }
}

impl<'py> IntoPyObject<'py> for Dim {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = std::convert::Infallible;

    fn into_pyobject(self, py: Python<'py>) -> Result<Self::Output, Self::Error> {
        Ok(self.object(py))
    }
}
