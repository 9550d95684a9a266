//! PyTorch's rules for code that reads and writes its tensors directly, of which DLPack says nothing.
//!
//! A launch can afford only a few quick questions. Whatever they find goes to `mosaic/_torch_rules.py`.

use mosaic::DType;
use mosaic_interop::Place;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;
use smallvec::SmallVec;

use crate::dlpack::{self, Exchange, Tensor};
use crate::error::{Failure, Result};

/// Whether `tensor`, which was read from `object`, has memory. If its storage was freed, its address is only its offset.
#[inline]
pub fn has_storage(object: &Bound<'_, PyAny>, tensor: &Tensor<'_>) -> bool {
    const MOST_OFFSET: u64 = 1 << 40;
    let offset = || object.call_method0(intern!(object.py(), "storage_offset"))?.extract::<u64>();
    tensor.address > MOST_OFFSET
        || tensor.shape.contains(&0)
        || offset().is_ok_and(|offset| tensor.address / tensor.dtype.size() as u64 > offset)
}

#[inline]
pub fn requires_grad(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    tensor.getattr(intern!(tensor.py(), "requires_grad"))?.is_truthy()
}

/// The attributes of `mosaic._torch_rules` with these names.
#[derive(FromPyObject)]
struct Names {
    plain_types: [Py<PyAny>; 2],
    is_neg: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    is_tracing: Py<PyAny>,
    count_modes: Py<PyAny>,
    increment_version: Py<PyAny>,
    forward_ad: Py<PyAny>,
    python_dispatch: Py<PyAny>,
    find_problem: Py<PyAny>,
    record: Py<PyAny>,
    is_autocasting: Py<PyAny>,
    is_transforming: Py<PyAny>,
    current_gpu: Py<PyAny>,
    count_gpus: Py<PyAny>,
    /// For the CPU and for the current GPU.
    empty_strided: [Py<PyAny>; 2],
    dtypes: Vec<Py<PyAny>>,
}

struct Torch {
    names: Names,
    exchange: Option<&'static Exchange>,
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

impl Torch {
    #[cold]
    fn load(py: Python<'_>) -> PyResult<&'static Self> {
        // Importing may let another thread in, so it is not done under the cell's lock.
        let names: Names = py.import("mosaic._torch_rules")?.extract()?;
        let exchange = Exchange::of_type(names.plain_types[0].bind(py));
        Ok(TORCH.get_or_init(py, || Self { names, exchange }))
    }

    #[inline]
    fn is_plain(&self, object: &Bound<'_, PyAny>) -> bool {
        self.names.plain_types.iter().any(|it| it.as_ptr() == object.get_type_ptr().cast())
    }

    /// Whether a trace, a dispatch mode or forward-mode AD may be under way.
    #[inline]
    fn may_be_watched(&self, py: Python<'_>) -> PyResult<bool> {
        let Names { count_modes, is_tracing, python_dispatch, forward_ad, .. } = &self.names;
        Ok(count_modes.bind(py).call0()?.is_truthy()?
            || is_tracing.bind(py).call0()?.is_truthy()?
            || python_dispatch.bind(py).getattr(intern!(py, "_is_in_torch_dispatch_mode"))?.is_truthy()?
            || forward_ad.bind(py).getattr(intern!(py, "_current_level"))?.extract::<i64>()? >= 0)
    }
}

/// PyTorch, for a call that it need not hear of.
#[derive(Clone, Copy)]
pub struct Unwatched {
    names: &'static Names,
    pub exchange: &'static Exchange,
    /// Whether autograd must hear of it after all.
    pub needs_gradient: bool,
}

/// Whether all of these are plain tensors, and nothing in PyTorch but autograd looks at a call on them now. It is never so
/// before some call has had a tensor of PyTorch.
#[inline]
pub fn screen<'a, 'py: 'a>(
    py: Python<'py>,
    tensors: impl Iterator<Item = Borrowed<'a, 'py, PyAny>>,
) -> PyResult<Option<Unwatched>> {
    let Some(torch @ Torch { names, exchange: Some(exchange) }) = TORCH.get(py) else { return Ok(None) };
    let ask = |question: &Py<PyAny>| question.bind(py).call0()?.is_truthy();
    if torch.may_be_watched(py)? || ask(&names.is_autocasting)? || ask(&names.is_transforming)? {
        return Ok(None);
    }
    let mut needs_gradient = false;
    for tensor in tensors {
        if !torch.is_plain(&tensor) || names.is_neg.bind(py).call1((tensor,))?.is_truthy()? {
            return Ok(None);
        }
        needs_gradient = needs_gradient || requires_grad(&tensor)?;
    }
    let needs_gradient = needs_gradient && ask(&names.is_grad_enabled)?;
    Ok(Some(Unwatched { names, exchange, needs_gradient }))
}

impl Unwatched {
    /// Whether [`empty`](Self::empty) can make tensors there.
    #[inline]
    pub fn is_current(self, py: Python<'_>, place: Place) -> PyResult<bool> {
        let Place::Gpu(ordinal) = place else { return Ok(true) };
        static GPUS: PyOnceLock<usize> = PyOnceLock::new();
        let ask = |question: &Py<PyAny>| question.bind(py).call0()?.extract::<usize>();
        Ok(*GPUS.get_or_try_init(py, || ask(&self.names.count_gpus))? == 1 || ask(&self.names.current_gpu)? == ordinal)
    }

    /// A new tensor, and its address.
    #[inline]
    pub fn empty<'py>(
        self,
        py: Python<'py>,
        (place, dtype): (Place, DType),
        shape: &[i64],
        strides: &[i64],
    ) -> PyResult<(Bound<'py, PyAny>, u64)> {
        let make = self.names.empty_strided[usize::from(place != Place::Host)].bind(py);
        let dtype = self.names.dtypes.get(dtype as usize);
        let tensor = make.call1((PyTuple::new(py, shape)?, PyTuple::new(py, strides)?, dtype))?;
        // SAFETY: it is a plain tensor.
        let address = unsafe { self.exchange.read(&tensor)? }.address;
        Ok((tensor, address))
    }

    #[inline]
    pub fn increment_version(self, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        self.names.increment_version.bind(tensor.py()).call1(((tensor,),)).map(drop)
    }
}

/// The PyTorch tensors of one call.
#[derive(Default)]
pub struct Tensors<'py> {
    /// Those that the kernel may write.
    written: SmallVec<[Bound<'py, PyAny>; 4]>,
    requiring_grad: SmallVec<[Bound<'py, PyAny>; 4]>,
    /// What stands in for negative views.
    copies: Vec<Bound<'py, PyAny>>,
    may_be_watched: Option<bool>,
}

/// A tensor whose memory holds its values.
pub struct Admitted<'py> {
    pub tensor: Bound<'py, PyAny>,
    pub exchange: Option<&'static Exchange>,
}

impl<'py> Tensors<'py> {
    /// `None` if it is no PyTorch tensor.
    #[inline]
    pub fn admit(&mut self, object: &Bound<'py, PyAny>, is_written: bool) -> Result<Option<Admitted<'py>>> {
        let py = object.py();
        let torch = match TORCH.get(py) {
            Some(torch) if torch.is_plain(object) => torch,
            _ if !dlpack::helpers(py)?.call_method1("is_torch", (object.get_type(),))?.is_truthy()? => return Ok(None),
            known => known.map_or_else(|| Torch::load(py), Ok)?,
        };
        let may_be_watched = match self.may_be_watched {
            Some(known) => known,
            None => *self.may_be_watched.insert(torch.may_be_watched(py)?),
        };
        if may_be_watched || !torch.is_plain(object) {
            Self::examine(object)?;
        }
        let mut tensor = object.clone();
        if torch.names.is_neg.bind(py).call1((object,))?.is_truthy()? {
            if is_written {
                return Err(Failure::invalid("it is a negated view, which a kernel cannot write; use `resolve_neg()`"));
            }
            tensor = object.call_method0("resolve_neg")?;
            self.copies.push(tensor.clone());
        }
        if requires_grad(object)? {
            self.requiring_grad.push(object.clone());
        }
        if is_written {
            self.written.push(object.clone());
        }
        Ok(Some(Admitted { tensor, exchange: torch.exchange }))
    }

    /// Fails unless a kernel can be given this tensor's memory now.
    #[cold]
    pub fn examine(tensor: &Bound<'py, PyAny>) -> Result<()> {
        let py = tensor.py();
        let Some(torch) = TORCH.get(py) else { return Ok(()) };
        refuse_if_any(torch.names.find_problem.bind(py).call1((tensor,))?)
    }

    /// Starts a new list for [`announce`](Self::announce).
    pub fn forget_written(&mut self) {
        self.written.clear();
    }

    /// Tells autograd that `operation` is about to write.
    #[inline]
    pub fn announce(&self, py: Python<'py>, operation: &str) -> Result<()> {
        let Some(Torch { names, .. }) = TORCH.get(py).filter(|_| self.may_be_watched.is_some()) else { return Ok(()) };
        let written = PyTuple::new(py, &self.written)?;
        if !self.requiring_grad.is_empty() && names.is_grad_enabled.bind(py).call0()?.is_truthy()? {
            let sources = PyTuple::new(py, &self.requiring_grad)?;
            refuse_if_any(names.record.bind(py).call1((operation, &written, sources))?)?;
        }
        names.increment_version.bind(py).call1((written,))?;
        Ok(())
    }
}

/// `problem` is text, or `None`.
fn refuse_if_any(problem: Bound<'_, PyAny>) -> Result<()> {
    if problem.is_none() { Ok(()) } else { Err(Failure::invalid(problem)) }
}
