//! Operators, of the library and of users' crates. `mosaic/_operator.py` makes a function of each.

mod autograd;
mod call;
mod trial;
mod values;
mod xla;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use mosaic::Engine;
use mosaic::operator::{self, Runner};
use mosaic_interop::{PerPlace, Place, Queues, lock};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

pub use self::trial::Trial;
use self::values::{Dim, described};
pub use self::xla::xla_operator_handler;
use crate::error::{Failure, Result};
use crate::kernel::numpy_name;

const LIBRARY: &str = "mosaic";

/// For users' operators, and for the library's. They stay for good, since a framework's graphs may hold their kernels.
static RUNNERS: [PerPlace<Runner>; 2] = [const { PerPlace::new() }; 2];
/// The operators of each of the users' namespaces.
static LOADED: Mutex<BTreeMap<String, &'static [operator::Operator]>> = Mutex::new(BTreeMap::new());

thread_local! {
    static IS_WARMING_UP: Cell<bool> = const { Cell::new(false) };
}

/// Gives the thread's setting before.
#[pyfunction]
pub fn set_warming_up(is_on: bool) -> bool {
    IS_WARMING_UP.replace(is_on)
}

#[inline]
fn runner(operator: &operator::Operator, place: Place) -> Result<&'static Runner> {
    let is_library = mosaic_kernels::operators().as_ptr_range().contains(&std::ptr::from_ref(operator));
    RUNNERS[usize::from(is_library)].get_or_make(place, || {
        let engine = Engine::new(&Queues::at(place)?.device);
        // Only a kernel's author can act on a warning, such as of a spill. The library's own tests look for those.
        Ok(Runner::new(&if is_library { engine.on_warning(|_| {}) } else { engine }))
    })
}

fn operators_of(namespace: &str) -> Result<&'static [operator::Operator]> {
    let found =
        if namespace == LIBRARY { Some(mosaic_kernels::operators()) } else { lock(&LOADED).get(namespace).copied() };
    found.ok_or_else(|| Failure::invalid(format!("no operators `{namespace}` are loaded; use `mosaic.operators.load`")))
}

fn json(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(Failure::invalid)
}

#[pyclass(frozen, module = "mosaic")]
pub struct Operator {
    #[pyo3(get)]
    namespace: String,
    operator: &'static operator::Operator,
}

fn wrap(namespace: &str) -> Result<Vec<Operator>> {
    Ok(operators_of(namespace)?.iter().map(|operator| Operator { namespace: namespace.to_owned(), operator }).collect())
}

#[pyfunction]
pub fn library_operators() -> Result<Vec<Operator>> {
    wrap(LIBRARY)
}

#[pyfunction]
pub fn load_operators(path: PathBuf) -> Result<Vec<Operator>> {
    // SAFETY: whoever names a library vouches for it, as with `ctypes`.
    let (namespace, operators) = unsafe { operator::load(&path)? };
    let mut loaded = lock(&LOADED);
    if namespace == LIBRARY || loaded.contains_key(&namespace) {
        return Err(Failure::invalid(format!("{} has the namespace `{namespace}`, which is taken", path.display())));
    }
    loaded.insert(namespace.clone(), operators.leak());
    drop(loaded);
    wrap(&namespace)
}

/// A result's type, shape and strides, and whether it is returned.
type Described = (&'static str, Vec<Dim>, Vec<Dim>, bool);

#[pymethods]
impl Operator {
    fn schema(&self) -> Result<String> {
        json(self.operator.schema())
    }

    fn gradient(&self) -> Result<String> {
        let gradient = self.operator.gradient(operators_of(&self.namespace)?)?;
        json(&gradient.map(|it| (it.backward.name(), it.arguments, it.gradients)))
    }

    fn results(&self, values: &Bound<'_, PyTuple>, save: u32) -> PyResult<Vec<Option<Described>>> {
        let results = described(self.operator, values, |schema, values| schema.wanted_results(values, save))?;
        let parts = |it: operator::NewTensor<Dim>| (numpy_name(it.dtype), it.shape, it.strides, it.is_returned);
        Ok(results.into_iter().map(|result| result.map(parts)).collect())
    }

    fn splits(&self, values: &Bound<'_, PyTuple>, save: u32) -> PyResult<Vec<Vec<Option<usize>>>> {
        described(self.operator, values, |schema, values| schema.splits(values, save))
    }

    fn batching(
        &self,
        values: &Bound<'_, PyTuple>,
        save: u32,
        is_batched: Vec<bool>,
    ) -> PyResult<Option<(Vec<Option<usize>>, bool)>> {
        let batching = described(self.operator, values, |schema, values| schema.batching(values, save, &is_batched))?;
        Ok(batching.map(|it| (it.axes, it.merges)))
    }

    fn quick<'py>(
        &self,
        values: &Bound<'py, PyTuple>,
        stream: &Bound<'py, PyAny>,
        owner: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = values.py();
        let Some(results) = call::screened((self.operator, Some(owner)), values, 0, stream)? else {
            return Ok(py.NotImplemented().into_bound(py));
        };
        let mut returned = results.into_iter().filter(|result| result.is_returned).map(|result| result.tensor);
        match (returned.next(), returned.next()) {
            (None, _) => Ok(py.None().into_bound(py)),
            (Some(only), None) => Ok(only),
            (Some(first), Some(second)) => {
                Ok(PyTuple::new(py, [first, second].into_iter().chain(returned).collect::<Vec<_>>())?.into_any())
            }
        }
    }

    fn run<'py>(
        &self,
        values: &Bound<'py, PyTuple>,
        save: u32,
        stream: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyList>> {
        let results = match call::screened((self.operator, None), values, save, stream)? {
            Some(results) => results,
            None => call::general(self.operator, values, save, stream)?,
        };
        let all = PyList::new(values.py(), values.iter().map(|_| values.py().None()))?;
        results.into_iter().try_for_each(|result| all.set_item(result.position, result.tensor))?;
        Ok(all)
    }

    fn xla_call(&self, values: &Bound<'_, PyTuple>) -> Result<String> {
        xla::attribute(self, values)
    }

    fn scratch_bytes(&self, values: &Bound<'_, PyTuple>, gpu: Option<usize>) -> Result<usize> {
        let (operator, operands) = (self.operator, values::row_major_operands(self.operator, values)?);
        values
            .py()
            .detach(|| Ok(runner(operator, gpu.map_or(Place::Host, Place::Gpu))?.scratch_bytes(operator, &operands)?))
    }
}
