//! The device and the stream that a call's tensors imply.

use std::fmt::Display;

use mosaic_guest::Place;
use pyo3::prelude::*;

use crate::dlpack::{self, Exchange, Tensor};
use crate::error::{Failure, Result};

pub struct Placement {
    /// The kind of device that the code is for, unless it runs anywhere.
    home: Option<Place>,
    /// Where the tensors are. With no tensors, the code's own device.
    pub place: Place,
    /// The caller's choice, or else the current stream of the first tensor's library.
    stream: Option<usize>,
    first_tensor: Option<usize>,
}

impl Placement {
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
        })
    }

    /// Reads the argument at `index`. `describe` names the argument at an index.
    #[inline]
    pub fn read<'py>(
        &mut self,
        object: &Bound<'py, PyAny>,
        index: usize,
        expected: impl Display,
        describe: impl Fn(usize) -> String,
    ) -> Result<Tensor<'py>> {
        let py = object.py();
        if let Some(exchange) = Exchange::of(object) {
            // SAFETY: it is the table of the object's type.
            let tensor = unsafe { exchange.read(object)? };
            self.settle(index, tensor.place, describe)?;
            if let (None, Place::Gpu(ordinal)) = (self.stream, tensor.place) {
                self.stream = Some(exchange.current_stream(py, ordinal)?);
            }
            return Ok(tensor);
        }
        if !object.hasattr("__dlpack_device__")? {
            let got = object.get_type().name()?;
            return Err(Failure::invalid(format!("expected {expected}, and got a `{got}`, which has no DLPack")));
        }
        let (device_type, id) = object.call_method0("__dlpack_device__")?.extract()?;
        self.settle(index, dlpack::place(device_type, id)?, describe)?;
        self.find_stream(Some(object), py)?;
        Tensor::export(object, self.stream.filter(|_| self.place != Place::Host))
    }

    /// Chooses a stream, if no tensor has.
    #[inline]
    pub fn finish(&mut self, py: Python<'_>) -> Result<()> {
        self.find_stream(None, py)
    }

    pub fn stream(&self) -> usize {
        self.stream.filter(|_| self.place != Place::Host).unwrap_or(0)
    }

    #[inline]
    fn find_stream(&mut self, tensor: Option<&Bound<'_, PyAny>>, py: Python<'_>) -> Result<()> {
        if let (None, Place::Gpu(ordinal)) = (self.stream, self.place) {
            self.stream = Some(dlpack::helpers(py)?.call_method1("current_stream", (tensor, ordinal))?.extract()?);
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
