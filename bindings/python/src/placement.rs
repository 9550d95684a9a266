//! The device and the stream that a call's tensors imply.

use std::fmt::Display;

use mosaic::runtime::{Arg, Stream};
use mosaic_interop::Place;
use pyo3::prelude::*;

use crate::dlpack::{self, Exchange, Tensor};
use crate::error::{Failure, Result};
use crate::ordering::Ties;
use crate::torch::{self, Admitted};

pub struct Placement<'py> {
    /// The kind of device that the code is for, unless it runs anywhere.
    home: Option<Place>,
    /// Where the tensors are. With no tensors, the code's own device.
    pub place: Place,
    /// The caller's choice, or else the current stream of the first tensor's library.
    stream: Option<usize>,
    first_tensor: Option<usize>,
    /// The table that was last asked for its library's stream.
    asked: Option<&'static Exchange>,
    needs_scratch: bool,
    torch: torch::Tensors<'py>,
    ties: Ties,
}

impl<'py> Placement<'py> {
    pub fn new(home: Option<Place>, stream: Option<&Bound<'_, PyAny>>) -> Result<Self> {
        let handle = |stream: &Bound<'_, PyAny>| match stream.extract() {
            Ok(handle) => Ok(handle),
            Err(_) => dlpack::helpers(stream.py())?.call_method1("handle", (stream,))?.extract(),
        };
        Ok(Self {
            home,
            place: home.unwrap_or(Place::Host),
            stream: stream.map(handle).transpose()?,
            first_tensor: None,
            asked: None,
            needs_scratch: false,
            torch: torch::Tensors::default(),
            ties: Ties::default(),
        })
    }

    /// For a call that may ask for scratch memory, which then comes from its tensors' library.
    pub fn with_scratch(self) -> Self {
        Self { needs_scratch: true, ..self }
    }

    /// Reads the argument at `index`. `describe` names the argument at an index.
    #[inline]
    pub fn read(
        &mut self,
        object: &Bound<'py, PyAny>,
        (index, is_written): (usize, bool),
        expected: impl Display,
        describe: impl Fn(usize) -> String,
    ) -> Result<Tensor<'py>> {
        let Some(Admitted { tensor: object, exchange }) = self.torch.admit(object, is_written)? else {
            return self.read_memory(object, Exchange::of_type(&object.get_type()), index, expected, describe);
        };
        let tensor = self.read_memory(&object, exchange, index, expected, describe);
        if !tensor.as_ref().is_ok_and(|tensor| torch::has_storage(&object, tensor)) {
            torch::Tensors::examine(&object)?;
        }
        tensor
    }

    /// Reads a tensor that [`torch::screen`] has passed.
    #[inline]
    pub fn read_screened(
        &mut self,
        object: &Bound<'py, PyAny>,
        (index, exchange): (usize, &'static Exchange),
        describe: impl Fn(usize) -> String,
    ) -> Result<Tensor<'py>> {
        let tensor = self.read_memory(object, Some(exchange), index, "a tensor", describe)?;
        if torch::has_storage(object, &tensor) {
            Ok(tensor)
        } else {
            Err(Failure::invalid("its storage has been freed"))
        }
    }

    /// `exchange` is the table of the object's type.
    #[inline]
    fn read_memory(
        &mut self,
        object: &Bound<'py, PyAny>,
        exchange: Option<&'static Exchange>,
        index: usize,
        expected: impl Display,
        describe: impl Fn(usize) -> String,
    ) -> Result<Tensor<'py>> {
        let py = object.py();
        if let Some(exchange) = exchange {
            // SAFETY: it is the table of the object's type.
            let tensor = unsafe { exchange.read(object)? };
            self.settle(index, tensor.place, describe)?;
            if let Place::Gpu(ordinal) = tensor.place
                && !self.asked.replace(exchange).is_some_and(|asked| std::ptr::eq(asked, exchange))
            {
                self.follow(object, exchange.current_stream(py, ordinal)?)?;
            }
            return Ok(tensor);
        }
        if !object.hasattr("__dlpack_device__")? {
            let got = object.get_type().name()?;
            return Err(Failure::invalid(format!("expected {expected}, and got a `{got}`, which has no DLPack")));
        }
        let (device_type, id) = object.call_method0("__dlpack_device__")?.extract()?;
        self.settle(index, dlpack::place(device_type, id)?, describe)?;
        let Place::Gpu(ordinal) = self.place else { return Tensor::export(object, None) };
        let own: Option<usize> = dlpack::helpers(py)?.call_method1("own_stream", (object, ordinal))?.extract()?;
        match own {
            Some(own) => self.follow(object, own)?,
            None => self.find_stream(py)?,
        }
        let tensor = Tensor::export(object, self.stream)?;
        if let (None, Some(capsule)) = (own, &tensor.capsule) {
            self.ties.capsules.push(capsule.clone().into_any().unbind());
        }
        Ok(tensor)
    }

    /// Notes the current stream of the library of `tensor`.
    #[inline]
    fn follow(&mut self, tensor: &Bound<'py, PyAny>, current: usize) -> Result<()> {
        if *self.stream.get_or_insert(current) != current && !self.ties.streams.contains(&current) {
            self.ties.streams.push(current);
        }
        if self.needs_scratch
            && self.ties.allocator.is_none()
            && dlpack::helpers(tensor.py())?.call_method1("can_allocate", (tensor.get_type(),))?.is_truthy()?
        {
            self.ties.allocator = Some((tensor.clone().unbind(), current));
        }
        Ok(())
    }

    /// Follows the last argument. It chooses a stream if no tensor has, and tells autograd of `operation`.
    #[inline]
    pub fn finish(&mut self, py: Python<'py>, operation: &str) -> Result<()> {
        self.find_stream(py)?;
        self.torch.announce(py, operation)
    }

    /// Tells autograd of tensors that `operation` has made since [`finish`](Self::finish).
    pub fn adopt(&mut self, py: Python<'py>, operation: &str, made: &[Bound<'py, PyAny>]) -> Result<()> {
        self.torch.forget_written();
        made.iter().try_for_each(|tensor| self.torch.admit(tensor, true).map(drop))?;
        self.torch.announce(py, operation)
    }

    pub fn ties(&self) -> &Ties {
        &self.ties
    }

    pub fn stream(&self) -> usize {
        self.stream.filter(|_| self.place != Place::Host).unwrap_or(0)
    }

    /// Runs `work` where the tensors are, with Python's lock released. It gets the stream, and whether that is captured.
    ///
    /// # Safety
    /// The tensors in `args` are those that this has read.
    #[inline]
    pub unsafe fn submit<T: Send>(
        &self,
        py: Python<'_>,
        args: &[Arg<'_>],
        work: impl FnOnce(&Stream, bool) -> Result<T> + Send,
    ) -> Result<T> {
        // SAFETY: the streams are the caller's or their libraries', and the tensors are all at that place.
        unsafe { self.ties.submit(py, (self.place, self.stream()), args, work) }
    }

    #[inline]
    fn find_stream(&mut self, py: Python<'_>) -> Result<()> {
        if let (None, Place::Gpu(ordinal)) = (self.stream, self.place) {
            self.stream = Some(dlpack::helpers(py)?.call_method1("usual_stream", (ordinal,))?.extract()?);
        }
        Ok(())
    }

    /// The first tensor chooses among the GPUs, and the others must agree with it.
    #[inline]
    fn settle(&mut self, index: usize, place: Place, describe: impl Fn(usize) -> String) -> Result<()> {
        let conflict = match (self.first_tensor, self.home, place) {
            (Some(_), ..) if self.place == place => return Ok(()),
            (Some(first), ..) => format!("{} is on {}", describe(first), self.place),
            (None, Some(Place::Gpu(_)), Place::Host) => {
                "the program is for GPUs; copy it there, or use device=\"sim\"".into()
            }
            (None, Some(Place::Host), Place::Gpu(_)) => "the program is for the simulator; use device=\"cuda\"".into(),
            (None, ..) => {
                (self.place, self.first_tensor) = (place, Some(index));
                return Ok(());
            }
        };
        Err(Failure::invalid(format!("it is on {place}, and {conflict}")))
    }
}
