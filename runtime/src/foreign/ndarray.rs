//! Copies between the device and `ndarray`'s arrays.

use mosaic_abi::Element;
use ndarray::{Array, ArrayD, ArrayRef, Dimension};

use crate::{AsView, Buffer, Error, Result, Stream};

impl Stream {
    /// Copies an array or a view, of any strides, into a new buffer of its shape, and waits for the copy.
    pub fn upload_array<T: Element, const N: usize>(
        &self,
        array: &ArrayRef<T, impl Dimension>,
    ) -> Result<Buffer<T, N>> {
        let refusal = |_| Error::invalid(format!("an array of shape {:?} does not have {N} axes", array.shape()));
        let shape = array.shape().try_into().map_err(refusal)?;
        match array.as_slice() {
            Some(elements) => self.upload(elements)?,
            None => self.upload(&array.iter().copied().collect::<Vec<T>>())?,
        }
        .reshape(shape)
    }

    /// Like [`download`](Self::download), into an array of the view's shape.
    pub fn download_array<T: Element, D: Dimension, const N: usize>(
        &self,
        from: &impl AsView<T, N>,
    ) -> Result<Array<T, D>> {
        let shape = from.as_view().shape();
        ArrayD::from_shape_vec(&shape[..], self.download(from)?)
            .and_then(ArrayD::into_dimensionality)
            .map_err(|error| Error::invalid(format!("that type of array cannot have the shape {shape:?}: {error}")))
    }
}
