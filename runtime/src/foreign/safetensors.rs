//! Copies between the device and the tensors of `safetensors` files.

use std::borrow::Cow;

use mosaic_abi::DType;
use safetensors::{Dtype, View};

use crate::{Error, RawBuffer, RawView, Result, Stream};

const TYPES: [(Dtype, DType); 15] = [
    (Dtype::BOOL, DType::Bool),
    (Dtype::I8, DType::I8),
    (Dtype::I16, DType::I16),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::U8, DType::U8),
    (Dtype::U16, DType::U16),
    (Dtype::U32, DType::U32),
    (Dtype::U64, DType::U64),
    (Dtype::F8_E4M3, DType::F8E4M3),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
];

fn dtype_of(tensor: &impl View) -> Result<DType> {
    let found = TYPES.iter().find(|(theirs, _)| *theirs == tensor.dtype());
    found.map(|&(_, own)| own).ok_or_else(|| Error::invalid(format!("Mosaic has no elements of {}", tensor.dtype())))
}

struct Downloaded(Dtype, Vec<usize>, Vec<u8>);

impl View for Downloaded {
    fn dtype(&self) -> Dtype {
        self.0
    }

    fn shape(&self) -> &[usize] {
        &self.1
    }

    fn data(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(&self.2)
    }

    fn data_len(&self) -> usize {
        self.2.len()
    }
}

impl Stream {
    /// Copies a file's tensor into a new buffer of its type and shape, and waits for the copy.
    pub fn upload_safetensor(&self, tensor: &impl View) -> Result<RawBuffer> {
        self.upload_raw(dtype_of(tensor)?, tensor.shape(), &tensor.data())
    }

    /// Copies a file's tensor into a view of the same type and shape, and waits for the copy.
    pub fn write_safetensor(&self, to: RawView<'_>, tensor: &impl View) -> Result<()> {
        let (given, wanted) = ((dtype_of(tensor)?, tensor.shape()), (to.dtype(), to.shape()));
        if given != wanted {
            let [given, wanted] = [given, wanted].map(|(dtype, shape)| format!("{dtype}{shape:?}"));
            return Err(Error::invalid(format!("the tensor is {given}, and must be {wanted}")));
        }
        self.write_raw(to, &tensor.data())
    }

    /// Like [`download_raw`](Self::download_raw), as a tensor that `safetensors::serialize` takes.
    pub fn download_safetensor(&self, from: RawView<'_>) -> Result<impl View + use<>> {
        let found = TYPES.iter().find(|(_, own)| *own == from.dtype());
        let &(dtype, _) = found.ok_or_else(|| Error::invalid(format!("safetensors has no {}", from.dtype())))?;
        Ok(Downloaded(dtype, from.shape().to_vec(), self.download_raw(from)?))
    }
}
